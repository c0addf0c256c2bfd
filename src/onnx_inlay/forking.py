"""Keep a fork from copying another thread's half-done work, and the locks that it holds."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

_PATIENCE = 5.0
"""Seconds. A load that takes longer is waiting for another process, and can be forked."""

_turnstile = threading.Lock()
_busy_threads: list[int] = []


@contextlib.contextmanager
def no_forking() -> Iterator[None]:
    """Another thread's fork waits for this block. A child hangs on an import left half done."""
    thread = threading.get_ident()
    with contextlib.nullcontext() if thread in _busy_threads else _turnstile:
        _busy_threads.append(thread)
    try:
        yield
    finally:
        _busy_threads.remove(thread)


class ForkSafeLock:
    """A re-entrant lock that is free in a forked child, whoever held it."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        self._by_process.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *_: object) -> None:
        self._by_process[os.getpid()].release()


def _wait_for_other_threads() -> None:
    _turnstile.acquire()
    deadline = time.monotonic() + _PATIENCE
    while set(_busy_threads) - {threading.get_ident()} and time.monotonic() < deadline:
        time.sleep(0.001)


def _let_threads_on() -> None:
    with contextlib.suppress(RuntimeError):  # this module was imported during the fork
        _turnstile.release()


def _forget_other_threads() -> None:
    _busy_threads[:] = [thread for thread in _busy_threads if thread == threading.get_ident()]
    _let_threads_on()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_other_threads,
        after_in_parent=_let_threads_on,
        after_in_child=_forget_other_threads,
    )
