"""Check the installation, and name the cure for whatever fails."""

import platform
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

from onnx_inlay._version import __version__
from onnx_inlay.api import compile as compile_model
from onnx_inlay.diagnostics import sample_models
from onnx_inlay.errors import InlayError
from onnx_inlay.isolation import ChildError, call_in_child
from onnx_inlay.report import phrases
from onnx_inlay.runtime.session import InferenceSession
from onnx_inlay.storage.store import Store
from onnx_inlay.targets.qnn import Qnn
from onnx_inlay.targets.qnn.plugin import device_names

_PATIENCE = 120
_HOSTS = {
    "npu": "a real NPU",
    "emulator": "an emulator, which shows values and says nothing about speed",
    "compile-only": "nothing: this host compiles, but cannot run or verify",
}


class Check(NamedTuple):
    subject: str
    passed: bool
    finding: str


def diagnose(target: Qnn) -> Iterator[Check]:
    packages = ", ".join(f"{name} {version(name)}" for name in ("onnx", "numpy"))
    yield Check(
        "versions", True, f"onnx-inlay {__version__}, onnxruntime {ort.__version__}, {packages}"
    )
    yield Check("system", True, f"Python {platform.python_version()} on {platform.platform()}")
    yield _check("cache", _cache)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        yield _check("loading", lambda: _loading(folder))
        steps: dict[str, Callable[[], str]] = {
            "plugin": lambda: f"{target.cache_key}, QNN SDK {target.sdk_version}",
            "devices": lambda: ", ".join(call_in_child(device_names, timeout=_PATIENCE)),
            "runs on": lambda: _HOSTS[call_in_child(target.check, timeout=_PATIENCE)],
            "compiling": lambda: _compiling(folder, target),
        }
        for subject, step in steps.items():
            yield (check := _check(subject, step))
            if not check.passed:
                return


def _check(subject: str, step: Callable[[], str]) -> Check:
    try:
        return Check(subject, True, step())
    except ChildError as error:
        cure = "Run `pip install --force-reinstall onnxruntime onnxruntime-qnn`."
        return Check(subject, False, f"{error}. {cure}")
    except InlayError as error:
        return Check(subject, False, str(error))


def _cache() -> str:
    store = Store()
    try:
        store.open()
        with store.scratch():
            entries = store.entries()
    except OSError as error:
        raise InlayError(f"{error}. Set INLAY_CACHE_DIR to a folder of your own.") from None
    used = phrases.size(sum(entry.size for entry in entries))
    return f"{used} of {phrases.size(store.limit)} in {store.root}; entries: {len(entries)}"


def _loading(folder: Path) -> str:
    feed = sample_models.write_dense(model := folder / "dense.onnx", layers=2, width=256)
    session = InferenceSession(model, cache=folder)
    if reason := session.memory_report().cache_reason:
        raise InlayError(f"the packed cache does not work: {reason}. Loads still work without it.")
    if not np.array_equal(session.run(None, feed), ort.InferenceSession(model).run(None, feed)):
        raise InlayError("the packed cache changes a result. Pass cache=False, and report this.")
    mapped = phrases.size(session.memory_report().mapped_bytes)
    return f"a tiny model gives stock's outputs with {mapped} mapped"


def _compiling(folder: Path, target: Qnn) -> str:
    feed = sample_models.write_attention(model := folder / "attention.onnx")
    plan = compile_model(model, folder / "out.onnx", target, inputs=feed, cache=folder)
    if not plan.npu_partitions:
        raise InlayError(f"the plugin took nothing for {target.soc}. Try --soc with a newer chip.")
    return f"a tiny model for {target.soc}. {phrases.verification(plan)}"
