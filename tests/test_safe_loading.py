"""By default the loader leaks no model to the disk, and survives whatever stock survives."""

import mmap
import os
import pickle
import shutil
import sys
import tempfile
import types
import warnings
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest
from numpy.testing import assert_equal

import onnx_inlay as inlay
from onnx_inlay import isolation
from onnx_inlay.artifact.manifest import MANIFEST_KEY, Manifest
from onnx_inlay.runtime import loading
from onnx_inlay.storage.media import is_in_memory
from tests.support import stock
from tests.support.nets import Net, dense_model

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's files in memory")
pytestmark = pytest.mark.filterwarnings("ignore:.*without onnx-inlay's cache")


@pytest.fixture(autouse=True)
def builds_in_this_process(monkeypatch):
    monkeypatch.setattr(isolation, "_find_python", lambda: None)
    monkeypatch.setattr(loading, "_reasons_told", set())


@pytest.fixture
def installed():
    yield inlay.install
    inlay.uninstall()


def unpacked_model(folder, seed=0, **options):
    """No kernel packs this weight, so a session uses it wherever it was loaded."""
    net = Net(seed)
    return net.save(folder, net.Add(net.input((4, 4096)), net.normal(4, 4096)), **options), net.feed


def overwrite(file):
    """In place, with zeros. Truncating, as `cp` does, would kill the tests on a failure."""
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
@pytest.mark.parametrize("exact", [True, False])
def test_a_buffer_never_touches_the_disk(tmp_path, cache_folder, monkeypatch, kind, exact):
    model, feed = dense_model(tmp_path, width=256)
    monkeypatch.setattr(tempfile, "tempdir", str(cache_folder))
    with warnings.catch_warnings(action="error"):
        session = inlay.InferenceSession(kind(model.read_bytes()), exact=exact)
        session.set_providers(["CPUExecutionProvider"])
    assert_equal(session.run(None, feed), stock.on_cpu(model, feed))
    assert "cache=True" in session.memory_report().cache_reason
    assert not any(cache_folder.iterdir())


def test_under_install_only_a_path_is_cached(tmp_path, cache_folder, installed):
    model, feed = dense_model(tmp_path)
    expected = stock.on_cpu(model, feed)
    installed()
    assert_equal(ort.InferenceSession(model.read_bytes()).run(None, feed), expected)
    assert not any(cache_folder.iterdir())
    assert ort.InferenceSession(model).memory_report().cache == "built"


def test_a_buffer_is_cached_when_the_caller_asks(tmp_path, installed):
    data = dense_model(tmp_path)[0].read_bytes()
    assert inlay.InferenceSession(data, cache=tmp_path / "given").memory_report().cache == "built"
    installed(cache=True)
    assert ort.InferenceSession(data).memory_report().cache == "built"


def test_bytes_are_borrowed_by_default(tmp_path):
    data = stock.as_ort(unpacked_model(tmp_path)[0]).read_bytes()
    assert inlay.InferenceSession(data).memory_report().borrowed_bytes == 4 * 4096 * 4


