"""Inputs that the model admits and the feeds may not reach, for the groups that they concern."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.analysis.magnitudes import HEADROOM
from onnx_inlay.compiler.compare import ties
from onnx_inlay.compiler.compare.judge import Verdict
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.diagnose import hazards
from onnx_inlay.compiler.diagnose.hazards import Intervals
from onnx_inlay.compiler.diagnose.piece_runner import Inputs, Parts, PieceError
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import contracts, total_macs
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.patterns import by_kind
from onnx_inlay.compiler.ir.pieces import Piece, giving
from onnx_inlay.feeds.roles import Roles, scalar
from onnx_inlay.formats import schema
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.targets.protocol import Arithmetic

_FAR = (3001, 30011)
"""Odd numbers that fp16 lacks, at which its steps are 2 and 16."""
_LOUDER = HEADROOM


class EdgeCase(NamedTuple):
    inputs: Inputs
    groups: Parts
    exact: bool = False
    """Is it a fault if rounding ruins a decision or a periodic function here?"""

    def is_failure(self, graph: Graph, group: Sequence[int], result: Verdict | PieceError) -> bool:
        if isinstance(result, PieceError):
            return result.step != "offering"
        fragile = (ties.decides(graph, n) or graph.nodes[n].op_type in ops.PERIODIC for n in group)
        return result.outcome == "wrong" or (self.exact and result.is_ruined and any(fragile))


def edge_cases(
    reference: Reference, groups: Parts, intervals: Intervals, arithmetic: Arithmetic, cpu: Cpu
) -> list[EdgeCase]:
    found = (
        *_indices(reference, groups, cpu),
        *_last_labels(reference, groups, intervals, arithmetic),
        *_bad_regions(reference, groups, intervals, arithmetic),
        *_large_integers(reference, groups, intervals, arithmetic, cpu),
        *_larger_activations(reference, groups),
    )
    return sorted((case for case in found if case.groups), key=lambda case: not case.inputs.likely)


def _indices(reference: Reference, groups: Parts, cpu: Cpu) -> Iterator[EdgeCase]:
    """An input's pattern is kept, so that no index repeats. It is shifted to either end."""
    graph, feed = reference.graph, reference.feeds[0]
    for name in (name for name, value in feed.items() if _is_integer(value) and value.size):
        reached, indexing = _as_indices(graph, name)
        extents = [_extent(graph, node) for node in indexing]
        fitting = [
            size for size in extents if size.size == 1 or size.shape == feed[name].shape[-1:]
        ]
        concerned = [group for group in groups if not (reached | indexing).isdisjoint(group)]
        if not (fitting and concerned):
            continue
        extent = min(fitting, key=np.min)
        within = feed[name] % np.maximum(extent, 1)
        top = within.reshape(-1, extent.size).max(axis=0).reshape(extent.shape)
        ends = (np.asarray(within - top + last, feed[name].dtype) for last in (extent - 1, -1))
        feeds = [feed | {name: indices.reshape(feed[name].shape)} for indices in ends]
        results = [value for node in indexing for value in graph.writes[node]]
        if inputs := _inputs(graph, feeds, results, cpu):
            yield EdgeCase(Inputs(inputs, f"negative and last indices in {name!r}"), concerned)


def _as_indices(graph: Graph, name: str) -> tuple[set[int], set[int]]:
    """The nodes that work on an input as integers, and those that then index with it."""

    def on_integers(values: Iterable[str]) -> list[int]:
        readers = ((n, v) for v in values for n in graph.consumers.get(v, ()))
        using = (node for node, value in readers if value in graph.as_numbers(node))
        return [node for node in using if not graph.values[graph.writes[node][0]].is_float]

    reached = graph.reach(on_integers([name]), lambda node: on_integers(graph.writes[node]))
    derived = {name, *(value for node in reached for value in graph.writes[node])}
    readers = {node for value in derived for node in graph.consumers.get(value, ())}
    indexers = (node for node in readers if graph.nodes[node].op_type in ops.INDEXES)
    indexing = {node for node in indexers if graph.nodes[node].input[1] in derived}
    return reached, {node for node in indexing if graph.values[graph.reads[node][0]].fixed}


def _extent(graph: Graph, node: int) -> Any:
    """The size of the axis that each index is into."""
    proto = graph.nodes[node]
    data, indices = (graph.values[name].dims for name in proto.input[:2])
    settings = {attribute.name: attribute.i for attribute in proto.attribute}
    if proto.op_type.endswith("ND"):
        return np.array(data[settings.get("batch_dims", 0) :][: indices[-1]])
    return np.array(data[settings.get("axis", 0)])


