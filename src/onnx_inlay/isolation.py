"""Run functions in child processes, with a time limit. A crash or a hang is a result.

Children are plain subprocesses. `multiprocessing` would re-run a script that has no `__main__`
guard, and refuses to start from a daemonic worker.
"""

import contextlib
import errno
import faulthandler
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import IO, Any, Literal, ParamSpec, Self, TypeVar, cast

from onnx_inlay.errors import InlayError
from onnx_inlay.memory import release_free_pages

_P = ParamSpec("_P")
_T = TypeVar("_T")

_BOOTSTRAP = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from onnx_inlay.isolation import _serve; _serve()"
)
# After a longer call, a new child costs little by comparison and gives its memory back.
_LONGEST_CALL_BEFORE_REUSE = 2.0
_started_ahead: "deque[_Child]" = deque()
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class ChildError(InlayError):
    """A function in a child process raised, crashed or ran out of time."""

    def __init__(self, kind: Literal["error", "crash", "timeout"], detail: str) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail = kind, detail

    def __str__(self) -> str:
        return self.detail


class Workers:
    """Child processes, reused while they stay healthy. Threads may call at the same time."""

    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._idle: list[_Child] = []
        self._live: set[_Child] = set()
        self._lock = threading.Lock()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Any failure but our own errors and a full disk is a `ChildError`."""
        return self.call_within(self._timeout, partial(function, *args, **kwargs))

    def call_within(self, timeout: float | None, function: Callable[..., _T], *args: object) -> _T:
        """As `call`, with a time limit of its own."""
        request = pickle.dumps((function, args, timeout))
        with self._child(reuse=True) as child:
            try:
                return cast(_T, child.call(request, timeout))
            except ChildError as error:
                # Native code may have spoiled a used process, so a crash must repeat in a new one.
                if error.kind != "crash" or child.calls == 1:
                    raise
        with self._child(reuse=False) as child:
            return cast(_T, child.call(request, timeout))

    def end_idle(self) -> None:
        """The next call then gets a process that has done nothing else."""
        with self._lock:
            idle, self._idle = self._idle, []
            self._live.difference_update(idle)
        for child in idle:
            child.end()

    def close(self) -> None:
        """End every child, including those in the middle of a call."""
        with self._lock:
            self._closed = True
            children, self._idle = list(self._live), []
        for child in children:
            child.end()

    @contextlib.contextmanager
    def _child(self, *, reuse: bool) -> Iterator["_Child"]:
        with self._lock:
            if self._closed:
                raise InterruptedError("the child processes were stopped")
            child = self._idle.pop() if reuse and self._idle else _new_child()
            self._live.add(child)
        try:
            yield child
        finally:
            if child.reusable:
                self._idle.append(child)
            else:
                child.end()
                with self._lock:
                    self._live.discard(child)


def call_in_child(function: Callable[..., _T], *args: object, timeout: float | None = None) -> _T:
    """Run one function in a process of its own."""
    with Workers(timeout) as workers:
        return workers.call(function, *args)


def start_ahead(module: str) -> None:
    """Start the next child now, so that it imports this module while its parent does the same."""
    _started_ahead.append(_Child(module))


def _new_child() -> "_Child":
    try:
        return _started_ahead.popleft()
    except IndexError:
        return _Child()


class _Child:
    def __init__(self, module: str = __name__) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise ChildError("error", "this program has no Python interpreter to start")
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"},
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        self._last_words: deque[bytes] = deque(maxlen=2)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        with contextlib.suppress(OSError):  # if it has died already, the first call says why
            self._requests.write(pickle.dumps(sys.path))
            self._requests.flush()
        self._expired = False
        self.reusable = False
        self.calls = 0

    def call(self, request: bytes, timeout: float | None) -> object:
        self.calls += 1
        self.reusable = False
        start = time.monotonic()
        alarm = threading.Timer(timeout or threading.TIMEOUT_MAX, self._expire)
        alarm.daemon = True
        alarm.start()
        try:
            pickle.dump(request, self._requests)
            self._requests.flush()
            succeeded, reply = pickle.load(self._replies)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            raise self._post_mortem(timeout) from None
        finally:
            alarm.cancel()
        if not succeeded:
            raise reply
        self.reusable = time.monotonic() - start < _LONGEST_CALL_BEFORE_REUSE and not self._expired
        return reply

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self._replies.close()
        with contextlib.suppress(OSError):  # unsent bytes have nowhere to go
            self._requests.close()

    def _listen(self) -> None:
        with cast(IO[bytes], self._process.stderr) as output:
            self._last_words.extend(line for line in output if line.strip())

    def _expire(self) -> None:
        self._expired = True
        self._process.kill()

    def _post_mortem(self, timeout: float | None) -> ChildError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.end()
        if self._expired:
            return ChildError("timeout", f"no answer within {timeout:g} s")
        self._listener.join(1)
        status = self._process.returncode
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        words = b" ".join(self._last_words).decode(errors="replace")
        # What a library printed before a segfault is mostly chatter.
        words = "" if status == -signal.SIGSEGV else words
        words = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", words).split())[-300:]
        return ChildError("crash", f"crashed ({cause})" + (f" after: {words}" if words else ""))


def _serve() -> None:
    """The child's side: answer requests until the parent goes away."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when its children end
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Native libraries print to standard output, so replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    import_module(sys.argv[1])
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump(_answer(pickle.load(sys.stdin.buffer)), replies)
            replies.flush()
            release_free_pages()  # or an idle child holds as much as its largest call took


def _exit_with_parent(parent: int) -> None:
    """Windows keeps the old id, so there an orphan ends when its call does."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _answer(request: bytes) -> tuple[bool, Any]:
    try:
        function, args, timeout = pickle.loads(request)
        if timeout:  # ends an orphan even where native code hangs holding the interpreter's lock
            faulthandler.dump_traceback_later(timeout + 10, exit=True)
        return True, function(*args)
    except InlayError as error:
        return False, error
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            return False, error
        return False, ChildError("error", " ".join(str(error).split()) or repr(error))
    finally:
        faulthandler.cancel_dump_traceback_later()
