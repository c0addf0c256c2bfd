"""Values that a kernel can meet and the samples lack, with the groups that they concern."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from onnx_inlay.compiler.analysis.facts import Facts
from onnx_inlay.compiler.analysis.intervals import Interval
from onnx_inlay.compiler.analysis.magnitudes import HEADROOM
from onnx_inlay.compiler.analysis.sensitivity import reached_directly
from onnx_inlay.compiler.compare import ties
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.diagnose import witnesses
from onnx_inlay.compiler.diagnose.piece_runner import Inputs, Parts
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import contracts, total_macs
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.patterns import by_kernel
from onnx_inlay.compiler.ir.pieces import Piece
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.targets.protocol import BadRegion

_SCALING = ops.SCALES_WITH_FIRST | ops.SCALES_WITH_ALL | ops.MOVES_DATA | {"Mul"}


class EdgeCase(NamedTuple):
    inputs: Inputs
    groups: Parts
    is_routine: bool = False
    """No analysis points to it."""


def edge_cases(facts: Facts, reference: Reference, groups: Parts, cpu: Cpu) -> list[EdgeCase]:
    """Give those that the ranges admit first."""
    found = (
        *_of_witnesses(facts, reference, groups, cpu),
        *_in_bad_regions(facts, reference, groups),
        _with_larger_floats(facts, reference, groups),
    )
    return sorted((c for c in found if c.groups), key=lambda case: not case.inputs.admitted)


def _of_witnesses(
    facts: Facts, reference: Reference, groups: Parts, cpu: Cpu
) -> Iterator[EdgeCase]:
    graph = facts.graph
    for witness in witnesses.for_the_kernels(facts, reference):
        reached = reached_directly(graph, witness.changes)
        readers = {node for name in reached for node in graph.consumers.get(name, ())}
        readers = {node for node in readers if not contracts(graph, node)}
        if not any(_can_go_wrong(graph, node) for node in readers):
            continue
        own = Reference(graph, [reference.feeds[-1] | witness.changes], cpu, eager=False)
        with contextlib.suppress(ChildError):  # the model does not take such a feed
            own.values([name for node in readers for name in graph.writes[node]])
            concerned = [group for group in groups if not readers.isdisjoint(group)]
            yield EdgeCase(Inputs(own.feeds_for, witness.condition, witness.admitted), concerned)


def _can_go_wrong(graph: Graph, node: int) -> bool:
    """Does it do more than move the values, or compare them as integers?"""
    op_type = graph.nodes[node].op_type
    if op_type in ops.INDEXES or ties.decides(graph, node):
        return True
    return op_type not in ops.MOVES_DATA and op_type not in ops.COMPARISONS


def _in_bad_regions(facts: Facts, reference: Reference, groups: Parts) -> Iterator[EdgeCase]:
    """Force each operand into the region where its kernel can be wrong, if its range gets there."""
    graph, group_of = facts.graph, {node: group for group in groups for node in group}
    for region in facts.arithmetic.bad_regions:
        operands = {n: name for n in group_of if (name := _operand(graph, n, region))}
        # A float with no samples lies inside a fusion.
        operands = {n: x for n, x in operands.items() if not region.on_floats or x in facts.sampled}
        for admitted, known in ((True, facts), (False, facts.without_ranges)):
            met = {
                x: known.intervals[x].within((region.low, region.high)) for x in operands.values()
            }
            forced = {
                name: witnesses.spread(graph, name, part)
                for name, part in met.items()
                if not part.is_empty
            }
            inputs = Inputs(partial(_forcing, reference, forced), str(region), admitted)
            yield EdgeCase(inputs, [group_of[n] for n, x in operands.items() if x in forced])
            operands = {node: name for node, name in operands.items() if name not in forced}


def _operand(graph: Graph, node: int, region: BadRegion) -> str | None:
    if graph.nodes[node].op_type != region.op_type:
        return None
    name = graph.nodes[node].input[region.slot]
    is_dequantised = name in graph.producer and graph.is_qdq(graph.producer[name])
    fits = graph.values[name].is_float == region.on_floats
    return name if fits and not (graph.is_constant(name) or is_dequantised) else None


def _forcing(reference: Reference, forced: Feed, piece: Piece) -> list[Feed]:
    changed = {alias: forced[name] for alias, name in piece.inputs.items() if name in forced}
    return [reference.feeds_for(piece)[-1] | changed]


def _with_larger_floats(facts: Facts, reference: Reference, groups: Parts) -> EdgeCase:
    """A sum or a product only scales with its input, but a table or a fit may end."""
    graph = facts.graph
    light = [
        group
        for group in groups
        if total_macs(graph, group)
        and not any(contracts(graph, node) for node in group)
        and not all(graph.nodes[node].op_type in _SCALING for node in group)
        and any(graph.values[name].is_float for name in graph.boundary(group)[0])
    ]
    feeds_for = partial(_larger, facts.without_ranges, reference)
    inputs = Inputs(feeds_for, f"activations {HEADROOM} times as large", facts.margin >= HEADROOM)
    return EdgeCase(inputs, [kind[0] for kind in by_kernel(graph, light)], is_routine=True)


def _larger(facts: Facts, reference: Reference, piece: Piece) -> list[Feed]:
    feed = dict(reference.feeds_for(piece)[-1])
    for alias, name in piece.inputs.items():
        if (array := feed[alias]).dtype.kind == "f":
            low, high = facts.intervals.get(name, Interval())
            with np.errstate(over="ignore"):
                ends = np.minimum(array, np.float64(low)), np.maximum(array, np.float64(high))
                feed[alias] = np.asarray(np.clip(array * HEADROOM, *ends), array.dtype)
    return [feed]