def _large_integers(
    reference: Reference, groups: Parts, intervals: Intervals, arithmetic: Arithmetic, cpu: Cpu
) -> Iterator[EdgeCase]:
    graph, feed = reference.graph, reference.feeds[0]
    roles = Roles(graph.model.graph)
    for name in (name for name, value in feed.items() if is_a_count(roles, name, value)):
        if not (concerned := _computing_with(graph, name, groups)):
            continue
        trials: list[tuple[Sequence[int], str, bool]] = [(_FAR, "in the thousands", True)]
        if np.iinfo(feed[name].dtype).max > arithmetic.largest_integer:
            most = int(arithmetic.largest_integer // _growth(graph, name, intervals))
            trials.append(([most + 2], f"past {most:,}", False))
        for offsets, where, likely in trials:
            feeds = [feed | {name: np.asarray(feed[name] + offset)} for offset in offsets]
            if not (inputs := _inputs(graph, feeds, graph.outputs, cpu)):
                break
            yield EdgeCase(Inputs(inputs, f"{name!r} {where}", likely), concerned, exact=likely)


def _growth(graph: Graph, name: str, intervals: Intervals) -> float:
    """The most that constants multiply an input by while it stays an integer."""
    growth = {name: 1.0}
    for node in sorted(_arithmetic_on(graph, name)):
        reads, result = graph.reads[node], graph.writes[node][0]
        multiplies = graph.nodes[node].op_type == "Mul"
        factors = (intervals[n].peak for n in reads if multiplies and n in graph.initializers)
        if not graph.values[result].is_float:
            growth[result] = max(growth.get(n, 0) for n in reads) * max(factors, default=1)
    return max(growth.values())


def _is_integer(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "i" and value.itemsize >= 4


def is_a_count(roles: Roles, name: str, value: Any) -> bool:
    """An integer input that is neither a mask nor bytes."""
    if not _is_integer(value):
        return False
    if not np.isin(value, (0, 1)).all() or roles.is_position(name):
        return True
    return value.size <= 2 and not roles.is_mask(name, is_float=False)


def _last_labels(
    reference: Reference, groups: Parts, intervals: Intervals, arithmetic: Arithmetic
) -> Iterator[EdgeCase]:
    """An ArgMax over a long axis gives integers that the target's floats lack."""
    graph = reference.graph
    rankings = (node for node in graph.live if graph.nodes[node].op_type in ops.RANKINGS)
    for name in (graph.nodes[node].output[-1] for node in rankings):
        if graph.values[name].fixed and intervals[name].high > 2 / arithmetic.rounding:
            inputs = hazards.last_labels(reference, name, intervals[name])
            yield EdgeCase(inputs, _computing_with(graph, name, groups), exact=True)


def _bad_regions(
    reference: Reference, groups: Parts, intervals: Intervals, arithmetic: Arithmetic
) -> Iterator[EdgeCase]:
    group_of = {node: group for group in groups for node in group}
    for inputs, nodes in hazards.in_bad_regions(reference, group_of, intervals, arithmetic):
        yield EdgeCase(inputs, [group_of[node] for node in nodes])


def _computing_with(graph: Graph, name: str, groups: Parts) -> Parts:
    """The groups that work on these integers, if any does more than move them."""
    reached = _arithmetic_on(graph, name)
    ruinable = (
        graph.nodes[n].op_type not in ops.MOVES_DATA or ties.decides(graph, n) for n in reached
    )
    return [group for group in groups if not reached.isdisjoint(group)] if any(ruinable) else []


def _arithmetic_on(graph: Graph, name: str) -> set[int]:
    """The nodes that compute with an input's numbers, until they are indices or bounded again."""

    def readers(value: str) -> list[int]:
        return [
            node
            for node in graph.consumers.get(value, ())
            if value in graph.as_numbers(node)
            and not contracts(graph, node)
            and (graph.nodes[node].op_type not in ops.COMPARISONS or ties.decides(graph, node))
        ]

    def onward(node: int) -> list[int]:
        op_type = graph.nodes[node].op_type
        if op_type in ops.APPROXIMATED or op_type in ops.COMPARISONS or "Normalization" in op_type:
            return []
        return [reader for value in graph.writes[node] for reader in readers(value)]

    return graph.reach(readers(name), onward)


def _inputs(
    graph: Graph, feeds: Sequence[Feed], results: Iterable[str], cpu: Cpu
) -> Callable[[Piece], list[Feed]] | None:
    """A source of pieces' inputs, for those of the feeds on which the CPU can give `results`."""
    model, admitted = giving(graph, schema.parse(graph.skeleton().model), results), []
    for feed in feeds:
        with contextlib.suppress(ChildError):
            cpu.run(model, [feed])
            admitted.append(feed)
    return Reference(graph, admitted, cpu, eager=False).feeds_for if admitted else None


def _larger_activations(reference: Reference, groups: Parts) -> Iterator[EdgeCase]:
    graph = reference.graph
    light = [
        group
        for group in groups
        if total_macs(graph, group)
        and not any(contracts(graph, node) for node in group)
        and any(graph.values[name].is_float for name in graph.boundary(group)[0])
    ]
    inputs = Inputs(partial(_louder, reference), f"activations {_LOUDER} times as large", False)
    yield EdgeCase(inputs, [kind[0] for kind in by_kind(graph, light)])


def _louder(reference: Reference, piece: Piece) -> list[Feed]:
    feed = dict(reference.feeds_for(piece)[-1])
    for alias, name in piece.inputs.items():
        if feed[alias].dtype.kind == "f":
            with np.errstate(over="ignore"):
                feed[alias] = _bounded(reference.graph, name, feed[alias] * _LOUDER)
    return [feed]


def _bounded(graph: Graph, name: str, values: Any) -> Any:
    """No input takes the result of a Min or a Max past its constant."""
    maker = graph.nodes[graph.producer[name]] if name in graph.producer else None
    if maker and (bound := {"Min": np.minimum, "Max": np.maximum}.get(maker.op_type)):
        for limit in (scalar(graph.initializers.get(operand)) for operand in maker.input):
            values = values if limit is None else bound(values, limit)
    return np.asarray(values)
