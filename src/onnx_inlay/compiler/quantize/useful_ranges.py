"""The part of each value's range that its readers can tell apart.

A mask of the lowest float would leave one step for all the real scores. But Softmax cannot tell
that mask from a score a little below the rest, so the range can end there.
"""

import math
from collections.abc import Mapping

import numpy as np

from onnx_inlay.compiler.analysis.intervals import Interval
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.quantize import operands
from onnx_inlay.compiler.quantize.spreads import Spread
from onnx_inlay.feeds.roles import LEAST_FILL

_UNSATURATED = {
    "Erf": Interval(-4, 4),
    "Gelu": Interval(-5),
    "HardSwish": Interval(-3),
    "Relu": Interval(0),
    "Sigmoid": Interval(-12, 12),
    "Tanh": Interval(-6, 6),
}
"""Beyond these, the result moves by less than a step of 16 bits."""
_SELECTING = ops.REARRANGES | ops.family("Concat Max Min Where")
_MAXIMA = ops.family("GlobalMaxPool MaxPool ReduceMax")
_SPARE = {8: 1 / 16, 16: 1}
"""By bits, how far a fill lies beyond the real values, as a share of their range."""


class UsefulRanges:
    def __init__(self, graph: Graph, spreads: Mapping[str, Spread], bits: int) -> None:
        self._graph, self._spreads, self._bits = graph, spreads, bits
        self._of_values: dict[str, Interval] = {}
        for node in reversed(graph.live):
            self._of_values |= {name: self._of_readers(name) for name in graph.writes[node]}
        self._of_values |= {name: self._of_readers(name) for name in graph.inputs}

    def of_value(self, name: str) -> Interval:
        return self._of_values.get(name, Interval())

    def of_input(self, index: int, slot: int) -> Interval:
        node = self._graph.nodes[index]
        op_type, result = node.op_type, self.of_value(node.output[0])
        if op_type == "Softmax":
            return self._of_scores(node.input[0])
        if op_type == "Clip":
            ends = [self._range(name) if name else Interval() for name in (*node.input[1:], "", "")]
            return Interval(ends[0].low, ends[1].high) if slot == 0 else Interval()
        if op_type in _MAXIMA:
            return Interval(self._around(node.output[0]).low)
        if op_type == "ReduceMin":
            return Interval(high=self._around(node.output[0]).high)
        if op_type == "ReduceLogSumExp":
            return Interval(self._around(node.output[0]).low - self._depth(node.input[0]))
        if op_type == "Exp" and 0 < (highest := self._range(node.output[0]).high) < math.inf:
            return Interval(min(math.log(highest), 0) - self._depth(node.input[0]))
        if op_type in ops.RANKINGS or op_type == "LogSoftmax":
            return self._of_filled(node.input[0], is_exponential=op_type == "LogSoftmax")
        if op_type in _SELECTING and len(node.output) == 1:
            return result
        if op_type in ("Add", "Sub") and result.high == math.inf:
            return self._of_term(index, slot, result.low)
        if op_type == "Mul" and result.high == math.inf and -math.inf < result.low < 0:
            return self._of_factor(node.input[1 - slot], result.low)
        return _UNSATURATED.get(op_type, Interval())

    def _of_readers(self, name: str) -> Interval:
        graph, found = self._graph, []
        for reader in graph.consumers.get(name, ()):
            slots = [slot for slot, read in enumerate(graph.nodes[reader].input) if read == name]
            found += [self.of_input(reader, slot) for slot in slots] or [Interval()]
        if name in graph.outputs or not found:
            return Interval()
        return Interval(min(each.low for each in found), max(each.high for each in found))

    def _of_scores(self, name: str) -> Interval:
        if name not in self._spreads or math.isinf(peak := self._spreads[name].lowest_peak):
            return Interval()
        return Interval(min(peak, 0) - self._depth(name))

    def _depth(self, scores: str) -> float:
        """A whole row this far below its best must weigh less than one step of the result."""
        return math.log(max(self._graph.values[scores].dims, default=1) * 2**self._bits)

    def _around(self, name: str) -> Interval:
        """Give a value's range, with room for later feeds on each side."""
        low, high = self._range(name)
        spare = _SPARE[self._bits] * (max(high, 0) - min(low, 0) or 1)
        return Interval(min(low - spare, 0), max(high + spare, 0))

    def _of_filled(self, name: str, *, is_exponential: bool) -> Interval:
        """A fill that is there to lose a ranking need only lie beyond the values that it hides."""
        graph = self._graph
        while name in graph.producer:
            maker = graph.nodes[graph.producer[name]]
            if maker.op_type == "Where":
                data, fill = sorted(maker.input[1:], key=graph.is_constant)
                low, high = self._around(data)
                low -= self._depth(name) if is_exponential else 0
                # The logarithm of a finite fill's weight shows the fill.
                least = math.inf if is_exponential else LEAST_FILL * max(high, -low)
                fills = self._range(fill) if fill in graph.initializers else Interval(0, 0)
                if fills.high <= -least:
                    return Interval(low)
                return Interval(high=high) if fills.low >= least else Interval()
            if maker.op_type not in ops.REARRANGES:
                break
            name = maker.input[0]
        return Interval()

    def _of_term(self, index: int, slot: int, floor: float) -> Interval:
        """It must be able to bring the other term's highest value down to the floor."""
        node = self._graph.nodes[index]
        other = self._range(node.input[1 - slot])
        if node.op_type == "Add":
            return Interval(min(floor - 2 * max(other.high, 0), 0))
        if slot == 0:
            return Interval(min(floor + 2 * min(other.low, 0), 0))
        return Interval(high=max(2 * max(other.high, 0) - floor, 0))

    def _of_factor(self, other: str, floor: float) -> Interval:
        """Of a fill that multiplies ones and zeros, or of scores that are scaled."""
        low, high = self._range(other)
        if other in self._spreads and self._spreads[other].is_whole and low * high >= 0:
            return Interval(floor) if high > 0 else Interval(high=-floor)
        if other in self._graph.initializers and low * high > 0:
            return Interval(floor / low) if low > 0 else Interval(high=floor / high)
        return Interval()

    def _range(self, name: str) -> Interval:
        if name in self._spreads and self._spreads[name].low <= self._spreads[name].high:
            return Interval(self._spreads[name].low, self._spreads[name].high)
        if name in self._graph.initializers and self._graph.values[name].dtype == np.float32:
            array = operands.constant(self._graph, name)
            return Interval(float(array.min()), float(array.max()))
        return Interval()
