"""Where a value's interval meets what the target gets wrong. No sample has to get there."""

import math
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis.intervals import Interval
from onnx_inlay.compiler.analysis.magnitudes import Range
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.diagnose.piece_runner import Inputs
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import contracts
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.pieces import Piece
from onnx_inlay.feeds.roles import scalar
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.targets.protocol import Arithmetic, BadRegion

Intervals = Mapping[str, Interval]
_STEPS = 37
"""Values in a made-up feed. A prime, so that they fall differently in each row."""
_WIDEST = 1 << 16
"""Of the integers in a made-up feed, which later nodes may multiply."""
_SAME_LOGARITHM = 0.1


def in_bad_regions(
    reference: Reference, on_npu: Collection[int], intervals: Intervals, arithmetic: Arithmetic
) -> Iterator[tuple[Inputs, list[int]]]:
    """For each region that some nodes can reach: feeds that are in it, and those nodes."""
    graph = reference.graph
    for region in arithmetic.bad_regions:
        operands = {n: name for n in on_npu if (name := _operand(graph, n, region))}
        # A float with no bound was not sampled, as it lies inside a fusion.
        operands = {n: name for n, name in operands.items() if intervals[name].peak < math.inf}
        met = {
            name: intervals[name].within((region.low, region.high)) for name in operands.values()
        }
        forced = {
            name: _spread(graph, name, part) for name, part in met.items() if not part.is_empty
        }
        # Integers that the graph itself bounds are meant to reach their ends.
        likely = not region.on_floats and all(intervals[name].peak < _WIDEST for name in forced)
        if forced:
            inputs = Inputs(partial(_forcing, reference, forced), str(region), likely)
            yield inputs, [node for node, name in operands.items() if name in forced]


def last_labels(reference: Reference, name: str, interval: Interval) -> Inputs:
    """The model's feeds, had a ranking picked places from the upper half of its axis."""
    labels = _spread(reference.graph, name, Interval(interval.high // 2, interval.high))

    def feeds_for(piece: Piece) -> list[Feed]:
        values = reference.replacing([{name: labels}] * len(reference.feeds), piece.inputs.values())
        return [{alias: values[0][real] for alias, real in piece.inputs.items()}]

    return Inputs(feeds_for, f"places up to {interval.high:,.0f} in {name!r}")


def tests_of_infinities(graph: Graph, on_npu: Collection[int]) -> list[int]:
    """Nodes that look for minus infinity, or for the NaN that it makes, where it can arrive."""

    def makers(node: int) -> list[int]:
        return [] if contracts(graph, node) else graph.predecessors(node)

    def reads_infinity(node: int) -> bool:
        return any(scalar(graph.initializers.get(name)) == -math.inf for name in graph.reads[node])

    def is_test(node: int) -> bool:
        op_type = graph.nodes[node].op_type
        return op_type == "IsNaN" or (op_type == "Equal" and reads_infinity(node))

    tests = filter(is_test, sorted(on_npu))
    return [test for test in tests if any(map(reads_infinity, graph.reach(makers(test), makers)))]


def lost_floors(
    graph: Graph, on_npu: Collection[int], exact: Intervals, rounded: Intervals, dtype: str
) -> dict[int, float]:
    """Logarithms whose input has a floor, such as 1e-10, that the target's floats lack."""
    smallest, found = float(np.finfo(dtype).smallest_subnormal), {}
    for node in sorted(node for node in on_npu if graph.nodes[node].op_type == "Log"):
        floor, kept = (each[graph.reads[node][0]].low for each in (exact, rounded))
        if floor > 0 and abs(math.log(max(kept, smallest) / floor)) > _SAME_LOGARITHM:
            found[node] = floor
    return found


def overflows(
    graph: Graph,
    on_npu: Collection[int],
    intervals: Intervals,
    samples: Mapping[str, Range],
    arithmetic: Arithmetic,
) -> Iterator[tuple[list[int], str]]:
    """Nodes that a larger input takes past the target's floats, with no weights in between."""

    def readers(names: Collection[str]) -> list[int]:
        numbers = (name for name in names if graph.values[name].dtype != bool)
        pairs = ((node, name) for name in numbers for node in graph.consumers.get(name, ()))
        found = (node for node, name in pairs if name in graph.as_numbers(node))
        return [node for node in found if not (contracts(graph, node) or graph.is_qdq(node))]

    def onward(node: int) -> list[int]:
        op_type = graph.nodes[node].op_type
        is_bounding = op_type in ops.APPROXIMATED or "Normalization" in op_type
        return [] if is_bounding else readers(graph.writes[node])

    sources: dict[int, list[str]] = {}
    for name in graph.inputs:
        for node in graph.reach(readers([name]), onward).intersection(on_npu):
            sources.setdefault(node, []).append(name)
    room = {
        node: arithmetic.largest / samples[name].high
        for node in sorted(sources)
        if (name := graph.writes[node][0]) in samples and intervals[name].high > arithmetic.largest
    }
    if room:
        names = dict.fromkeys(repr(name) for node in room for name in sources[node])
        larger = (
            f"makes its values {max(min(room.values()), 1):.2g} times as large as the samples do"
        )
        holding = {near for node in room for near in (node, *graph.successors(node))}
        yield (
            sorted(holding.intersection(on_npu)),
            f"if {' or '.join(names)} {larger}, they overflow {arithmetic.name}",
        )


def _operand(graph: Graph, node: int, region: BadRegion) -> str | None:
    if graph.nodes[node].op_type != region.op_type:
        return None
    name = graph.nodes[node].input[region.slot]
    is_dequantised = name in graph.producer and graph.is_qdq(graph.producer[name])
    fits = graph.values[name].is_float == region.on_floats
    return name if fits and not (graph.is_constant(name) or is_dequantised) else None


def _spread(graph: Graph, name: str, interval: Interval) -> Any:
    """Values throughout an interval, from its end that is nearer to zero."""
    value, (near, far) = graph.values[name], sorted(interval, key=abs)
    far = far if value.is_float else min(max(far, near - _WIDEST), near + _WIDEST)
    steps = np.geomspace(1, abs(far - near) + 1, min(_STEPS, value.elements + 1)) - 1
    return np.resize(near + np.sign(far - near) * steps[1:], value.dims).astype(value.dtype)


def _forcing(reference: Reference, forced: Feed, piece: Piece) -> list[Feed]:
    changed = {alias: forced[name] for alias, name in piece.inputs.items() if name in forced}
    return [reference.feeds_for(piece)[-1] | changed]
