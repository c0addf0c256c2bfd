"""Where a value's range meets what the target's floats lack. This takes no run."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from onnx_inlay.compiler.analysis.facts import Facts
from onnx_inlay.compiler.analysis.sensitivity import Use, own_use
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import contracts
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.feeds.roles import scalar

ALL_MASKED = "a row can be all masked, and its guard finds no infinity or NaN on the NPU"
_SAME_LOGARITHM = 0.1
_FINE_ERROR = 2.0**-6
"""Of an angle or of a number to be rounded. A sine that is this far off keeps 36 dB."""
_NEGLIGIBLE = 2.0**-10
"""Of a quotient's usual size. It does no harm that a divisor saturates where this is left."""


class Hazard(NamedTuple):
    node: int
    """Where it shows."""
    nodes: list[int]
    """All that must have wider floats for it to go."""
    why: str


def hazards(facts: Facts, on_npu: Collection[int]) -> Iterator[Hazard]:
    """Give each of the target's nodes that some later feed would make wrong."""
    graph = facts.graph

    def can_be_tiny(name: str) -> bool:
        return 0 <= facts.intervals[name].low < facts.arithmetic.smallest_normal

    for node in sorted(on_npu):
        if why := _lost_infinity(graph, node):
            ends = [node, *graph.successors(node)]
            yield Hazard(node, _through_floats(graph, on_npu, ends, bool), why)
        elif why := _lost_floor(facts, node):
            yield Hazard(node, _through_floats(graph, on_npu, [node], can_be_tiny), why)
        elif why := _lost_digits(facts, node):
            nodes = _through_floats(graph, on_npu, [node], facts.unfitted.__contains__)
            yield Hazard(node, nodes, why)


def _lost_infinity(graph: Graph, test: int) -> str | None:
    """A test for minus infinity, or for the NaN that it makes, finds none where floats saturate."""

    def makers(node: int) -> list[int]:
        return [] if contracts(graph, node) else graph.predecessors(node)

    def reads_infinity(node: int) -> bool:
        return any(scalar(graph.initializers.get(name)) == -math.inf for name in graph.reads[node])

    op_type = graph.nodes[test].op_type
    is_test = op_type == "IsNaN" or (op_type == "Equal" and reads_infinity(test))
    if is_test and any(map(reads_infinity, graph.reach(makers(test), makers))):
        return ALL_MASKED
    return None


def _lost_floor(facts: Facts, node: int) -> str | None:
    graph, arithmetic = facts.graph, facts.arithmetic
    if graph.nodes[node].op_type != "Log":
        return None
    name = graph.reads[node][0]
    floor = facts.intervals[name].low
    smallest = float(np.finfo(arithmetic.dtype).smallest_subnormal)
    kept = max(facts.rounded_intervals[name].low, smallest)
    if floor <= 0 or abs(math.log(kept / floor)) <= _SAME_LOGARITHM:
        return None
    return f"the input of its Log falls to its floor of {floor:.3g}, which {arithmetic.name} lacks"


def _lost_digits(facts: Facts, node: int) -> str | None:
    """An angle, a divisor or a whole number grows past what the floats hold of it."""
    graph, arithmetic, proto = facts.graph, facts.arithmetic, facts.graph.nodes[node]
    if facts.unfitted.isdisjoint(graph.reads[node]):
        return None
    floats = (name for name in (*proto.input, *graph.writes[node]) if name)
    sizes = {
        name: facts.intervals[name].peak if name in facts.unfitted else 0
        for name in floats
        if graph.values[name].is_float
    }
    lacks = f"which {arithmetic.name} lacks"
    for slot, name in enumerate(proto.input):
        size, use = sizes.get(name, 0), own_use(graph, node, slot)
        if Use.ANGLE in use and size * arithmetic.rounding > _FINE_ERROR:
            return f"its angle can be so large that it needs digits {lacks}"
        if Use.DIVISOR in use and size > arithmetic.largest and _quotient_counts(facts, node, name):
            return f"its divisor can take values past {arithmetic.largest:,.0f}, {lacks}"
    if _needs_whole_numbers(facts, node, sizes):
        return f"it can meet whole numbers past {2 / arithmetic.rounding:,.0f}, {lacks}"
    return None


def _quotient_counts(facts: Facts, node: int, divisor: str) -> bool:
    """Is the quotient more than next to nothing, by the time that the divisor saturates?"""
    dividend, largest = facts.graph.nodes[node].input[0], facts.arithmetic.largest
    grows_too = dividend != divisor and dividend in facts.unfitted
    if grows_too and largest < facts.intervals[dividend].peak < math.inf:
        return True
    return divisor in facts.sampled and facts.sampled[divisor].peak > _NEGLIGIBLE * largest


def _needs_whole_numbers(facts: Facts, node: int, sizes: dict[str, float]) -> bool:
    graph, op_type = facts.graph, facts.graph.nodes[node].op_type
    exact, result = 2 / facts.arithmetic.rounding, graph.writes[node][0]
    operands = [sizes.get(name, 0) for name in graph.nodes[node].input]
    if result in graph.outputs and result in facts.whole and sizes.get(result, 0) > exact:
        return True
    if op_type in ops.COMPARISONS or op_type in ("Add", "Sub"):
        is_of_counts = facts.whole.issuperset(graph.reads[node])
        return is_of_counts and min(operands) > exact
    rounds = op_type in ops.ROUNDINGS or (
        op_type == "Cast" and graph.values[result].dtype.kind in "iu"
    )
    if not rounds or op_type == "Sign" or operands[0] * facts.arithmetic.rounding <= _FINE_ERROR:
        return False
    prelude = _through_floats(graph, graph.live, [node], facts.unfitted.__contains__)
    values = (name for each in prelude for name in graph.reads[each] if name in facts.unfitted)
    return any(facts.intervals[name].peak > exact for name in values)


def _through_floats(
    graph: Graph, on_npu: Collection[int], ends: Collection[int], matters: Callable[[str], bool]
) -> list[int]:
    """Give these nodes, and the light ones that lead to them through floats that matter."""
    members = set(on_npu)

    def makers(node: int) -> list[int]:
        names = filter(matters, graph.reads[node])
        floats = (n for n in names if graph.values[n].is_float or graph.values[n].dtype == bool)
        found = (graph.producer.get(name, -1) for name in floats)
        return [maker for maker in found if maker in members and not contracts(graph, maker)]

    return sorted(graph.reach(members.intersection(ends), makers))
