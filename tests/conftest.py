import os
from importlib.util import find_spec

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest
from hypothesis import settings

from tests.support.outside import unavailable

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("plugin") and not find_spec("onnxruntime_qnn"):
        unavailable("the QNN plugin is not installed (pip install '.[qnn]')")


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Every test starts with an empty cache of its own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("INLAY_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def in_process():
    """For tests of logic, on targets that do not crash."""
    from tests.support.cpu_target import without_children

    with without_children():
        yield
