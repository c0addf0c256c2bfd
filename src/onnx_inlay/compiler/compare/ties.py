"""Where a float decides a label, accept the labels that rounding could as well have given."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.formats import schema
from onnx_inlay.ort.sessions import Feed

_ROUND: dict[str, Any] = {
    "Cast": np.trunc,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "Round": np.round,
    "Sign": np.sign,
}
_MEASUREMENTS, _MEASUREMENT_ERROR = 16, 0.05
"""Rounded numbers that spread this far are pixels or samples, which may be off by a little."""


def decides(graph: Graph, node: int) -> bool:
    """Can a slight change in a float make this node's result jump?"""
    op_type, reads = graph.nodes[node].op_type, graph.reads[node]
    if op_type in ops.SELECTIONS:
        return True
    if not reads or not graph.values[reads[0]].is_float:
        return False
    if op_type == "Cast":
        return not graph.values[graph.writes[node][0]].is_float
    return op_type in ops.COMPARISONS or op_type in ops.ROUNDINGS or op_type in ops.RANKINGS


def decider(graph: Graph, name: str, within: Collection[int]) -> int | None:
    """The node whose labels this value holds, in the same order."""
    while (node := graph.producer.get(name)) is not None and node in within:
        op_type = graph.nodes[node].op_type
        if op_type == "TopK":
            return node if name == graph.nodes[node].output[1] else None
        if decides(graph, node):
            return None if op_type in ops.SELECTIONS else node
        if op_type not in ops.RESHAPES and op_type != "Cast":
            return None
        name = graph.reads[node][0]
    return None


def deciding_values(graph: Graph, node: int) -> list[str]:
    count = 2 if graph.nodes[node].op_type in ops.COMPARISONS else 1
    return list(graph.nodes[node].input[:count])


def acceptable(
    graph: Graph, node: int, pair: tuple[Any, Any], cpu: Feed, doubt: Mapping[str, Any]
) -> Any:
    """For each label of an (expected, actual) pair: is it equal, or the other side of a tie?

    `cpu` has the deciding values, and `doubt` how far rounding may have moved each.
    """
    op_type, names = graph.nodes[node].op_type, deciding_values(graph, node)
    x = cpu[names[0]].astype(np.float64)
    slack = np.broadcast_to(doubt[names[0]], x.shape)
    if op_type in ops.RANKINGS:
        return _ranked_alike(x, slack, _axis(graph, node), pair)
    expected, actual = (array.ravel() for array in pair)
    if np.allclose(x, np.round(x), rtol=1e-6):  # whole numbers, such as ids, are near no tie
        return expected == actual
    if op_type in ops.COMPARISONS:
        tied = abs(x - cpu[names[1]]) <= slack + doubt[names[1]]
    elif pair[0].dtype == bool:
        tied = (abs(x) <= slack) & (x != 0)
    else:
        if np.isfinite(x).all() and x.std() > _MEASUREMENTS:
            slack = np.maximum(slack, _MEASUREMENT_ERROR * x.std())
        low, high = _ROUND[op_type](x - slack), _ROUND[op_type](x + slack)
        tied = (low.ravel() <= actual) & (actual <= high.ravel())
    return (expected == actual) | tied.ravel()


def _axis(graph: Graph, node: int) -> int:
    proto = graph.nodes[node]
    default = -1 if proto.op_type == "TopK" else 0
    return int(schema.attribute(proto, "axis", default))


def _ranked_alike(x: Any, slack: Any, axis: int, pair: tuple[Any, Any]) -> Any:
    shape = list(x.shape)
    shape[axis] = -1
    expected, actual = (array.astype(np.int64).reshape(shape) for array in pair)
    inside = (actual >= 0) & (actual < x.shape[axis])
    actual = np.where(inside, actual, 0)
    gap = abs(np.take_along_axis(x, expected, axis) - np.take_along_axis(x, actual, axis))
    tied = gap <= 2 * np.take_along_axis(slack, expected, axis)
    if np.array_equal(x, np.round(x)):  # exact ties, where the op itself says which index wins
        tied = np.zeros_like(tied)
    repeats = (np.diff(np.sort(actual, axis), axis=axis) == 0).any(axis, keepdims=True)
    return inside & ((expected == actual) | (tied & ~repeats))
