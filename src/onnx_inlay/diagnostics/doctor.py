"""Check the installation, and name the cure for whatever fails."""

import platform
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import onnxruntime as ort

from onnx_inlay._version import __version__
from onnx_inlay.api import compile as compile_model
from onnx_inlay.diagnostics import sample_models
from onnx_inlay.errors import InlayError
from onnx_inlay.isolation import ChildError, call_in_child
from onnx_inlay.ort.sessions import open_stock
from onnx_inlay.ort.versions import NEWEST_TESTED, is_newer, require_compiling
from onnx_inlay.report import accuracy, phrases
from onnx_inlay.runtime.session import InferenceSession
from onnx_inlay.storage.store import Store
from onnx_inlay.targets.qnn import Qnn, plugin

_PATIENCE = 120
_HOSTS = {
    "npu": "a real NPU",
    "emulator": "an emulator, which shows values and says nothing about speed",
    "compile-only": "nothing: this host compiles, but cannot run or verify",
}


class Check(NamedTuple):
    subject: str
    outcome: Literal["ok", "warning", "FAILED"]
    finding: str


def diagnose(target: Qnn) -> Iterator[Check]:
    packages = ", ".join(f"{name} {version(name)}" for name in ("onnx", "numpy"))
    yield Check(
        "versions", "ok", f"onnx-inlay {__version__}, onnxruntime {ort.__version__}, {packages}"
    )
    yield from _untested("onnxruntime", ort.__version__, NEWEST_TESTED)
    yield Check("system", "ok", f"Python {platform.python_version()} on {platform.platform()}")
    yield _check("cache", _cache)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        yield _check("loading", lambda: _loading(folder))
        steps: dict[str, Callable[[], str]] = {
            "plugin": lambda: f"onnxruntime-qnn {_plugin_version()}, QNN SDK {target.sdk_version}",
            "devices": lambda: ", ".join(call_in_child(plugin.device_names, timeout=_PATIENCE)),
            "runs on": lambda: _HOSTS[call_in_child(target.check, timeout=_PATIENCE)],
            "compiling": lambda: _compiling(folder, target),
        }
        for subject, step in steps.items():
            yield (check := _check(subject, step))
            if check.outcome == "FAILED":
                return
            if subject == "plugin":
                yield from _untested("onnxruntime-qnn", _plugin_version(), plugin.NEWEST_TESTED)


def _plugin_version() -> str:
    require_compiling()
    return str(plugin.package().__version__)


def _untested(package: str, installed: str, tested: str) -> Iterator[Check]:
    if is_newer(installed, tested):
        yield Check(
            "versions",
            "warning",
            f"{package} {installed} is newer than the tested {tested}, and the survey reads its "
            f'log. If a compile misbehaves, run `pip install "{package}=={tested}.*"`.',
        )


def _check(subject: str, step: Callable[[], str]) -> Check:
    try:
        return Check(subject, "ok", step())
    except ChildError as error:
        cure = "Run `pip install --force-reinstall onnxruntime onnxruntime-qnn`."
        return Check(subject, "FAILED", f"{error}. {cure}")
    except InlayError as error:
        return Check(subject, "FAILED", str(error))


def _cache() -> str:
    store = Store()
    try:
        store.open()
    except OSError as error:
        raise InlayError(f"{error}. Set INLAY_CACHE_DIR to a folder of your own.") from None
    entries = store.entries()
    if damaged := [entry.label for entry in entries if store.is_damaged(entry)]:
        raise InlayError(f"damaged entries: {phrases.some(damaged)}. Run `inlay cache clear`.")
    used = f"{phrases.size(sum(entry.size for entry in entries))} of {phrases.size(store.limit)}"
    access = ", read-only" * store.read_only
    return f"{used} in {store.root}{access}; entries with the right digests: {len(entries)}"


def _loading(folder: Path) -> str:
    feed = sample_models.write_dense(model := folder / "dense.onnx", layers=2, width=256)
    session = InferenceSession(model, cache=folder)
    if reason := session.memory_report().cache_reason:
        raise InlayError(f"the packed cache does not work: {reason}. Loads still work without it.")
    if not np.array_equal(session.run(None, feed), open_stock(model).run(None, feed)):
        raise InlayError("the packed cache changes a result. Pass cache=False, and report this.")
    if (report := session.memory_report()).unknown_bytes:
        return "a tiny model gives stock's outputs. This system does not show how much is mapped"
    mapped = phrases.size(report.mapped_bytes)
    return f"a tiny model gives stock's outputs with {mapped} mapped"


def _compiling(folder: Path, target: Qnn) -> str:
    if not call_in_child(target.computes_floats, timeout=_PATIENCE):
        soc = target.standing_in().soc
        return f"{soc} has no float arithmetic, so it takes only quantised models"
    feed = sample_models.write_attention(model := folder / "attention.onnx")
    plan = compile_model(model, folder / "out.onnx", target, inputs=feed, cache=folder)
    if not plan.npu_partitions:
        raise InlayError(f"the plugin took nothing for {target.soc}. Try --soc with a newer chip.")
    assert plan.verification is not None
    return f"a tiny model for {target.soc}. {accuracy.status(plan.verification)}"
