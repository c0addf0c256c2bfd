"""Find the values that come near either end of the target's floats."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.patterns import kind_of
from onnx_inlay.feeds.roles import scalar
from onnx_inlay.targets.protocol import Arithmetic

HEADROOM = 4
"""A value within this factor of a limit on the given feeds will pass it on another."""
_HEADROOM_OF_SQUARES = 64
"""That factor squared, and as much again for the sum that follows."""


class Range(NamedTuple):
    """Of a value's finite elements, over all feeds."""

    low: float
    high: float
    quietest_row: float
    """The smallest peak of any row that is not all zeros."""

    @property
    def peak(self) -> float:
        return max(self.high, -self.low)


def range_of(array: Any) -> Range:
    finite = np.atleast_1d(np.where(np.isfinite(array), array, 0))
    rows = abs(finite).max(axis=-1, initial=0)
    quietest = float(np.min(rows[rows > 0], initial=np.inf))
    return Range(float(finite.min(initial=0)), float(finite.max(initial=0)), quietest)


def widest(ranges: Sequence[Range]) -> Range:
    lows, highs, quietest_rows = zip(*ranges, strict=True)
    return Range(min(lows), max(highs), min(quietest_rows))


def too_large(found: Range, arithmetic: Arithmetic) -> bool:
    return found.peak > arithmetic.largest / HEADROOM


def is_mask(found: Range, arithmetic: Arithmetic) -> bool:
    """Are its only large values negative, as those that stand for minus infinity are?"""
    return found.high < arithmetic.largest / HEADROOM < -found.low


def too_small(found: Range, arithmetic: Arithmetic) -> bool:
    return 0 < found.peak < arithmetic.smallest_normal * HEADROOM


def strains(
    graph: Graph, nodes: Iterable[int], ranges: Mapping[str, Range], arithmetic: Arithmetic
) -> dict[int, str]:
    """Where one layer's squares strain the floats, another's will on other inputs."""
    whys = {node: _strain(graph, node, ranges, arithmetic) for node in sorted(nodes)}
    squares = {node: kind_of(graph, node) for node in whys if power_of_squares(graph, node)}
    strained = {kind for node, kind in squares.items() if whys[node]}
    for node in (node for node, kind in squares.items() if kind in strained and not whys[node]):
        whys[node] = f"the same squares strain {arithmetic.name} elsewhere in the model"
    return {node: why for node, why in whys.items() if why}


def _strain(
    graph: Graph, node: int, ranges: Mapping[str, Range], arithmetic: Arithmetic
) -> str | None:
    """How what this node writes strains the target's floats, if it does."""
    name = graph.writes[node][0]
    readers = {graph.nodes[reader].op_type for reader in graph.consumers.get(name, ())}
    if name not in ranges or (readers and readers <= ops.SATURATING):
        return None
    found = ranges[name]
    large, small = too_large(found, arithmetic), too_small(found, arithmetic)
    if power := power_of_squares(graph, node):
        large |= found.peak**power > arithmetic.largest / _HEADROOM_OF_SQUARES
        small |= found.quietest_row**power < arithmetic.smallest_normal * _HEADROOM_OF_SQUARES / 4
    if large:
        return f"its values come near the largest that {arithmetic.name} holds, or pass it"
    return f"its values come near the smallest that {arithmetic.name} holds" if small else None


def power_of_squares(graph: Graph, node: int) -> int:
    """The power of this node's result that is a square of its input, or zero."""
    op_type, inputs = graph.nodes[node].op_type, graph.nodes[node].input
    if op_type == "Pow":
        return int(scalar(graph.initializers.get(inputs[1])) == 2)
    if op_type == "Mul":
        return int(inputs[0] == inputs[1])
    return {"ReduceSumSquare": 1, "ReduceL2": 2}.get(op_type, 0)
