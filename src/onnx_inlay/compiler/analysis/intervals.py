"""The interval that each value can lie in, from types, constants, axis lengths and bounded ops.

Where nothing else bounds a float, its samples do, with a margin.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.analysis import dataflow
from onnx_inlay.compiler.analysis.magnitudes import Range
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import DEQUANTISE, Graph
from onnx_inlay.feeds.roles import scalar
from onnx_inlay.formats import schema

MARGIN = 16
"""A later feed may be this much larger: 24 dB, as from a quiet voice to a raised one."""
_LOOSE = 2.0**16
"""A bound beyond fp16's range mostly comes of dividing by a guard, and says less than a sample."""


class Interval(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @property
    def peak(self) -> float:
        return max(self.high, -self.low)

    @property
    def is_empty(self) -> bool:
        return self.low > self.high

    def within(self, other: tuple[float, float]) -> "Interval":
        return Interval(max(self.low, other[0]), min(self.high, other[1]))

    def hull(self, other: "Interval") -> "Interval":
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def holds(self, other: "Interval") -> bool:
        return self.low <= other.low and other.high <= self.high


_RISING: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Atan": np.arctan,
    "Ceil": np.ceil,
    "Exp": np.exp,
    "Floor": np.floor,
    "Log": lambda x: np.log(max(x, 0)),
    "Max": lambda *xs: max(xs),
    "Min": lambda *xs: min(xs),
    "Relu": lambda x: max(x, 0),
    "Round": np.round,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sqrt": lambda x: np.sqrt(max(x, 0)),
    "Tanh": np.tanh,
}
"""No input of these lowers the result by rising."""
_BOUNDED = dict.fromkeys(("Cos", "Erf", "Sign", "Sin", "Softsign"), Interval(-1, 1))
_BOUNDED |= dict.fromkeys(("HardSigmoid", "Hardmax", "Softmax"), Interval(0, 1))


def intervals(
    graph: Graph,
    samples: Mapping[str, Range],
    dtype: str = "f8",
    inputs: Mapping[str, Interval] = {},
    margin: float = MARGIN,
) -> dict[str, Interval]:
    """Give each value's interval. Those of `inputs` are known.

    Each end of a float is rounded to `dtype`, which shows what becomes of a guard there.
    """

    def fitted(name: str, interval: Interval) -> Interval:
        value = graph.values[name]
        if value.is_float:
            if name in samples and name not in inputs:
                interval = _narrowed(graph, name, interval, samples[name], margin)
            largest = float(np.finfo(dtype).max)
            ends = np.where(np.isinf(interval), interval, np.clip(interval, -largest, largest))
            interval = Interval(*map(float, ends.astype(dtype)))
        elif value.is_array:
            limits = np.iinfo(value.dtype) if value.dtype != bool else None
            interval = Interval(*map(float, np.trunc(interval)))
            interval = interval.within((limits.min, limits.max) if limits else (0, 1))
        return Interval() if interval.is_empty or np.isnan(interval).any() else interval

    def of_result(index: int, slot: int, found: Mapping[str, Interval]) -> Interval:
        node = graph.nodes[index]
        name, given = node.output[slot], [found.get(each, Interval()) for each in node.input]
        is_known = any(node.input) and not node.domain and graph.values[name].dtype != bool
        return fitted(name, _result(graph, index, slot, given) if is_known else Interval())

    with np.errstate(all="ignore"):
        known = {name: fitted(name, _of_constant(graph, name)) for name in graph.initializers}
        known |= {name: fitted(name, inputs.get(name, Interval())) for name in graph.inputs}
        return dataflow.forward(graph, known, of_result)


def whole_values(graph: Graph) -> set[str]:
    """Give the values that hold only whole numbers, whatever their type."""

    def is_whole(index: int, slot: int, found: Mapping[str, bool]) -> bool:
        node = graph.nodes[index]
        if not graph.values[node.output[slot]].is_float or node.op_type in ops.ROUNDINGS:
            return True
        operands = (name for name in node.input if name)
        return node.op_type in ops.KEEPS_WHOLE and all(found.get(name) for name in operands)

    known = {}
    for name in (*graph.initializers, *graph.inputs):
        number = scalar(graph.initializers.get(name))
        is_whole_number = number is not None and float(number).is_integer()
        known[name] = not graph.values[name].is_float or is_whole_number
    return {name for name, whole in dataflow.forward(graph, known, is_whole).items() if whole}


