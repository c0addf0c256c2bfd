"""Integer and boolean ops that a target computes in floats, or not at all."""

import numpy as np

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import rule
from onnx_inlay.compiler.rewrite.shapes import cast, reshape
from onnx_inlay.compiler.rewrite.views import Node, Tensor


@rule("Mod")
def mod_by_division(node: Node, op: Builder) -> Tensor:
    a, b = node.inputs
    if a.is_float:
        ratio = a / b
        return a - b * (
            op.Sign(ratio) * op.Floor(op.Abs(ratio)) if node.get("fmod") else op.Floor(ratio)
        )
    a, b = _signed(op, a), _signed(op, b)
    rest, sign_b = a - _truncated(op, a, b) * b, _sign(op, b)
    if not node.get("fmod"):  # the result then has the divisor's sign
        rest = rest + b * cast(op, op.Less(rest * sign_b, 0), b.dtype)
    return cast(op, rest, node.y.dtype)


@rule("Div")
def divide_the_sizes(node: Node, op: Builder) -> Tensor:
    require(node.x.dtype.kind == "i", "signed integers")
    return cast(op, _truncated(op, *(_signed(op, x) for x in node.inputs)), node.y.dtype)


def _truncated(op: Builder, a: Tensor, b: Tensor) -> Tensor:
    """Only sizes are divided, as a target may round a negative quotient either way."""
    return op.Abs(a) / op.Abs(b) * (_sign(op, a) * _sign(op, b))


def _sign(op: Builder, x: Tensor) -> Tensor:
    return cast(op, op.Greater(x, 0), x.dtype) * 2 - 1


def _signed(op: Builder, x: Tensor) -> Tensor:
    """In a type that holds all of its values."""
    require(x.dtype != np.uint64, "fewer bits")
    return cast(op, x, np.promote_types(x.dtype, np.int32))


@rule("OneHot")
def one_hot_by_comparing(node: Node, op: Builder) -> Tensor:
    x, y = node.x, node.y
    axis, (off, on) = y.axis(node.get("axis")), node.get("values")
    indices = reshape(op, cast(op, x, np.int32), [*x.shape[:axis], 1, *x.shape[axis:]])
    places = np.arange(y.shape[axis]).reshape([-1] + [1] * (y.rank - axis - 1))
    chosen = op.Or(op.Equal(indices, places), op.Equal(indices, places - y.shape[axis]))
    dtype = y.dtype if y.is_float else np.int32
    return cast(op, cast(op, chosen, dtype) * (on - off) + off, y.dtype)


@rule("And Not Or Xor")
def logic_as_arithmetic(node: Node, op: Builder) -> Tensor:
    a, *others = (cast(op, x, np.float32) for x in node.inputs)
    if node.op_type == "Not":
        return op.Less(a, 0.5)
    if node.op_type == "Xor":
        return op.Greater(op.Abs(a - others[0]), 0.5)
    return op.Greater(a + others[0], 1.5 if node.op_type == "And" else 0.5)


@rule("Cast")
def cast_in_two_steps(node: Node, op: Builder) -> Tensor:
    x, y = node.x, node.y
    require(np.int32 not in (x.dtype, y.dtype) and y.info.is_array, "another type on both sides")
    if y.dtype == bool:
        return op.Greater(op.Abs(x if x.is_float else cast(op, x, np.int32)), 0)
    require(not (x.is_float and y.is_float), "integers on one side")
    return cast(op, cast(op, x, np.int32), y.dtype)
