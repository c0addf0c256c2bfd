"""How close one result is to another, in decibels of signal over noise."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.ir.graph import QUANTISE, Graph
from onnx_inlay.feeds.seeded import scalar
from onnx_inlay.ort.sessions import Feed

EXACT = 200.0
"""Stands for no error at all. JSON has no infinity."""
BROKEN = -EXACT
"""NaN or infinity where the CPU has a number or the reverse, or another shape."""
_BEST_WITH_A_WRONG_INTEGER = 30.0
_LARGEST_FP16 = 65504
_QUANTISED_OPS = ("QuantizeLinear", "DequantizeLinear", "QLinear", "Integer")


class Standard(NamedTuple):
    """A result is right at `enough`, wrong below `floor`, and between them if it is as noisy as
    rounding alone would make it, give or take `margin`."""

    enough: float
    floor: float
    margin: float = 0

    def bar(self, rounding_alone: float) -> float:
        if rounding_alone == BROKEN:  # noise that overflows or changes a shape excuses nothing
            return self.enough
        return max(self.floor, min(self.enough, rounding_alone - self.margin))


def scores(
    graph: Graph, expected: Sequence[Feed], actual: Sequence[Feed], names: Iterable[str]
) -> dict[str, float]:
    """Each value's worst score over the feeds."""
    pairs = list(zip(expected, actual, strict=True))
    return {name: min(_score(graph, name, a[name], b[name]) for a, b in pairs) for name in names}


def is_quantised(graph: Graph, name: str) -> bool:
    near = [graph.producer[name], *graph.consumers.get(name, ())] if name in graph.producer else []
    return any(part in graph.nodes[node].op_type for node in near for part in _QUANTISED_OPS)


def exceeds_fp16(feeds: Sequence[Feed], names: Iterable[str]) -> bool:
    arrays = (feed[name] for name in names for feed in feeds)
    return any(a.dtype.kind == "f" and bool((abs(a) > _LARGEST_FP16).any()) for a in arrays)


def show(score: float) -> str:
    return "NaN, a wrong infinity or a wrong shape" if score == BROKEN else f"{score:.1f} dB"


def _score(graph: Graph, name: str, expected: Any, actual: Any) -> float:
    if isinstance(expected, Mapping) and isinstance(actual, Mapping):
        expected, actual = ([np.asarray(m[k]) for k in sorted(m)] for m in (expected, actual))
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        parts = (_score(graph, name, a, b) for a, b in zip(expected, actual, strict=True))
        return min(parts, default=EXACT)
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        return EXACT if expected is None and actual is None else BROKEN
    if expected.shape != actual.shape:
        return BROKEN
    if expected.dtype.kind == "f":
        finite, infinite = np.isfinite(expected), np.isinf(expected)
        # An NPU may saturate where the CPU is infinite. Where the CPU gives NaN, anything goes.
        if not (actual[infinite] * np.sign(expected[infinite]) >= _LARGEST_FP16).all():
            return BROKEN
        signal = expected[finite].astype(np.float64)
        with np.errstate(all="ignore"):
            return _decibels(signal, actual[finite] - signal)
    if expected.dtype.kind in "iu" and is_quantised(graph, name):
        steps = abs(actual.astype(np.float64) - expected)
        # Either side of a tie is a fair way to round.
        return _decibels(expected - _zero_point(graph, name, expected), np.maximum(steps - 1, 0))
    if not (wrong := np.count_nonzero(expected != actual)):
        return EXACT
    score = 10 * math.log10(expected.size / wrong)
    if expected.dtype.kind in "iu":  # rounded numbers are often off, but only by a little
        signal = expected.astype(np.float64)
        score = max(score, _decibels(signal, actual - signal))
    return min(score, _BEST_WITH_A_WRONG_INTEGER)


def _zero_point(graph: Graph, name: str, values: Any) -> float:
    node = graph.nodes[graph.producer[name]]
    has_one = node.op_type == QUANTISE and len(node.input) == 3
    if has_one and (zero := scalar(graph.initializers.get(node.input[2]))) is not None:
        return float(zero)
    return float(values.mean()) if values.size and values.dtype.kind == "u" else 0.0


def _decibels(signal: Any, error: Any) -> float:
    noise = float(np.square(error).sum())
    if not math.isfinite(noise):
        return BROKEN
    power = float(np.square(signal).sum()) or signal.size  # all zeros: judge on a scale of one
    return max(min(10 * math.log10(power / noise), EXACT), BROKEN + 1) if noise else EXACT
