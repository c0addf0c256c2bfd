"""Reductions, and ops built on one, from sums and maxima."""

import math

import numpy as np

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import rule
from onnx_inlay.compiler.rewrite.rules.elementwise import small_exp
from onnx_inlay.compiler.rewrite.shapes import around, cast, on_rows, reduced_axes, reshape, take
from onnx_inlay.compiler.rewrite.views import Node, Tensor


@rule("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceProd ReduceSumSquare")
def plain_reduction(node: Node, op: Builder) -> Tensor:
    def total(rows: Tensor) -> Tensor:
        return op.ReduceSum(rows, axes=[1], keepdims=1)

    def log_sum_exp(rows: Tensor) -> Tensor:
        top = op.ReduceMax(rows, axes=[1], keepdims=1)
        return op.Log(total(small_exp(op, rows - top))) + top

    def product(rows: Tensor) -> Tensor:
        size = rows.shape[1]
        if size == 1:
            return rows
        half, rest = take(op, rows, 1, range(size // 2)), range(size // 2, size // 2 * 2)
        result = product(half * take(op, rows, 1, rest))
        return result * take(op, rows, 1, [size - 1]) if size % 2 else result

    reduce = {
        "ReduceL1": lambda rows: total(op.Abs(rows)),
        "ReduceL2": lambda rows: _length(op, rows),
        "ReduceLogSum": lambda rows: op.Log(total(rows)),
        "ReduceLogSumExp": log_sum_exp,
        "ReduceProd": product,
        "ReduceSumSquare": lambda rows: total(rows * rows),
    }[node.op_type]
    return reshape(op, on_rows(op, node.x, reduced_axes(node), reduce), node.y.shape)


@rule("LpNormalization")
def divide_by_norm(node: Node, op: Builder) -> Tensor:
    def normalised(rows: Tensor) -> Tensor:
        if node.get("p") == 2:
            return rows / _nonzero(op, _length(op, rows))
        return rows / _nonzero(op, op.ReduceSum(op.Abs(rows), axes=[1], keepdims=1))

    return on_rows(op, node.x, [node.x.axis(node.get("axis"))], normalised)


@rule("ArgMax ArgMin")
def last_index_from_first(node: Node, op: Builder) -> Tensor:
    require(node.get("select_last_index"), "select_last_index")
    x, axis = node.x, node.x.axis(node.get("axis"))
    backwards = take(op, x, axis, range(x.shape[axis])[::-1])
    (first,) = op.copy(node, {x: backwards}, select_last_index=None)
    return cast(op, (x.shape[axis] - 1) - cast(op, first, np.int32), np.int64)


@rule("Hardmax")
def hardmax_by_argmax(node: Node, op: Builder) -> Tensor:
    x, axis = node.x, node.x.axis(node.get("axis"))
    if op.opsets[""] < 13:  # it flattened the axes from this one on
        x = reshape(op, x, [*x.shape[:axis], int(np.prod(x.shape[axis:]))])
    best = cast(op, op.ArgMax(around(op, x, axis), axis=1, keepdims=1), np.int32)
    chosen = op.Equal(best, np.arange(x.shape[axis]).reshape(-1, 1))
    return reshape(op, cast(op, chosen, x.dtype), node.y.shape)


def _length(op: Builder, rows: Tensor) -> Tensor:
    """Each row is divided by its largest value first, so that no square overflows or vanishes."""
    require(rows.is_float, "floats")
    top = op.ReduceMax(op.Abs(rows), axes=[1], keepdims=1)
    unit = rows / _nonzero(op, top)
    return (
        op.Sqrt(op.ReduceMean(unit * unit, axes=[1], keepdims=1)) * math.sqrt(rows.shape[1]) * top
    )


def _nonzero(op: Builder, size: Tensor) -> Tensor:
    return size + (1.0 - op.Sign(size))
