import compileall
import os
from importlib.util import find_spec

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest
from hypothesis import settings

from tests.support.outside import unavailable

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_sessionstart():
    """Where Python is told to write no bytecode, each child would compile the package again."""
    compileall.compile_dir(find_spec("onnx_inlay").submodule_search_locations[0], quiet=1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("plugin") and not find_spec("onnxruntime_qnn"):
        unavailable("the QNN plugin is not installed (pip install '.[qnn]')")


@pytest.fixture(autouse=True)
def _a_cache(request, tmp_path_factory, monkeypatch):
    """Tests on the real plugin share the run's cache, unless they ask for `cache_folder`."""
    if "cache_folder" in request.fixturenames or not request.node.get_closest_marker("plugin"):
        request.getfixturevalue("cache_folder")
        return
    own = tmp_path_factory.getbasetemp()
    run = own.parent if hasattr(request.config, "workerinput") else own
    monkeypatch.setenv("INLAY_CACHE_DIR", str(run / "shared_cache"))


@pytest.fixture
def cache_folder(tmp_path_factory, monkeypatch):
    """An empty cache of the test's own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("INLAY_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def in_process(request):
    """For tests of logic, on targets that do not crash."""
    if request.node.get_closest_marker("with_children"):
        yield
        return
    from tests.support.cpu_target import without_children

    with without_children():
        yield


@pytest.fixture(autouse=True)
def _no_children_ahead(monkeypatch):
    """One that a command in this process starts could go unused, and then serve a later test."""
    monkeypatch.setattr("onnx_inlay.cli.compile.start_ahead", lambda module: None)
