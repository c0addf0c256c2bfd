"""Give our session to libraries that make their own."""

import sys
from types import ModuleType
from typing import Any, ClassVar

import onnxruntime as ort

from onnx_inlay.errors import ArtifactError, ModelError
from onnx_inlay.formats.source import StrPath
from onnx_inlay.ort.sessions import StockSession
from onnx_inlay.runtime.session import InferenceSession

_NAME = "InferenceSession"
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


def install(*, cache: bool | StrPath = True, prepack: bool = True, exact: bool = True) -> None:
    """Make `onnxruntime.InferenceSession` ours, also in modules that have imported it already.

    The keywords are `InferenceSession`'s, and become its defaults. Another call replaces them.
    """
    InstalledSession.defaults = {"cache": cache, "prepack": prepack, "exact": exact}
    if not _replaced:
        _replaced.append(ort.InferenceSession)
    ort.InferenceSession = InstalledSession
    _rebind(StockSession, InstalledSession)


def uninstall() -> None:
    """Undo `install`. Sessions that were made meanwhile keep working."""
    if _replaced:
        ort.InferenceSession = _replaced.pop()
        _rebind(InstalledSession, StockSession)


def _rebind(old: type, new: type) -> None:
    """In a script, another name for the class is a copy kept on purpose."""
    for module_name, module in sys.modules.copy().items():
        if module_name.startswith(("onnx_inlay.", "onnxruntime.capi.")):
            continue
        # Reading `__dict__` in the usual way would load a lazy module.
        names = (
            object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}
        )
        for name, value in names.copy().items():
            if value is old and (name == _NAME or module_name != "__main__"):
                names[name] = new
