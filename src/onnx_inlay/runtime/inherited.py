"""A session that a fork copied has no threads, so the child opens it again on first use."""

import contextlib
import ctypes
import os
from typing import Any

from onnx_inlay.forking import ForkSafeLock
from onnx_inlay.ort.sessions import StockSession

_reopening = ForkSafeLock()


class ForkAwareSession(StockSession):  # type: ignore[misc]
    """Each of the stock class's methods reaches the native session through `_sess`."""

    _native: Any = None
    _process, _is_reopening = 0, False

    @property
    def _sess(self) -> Any:
        if self._is_inherited():
            with _reopening:
                self._take_over()
        return self._native

    @_sess.setter
    def _sess(self, native: Any) -> None:
        self._never_free_if_inherited()
        self._native, self._process = native, os.getpid()

    def __del__(self) -> None:
        self._never_free_if_inherited()

    def _open_again(self, inherited: Any) -> None:
        raise NotImplementedError

    def _take_over(self) -> None:
        inherited = self._native
        if self._is_inherited() and not self._is_reopening:
            self._is_reopening = True
            with contextlib.suppress(Exception):  # it is then no worse than stock's
                self._open_again(inherited)
            self._sess, self._is_reopening = self._native, False

    def _is_inherited(self) -> bool:
        return self._native is not None and self._process != os.getpid()

    def _never_free_if_inherited(self) -> None:
        """Its destructor would wait for threads that this process does not have."""
        if self._is_inherited():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._native))
