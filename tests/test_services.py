"""Where stock loads, so do we: under start-up hooks, forks, odd users and read-only images."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import onnx
import pytest

import onnx_inlay as inlay
from onnx_inlay import isolation, memory
from onnx_inlay.formats import elements
from onnx_inlay.runtime import loading, packed_cache, packed_entry
from onnx_inlay.storage import location, store
from tests.support.compiling import command
from tests.support.nets import dense_model
from tests.test_loading import every_kind_of_tensor

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and POSIX users")
root = pytest.mark.skipif(sys.platform == "win32" or os.geteuid(), reason="needs root")
PRELUDE = """
import os, sys, numpy as np, onnxruntime as ort
model, feed = sys.argv[1], {"x": np.ones((4, 256), "f")}
expected = ort.InferenceSession(model).run(None, feed)

def check(session):
    assert np.array_equal(session.run(None, feed), expected)
    return session.memory_report().cache
"""
LOAD = "import onnx_inlay; print(check(onnx_inlay.InferenceSession(model)))"
NOBODY = 54321


@pytest.fixture
def model(tmp_path):
    return dense_model(tmp_path, width=256)[0]


@pytest.fixture(autouse=True)
def no_warning_given_yet(monkeypatch):
    monkeypatch.setattr(loading, "_reasons_told", set())


def run(script, model, **variables):
    """The last line that a new process prints."""
    arguments = [sys.executable, "-c", PRELUDE + script, model]
    printed = subprocess.check_output(arguments, env=os.environ | variables, text=True, timeout=100)
    return printed.splitlines()[-1]


def cache_use(model, **options):
    return inlay.InferenceSession(model, **options).memory_report().cache


def test_a_start_up_hook_that_prints_does_not_reach_the_child(tmp_path, model):
    hook = f"print('hello', flush=True); open({str(tmp_path / 'ran')!r}, 'a').write('x')"
    (tmp_path / "sitecustomize.py").write_text(hook)
    assert run(LOAD, model, PYTHONPATH=str(tmp_path)) == "built"
    assert (tmp_path / "ran").read_text() == "x"


@posix
@pytest.mark.parametrize("frozen", [False, True])
def test_a_program_that_only_embeds_python_is_never_started(tmp_path, model, frozen):
    (host := tmp_path / "host").write_text(f"#!/bin/sh\ntouch {tmp_path}/started\nsleep 200\n")
    host.chmod(0o755)
    assert run(f"sys.executable, sys.frozen = {str(host)!r}, {frozen}\n{LOAD}", model) == "built"
    assert not (tmp_path / "started").exists()


def test_with_no_interpreter_the_entry_is_built_in_this_process(model, monkeypatch):
    monkeypatch.setattr(isolation, "_find_python", lambda: None)
    assert [cache_use(model), cache_use(model)] == ["built", "hit"]


def hang(*_):
    time.sleep(600)


def test_a_build_that_hangs_is_given_up(model, monkeypatch):
    monkeypatch.setattr(packed_cache, "_LEAST_SECONDS", 1)
    monkeypatch.setattr(packed_entry, "pack", hang)
    with pytest.warns(RuntimeWarning, match="no answer within"):
        assert cache_use(model) == "unused"


@posix
def test_a_fork_during_another_threads_load_can_load(model):
    script = """
import signal, threading, onnx_inlay
def keep_loading():
    options = ort.SessionOptions()
    while True:
        onnx_inlay.InferenceSession(model, options)
threading.Thread(target=keep_loading, daemon=True).start()
statuses = set()
for _ in range(25):
    if not (child := os.fork()):
        signal.alarm(20)
        check(onnx_inlay.InferenceSession(model, ort.SessionOptions()))
        os._exit(0)
    statuses.add(os.waitpid(child, 0)[1])
print(statuses, flush=True)
os._exit(0)
"""
    assert run(script, model) == "{0}"


@posix
@pytest.mark.parametrize("cache", [True, False])
def test_an_inherited_session_has_threads_again_and_runs_in_parallel_mode(model, cache):
    script = f"""
import signal, psutil, onnx_inlay
options = ort.SessionOptions()
options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
options.intra_op_num_threads = options.inter_op_num_threads = 3
check(session := onnx_inlay.InferenceSession(model, options, cache={cache}))
if not (child := os.fork()):
    signal.alarm(20)
    check(session)
    os._exit(psutil.Process().num_threads())
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert int(run(script, model)) >= 5


