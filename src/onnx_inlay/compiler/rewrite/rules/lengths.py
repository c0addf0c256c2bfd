"""The root of a sum of squares, as in a spectrum's magnitude, with no square that fp16 loses."""

import math
from functools import reduce

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import UnfitError, require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.rules.normalisation import squares
from onnx_inlay.compiler.rewrite.shapes import reduced_axes, reshape
from onnx_inlay.compiler.rewrite.views import Node, Tensor

_BEFORE_THE_ROOT = "Add Mul Pow ReduceSum ReduceSumSquare"
_LEAST_SCALE, _MOST_SCALE = 2.0**-13, 2.0**13
"""Fp16 holds both, and their reciprocals, with all of its digits."""


@rule(f"{_BEFORE_THE_ROOT} Sqrt")
def root_of_scaled_squares(node: Node, op: Builder) -> Replacement:
    """The terms are divided by the largest before they are squared, and the root multiplied."""
    root = _root_after(node)
    total = root.x.producer
    if total and total.op_type.startswith("ReduceSum"):
        x = total.x if total.op_type == "ReduceSumSquare" else _squared(total.x)
        axes = reduced_axes(total)
        scale = _within_range(op, op.ReduceMax(op.Abs(x), axes=axes, keepdims=1), 0)
        ratios = x / scale
        length = op.Sqrt(op.ReduceSum(ratios * ratios, axes=axes, keepdims=1)) * scale
        return {root.y: reshape(op, length, root.y.shape)}
    terms, guard = _terms(root.x)
    require(len(terms) > 1, "several squares")
    scale = _within_range(op, reduce(op.Max, map(op.Abs, terms)), math.sqrt(guard))
    parts = [x / scale for x in terms] + ([math.sqrt(guard) / scale] if guard else [])
    return {root.y: op.Sqrt(reduce(op.Add, (part * part for part in parts))) * scale}


def _root_after(node: Node) -> Node:
    while node.op_type != "Sqrt":
        readers = node.y.readers
        require(node.op_type in _BEFORE_THE_ROOT.split() and len(readers) == 1, "a root after it")
        (node,) = readers
    return node


def _terms(total: Tensor) -> tuple[list[Tensor], float]:
    """Give the values whose squares are summed, and the constant that is added to them."""
    if (number := total.number) is not None and number >= 0:
        return [], number
    if not (maker := total.producer) or maker.op_type != "Add":
        return [_squared(total)], 0
    (left, first), (right, second) = map(_terms, maker.inputs)
    return left + right, first + second


def _squared(square: Tensor) -> Tensor:
    if not ((maker := square.producer) and squares(maker) and square.is_float):
        raise UnfitError("it needs a sum of squares")
    return maker.x


def _within_range(op: Builder, largest: Tensor, guard: float) -> Tensor:
    return op.Clip(largest, min=max(guard, _LEAST_SCALE), max=max(guard, _MOST_SCALE))