def _narrowed(
    graph: Graph, name: str, interval: Interval, sampled: Range, margin: float
) -> Interval:
    lowest, highest = sampled.low, sampled.high
    if _was_an_integer(graph, name):
        lowest, highest = -max(sampled.peak, 1), max(sampled.peak, 1)
    margin = margin**2 if _is_a_square(graph, name) else margin
    low = interval.low if interval.low > -_LOOSE else margin * lowest
    high = interval.high if interval.high < _LOOSE else margin * highest
    return interval.within((low, high))


def _is_a_square(graph: Graph, name: str) -> bool:
    maker = graph.producer.get(name)
    if maker is None:
        return False
    op_type = graph.nodes[maker].op_type
    return op_type == "Pow" or (op_type == "Mul" and len(graph.reads[maker]) == 1)


def _was_an_integer(graph: Graph, name: str) -> bool:
    """Samples show that a power is never negative, but not that an offset or a label is."""
    maker = graph.producer.get(name)
    is_cast = maker is not None and graph.nodes[maker].op_type == "Cast"
    return is_cast and not graph.values[graph.reads[graph.producer[name]][0]].is_float


def _of_constant(graph: Graph, name: str) -> Interval:
    """Weights that stay in their files are not read."""
    tensor, value = graph.initializers[name], graph.values[name]
    if tensor.raw_data and value.is_array and value.size == value.elements * value.dtype.itemsize:
        array = np.frombuffer(tensor.raw_data, value.dtype)
        return Interval(float(array.min()), float(array.max()))
    number = scalar(tensor)
    return Interval() if number is None else Interval(float(number), float(number))


def _result(graph: Graph, index: int, slot: int, given: Sequence[Interval]) -> Interval:
    node, (x, *others) = graph.nodes[index], given
    op_type, result = node.op_type, graph.values[node.output[slot]]
    source = graph.values[graph.reads[index][0]]
    if op_type in ops.RANKINGS and (slot or op_type != "TopK"):
        axis = schema.attribute(node, "axis", -1 if op_type == "TopK" else 0)
        return Interval(0, source.dims[axis] - 1 if source.fixed else math.inf)
    if op_type in ops.WITHIN_INPUT and (not slot or op_type == "Split"):
        return x
    if op_type == DEQUANTISE and node.input[0] in graph.pixels:
        return _arithmetic("Mul", _arithmetic("Sub", x, others[1], False), others[0], False)
    if op_type in _RISING:
        lows, highs = zip(*given, strict=True)
        return Interval(_RISING[op_type](*lows), _RISING[op_type](*highs))
    if op_type in ("Concat", "Where"):
        return _hull([end for each in given[op_type == "Where" :] for end in each])
    if op_type == "Clip" and others:
        floor, ceiling = (*others, Interval())[:2]
        raised = Interval(
            max(x.low, floor.low), max(x.high, floor.high) if node.input[1] else x.high
        )
        lowest = min(raised.low, ceiling.low) if any(node.input[2:]) else raised.low
        return Interval(lowest, min(raised.high, ceiling.high))
    if op_type in ("ReduceSum", "CumSum") and source.fixed:
        count = source.elements // (max(result.elements, 1) if op_type == "ReduceSum" else 1)
        return _hull([*x, count * x.low, count * x.high, *[0] * (op_type == "CumSum")])
    return _arithmetic(op_type, x, others[0] if others else x, len({*node.input}) == 1)


def _arithmetic(op_type: str, a: Interval, b: Interval, is_same: bool) -> Interval:
    size = Interval(max(a.low, -a.high, 0), a.peak)
    if op_type == "Abs":
        return size
    if op_type == "Neg":
        return Interval(-a.high, -a.low)
    if op_type == "Sub":
        return Interval(a.low - b.high, a.high - b.low)
    if (op_type == "Mul" and is_same) or (op_type == "Pow" and b == (2, 2)):
        return Interval(size.low * size.low, size.high * size.high)
    if op_type == "Mul":
        return _hull([x * y if x and y else 0 for x, y in product(a, b)])
    if op_type == "Div" and (b.low > 0 or b.high < 0):
        return _hull([np.divide(x, y) for x, y in product(a, b)])
    if op_type == "Mod":
        return Interval(0 if min(a.low, b.low) >= 0 else -b.peak, b.peak)
    return _BOUNDED.get(op_type, Interval())


def _hull(ends: Sequence[float]) -> Interval:
    return Interval(float(np.min(ends)), float(np.max(ends)))
