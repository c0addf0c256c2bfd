"""The packed cache never gives a wrong answer, whatever happens to it or to the model."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import time

import psutil
import pytest
from numpy.testing import assert_equal

import onnx_inlay as inlay
from onnx_inlay.runtime import packed_cache as packed
from onnx_inlay.storage import store
from tests.support import stock
from tests.support.nets import dense_model

# No `__main__` guard, on purpose.
SCRIPT = """
import sys, onnx_inlay
print(onnx_inlay.InferenceSession(sys.argv[1]).memory_report().cache)
print(*{name.partition(".")[0] for name in sys.modules}, *sys.modules)
"""


@pytest.fixture
def start(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    return lambda model: subprocess.Popen(
        [sys.executable, script, model], stdout=subprocess.PIPE, text=True
    )


def loaded(model, feed, **options):
    """How the cache served, once the outputs have matched stock's."""
    session = inlay.InferenceSession(model, **options)
    assert_equal(session.run(None, feed), stock.on_cpu(model, feed))
    return session.memory_report().cache


def test_eight_processes_racing_on_a_cold_cache_build_once(tmp_path, start):
    model, feed = dense_model(tmp_path, width=512)
    racers = [start(model) for _ in range(8)]
    assert sorted(racer.communicate()[0].split()[0] for racer in racers) == ["built", *["hit"] * 7]
    assert loaded(model, feed) == "hit"


def test_a_warm_load_imports_neither_onnx_nor_the_compiler(tmp_path, start):
    model, feed = dense_model(tmp_path)
    loaded(model, feed)
    outcome, *modules = start(model).communicate()[0].split()
    assert outcome == "hit"
    assert not {"onnx", "onnx_ir", "google", "onnx_inlay.compiler"} & set(modules)


def test_a_build_killed_midway_is_swept_up_and_done_again(tmp_path, start, cache_folder):
    model, feed = dense_model(tmp_path, layers=16, width=1024)
    with start(model) as builder:
        while not any(cache_folder.glob("*/scratch/*/entry/*")):
            assert builder.poll() is None
            time.sleep(0.002)
        children = psutil.Process(builder.pid).children()
        for process in (builder, *children):
            process.kill()
    assert loaded(model, feed) == "built"
    assert not any(cache_folder.glob("*/scratch/*"))


@pytest.mark.parametrize("name", ["weights", "model.onnx", "manifest.json"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[::-1]])
def test_a_damaged_entry_is_rebuilt(tmp_path, cache_folder, name, damage):
    model, feed = dense_model(tmp_path, width=256)
    loaded(model, feed)
    (file,) = cache_folder.glob(f"*/entries/*/{name}")
    file.write_bytes(damage(file.read_bytes()))
    assert loaded(model, feed) == "built"


@pytest.mark.parametrize("options", [{}, {"save_as_external_data": True, "location": "data"}])
def test_an_edit_that_keeps_size_and_mtime_misses(tmp_path, options):
    model, feed = dense_model(tmp_path, width=256, **options)
    time.sleep(0.05)
    assert [loaded(model, feed), loaded(model, feed)] == ["built", "hit"]
    edited = tmp_path / options.get("location", model.name)
    before = edited.stat()
    with edited.open("r+b") as file:
        file.seek(before.st_size // 4)
        file.write(bytes(4096))
    os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert loaded(model, feed) == "built"


def test_a_warm_load_hashes_no_large_file(tmp_path, monkeypatch):
    model, feed = dense_model(tmp_path, width=256)
    for _ in range(2):
        time.sleep(0.05)
        loaded(model, feed)
    hashed, digest = [], store.file_digest
    monkeypatch.setattr(store, "file_digest", lambda path: hashed.append(path) or digest(path))
    assert loaded(model, feed) == "hit"
    assert sum(path.stat().st_size for path in hashed) < 10_000


def test_another_cpu_or_another_setting_misses(tmp_path, monkeypatch):
    model, feed = dense_model(tmp_path)
    loaded(model, feed)
    assert inlay.InferenceSession(model, prepack=False).memory_report().cache == "built"
    monkeypatch.setattr(packed, "__cpu_features__", {"IMAGINARY": True})
    assert loaded(model, feed) == "built"


def test_eviction_takes_the_least_recently_used_and_spares_its_live_session(tmp_path, monkeypatch):
    monkeypatch.setenv("INLAY_CACHE_LIMIT", "2.5M")  # room for two
    cases = [dense_model(tmp_path, width=256, seed=n, name=f"{n}.onnx") for n in range(3)]
    loaded(*cases[0])
    live = inlay.InferenceSession(cases[1][0])
    assert [loaded(*cases[n]) for n in (0, 2, 0)] == ["hit", "built", "hit"]
    assert [entry.label for entry in store.Store().entries()] == [str(cases[n][0]) for n in (2, 0)]
    assert_equal(live.run(None, cases[1][1]), stock.on_cpu(*cases[1]))


@pytest.mark.parametrize("options", [{}, {"cache": False, "prepack": False}])
def test_replacing_the_source_does_not_disturb_a_session(tmp_path, options):
    model, feed = dense_model(tmp_path, width=256)
    session = inlay.InferenceSession(model, **options)
    expected = session.run(None, feed)
    is_refused = sys.platform == "win32" and options  # it is mapped, and so Windows keeps it
    with pytest.raises(PermissionError) if is_refused else contextlib.nullcontext():
        dense_model(tmp_path, width=256, seed=1, name="new.onnx")[0].replace(model)
    assert_equal(session.run(None, feed), expected)


def test_an_unusable_cache_is_skipped_with_a_reason(tmp_path, monkeypatch):
    model, feed = dense_model(tmp_path)

    def reason(**options):
        assert loaded(model, feed, **options) == "unused"
        return inlay.InferenceSession(model, **options).memory_report().cache_reason

    assert "cannot be used" in reason(cache=model / "below a file")
    monkeypatch.setenv("INLAY_CACHE_LIMIT", "1K")
    assert "INLAY_CACHE_LIMIT" in reason()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_the_cache_is_private_and_one_that_others_can_write_is_not_trusted(tmp_path):
    model, feed = dense_model(tmp_path)
    loaded(model, feed)
    root = store.Store().root
    assert root.stat().st_mode & 0o777 == 0o700
    root.chmod(0o777)
    assert loaded(model, feed) == "unused"


def test_a_daemonic_worker_can_build_an_entry(tmp_path):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(loaded, dense_model(tmp_path)) == "built"
