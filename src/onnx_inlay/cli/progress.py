"""Show what a long command is doing, and how long it has to go."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

from onnx_inlay.cli.output import say
from onnx_inlay.report.terminal import printable

HEARTBEAT_SECONDS = 15.0
_FORECASTS = "onnx_inlay.compiler.forecast"


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """Give a callback that draws one bar on a terminal, and writes plain lines elsewhere."""
    shown = _bar if sys.stderr.isatty() else _log
    logger, clock = logging.getLogger(_FORECASTS), _Clock()
    logger.addHandler(clock)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with shown(clock) as update:
            yield update
    finally:
        logger.removeHandler(clock)
        logger.setLevel(logging.NOTSET)
        logger.propagate = True


class _Clock(logging.Handler):
    """It hears the compiler's forecast, and watches each step's pace."""

    def __init__(self) -> None:
        super().__init__()
        self._start = self._step_start = self._forecast_end = self._step_end = time.monotonic()
        self.step, self.done, self.total = "starting", 0, 1

    def emit(self, record: logging.LogRecord) -> None:
        self._forecast_end = time.monotonic() + getattr(record, "seconds", 0)
        say(record.getMessage())

    def update(self, step: str, done: int, total: int) -> None:
        now = time.monotonic()
        if step != self.step or done < self.done:
            self._step_start = now
        self.step, self.done, self.total = step, done, total
        self._step_end = now + (now - self._step_start) * (total - done) / done if done else now

    @property
    def elapsed(self) -> str:
        return _minutes(time.monotonic() - self._start)

    @property
    def state(self) -> str:
        counts = f" {self.done}/{self.total}" if self.total > 1 else ""
        seconds = max(self._forecast_end, self._step_end) - time.monotonic()
        left = f", about {_minutes(seconds)} left" if seconds >= 1 else ""
        return f"{self.step}{counts}{left}"


@contextlib.contextmanager
def _bar(clock: _Clock) -> Iterator[Callable[[str, int, int], None]]:
    from rich.console import Console, RenderableType
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def row() -> RenderableType:
        grid = Table.grid(padding=(0, 1))
        bar = ProgressBar(clock.total, clock.done, width=20, pulse=clock.total == 1)
        grid.add_row(clock.elapsed, bar, Text(printable(clock.state), no_wrap=True))
        return grid

    with Live(console=Console(stderr=True), transient=True, get_renderable=row):
        yield clock.update


@contextlib.contextmanager
def _log(clock: _Clock) -> Iterator[Callable[[str, int, int], None]]:
    """A long step repeats its line, so that a log shows that the command is alive."""
    closed, last_line = threading.Event(), time.monotonic()

    def write(prefix: str = "") -> None:
        nonlocal last_line
        last_line = time.monotonic()
        say(f"[{clock.elapsed}] {prefix}{clock.state}")

    def update(step: str, done: int, total: int) -> None:
        is_new = step != clock.step
        clock.update(step, done, total)
        if is_new or 1 < total == done:
            write()

    def repeat() -> None:
        while not closed.wait(HEARTBEAT_SECONDS / 10):
            if time.monotonic() - last_line >= HEARTBEAT_SECONDS:
                write("still ")

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield update
    finally:
        closed.set()


def _minutes(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}:{rest:02}"
