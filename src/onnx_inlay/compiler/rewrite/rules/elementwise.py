"""Functions of one value that a target lacks or gets wrong. No step overflows before its result."""

import math
from collections.abc import Callable
from functools import reduce

from onnx_inlay.compiler.analysis.intervals import intervals
from onnx_inlay.compiler.ir.costs import contracts
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import rule
from onnx_inlay.compiler.rewrite.shapes import cast
from onnx_inlay.compiler.rewrite.views import Node, Tensor

_NEAR_ZERO = 0.125
_FLAT = 2.0**14
"""Beyond this, Atan changes by less than fp16 can show."""


def small_exp(op: Builder, x: Tensor) -> Tensor:
    """A kernel's exponent may wrap around below -88. The result is next to nothing long before."""
    return op.Exp(op.Max(x, -64.0))


def _cosh(op: Builder, x: Tensor) -> Tensor:
    root = op.Exp(op.Abs(x) * 0.5)
    return root * 0.5 * root + 0.5 / root / root


def _asin(op: Builder, x: Tensor) -> Tensor:
    return op.Atan(x / (op.Sqrt((1.0 - x) * (x + 1.0)) + 1.0)) * 2.0


def _acosh(op: Builder, x: Tensor) -> Tensor:
    return op.Log(x) + op.Log(op.Sqrt((x - 1.0) / x * ((x + 1.0) / x)) + 1.0)


def _asinh(op: Builder, x: Tensor) -> Tensor:
    scale = op.Max(op.Abs(x), 1.0)
    part, unit = op.Abs(x) / scale, 1.0 / scale
    size = op.Log(scale) + op.Log(part + op.Sqrt(part * part + unit * unit))
    return _series_near_zero(op, x, -1 / 6, op.Sign(x) * size)


def _atanh(op: Builder, x: Tensor) -> Tensor:
    return _series_near_zero(op, x, 1 / 3, (op.Log(x + 1.0) - op.Log(1.0 - x)) * 0.5)


def _series_near_zero(op: Builder, x: Tensor, cubic: float, elsewhere: Tensor) -> Tensor:
    """A logarithm near one keeps few digits of a small result."""
    small = op.Min(op.Max(x, -_NEAR_ZERO), _NEAR_ZERO)
    return op.Where(
        op.Less(op.Abs(x), _NEAR_ZERO), small * (small * small * cubic + 1.0), elsewhere
    )


def _mish(op: Builder, x: Tensor) -> Tensor:
    """With e = exp(x) and s = 1 / (1 + e), tanh(softplus(x)) is (1 - s s) / (1 + s s)."""
    rest = op.Sigmoid(-x)
    return x * (op.Sigmoid(x) * (rest + 1.0) / (rest * rest + 1.0))


_FORMS: dict[str, Callable[[Builder, Tensor], Tensor]] = {
    "Acos": lambda op, x: math.pi / 2 - _asin(op, x),
    "Acosh": _acosh,
    "Asin": _asin,
    "Asinh": _asinh,
    "Atan": lambda op, x: op.Atan(op.Min(op.Max(x, -_FLAT), _FLAT)),
    "Atanh": _atanh,
    "Cosh": _cosh,
    "HardSwish": lambda op, x: x * _hard_sigmoid(op, x, 1 / 6, 0.5),
    "Mish": _mish,
    "Reciprocal": lambda op, x: 1.0 / x,
    "Sinh": lambda op, x: op.Tanh(x) * _cosh(op, x),
    "Softplus": lambda op, x: op.Relu(x) + op.Log(small_exp(op, -op.Abs(x)) + 1.0),
    "Softsign": lambda op, x: x / (op.Abs(x) + 1.0),
    "Tan": lambda op, x: op.Sin(x) / op.Cos(x),
}


@rule(" ".join(_FORMS))
def closed_form(node: Node, op: Builder) -> Tensor:
    require(node.x.is_float, "floats")
    return _FORMS[node.op_type](op, node.x)


@rule("Exp")
def exp_with_a_floor(node: Node, op: Builder) -> Tensor:
    return small_exp(op, node.x)


@rule("Log", exact=False, for_range=True)
def log_with_its_floor(node: Node, op: Builder) -> Tensor:
    """The target's floats may lack a floor such as 1e-10, but they hold its logarithm."""
    floor = intervals(op.graph, op.context.ranges)[node.x.name].low
    require(0 < floor < op.context.target.arithmetic.rounding, "an input with a tiny floor")
    return op.Where(op.Greater(node.x, floor), op.Log(node.x), math.log(floor))


@rule("Div")
def smaller_divisor(node: Node, op: Builder) -> Tensor:
    """A target may multiply by a reciprocal, and that of a large number is too small for it."""
    a, b = node.inputs
    require(a.is_float and not op.context.refused, "floats that come out wrong")
    return (a * 0.25) / (b * 0.25)


@rule("Div", for_range=True)
def divide_by_two_roots(node: Node, op: Builder) -> Tensor:
    """The target's floats hold the root of a huge divisor, which the CPU can work out ahead."""
    a, b = node.inputs
    makers = op.graph.reach([a.producer.index] if a.producer else [], op.graph.predecessors)
    require(any(contracts(op.graph, maker) for maker in makers), "a dividend that follows weights")
    root = op.Pow(op.Abs(b), -0.5)
    return a * root * op.Where(op.Less(b, 0.0), op.Neg(root), root)


@rule("Clip HardSigmoid")
def min_and_max(node: Node, op: Builder) -> Tensor:
    x = node.x
    if node.op_type == "HardSigmoid":
        return _hard_sigmoid(op, x, node.get("alpha"), node.get("beta"))
    for name, bound in (("min", op.Max), ("max", op.Min)):
        limit = node.input(name) or node.attributes.get(name)
        x = x if limit is None else bound(x, limit)
    return x


@rule("Max Mean Min Sum")
def two_at_a_time(node: Node, op: Builder) -> Tensor:
    require(len(node.inputs) != 2 or node.op_type in ("Mean", "Sum"), "another number of inputs")
    pair = {"Max": op.Max, "Min": op.Min}.get(node.op_type, op.Add)
    result = reduce(pair, node.inputs)
    return result * (1 / len(node.inputs)) if node.op_type == "Mean" else result


@rule("Pow", for_speed=True)
def plain_power(node: Node, op: Builder) -> Tensor:
    """A small whole power as products, and any other with its exponent in the base's type."""
    x, exponent = node.inputs
    if exponent.number in (2, 3, 4) and x.shape == node.y.shape:
        return reduce(op.Mul, [x] * int(exponent.number or 0))
    require(x.is_float and exponent.dtype != x.dtype, "an exponent of another type")
    return op.Pow(x, cast(op, exponent, x.dtype))


def _hard_sigmoid(op: Builder, x: Tensor, alpha: float, beta: float) -> Tensor:
    return op.Min(op.Max(x * alpha + beta, 0.0), 1.0)
