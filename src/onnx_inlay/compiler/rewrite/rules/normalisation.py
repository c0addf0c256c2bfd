"""A division by the root of a sum of squares, however it is spelt, as one op.

The target's own kernel keeps the squares in a wider type.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import UnfitError, require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.shapes import cast, on_rows, reduced_axes
from onnx_inlay.compiler.rewrite.views import Node, Tensor

_KEEPS_VALUES = ops.RESHAPES | {"Cast", "Expand"}
_LARGEST_GUARD = 1e-4


class _Statistic(NamedTuple):
    """A value that equals `factor * (mean(x * x) + epsilon) ** power`."""

    value: Tensor
    factor: float
    power: float = 1
    epsilon: float = 0
    exact: bool = True
    mean: Tensor | None = None
    """Of `x`, if its square was taken off. The statistic is then that of `x` less its mean."""


@rule("Pow Mul ReduceSumSquare ReduceL2", for_range=True, for_speed=True)
def normalisation(node: Node, op: Builder) -> Replacement:
    x, reduction = node.x, _reduction_of_squares(node)
    axes = reduced_axes(reduction)
    count = 1 if reduction.op_type == "ReduceMean" else math.prod(x.shape[axis] for axis in axes)
    power = 0.5 if reduction.op_type == "ReduceL2" else 1
    for statistic in _derived(_Statistic(reduction.y, count**power, power), x, axes):
        for last in statistic.value.readers:
            divided = _centred(last, x, statistic.mean) if statistic.mean else x
            if divided and (gain := _gain(last, divided, statistic)):
                op.exact = statistic.exact
                return _replace(last, divided, axes, gain, statistic.epsilon, op)
    raise UnfitError("nothing divides the values by their size")


def _reduction_of_squares(node: Node) -> Node:
    if node.op_type.startswith("Reduce"):
        return node
    require(squares(node), "a square")
    readers = node.y.readers
    require([r.op_type for r in readers] in (["ReduceMean"], ["ReduceSum"]), "a sum of squares")
    return readers[0]


def _derived(statistic: _Statistic, x: Tensor, axes: list[int]) -> Iterator[_Statistic]:
    yield statistic
    for reader in statistic.value.readers:
        if following := _as_a_variance(reader, statistic, x, axes) or _step(reader, statistic):
            yield from _derived(following._replace(value=reader.y), x, axes)


def _as_a_variance(node: Node, old: _Statistic, x: Tensor, axes: list[int]) -> _Statistic | None:
    """The mean of the squares less the square of the mean, as Flax and Keras write it."""
    is_plain = (old.factor, old.power, old.mean) == (1, 1, None)
    square = node.inputs[1].producer if node.op_type == "Sub" and node.x is old.value else None
    if not (is_plain and square and squares(square) and (mean := square.x.producer)):
        return None
    is_its_mean = mean.op_type == "ReduceMean" and mean.x is x and reduced_axes(mean) == axes
    return old._replace(mean=mean.y) if is_its_mean else None


def _centred(last: Node, x: Tensor, mean: Tensor) -> Tensor | None:
    """Give the input of `last` that is `x` less its mean."""
    for tensor in last.inputs:
        maker = tensor.producer
        if maker and maker.op_type == "Sub" and maker.x is x and maker.inputs[1] is mean:
            return tensor
    return None


def squares(node: Node) -> bool:
    if node.op_type == "Pow":
        return node.inputs[1].number == 2
    return node.op_type == "Mul" and node.inputs[1] is node.x


def _step(node: Node, old: _Statistic) -> _Statistic | None:
    def raised(exponent: float, times: float = 1) -> _Statistic:
        return old._replace(factor=times * old.factor**exponent, power=old.power * exponent)

    op_type, first = node.op_type, node.x is old.value
    if op_type in _KEEPS_VALUES or op_type in ("Sqrt", "Reciprocal"):
        return raised({"Sqrt": 0.5, "Reciprocal": -1}.get(op_type, 1))
    if op_type == "Clip" and node.get("max", math.inf) < np.finfo(np.float32).max:
        return None
    numbers = [tensor.number for tensor in node.inputs if tensor is not old.value]
    number = node.get("min") if op_type == "Clip" else numbers[0] if len(numbers) == 1 else None
    if number is None or (number <= 0 and op_type != "Pow"):
        return old if number == 0 and op_type in ("Add", "Max", "Clip") else None
    if op_type == "Mul":
        return raised(1, number)
    if op_type == "Div":
        return raised(1, 1 / number) if first else raised(-1, number)
    if op_type == "Pow" and first:
        return raised(number)
    guard = number / old.factor
    if op_type == "Add" and old.power == 1:
        return old._replace(epsilon=old.epsilon + guard)
    # Other guards against zero differ from an epsilon only for values about as small as they are.
    if op_type in ("Add", "Max", "Clip") and old.power > 0:
        epsilon = guard ** (1 / old.power)
        if epsilon <= _LARGEST_GUARD**2:
            return old._replace(epsilon=old.epsilon + epsilon, exact=False)
    return None


def _gain(last: Node, x: Tensor, statistic: _Statistic) -> float | None:
    """If `last` gives `x` over its root mean square, the factor by which it does."""
    if (last.op_type, statistic.power) not in (("Mul", -0.5), ("Div", 0.5)):
        return None
    others = [tensor for tensor in last.inputs if tensor is not statistic.value]
    if len(others) != 1 or _before_casts(others[0]) is not _before_casts(x):
        return None
    if last.op_type == "Mul":
        return statistic.factor
    return 1 / statistic.factor if last.x is others[0] else None


def _before_casts(x: Tensor) -> Tensor:
    while x.producer and x.producer.op_type == "Cast" and x.producer.x.is_float:
        x = x.producer.x
    return x


def _replace(
    last: Node, x: Tensor, axes: list[int], gain: float, epsilon: float, op: Builder
) -> Replacement:
    result, scale = last.y, np.full(math.prod(x.shape[axis] for axis in axes), gain)
    on_last_axis = axes == [x.rank - 1]
    if on_last_axis and not result.is_output and [r.op_type for r in result.readers] == ["Mul"]:
        (weighting,) = result.readers
        weights = [t for t in weighting.inputs if t.is_constant and t.shape[-1:] == [t.size]]
        if weights and weighting.y.shape == x.shape:
            result, scale = weighting.y, scale * weights[0].value.ravel()

    def normalise(rows: Tensor) -> Tensor:
        weight = op.constant(scale, rows.dtype)
        return op.SimplifiedLayerNormalization(rows, weight, axis=-1, epsilon=epsilon)

    direct = on_last_axis and x.rank < op.context.target.highest_rank
    return {
        result: cast(op, normalise(x) if direct else on_rows(op, x, axes, normalise), result.dtype)
    }
