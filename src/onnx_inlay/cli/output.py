"""Results go to standard output. Progress and errors go to standard error."""

import contextlib
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

from onnx_inlay.report.terminal import printable

HEARTBEAT_SECONDS = 15.0


def show(line: str) -> None:
    print(printable(line), flush=True)


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


class _Saying(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"log: {record.getMessage()}")


def show_log() -> None:
    logger = logging.getLogger("onnx_inlay")
    logger.addHandler(_Saying())
    logger.setLevel(logging.INFO)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """The step and the time so far: a bar on a terminal, and plain lines elsewhere."""
    if not sys.stderr.isatty():
        with contextlib.closing(_ProgressLog()) as log:
            yield log.update
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (
        TimeElapsedColumn(),
        BarColumn(20),
        MofNCompleteColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting")

        def update(step: str, done: int, total: int) -> None:
            bar.update(task, description=printable(step), completed=done, total=total)
            bar.tasks[0].finished_time = None  # the clock is for the whole command

        yield update


class _ProgressLog:
    """A long step repeats its line, so that a log shows that the command is alive."""

    def __init__(self) -> None:
        self._start = self._last_line = time.monotonic()
        self._step = "starting"
        self._closed = threading.Event()
        threading.Thread(target=self._repeat, daemon=True).start()

    def update(self, step: str, done: int, total: int) -> None:
        self._step = f"{step} {done}/{total}" if done and total > 1 else step
        if not done or total > 1:
            self._say(self._step)

    def close(self) -> None:
        self._closed.set()

    def _repeat(self) -> None:
        while not self._closed.wait(HEARTBEAT_SECONDS / 10):
            if time.monotonic() - self._last_line >= HEARTBEAT_SECONDS:
                self._say(f"still {self._step}")

    def _say(self, text: str) -> None:
        self._last_line = time.monotonic()
        minutes, seconds = divmod(int(self._last_line - self._start), 60)
        say(f"[{minutes}:{seconds:02}] {text}")


@contextlib.contextmanager
def native_output_aside() -> Iterator[None]:
    """The plugin prints past its logger. Keep that out of our results."""
    sys.stdout.flush()
    results = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(results, 1)
        os.close(results)
