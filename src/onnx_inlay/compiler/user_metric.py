"""The caller's own measure of an artifact's outputs."""

import inspect
import math
import runpy
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path

from onnx_inlay.errors import InputError
from onnx_inlay.ort.sessions import Feed

Metric = Callable[[Feed, Feed, Feed], float]
"""Given a feed, the float model's outputs and the artifact's. Higher is better."""


def read_metric(given: Metric | str | None) -> Metric | None:
    """A function, or the one that FILE.py:FUNCTION names."""
    if given is None or callable(given):
        return given
    file, _, name = str(given).rpartition(":")
    if not (name.isidentifier() and Path(file).is_file()):
        raise InputError(
            f"--metric is {given!r}. Give a file and a function, as in scores.py:top1."
        )
    try:
        found: Metric | None = runpy.run_path(file).get(name)
    except Exception as error:  # it is the caller's code
        raise InputError(f"the metric's file {file} fails with {error!r}. Correct it.") from error
    if not callable(found):
        raise InputError(f"{file} has no function {name}. Define {name}(feed, expected, actual).")
    return found


def metric_files(given: Metric | str | None) -> list[Path]:
    """List the file that holds the metric, if it has one."""
    if callable(given):
        return [Path(given.__code__.co_filename)] if inspect.isfunction(given) else []
    return [] if given is None else [Path(str(given).rpartition(":")[0])]


def worst_feed(
    metric: Metric, feeds: Sequence[Feed], expected: Sequence[Feed], actual: Sequence[Feed]
) -> float:
    """NaN counts as the lowest score that JSON can hold."""
    try:
        scores = [
            float(metric(*deepcopy(run))) for run in zip(feeds, expected, actual, strict=True)
        ]
    except Exception as error:  # it is the caller's code
        raise InputError(
            f"the metric fails with {error!r}. It is called with three dicts of arrays (the feed, "
            "the expected outputs and the actual ones), and must return a number."
        ) from error
    return min(-1e308 if math.isnan(each) else min(max(each, -1e308), 1e308) for each in scores)