@posix
def test_a_user_with_no_home_folder_loads_uncached(model, monkeypatch):
    for name in ("INLAY_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "getuid", lambda: NOBODY)
    with pytest.warns(RuntimeWarning, match="no home folder"):
        assert cache_use(model) == "unused"


@pytest.mark.parametrize("text", ["2Gi", "2G", "2 GiB", "2048m", "2147483648"])
def test_a_limit_is_understood_as_it_is_commonly_written(monkeypatch, text):
    monkeypatch.setenv("INLAY_CACHE_LIMIT", text)
    assert location.cache_limit() == 2 << 30


def test_losing_the_cache_warns_once_with_the_reason(model, monkeypatch):
    monkeypatch.setenv("INLAY_CACHE_LIMIT", "plenty")
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert {cache_use(model, cache=cache) for cache in (False, True, True)} == {"unused"}
    (warning,) = caught
    assert "INLAY_CACHE_LIMIT is 'plenty'" in str(warning.message)
    assert "a copy of its weights" in str(warning.message)


@root
def test_a_cache_that_root_warmed_into_an_image_serves_another_user():
    script = f"""
import onnx_inlay
from onnx_inlay.storage import store
hashed, digest = [], store.file_digest
store.file_digest = lambda path: hashed.append(path.stat().st_size) or digest(path)
onnx_inlay.InferenceSession(model, cache=False).memory_report()  # imports, while it is root
os.seteuid({NOBODY})
check(onnx_inlay.InferenceSession(model))
hashed.clear()
print(check(onnx_inlay.InferenceSession(model)), sum(hashed) < 10_000)
"""
    with tempfile.TemporaryDirectory() as name:
        image, built = Path(name, "image"), Path(name, "built")
        Path(name).chmod(0o755)
        image.mkdir()
        model, _ = dense_model(image, width=256)
        time.sleep(0.05)
        settings = {"INLAY_CACHE_DIR": str(image / "cache")}
        assert "built" in command("cache", "warm", model, env=os.environ | settings).stdout
        # Unpacking an image makes new files, layer by layer, and may drop empty folders.
        image.rename(built)
        shutil.copytree(built, image, ignore=shutil.ignore_patterns("cache"))
        shutil.copytree(built / "cache", image / "cache", ignore=shutil.ignore_patterns("scratch"))
        time.sleep(0.05)
        (temporary := Path(name, "tmp")).mkdir()
        temporary.chmod(0o1777)
        assert run(script, model, TMPDIR=str(temporary), **settings) == "hit True"


@root
def test_warming_opens_only_the_entries_of_models_that_all_can_read(tmp_path):
    (tmp_path / "closed").mkdir(0o700)
    names = "secret.onnx", "closed/model.onnx", "public.onnx"
    models = [dense_model(tmp_path, seed=seed, name=name)[0] for seed, name in enumerate(names)]
    models[0].chmod(0o600)
    tmp_path.chmod(0o755)
    command("cache", "warm", *models)
    opened = [entry.label for entry in store.Store().entries() if entry.folder.stat().st_mode & 7]
    assert opened == [str(models[2])]


def test_an_entry_that_onnx_runtime_rejects_is_rebuilt_and_doctor_sees_hidden_damage(
    model, cache_folder, monkeypatch
):
    from onnx_inlay.diagnostics.doctor import diagnose

    cache_use(model)
    (graph,) = cache_folder.glob("*/entries/*/model.onnx")
    before, fingerprint = store.file_digest(graph), store.Store.fingerprint
    graph.write_bytes(b"\xff" * graph.stat().st_size)
    with monkeypatch.context() as patch:  # as if the file's times had not moved
        patch.setattr(
            store.Store, "fingerprint", lambda s, f: before if f == graph else fingerprint(s, f)
        )
        check = next(check for check in diagnose(inlay.Qnn(69)) if check.subject == "cache")
        assert (check.outcome, str(model) in check.finding) == ("FAILED", True)
        assert cache_use(model) == "built"


def test_without_proc_the_report_says_that_mapping_is_unknown(model, monkeypatch):
    monkeypatch.setattr(memory, "_PROC", model / "absent")
    report = inlay.InferenceSession(model).memory_report()
    assert (report.mapped_bytes, report.unknown_bytes >= 2 * 256 * 256 * 4) == (0, True)
    assert "unknown" in str(report)


def test_a_variable_that_changes_packing_is_in_the_key(model, monkeypatch):
    cache_use(model)
    monkeypatch.setenv("ORT_QMOE_CPU_QNBIT_GEMM", "1")
    assert cache_use(model) == "built"


def test_an_old_onnx_runtime_is_not_asked_to_save_sparse_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(isolation, "_find_python", lambda: None)
    monkeypatch.setattr("onnxruntime.__version__", "1.31.0")
    with pytest.warns(RuntimeWarning, match="cannot save its sparse tensors"):
        assert cache_use(every_kind_of_tensor(tmp_path)[0]) == "unused"


def test_every_element_type_of_the_installed_onnx_is_known():
    assert set(onnx.TensorProto.DataType.values()) - {0} <= elements.ELEMENTS.keys()


def test_a_wrapper_around_stocks_class_does_not_break_our_import(model):
    script = "stock = ort.InferenceSession\nort.InferenceSession = lambda *a, **k: stock(*a, **k)\n"
    assert run(script + LOAD, model) == "built"


def test_install_works_from_sitecustomize_and_twice(tmp_path, model):
    (tmp_path / "sitecustomize.py").write_text("import onnx_inlay\n" + "onnx_inlay.install()\n" * 2)
    script = "print(check(ort.InferenceSession(model)))"
    assert run(script, model, PYTHONPATH=str(tmp_path)) == "hit"


def test_under_install_subclasses_and_errors_are_as_stocks(model):
    script = """
import pickle, onnx_inlay
class Early(ort.InferenceSession): ...
onnx_inlay.install()
class Late(ort.InferenceSession):
    def __getstate__(self): return {"path": model}
    def __setstate__(self, state): self.__init__(state["path"])
    def __init__(self, path): super().__init__(path)
check(pickle.loads(pickle.dumps(Late(model))))
try:
    ort.InferenceSession("absent.onnx")
except Exception as error:
    print(type(error).__name__, issubclass(Early, ort.InferenceSession))
"""
    assert run(script, model) == "NoSuchFile True"


def test_a_library_that_was_imported_already_gets_our_session_until_it_is_undone(cache_folder):
    import onnxruntime as ort
    from magika import Magika

    def answer():
        library = Magika()
        found = library.identify_path(Path(__file__))
        return type(library._onnx_session), found.output.label, found.score

    stock_class, *expected = answer()
    inlay.install(cache=cache_folder / "chosen")
    try:
        our_class, *actual = answer()
    finally:
        inlay.uninstall()
    assert (issubclass(our_class, inlay.InferenceSession), actual) == (True, expected)
    assert any(cache_folder.glob("chosen/*/entries/packed-*"))
    assert answer()[0] is stock_class is ort.InferenceSession
