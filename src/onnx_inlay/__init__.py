"""Load ONNX models in place, and cut them cleanly between an NPU and the CPU."""

from importlib import import_module
from typing import TYPE_CHECKING

from onnx_inlay._version import __version__
from onnx_inlay.errors import (
    ArtifactError,
    CompileError,
    GraphError,
    InlayError,
    InputError,
    ModelError,
    OutputError,
    TargetError,
    VerificationError,
)
from onnx_inlay.forking import no_forking

if TYPE_CHECKING:
    from onnx_inlay.api import compile, plan, verify
    from onnx_inlay.artifact.plan import Plan
    from onnx_inlay.runtime.drop_in import install, uninstall
    from onnx_inlay.runtime.report import MemoryReport
    from onnx_inlay.runtime.session import InferenceSession
    from onnx_inlay.solver import Partitioning, partition
    from onnx_inlay.targets.qnn import Qnn

__all__ = [
    "ArtifactError",
    "CompileError",
    "GraphError",
    "InferenceSession",
    "InlayError",
    "InputError",
    "MemoryReport",
    "ModelError",
    "OutputError",
    "Partitioning",
    "Plan",
    "Qnn",
    "TargetError",
    "VerificationError",
    "__version__",
    "compile",
    "install",
    "partition",
    "plan",
    "uninstall",
    "verify",
]

# Imported on first use: the compiler takes longer to import than a warm load takes to run.
_HOMES = {
    "InferenceSession": "runtime.session",
    "MemoryReport": "runtime.report",
    "Partitioning": "solver",
    "Plan": "artifact.plan",
    "Qnn": "targets.qnn",
    "compile": "api",
    "install": "runtime.drop_in",
    "partition": "solver",
    "plan": "api",
    "uninstall": "runtime.drop_in",
    "verify": "api",
}

if not TYPE_CHECKING:  # or type checkers would accept any misspelt name

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with no_forking():
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
