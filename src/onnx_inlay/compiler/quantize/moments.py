"""How the inputs of a product vary together, which says how its weights are best rounded."""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.quantize.operands import attribute

_WIDEST_BLOCK = 512
"""Inputs that are taken together. Memory and time grow with this, and the gain hardly does."""
_MOST_ROWS = 1024
"""From one feed."""


class Moments(NamedTuple):
    """Sums over the rows that the weight multiplies."""

    rows: int
    first: Any
    """[blocks, width]"""
    second: Any
    """[blocks, width, width]"""

    def plus(self, other: "Moments | None") -> "Moments":
        return Moments(*(a + b for a, b in zip(self, other, strict=True))) if other else self


def moments_of(graph: Graph, node: int, data: Any) -> Moments | None:
    """Rows of zeros, as padding is given, do not count."""
    op_type, groups = graph.nodes[node].op_type, attribute(graph, node, "group", 1)
    if op_type == "ConvTranspose" or not np.isfinite(data).all():
        return None
    if op_type == "Conv":
        rows = _patches(graph, node, data)
    else:
        data = data.T if attribute(graph, node, "transA", 0) else data
        rows = data.reshape(-1, data.shape[-1])
        rows = rows[_some(len(rows))]
    rows, terms = rows[rows.any(axis=1)], rows.shape[1] // groups
    width = max(size for size in range(1, min(terms, _WIDEST_BLOCK) + 1) if terms % size == 0)
    blocks = rows.reshape(len(rows), rows.shape[1] // width, width).transpose(1, 0, 2).copy()
    return Moments(len(rows), blocks.sum(axis=1), blocks.transpose(0, 2, 1) @ blocks)


def _patches(graph: Graph, node: int, image: Any) -> Any:
    """Strides and the exact padding make no difference to the sums."""
    kernel = graph.values[graph.nodes[node].input[1]].dims[2:]
    dilations = attribute(graph, node, "dilations", [1] * len(kernel))
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    padded = np.pad(image, [(0, 0), (0, 0), *((span // 2, (span - 1) // 2) for span in spans)])
    windows: Any = sliding_window_view(padded, spans, tuple(range(2, image.ndim)))
    windows = windows[(..., *(slice(None, None, step) for step in dilations))]
    windows = np.moveaxis(windows, 1, image.ndim - 1)
    places = windows.shape[: image.ndim - 1]
    chosen = np.unravel_index(_some(int(np.prod(places))), places)
    return windows[chosen].reshape(len(chosen[0]), -1)


def _some(count: int) -> Any:
    return np.random.default_rng(0).choice(count, min(count, _MOST_ROWS), replace=False)
