"""Ops that are linear in their data, with constant structure, as gathers and matrix products.

The weights come from running the op itself on impulses, so every mode and attribute is covered
without being spelt out here.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import UnfitError, require
from onnx_inlay.compiler.rewrite.rule import rule
from onnx_inlay.compiler.rewrite.shapes import around, on_rows, reshape, take
from onnx_inlay.compiler.rewrite.views import Node, Tensor

_Function = Callable[[Any], Any]
_LONGEST_DENSE_AXIS = 256
_EXACT_COUNT = 1 << 24


@rule("AveragePool CenterCropPad CumSum GlobalAveragePool Pad Resize Upsample")
def axis_by_axis(node: Node, op: Builder) -> Tensor:
    return separable(op, node.x, op.as_function(node))


@rule(
    """
    Col2Im DeformConv GridSample MaxUnpool ReverseSequence RoiAlign Scatter ScatterElements
    ScatterND TensorScatter
    """
)
def linear_map(node: Node, op: Builder) -> Tensor:
    """One gather if each result is an element of the input, and else one dense matrix."""
    x, function = node.x, op.as_function(node)
    require(x.is_float and x.size < _EXACT_COUNT, "floats")
    op.afford(node.y.size)
    offset = function(np.zeros(x.shape))
    places = (function(np.arange(1, 1 + x.size).reshape(x.shape)) - offset).ravel()
    sample = np.random.default_rng(0).standard_normal(x.shape)
    picks = np.clip(np.rint(places) - 1, 0, x.size - 1).astype(np.int64)
    if _close(sample.ravel()[picks] * (places != 0), (function(sample) - offset).ravel()):
        flat = weighted(op, reshape(op, x, [x.size]), 0, picks[:, None], (places != 0)[:, None])
    else:
        op.afford(x.size * node.y.size)
        impulses = (np.eye(1, x.size, place).reshape(x.shape) for place in range(x.size))
        matrix = np.stack([(function(impulse) - offset).ravel() for impulse in impulses])
        flat = reshape(op, x, [1, x.size]) @ matrix
    return _plus(op, reshape(op, flat, node.y.shape), offset)


def separable(op: Builder, x: Tensor, function: _Function) -> Tensor:
    """Rebuild a function that treats each axis apart from the others."""
    shape = x.shape
    offset = function(np.zeros(shape))
    response = function(np.ones(shape)) - offset
    centre = np.unravel_index(abs(response).argmax(), response.shape)
    gain = float(response[centre])
    require(gain, "a result that depends on the input")

    def along(axis: int) -> _Function:
        """The function on a line through the centre, with ones in the other axes."""
        line = (*centre[:axis], slice(None), *centre[axis + 1 :])
        spread = [-1 if other == axis else 1 for other in range(len(shape))]
        return lambda v: (function(np.broadcast_to(v.reshape(spread), shape)) - offset)[line] / gain

    # Axes that shrink go first, so that the others have less to do.
    for axis in sorted(range(x.rank), key=lambda axis: response.shape[axis] / shape[axis]):
        places, weights = _taps(op, along(axis), shape[axis])
        x = weighted(op, x, axis, places, weights)
    return _plus(op, x if np.isclose(gain, 1) else x * gain, offset)


def _taps(op: Builder, function: _Function, size: int) -> tuple[Any, Any]:
    """For each result of a linear function of a vector: the places it reads, and their weights.

    A comb of impulses finds many at once, if no result reads two of its teeth.
    """
    ramp, sample = np.arange(size), np.random.default_rng(0).random(size)
    expected = function(sample)
    for period in dict.fromkeys(min(2**power, size) for power in range(size.bit_length() + 1)):
        op.afford(period * len(expected))
        combs = [ramp % period == phase for phase in range(period)]
        weights = np.stack([function(comb) for comb in combs], axis=1)
        weights[abs(weights) < 1e-6] = 0
        moments = np.stack([function(comb * (ramp // period)) for comb in combs], axis=1)
        teeth = np.rint(moments / np.where(weights, weights, 1)).astype(np.int64)
        places = np.clip(teeth * period + np.arange(period), 0, size - 1)
        if _close((sample[places] * weights).sum(axis=1), expected):
            used = np.argsort(weights == 0, axis=1, kind="stable")[:, : (weights != 0).sum(1).max()]
            return np.take_along_axis(places, used, 1), np.take_along_axis(weights, used, 1)
    raise UnfitError("it is not linear along each axis")


def weighted(op: Builder, x: Tensor, axis: int, places: Any, weights: Any) -> Tensor:
    """Along an axis, each result is the sum of a row of `places` times that row of `weights`."""
    (count, taps), size = places.shape, x.shape[axis]
    shape = [*x.shape[:axis], count, *x.shape[axis + 1 :]]
    if taps > 1 and size <= max(_LONGEST_DENSE_AXIS, 4 * taps):
        op.afford(size * count)
        matrix = np.zeros((size, count))
        np.add.at(matrix, (places, np.arange(count)[:, None]), weights)
        return on_rows(op, x, [axis], lambda rows: rows @ matrix)
    picked = take(op, x, axis, places.ravel())
    if not np.allclose(weights, 1):
        exact = weights if x.is_float else np.rint(weights)
        picked = around(op, picked, axis) * np.float64(exact).reshape(-1, 1)
    if taps > 1:
        by_tap = reshape(
            op, picked, [math.prod(shape[: axis + 1]), taps, math.prod(shape[axis + 1 :])]
        )
        picked = op.ReduceSum(by_tap, axes=[1], keepdims=1)
    return reshape(op, picked, shape)


def _plus(op: Builder, x: Tensor, offset: Any) -> Tensor:
    for axis in range(offset.ndim):
        first = offset.take([0], axis)
        offset = first if (offset == first).all() else offset
    return x + offset if offset.any() else x


def _close(found: Any, expected: Any) -> bool:
    return bool(np.allclose(found, expected, rtol=1e-3, atol=1e-4))
