"""Give our session to libraries that make their own."""

import sys
from types import ModuleType
from typing import Any, ClassVar

import onnxruntime as ort

from onnx_inlay.errors import ArtifactError, ModelError
from onnx_inlay.formats.source import StrPath
from onnx_inlay.ort.sessions import StockSession
from onnx_inlay.runtime.session import InferenceSession, anchored

_NAME = "InferenceSession"
_MODULE_NAMESPACE = vars(ModuleType)["__dict__"]
"""Reads a module's names without running any code of its own, which would load a lazy one."""
_replaced: list[Any] = []
"""What `onnxruntime.InferenceSession` was, while we stand in for it."""


class _StandsForStock(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """Libraries test against the name, and earlier sessions must still pass."""
        if cls is InstalledSession:
            return isinstance(instance, StockSession)
        return super().__instancecheck__(instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        if cls is InstalledSession:
            return issubclass(subclass, StockSession)
        return super().__subclasscheck__(subclass)


class InstalledSession(InferenceSession, metaclass=_StandsForStock):
    defaults: ClassVar[dict[str, Any]] = {}

    __reduce__: Any = object.__reduce__  # a library's subclass may have a way of its own

    def __init__(self, path_or_bytes: Any, *args: Any, **kwargs: Any) -> None:
        try:
            super().__init__(path_or_bytes, *args, **self.defaults | kwargs)
        except ModelError as error:
            if not isinstance(error, ArtifactError):  # libraries catch the errors that stock raises
                StockSession(path_or_bytes, *args, **kwargs)
            raise


def install(
    *, cache: bool | StrPath | None = None, prepack: bool = True, exact: bool = True
) -> None:
    """Make `onnxruntime.InferenceSession` ours, also in modules that have imported it already.

    The keywords are `InferenceSession`'s, and become its defaults. Another call replaces them.
    """
    # All that can fail comes before the first change.
    defaults = {"cache": anchored(cache), "prepack": prepack, "exact": exact}
    bindings = _bindings_of(StockSession)
    InstalledSession.defaults = defaults
    if not _replaced:
        _replaced.append(ort.InferenceSession)
    ort.InferenceSession = InstalledSession
    for namespace, name in bindings:
        namespace[name] = InstalledSession


def uninstall() -> None:
    """Undo `install`. Sessions that were made meanwhile keep working."""
    if not _replaced:
        return
    for namespace, name in _bindings_of(InstalledSession):
        namespace[name] = StockSession
    ort.InferenceSession = _replaced.pop()


def _bindings_of(session_class: type) -> list[tuple[dict[str, Any], str]]:
    """Each module's namespace that holds the class, and the name that it has there."""
    bindings = []
    for module_name, module in sys.modules.copy().items():
        # `isinstance` would believe an object that only poses as a module, as cffi's do.
        if not issubclass(type(module), ModuleType):
            continue
        if str(module_name).startswith(("onnx_inlay.", "onnxruntime.capi.")):
            continue
        namespace = _MODULE_NAMESPACE.__get__(module) or {}
        for name, value in namespace.copy().items():
            is_copy_kept_on_purpose = module_name == "__main__" and name != _NAME
            if value is session_class and not is_copy_kept_on_purpose:
                bindings.append((namespace, name))
    return bindings