def test_a_read_only_view_of_a_file_is_not_borrowed_by_default(tmp_path):
    model, feed = unpacked_model(tmp_path)
    expected = stock.on_cpu(model, feed)
    with (saved := stock.as_ort(model)).open("rb") as file:
        session = inlay.InferenceSession(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    session.set_providers(["CPUExecutionProvider"])
    overwrite(saved)
    assert_equal(session.run(None, feed), expected)


@linux
def test_a_model_behind_a_descriptor_loads_and_stays_off_the_disk(tmp_path, cache_folder):
    model, feed = dense_model(tmp_path)
    with os.fdopen(os.memfd_create("decrypted"), "wb", buffering=0) as file:
        file.write(model.read_bytes())
        session = inlay.InferenceSession(f"/proc/self/fd/{file.fileno()}")
    assert_equal(session.run(None, feed), stock.on_cpu(model, feed))
    assert not any(cache_folder.iterdir())


@linux
def test_a_file_in_memory_is_cached_only_in_memory_or_on_request(cache_folder):
    if is_in_memory(cache_folder):
        pytest.skip("the tests' folder is in memory too")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name, pytest.MonkeyPatch.context() as patch:
        model, feed = dense_model(Path(name))
        with pytest.warns(RuntimeWarning, match="a file in memory"):
            session = inlay.InferenceSession(model)
        assert_equal(session.run(None, feed), stock.on_cpu(model, feed))
        assert not any(cache_folder.iterdir())
        assert inlay.InferenceSession(model, cache=True).memory_report().cache == "built"
        patch.setenv("INLAY_CACHE_DIR", f"{name}/new/cache")
        assert inlay.InferenceSession(model).memory_report().cache == "built"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
@pytest.mark.parametrize("closed", ["file", "folder"])
def test_a_private_temporary_file_is_cached_only_on_request(
    tmp_path, cache_folder, monkeypatch, closed
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (folder := tmp_path / "decrypted").mkdir()
    model, feed = dense_model(folder)
    for path in (tmp_path, folder, model):
        path.chmod(0o755)
    (private := model if closed == "file" else folder).chmod(0o700)
    with pytest.warns(RuntimeWarning, match="a private temporary file"):
        session = inlay.InferenceSession(model)
    assert_equal(session.run(None, feed), stock.on_cpu(model, feed))
    assert not any(cache_folder.iterdir())
    assert inlay.InferenceSession(model, cache=True).memory_report().cache == "built"
    private.chmod(0o755)
    assert inlay.InferenceSession(model).memory_report().cache == "hit"


def test_an_empty_name_for_the_cache_is_not_taken_for_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(inlay.InputError, match="empty string"):
        inlay.InferenceSession(dense_model(tmp_path)[0].read_bytes(), cache="")


def misnamed_ort(model):
    """Stock refuses it, as it goes by the suffix."""
    return stock.as_ort(model).replace(model)


def artifact_with_its_weights_inside(model):
    proto = onnx.load(model)
    manifest = Manifest("qnn", "SM8750", "2.51.0", files={}, contexts=0)
    onnx.helper.set_model_props(proto, {MANIFEST_KEY: manifest.dumps()})
    onnx.save(proto, model)
    return model


@pytest.mark.parametrize(
    "form", [Path, stock.as_ort, misnamed_ort, artifact_with_its_weights_inside]
)
@pytest.mark.parametrize("keywords", [{}, {"cache": True}, {"prepack": False}])
@pytest.mark.parametrize("limit", ["1K", "not a size"])
def test_without_the_cache_a_session_survives_a_write_over_its_model(
    tmp_path, monkeypatch, form, keywords, limit
):
    monkeypatch.setenv("INLAY_CACHE_LIMIT", limit)
    model, feed = unpacked_model(tmp_path)
    expected = stock.on_cpu(model, feed)
    session = inlay.InferenceSession(file := form(model), **keywords)
    overwrite(file)
    assert_equal(session.run(None, feed), expected)
    report = session.memory_report()
    assert (report.cache, report.mapped_bytes) == ("unused", 0)


@pytest.mark.parametrize("saves_a_model", [False, True])
def test_without_the_cache_base_dir_still_chooses_the_weights(tmp_path, monkeypatch, saves_a_model):
    monkeypatch.setenv("INLAY_CACHE_LIMIT", "1K")
    external = {"save_as_external_data": True, "location": "weights"}
    (tuned := tmp_path / "tuned").mkdir()
    model, feed = unpacked_model(tmp_path, **external)
    expected = stock.on_cpu(unpacked_model(tuned, seed=1, **external)[0], feed)
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx") if saves_a_model else ""
    assert_equal(inlay.InferenceSession(model, options, base_dir=tuned).run(None, feed), expected)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize("read", [Path, Path.read_bytes])
def test_a_forked_child_keeps_sharing_weights_that_were_copied(tmp_path, monkeypatch, read):
    monkeypatch.setenv("INLAY_CACHE_LIMIT", "1K")
    session = inlay.InferenceSession(read(dense_model(tmp_path)[0]))
    inherited = session._sess
    session._process += 1  # as a child finds it
    assert session._sess is inherited


def test_a_pickled_session_never_runs_another_model(tmp_path):
    model, feed = dense_model(tmp_path)
    expected = stock.on_cpu(model, feed)
    pickled = pickle.dumps(inlay.InferenceSession(model))
    not_yet_pickled = inlay.InferenceSession(model)
    Path(shutil.copy(model, tmp_path / "same.onnx")).replace(model)
    assert_equal(pickle.loads(pickled).run(None, feed), expected)
    dense_model(tmp_path, seed=1, name="new.onnx")[0].replace(model)
    with pytest.raises(inlay.ModelError, match="would run another model"):
        pickle.loads(pickled)
    with pytest.raises(inlay.ModelError, match="would run another model"):
        pickle.dumps(not_yet_pickled)


def test_a_session_that_loaded_again_pickles_as_the_model_that_it_now_runs(tmp_path):
    model, feed = dense_model(tmp_path)
    pickle.dumps(session := inlay.InferenceSession(model))
    dense_model(tmp_path, seed=1, name="new.onnx")[0].replace(model)
    session.set_providers(["CPUExecutionProvider"])
    assert_equal(pickle.loads(pickle.dumps(session)).run(None, feed), stock.on_cpu(model, feed))


class PosesAsModule:
    """As cffi's `lib`, which `import cryptography.fernet` puts in `sys.modules`."""

    __slots__ = ()
    __class__ = types.ModuleType


class LazyModule(types.ModuleType):
    @property
    def __dict__(self):
        raise ImportError("it was loaded")


def test_install_passes_over_whatever_else_is_among_the_modules(monkeypatch, installed):
    stock_class, library = ort.InferenceSession, types.ModuleType("library")
    library.Session = stock_class
    odd = {"lib": PosesAsModule(), "lazy": LazyModule("lazy"), "blocked": None, 7: LazyModule("")}
    with monkeypatch.context() as patch:
        for name, module in (odd | {"library": library}).items():
            patch.setitem(sys.modules, name, module)
        installed()
        assert library.Session is ort.InferenceSession is not stock_class
        inlay.uninstall()
    assert library.Session is ort.InferenceSession is stock_class


def test_install_works_after_importing_cryptography(installed):
    pytest.importorskip("cryptography.fernet")
    stock_class = ort.InferenceSession
    installed()
    assert ort.InferenceSession is not stock_class


def test_an_install_that_fails_changes_nothing(installed):
    stock_class = ort.InferenceSession
    with pytest.raises(TypeError):
        installed(cache=3)
    assert ort.InferenceSession is stock_class
