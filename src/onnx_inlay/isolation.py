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
from pathlib import Path
from typing import IO, Any, Literal, ParamSpec, Self, TypeVar, cast

from onnx_inlay.errors import InlayError
from onnx_inlay.forking import no_forking
from onnx_inlay.memory import release_free_pages

_P = ParamSpec("_P")
_T = TypeVar("_T")

_BOOTSTRAP = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from onnx_inlay.isolation import _serve; _serve()"
)
_GREETING = b"onnx-inlay child\n"
"""Whatever a child prints before this is no reply."""
# After a longer call, a new child costs little by comparison and gives its memory back.
_LONGEST_CALL_BEFORE_REUSE = 2.0
_TIME_TO_START = 0.5
_started_ahead: "deque[_Child]" = deque()
_NO_SPINNING = {"OPENBLAS_THREAD_TIMEOUT": "4"}
"""NumPy's idle threads would otherwise spin for as long as a small call takes."""
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class ChildError(InlayError):
    """A child process did not start, or a function in it raised, crashed or ran out of time."""

    def __init__(self, kind: Literal["start", "error", "crash", "timeout"], detail: str) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail = kind, detail

    def __str__(self) -> str:
        return self.detail

    @property
    def is_of_the_machine(self) -> bool:
        """Could the same call succeed with more time or memory?"""
        is_starved = re.search(r"Killed|Terminated|alloc|memory", self.detail, re.IGNORECASE)
        return self.kind in ("start", "timeout") or bool(is_starved)


class Workers:
    """Child processes, reused while they stay healthy. Threads may call at the same time."""

    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._idle: list[_Child] = []
        self._live: set[_Child] = set()
        self._lock = threading.Condition()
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
        return self._call(timeout, function, args, keep=True)

    def _call(
        self, timeout: float | None, function: Callable[..., _T], args: object, *, keep: bool
    ) -> _T:
        request = pickle.dumps((function, args, timeout))
        with self._child(reuse=True, keep=keep) as child:
            try:
                return cast(_T, child.call(request, timeout))
            except ChildError as error:
                # Native code may have spoiled a used process, so a crash must repeat in a new one.
                if error.kind != "crash" or child.calls == 1:
                    raise
        with self._child(reuse=False, keep=keep) as child:
            return cast(_T, child.call(request, timeout))

    def call_last(self, function: Callable[..., _T], *args: object) -> _T:
        """As `call`, in a process that then ends, with all that the function left in it."""
        return self._call(self._timeout, function, args, keep=False)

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
    def _child(self, *, reuse: bool, keep: bool) -> Iterator["_Child"]:
        with self._lock:
            if reuse and self._live:  # a busy child may be free sooner than a new one would be
                self._lock.wait_for(lambda: self._idle or not self._live, _TIME_TO_START)
            if self._closed:
                raise InterruptedError("the child processes were stopped")
            child = self._idle.pop() if reuse and self._idle else _new_child()
            self._live.add(child)
        try:
            yield child
        finally:
            if not (keep and child.reusable):
                child.end()
            with self._lock:
                if keep and child.reusable:
                    self._idle.append(child)
                else:
                    self._live.discard(child)
                self._lock.notify()


def call_in_child(function: Callable[..., _T], *args: object, timeout: float | None = None) -> _T:
    """Run one function in a process of its own."""
    with Workers(timeout) as workers:
        return workers.call(function, *args)


def start_ahead(module: str) -> None:
    """Start the next child now, so that it imports this module while its parent does the same."""
    with contextlib.suppress(ChildError):  # the first call says why
        _started_ahead.append(_Child(module))


def _new_child() -> "_Child":
    try:
        return _started_ahead.popleft()
    except IndexError:
        return _Child()


class _Child:
    def __init__(self, module: str = __name__) -> None:
        self._process = _start_python(module)
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        self._last_words: deque[bytes] = deque(maxlen=2)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        with contextlib.suppress(OSError):  # if it has died already, the first call says why
            self._requests.write(pickle.dumps(_search_path()))
            self._requests.flush()
        self._expired = self._greeted = False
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
            self._greeted = self._greeted or _GREETING in self._replies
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
        detail = f"crashed ({cause})" + (f" after: {words}" if words else "")
        return ChildError("crash" if self._greeted else "start", detail)


def _start_python(module: str) -> "subprocess.Popen[bytes]":
    if (python := _find_python()) is None:
        raise ChildError("start", "this program has no Python interpreter to start")
    try:
        with no_forking():  # a fork now would inherit the child's ends of the pipes
            return subprocess.Popen(
                [python, "-S", "-P", "-c", _BOOTSTRAP, module],  # -S skips start-up hooks
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**_NO_SPINNING, **os.environ, "ORT_DISABLE_TELEMETRY": "1"},
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
    except OSError as error:
        raise ChildError("start", f"{python} cannot be started: {error.strerror}") from None


def _find_python() -> Path | None:
    """This installation's own. `sys.executable` may be a program that only embeds Python."""
    if getattr(sys, "frozen", False):
        return None
    versioned = f"bin/python{sys.version_info.major}.{sys.version_info.minor}"
    names = versioned + getattr(sys, "abiflags", ""), "Scripts/python.exe", "python.exe"
    places = (
        Path(home, name) for home in (sys.exec_prefix, sys.base_exec_prefix) for name in names
    )
    return next((path for path in places if os.access(path, os.X_OK)), None)


def _search_path() -> list[str]:
    """Absolute, as a child may change folder. An import hook may be how we were found."""
    return [*map(os.path.abspath, sys.path), str(Path(__file__).parents[1])]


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
    replies.write(b"\n" + _GREETING)
    replies.flush()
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
    except ImportError as error:
        return False, ChildError("start", str(error))
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            return False, error
        return False, ChildError("error", " ".join(str(error).split()) or repr(error))
    finally:
        faulthandler.cancel_dump_traceback_later()
