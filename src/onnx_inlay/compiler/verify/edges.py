"""Inputs that the model admits and the feeds may not reach, for the groups that they concern."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import contracts, total_macs
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.patterns import by_kind
from onnx_inlay.compiler.ir.pieces import Piece
from onnx_inlay.compiler.numerics import ties
from onnx_inlay.compiler.numerics.reference import Reference
from onnx_inlay.compiler.verify.trials import Inputs, Parts
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.targets.protocol import Arithmetic

_KEEPS_A_SIGN = ops.REARRANGES | {"Add", "Cast", "Concat", "Max", "Min", "Mul", "Sub", "Where"}
_FAR = (3001, 30011)
_LOUDER = 4


class Edge(NamedTuple):
    inputs: Inputs
    groups: Parts
    exact: bool = False
    """Is it a fault if rounding ruins a result here?"""


def edges(reference: Reference, groups: Parts, arithmetic: Arithmetic, cpu: Cpu) -> list[Edge]:
    found = (
        *_indices(reference, groups),
        *_large_integers(reference, groups, arithmetic, cpu),
        *_larger_activations(reference, groups),
    )
    return [edge for edge in found if edge.groups]


def _indices(reference: Reference, groups: Parts) -> Iterator[Edge]:
    graph = reference.graph
    free = {value.name for value in graph.model.graph.input}
    indexing = set()
    for node in graph.live:
        op_type, inputs = graph.nodes[node].op_type, graph.nodes[node].input
        if op_type in ops.INDEXES and inputs[1] in free:
            indexing.add(node)
        if op_type in _KEEPS_A_SIGN and not free.isdisjoint(_as_numbers(graph, node)):
            free.update(graph.writes[node])

    def feeds_for(piece: Piece) -> list[Feed]:
        """The same pattern of indices, so that none repeats: once up to the last, once negative."""
        feed = reference.feeds_for(piece)[0]
        last, negative = dict(feed), dict(feed)
        aliases = {name: alias for alias, name in piece.inputs.items()}
        readers = [
            (_extent(graph, n), graph.nodes[n].input[1]) for n in piece.nodes if n in indexing
        ]
        # Where tables share their indices, the smallest has the last word.
        for extent, name in sorted(readers, key=lambda reader: -np.min(reader[0])):
            if name in aliases and (indices := feed[aliases[name]]).size:
                within = indices % extent
                top = within.reshape(-1, np.size(extent)).max(axis=0).reshape(np.shape(extent))
                last[aliases[name]] = np.asarray(within + extent - 1 - top, indices.dtype)
                negative[aliases[name]] = np.asarray(within - 1 - top, indices.dtype)
        return [last, negative]

    concerned = [group for group in groups if not indexing.isdisjoint(group)]
    yield Edge(Inputs(feeds_for, "negative and last indices"), concerned)


def _extent(graph: Graph, node: int) -> Any:
    """The size of the axis that each index is into."""
    proto = graph.nodes[node]
    data, indices = (graph.values[name].dims for name in proto.input[:2])
    settings = {attribute.name: attribute.i for attribute in proto.attribute}
    if proto.op_type.endswith("ND"):
        return np.array(data[settings.get("batch_dims", 0) :][: indices[-1]])
    return np.array(data[settings.get("axis", 0)])


def _large_integers(
    reference: Reference, groups: Parts, arithmetic: Arithmetic, cpu: Cpu
) -> Iterator[Edge]:
    graph, feed = reference.graph, reference.feeds[0]
    for name in (name for name, value in feed.items() if _is_a_count(name, value)):
        reached = _arithmetic_on(graph, name)
        concerned = [group for group in groups if not reached.isdisjoint(group)]
        ruinable = any(graph.nodes[node].op_type not in ops.MOVES_DATA for node in reached)
        if not (concerned and (ruinable or any(ties.decides(graph, node) for node in reached))):
            continue
        trials: list[tuple[Sequence[int], str, bool]] = [(_FAR, "in the thousands", True)]
        if np.iinfo(feed[name].dtype).max > arithmetic.largest_integer:
            past = f"past {arithmetic.largest_integer:,}"
            trials.append(([arithmetic.largest_integer + 2], past, False))
        for offsets, where, likely in trials:
            feeds = [feed | {name: np.asarray(feed[name] + offset)} for offset in offsets]
            admitted = [far for far in feeds if _admits(graph, far, cpu)]
            if not admitted:
                break
            inputs = Inputs(Reference(graph, admitted, cpu).feeds_for, f"{name!r} {where}", likely)
            yield Edge(inputs, concerned, exact=likely)


def _is_a_count(name: str, value: Any) -> bool:
    """An integer input that is neither a mask nor bytes."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iu" or value.itemsize < 4:
        return False
    is_binary = value.size > 2 and np.isin(value, (0, 1)).all() and "pos" not in name.lower()
    return not (is_binary or "mask" in name.lower())


def _arithmetic_on(graph: Graph, name: str) -> set[int]:
    """The nodes that compute with an input's numbers, until they are indices or bounded again."""

    def readers(value: str) -> list[int]:
        return [
            node
            for node in graph.consumers.get(value, ())
            if value in _as_numbers(graph, node)
            and not contracts(graph, node)
            and (graph.nodes[node].op_type not in ops.COMPARISONS or ties.decides(graph, node))
        ]

    def onward(node: int) -> list[int]:
        op_type = graph.nodes[node].op_type
        if op_type in ops.APPROXIMATED or op_type in ops.COMPARISONS or "Normalization" in op_type:
            return []
        return [reader for value in graph.writes[node] for reader in readers(value)]

    return graph.reach(readers(name), onward)


def _as_numbers(graph: Graph, node: int) -> list[str]:
    op_type, inputs = graph.nodes[node].op_type, list(graph.nodes[node].input)
    return inputs[:1] + inputs[2:] if op_type in ops.INDEXES else inputs


def _admits(graph: Graph, feed: Feed, cpu: Cpu) -> bool:
    with contextlib.suppress(ChildError):
        cpu.run(graph.skeleton(), [feed])
        return True
    return False


def _larger_activations(reference: Reference, groups: Parts) -> Iterator[Edge]:
    graph = reference.graph
    light = [
        group
        for group in groups
        if total_macs(graph, group)
        and not any(contracts(graph, node) for node in group)
        and any(graph.values[name].is_float for name in graph.boundary(group)[0])
    ]
    inputs = Inputs(partial(_louder, reference), f"activations {_LOUDER} times as large", False)
    yield Edge(inputs, [kind[0] for kind in by_kind(graph, light)])


def _louder(reference: Reference, piece: Piece) -> list[Feed]:
    feed = reference.feeds_for(piece)[-1]
    with np.errstate(over="ignore"):
        louder = {n: np.asarray(x * _LOUDER) for n, x in feed.items() if x.dtype.kind == "f"}
    return [feed | louder]
