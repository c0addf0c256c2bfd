"""Compare a padded graph with its source on the CPU, at as many sizes as is cheap."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis.size_expressions import Point
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.padding.guards import is_from_a_guard
from onnx_inlay.feeds.interface import Sizes
from onnx_inlay.feeds.variants import resized
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.ort.sessions import Feed, open_on_cpu, run_feeds

_BUDGET = 10**10
"""Multiply-adds, for each of the two models. One core does that many in about half a second."""
_PER_ELEMENT, _PER_NODE = 16, 100_000
"""The multiply-adds that take as long as writing one element, and as starting one node."""
_TOLERANCE = 0.01
"""Of an output's norm. Sums in another order differ by far less, and one wrong position by more."""


def affordable_runs(padded: Graph) -> int:
    elements = sum(padded.values[name].elements for name in padded.producer)
    work = total_macs(padded, padded.live) + _PER_ELEMENT * elements + _PER_NODE * len(padded.nodes)
    return _BUDGET // max(work, 1)


def first_difference(
    source: Skeleton, padded: Skeleton, sample: Feed, sizes: Sizes, points: Sequence[Point]
) -> Point | None:
    """Return the first point at which the source answers, and the padded graph does otherwise."""
    sessions = open_on_cpu(source), open_on_cpu(padded)
    for point in points:
        feed = resized(sample, sizes.at(point))
        expected, actual = (_outcome(session, feed) for session in sessions)
        if isinstance(expected, Exception):
            continue
        if isinstance(actual, Exception):
            if not is_from_a_guard(actual):
                return point
        elif not all(_is_close(expected[name], actual[name]) for name in expected):
            return point
    return None


def _outcome(session: Any, feed: Feed) -> Feed | Exception:
    try:
        return run_feeds(session, [feed])[0]
    except Exception as error:
        return error


def _is_close(expected: Any, actual: Any) -> bool:
    if not isinstance(expected, np.ndarray) or expected.dtype.kind == "O":
        return True
    if expected.shape != actual.shape:
        return False
    finite = np.isfinite(expected)
    wanted, got = (array[finite].astype(np.float64) for array in (expected, actual))
    return bool(np.linalg.norm(got - wanted) <= _TOLERANCE * np.linalg.norm(wanted))
