"""Choose the rows of each table that calibration must see, as an index can pick any of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis.intervals import Interval
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.quantize import operands

_ELEMENTS_AT_ONCE = 1 << 22
"""A table stays in its file, and is read in parts."""


def lookups(graph: Graph, origins: Mapping[str, frozenset[str]]) -> dict[str, list[int]]:
    """Give the nodes that pick rows of floats, by the indices that the inputs decide."""
    found: dict[str, list[int]] = {}
    for node in graph.live:
        op_type, inputs = graph.nodes[node].op_type, graph.nodes[node].input
        if op_type not in ("Gather", "OneHot"):
            continue
        table, indices = inputs[:2] if op_type == "Gather" else (inputs[1], inputs[0])
        value, result = graph.values[indices], graph.values[graph.writes[node][0]]
        is_regular = value.fixed and value.elements and result.is_float
        if table in graph.initializers and origins.get(indices) and is_regular:
            found.setdefault(indices, []).append(node)
    return found


def rows_by_rarity(graph: Graph, nodes: Sequence[int], allowed: Interval) -> Any:
    """List the rows that these nodes share, with those that are extreme in any way first."""
    measures = [_measures(graph, node) for node in nodes]
    rows = np.arange(min(each.shape[1] for each in measures))
    if allowed.low >= 0:  # a negative index counts from the end
        rows = rows[(rows >= allowed.low) & (rows <= allowed.high)]
    largest_first = np.argsort(-np.concatenate([each[:, rows] for each in measures]), kind="stable")
    ranks = np.argsort(largest_first).min(axis=0, initial=len(rows))
    return rows[np.argsort(ranks, kind="stable")]


def _measures(graph: Graph, node: int) -> Any:
    """Give, for each row, several measures of how far it stands out."""
    proto = graph.nodes[node]
    if proto.op_type == "OneHot":
        return np.zeros((1, int(operands.constant(graph, proto.input[1]).item())))
    table = operands.constant(graph, proto.input[0])
    table = np.moveaxis(table, operands.attribute(graph, node, "axis", 0), 0)
    step, parts = max(_ELEMENTS_AT_ONCE // table[0].size, 1), []
    with np.errstate(all="ignore"):
        mean = table.mean(axis=0).ravel()
        for start in range(0, len(table), step):
            rows = table[start : start + step].reshape(-1, mean.size).astype(np.float32)
            distance, size = np.linalg.norm(rows - mean, axis=1), np.linalg.norm(rows, axis=1)
            # A norm that follows makes most of a row whose size is all in one element.
            sharpness = abs(rows).max(axis=1) / size
            parts.append([distance, rows.max(axis=1), -rows.min(axis=1), sharpness])
    return np.nan_to_num(np.concatenate(parts, axis=1))
