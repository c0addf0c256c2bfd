"""`inlay cache`: what warming opens to other users, and what the list shows."""

import os
import stat
import sys
import tempfile
import time
from pathlib import Path

import onnxruntime as ort
import pytest
from click.testing import CliRunner
from numpy.testing import assert_equal

import onnx_inlay as inlay
from onnx_inlay import isolation
from onnx_inlay.cli.cache import cache
from onnx_inlay.runtime.warming import warm_up
from onnx_inlay.storage import trust
from onnx_inlay.storage.store import Store
from tests.support import stock
from tests.support.nets import dense_model

root = pytest.mark.skipif(sys.platform == "win32" or os.geteuid(), reason="needs root")


@pytest.fixture(autouse=True)
def builds_in_this_process(monkeypatch):
    monkeypatch.setattr(isolation, "_find_python", lambda: None)


@pytest.fixture
def image(monkeypatch):
    """A folder that every user can enter, with the cache to be in `cache`."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        monkeypatch.setenv("INLAY_CACHE_DIR", f"{name}/cache")
        yield Path(name)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def readable_by_others(folder):
    for path in folder.iterdir():
        if path.is_dir() and mode(path) & stat.S_IXOTH:
            yield from readable_by_others(path)
        elif path.is_file() and mode(path) & stat.S_IROTH:
            yield path


@root
def test_warming_never_widens_a_folder_that_it_did_not_make(image):
    (closed := image / "cache").mkdir(0o700)
    outcome = warm_up(dense_model(image)[0], exact=True)
    assert mode(closed) == 0o700
    assert f"who can enter {closed}" in outcome


@root
def test_warming_opens_a_folder_that_it_made(image):
    model, _ = dense_model(image)
    before = os.umask(0o077)
    try:
        assert warm_up(model, exact=True) == "built, for every user"
    finally:
        os.umask(before)
    assert mode(image / "cache") == 0o711


@root
def test_a_model_that_only_the_caches_folder_guards_is_not_shared(image):
    (closed := image / "cache").mkdir(0o700)
    assert "for root alone" in warm_up(dense_model(closed)[0], exact=True)
    assert mode(Store().root) == 0o700


@root
def test_sharing_one_model_tells_nothing_of_the_others(image):
    earlier, public, later = (
        dense_model(image, width=256, seed=seed, name=f"{seed}.onnx")[0] for seed in range(3)
    )
    earlier.chmod(0o600)
    later.chmod(0o604)  # closed to its group
    warm_up(earlier, exact=True)
    earlier_files = set((image / "cache").rglob("*"))
    warm_up(public, exact=True)
    opened = set(readable_by_others(image / "cache"))
    warm_up(later, exact=True)
    assert {"model.onnx", "weights"} < {file.name for file in opened}
    assert not opened & earlier_files
    assert set(readable_by_others(image / "cache")) == opened


@root
def test_warming_for_inexact_sessions_shares_the_entry_that_leads_to_the_exact_one(image):
    warm_up(dense_model(image)[0], exact=False)  # too small to gain
    assert [mode(entry.folder) for entry in Store().entries()] == [0o755, 0o755]


@pytest.mark.filterwarnings("ignore:.*without onnx-inlay's cache")
@pytest.mark.parametrize("edited", ["model", "entry"])
def test_a_read_only_cache_notices_an_edit_that_keeps_size_and_times(
    tmp_path, cache_folder, monkeypatch, edited
):
    model, feed = dense_model(tmp_path, width=512)
    time.sleep(0.05)
    inlay.InferenceSession(model)
    file = model if edited == "model" else next(cache_folder.glob("*/entries/*/weights"))
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(20_000)
        opened.write(bytes(64))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    time.sleep(0.05)
    for note in cache_folder.glob("*/notes/*"):  # an image's cache is unpacked after its model
        note.touch()
    monkeypatch.setattr(trust, "may", lambda access, path: access != os.W_OK)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    session = inlay.InferenceSession(model)
    assert session.memory_report().cache == "unused"
    assert_equal(session.run(None, feed), stock.on_cpu(model, feed))


def test_the_list_shows_what_tells_entries_of_one_model_apart(tmp_path, monkeypatch):
    model, _ = dense_model(tmp_path)
    version = ort.__version__
    inlay.InferenceSession(model)
    inlay.InferenceSession(model, prepack=False)
    monkeypatch.setattr(ort, "__version__", "1.99.0")
    inlay.InferenceSession(model)
    inlay.InferenceSession(dense_model(tmp_path, seed=1)[0])
    listed = CliRunner().invoke(cache, ["list"]).output
    traits = [line.partition(", ")[2] for line in listed.splitlines() if line.startswith(" ")]
    assert len(set(traits)) == listed.count(str(model)) == 4
    for shown in (f"ORT {version}", "ORT 1.99.0", "disable_prepacking=1", inlay.__version__):
        assert shown in listed
