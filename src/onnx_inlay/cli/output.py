"""Results go to standard output. Progress and errors go to standard error."""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterator

from onnx_inlay.report.terminal import printable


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
