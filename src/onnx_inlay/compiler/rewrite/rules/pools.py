"""Pools as reductions: of all the places at once, or of one axis at a time."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.rules.linear_maps import separable
from onnx_inlay.compiler.rewrite.shapes import cast, leading_pads, reshape, take
from onnx_inlay.compiler.rewrite.views import Node, Tensor


@rule("AveragePool GlobalAveragePool GlobalMaxPool MaxPool", for_speed=True)
def pool_as_reduction(node: Node, op: Builder) -> Tensor:
    x, sizes = node.x, node.x.shape[2:]
    is_whole = (node.get("kernel_shape") or sizes) == sizes and not any(node.get("pads") or ())
    require(is_whole and node.y.size == math.prod(x.shape[:2]), "one window over everything")
    reduce = op.ReduceMax if "Max" in node.op_type else op.ReduceMean
    return reduce(x, axes=list(range(2, x.rank)), keepdims=1)


@rule("MaxPool GlobalMaxPool")
def max_pool_by_axis(node: Node, op: Builder) -> Tensor:
    x = node.x
    for axis, (places, _) in enumerate(window_places(node), 2):
        shape, size = [*x.shape[:axis], len(places), *x.shape[axis + 1 :]], places.shape[1]
        picked = take(op, x, axis, places.ravel())
        by_window = reshape(
            op, picked, [math.prod(shape[: axis + 1]), size, math.prod(shape[axis + 1 :])]
        )
        x = reshape(
            op, op.ReduceMax(by_window, axes=[1], keepdims=1) if size > 1 else picked, shape
        )
    return x


@rule("MaxPool")
def indices_by_comparing(node: Node, op: Builder) -> Replacement:
    """Each index is that of the first tap in its window that holds the maximum."""
    require(len(node.outputs) == 2 and node.x.is_float, "a pool of floats with indices")
    x, sizes = node.x, node.x.shape[2:]
    counted = np.arange(math.prod(sizes))
    numbers = (
        counted.reshape(sizes[::-1]).T if node.get("storage_order") else counted.reshape(sizes)
    )
    pooled = op.MaxPool(x, **node.attributes)
    within_plane = op.constant(0, np.int32)
    for taps in reversed([*product(*(places.T for places, _ in window_places(node)))]):
        values = x
        for axis, places in enumerate(taps, 2):
            values = take(op, values, axis, places)
        own = numbers[np.ix_(*taps)].astype(np.int32)
        within_plane = op.Where(op.Equal(values, pooled), own, within_plane)
    planes = np.arange(0, x.size, numbers.size).reshape(*x.shape[:2], *[1] * len(sizes))
    return {node.y: pooled, node.outputs[1]: cast(op, within_plane + planes, np.int64)}


def window_places(pool: Node) -> Iterator[tuple[Any, Any]]:
    """For each axis, give a row of places for each window, and which of them are not padding.

    A place in the padding repeats one that is not, which changes no maximum.
    """
    x, count = pool.x, pool.x.rank - 2
    kernel = pool.get("kernel_shape") or x.shape[2:]
    strides, dilations = (pool.get(name) or [1] * count for name in ("strides", "dilations"))
    windows = zip(kernel, strides, dilations, leading_pads(pool, kernel), strict=True)
    for axis, (size, stride, dilation, pad) in enumerate(windows, 2):
        places = np.arange(pool.y.shape[axis])[:, None] * stride + np.arange(size) * dilation - pad
        inside = (places >= 0) & (places < x.shape[axis])
        require(inside.any(axis=1).all(), "no window that is all padding")
        first = np.take_along_axis(places, inside.argmax(axis=1)[:, None], 1)
        yield np.where(inside, places, first), inside


@rule("LpPool GlobalLpPool")
def lp_pool_as_sums(node: Node, op: Builder) -> Tensor:
    p = node.get("p")
    sums = separable(op, op.Pow(op.Abs(node.x), float(p)), op.as_function(node, p=1))
    return op.Pow(sums, 1 / p)
