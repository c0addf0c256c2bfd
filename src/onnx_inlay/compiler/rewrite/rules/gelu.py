"""Erf and Gelu from Tanh. The input is clipped where Tanh has saturated, so no power overflows."""

import math

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.rule import rule
from onnx_inlay.compiler.rewrite.views import Node, Tensor

SATURATED = 6.0
TANH_FORM = (math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi))
CLOSER_FIT = (0.79771783, 0.03679826, -0.00031581)
"""A minimax fit of erf(x / sqrt 2) as the tanh of an odd polynomial. It is within 4e-5."""


@rule("Erf", exact=False)
def erf_as_tanh(node: Node, op: Builder) -> Tensor:
    return _odd_tanh(op, node.x, CLOSER_FIT, math.sqrt(2))


@rule("Gelu FastGelu BiasGelu", exact=False)
def gelu_as_tanh(node: Node, op: Builder) -> Tensor:
    x = node.x + node.inputs[1] if node.inputs[1:] else node.x
    is_tanh_form = node.op_type == "FastGelu" or node.get("approximate") == "tanh"
    half = x * 0.5
    return half + half * _odd_tanh(op, x, TANH_FORM if is_tanh_form else CLOSER_FIT)


def _odd_tanh(op: Builder, x: Tensor, coefficients: tuple[float, ...], unit: float = 1) -> Tensor:
    """tanh(c0 u + c1 u^3 + ...), where u is `unit` times x."""
    scaled = [factor * unit ** (2 * index + 1) for index, factor in enumerate(coefficients)]
    x = op.Min(op.Max(x, -SATURATED / unit), SATURATED / unit)
    square = x * x
    total = square * scaled[-1]
    for factor in reversed(scaled[1:-1]):
        total = (total + factor) * square
    return op.Tanh(x * (total + scaled[0]))
