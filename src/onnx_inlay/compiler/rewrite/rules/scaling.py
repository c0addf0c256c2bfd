"""Carry values that strain the target's floats divided by a power of two, which is exact.

A region is the nodes around a connected set of such values. Each is rebuilt to take and give
scaled values, as far as its op allows, and the scale is undone where the values are in range again.
"""

import math
from typing import NamedTuple

from onnx_inlay.compiler.analysis.intervals import MARGIN
from onnx_inlay.compiler.analysis.magnitudes import Range, is_mask, range_of, too_large, too_small
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.views import Node, Tensor

_PRODUCTS = {"Mul": 1, "MatMul": 1, "Gemm": 1, "Conv": 1, "ConvTranspose": 1, "Div": -1}
"""With the power of their second input."""
_POWERS = {"Sqrt": 0.5, "Reciprocal": -1, "ReduceSumSquare": 2}
_SCALE_FREE = (ops.NORMALISATIONS - {"MeanVarianceNormalization"}) | {"ArgMax", "ArgMin", "Sign"}
_STEP = 4
"""Exponents are multiples of this, so that neighbours mostly share one, and roots are whole."""
_HEADROOM = 2 * MARGIN
_HEADROOM_OF_SQUARES = _HEADROOM**2
"""A value that is scaled down at all gets this much, as it may be the square of a later feed's."""
_QUIET_PEAK = 2.0**-3
"""Small values are raised no further, as a later feed may be far louder than a quiet sample."""
_LARGEST_REWRITTEN_CONSTANT = 1 << 16


class _Scaled(NamedTuple):
    """`tensor` holds the real value over `2 ** exponent`."""

    tensor: Tensor
    exponent: float


@rule(for_range=True)
def scaling(node: Node, op: Builder) -> Replacement:
    region = _Region(op)
    require(region.exponent(node.y), "ops on both sides that allow a scale")
    for index in sorted(op.graph.reach([node.index], region.neighbours)):
        region.rebuild(Node(op, index))
    return region.results


class _Region:
    def __init__(self, op: Builder) -> None:
        self._op, self._arithmetic = op, op.context.target.arithmetic
        self._carried: dict[Tensor, _Scaled] = {}
        self.results: dict[Tensor, Tensor] = {}

    def exponent(self, value: Tensor) -> int:
        """Zero for a value that is in range, or that some node needs as it is."""
        wanted = self._wanted(self._op.context.ranges.get(value.name))
        if not wanted or value.is_output or value.producer is None:
            return 0
        if value.producer.op_type in _SCALE_FREE:
            return 0
        allowed = all(map(self._allows_a_scale, [value.producer, *value.readers]))
        return wanted if allowed else 0

    def neighbours(self, index: int) -> list[int]:
        node = Node(self._op, index)
        scaled = [value for value in (*node.inputs, *node.outputs) if self.exponent(value)]
        return [near.index for value in scaled for near in (value.producer, *value.readers) if near]

    def rebuild(self, node: Node) -> None:
        self._op.standing_for = node
        if node.op_type in _PRODUCTS:
            results, exponent = self._product(node)
        elif node.op_type in _SCALE_FREE:
            x, scale = self._as_carried(node.x)
            guard = {"epsilon": node.get("epsilon") * 4.0**-scale} if node.get("epsilon") else {}
            results, exponent = self._op.copy(node, {node.x: x}, **guard), 0
        elif power := self._power(node):
            results, exponent = self._raised(node, power)
        else:
            results, exponent = self._linear(node)
        for old, new in zip(node.outputs, results, strict=True):
            wanted = self.exponent(old)
            new = self._times(new, exponent - wanted) if old.is_float else new
            self._carried[old] = _Scaled(new, wanted)
            if not wanted:
                self.results[old] = new

    def _linear(self, node: Node) -> tuple[list[Tensor], float]:
        data = (
            [node.x]
            if node.op_type in ops.SCALES_WITH_FIRST
            else [x for x in node.inputs if x.is_float]
        )
        present = [self._as_carried(x).exponent for x in data if not x.is_constant]
        exponent = max([*present, self.exponent(node.y) or -math.inf])
        return self._op.copy(node, {x: self._at(x, exponent) for x in data}), exponent

    def _raised(self, node: Node, power: float) -> tuple[list[Tensor], float]:
        exponent, wanted = self._as_carried(node.x).exponent, self.exponent(node.y)
        if not self._holds(node.y, exponent * power) or self._holds(node.x, wanted / power):
            exponent = wanted / power
        return self._op.copy(node, {node.x: self._at(node.x, exponent)}), exponent * power

    def _product(self, node: Node) -> tuple[list[Tensor], float]:
        a, b, *bias = node.inputs
        if a is b:
            require(node.op_type == "Mul", "two different factors")
            return self._raised(node, 2)
        powers = {a: 1, b: _PRODUCTS[node.op_type]}
        exponents = {x: self._as_carried(x).exponent for x in powers}
        natural = sum(exponents[x] * powers[x] for x in powers)
        excess = self.exponent(node.y) - natural
        # One factor takes up the difference: a small constant if it can, as that adds no node.
        able = [x for x in powers if self._holds(x, exponents[x] + excess * powers[x])]
        free = [x for x in able if x.is_constant and x.size <= _LARGEST_REWRITTEN_CONSTANT]
        if free or not self._holds(node.y, natural):
            live = [x for x in (*able, a, b) if not x.is_constant]
            chosen = (free or live)[0]
            exponents[chosen] += excess * powers[chosen]
            natural += excess
        inputs = {x: self._at(x, exponent) for x, exponent in exponents.items()}
        inputs |= {x: self._at(x, natural) for x in bias}
        return self._op.copy(node, inputs), natural

    def _allows_a_scale(self, node: Node) -> bool:
        known = (ops.SCALES_WITH_FIRST, ops.SCALES_WITH_ALL, _PRODUCTS, _SCALE_FREE)
        if node.index not in self._op.context.on_npu:
            return False
        if node.op_type == "Cast":
            return node.x.is_float and node.y.is_float
        if node.op_type == "Clip" and node.proto.attribute:  # its bounds are no inputs
            return False
        return any(node.op_type in family for family in known) or bool(self._power(node))

    def _power(self, node: Node) -> float | None:
        return node.inputs[1].number if node.op_type == "Pow" else _POWERS.get(node.op_type)

    def _as_carried(self, value: Tensor) -> _Scaled:
        if value.is_constant and value not in self._carried:
            exponent = self._wanted(self._range(value))
            self._carried[value] = _Scaled(self._times(value, -exponent), exponent)
        return self._carried.get(value, _Scaled(value, 0))

    def _at(self, value: Tensor, exponent: float) -> Tensor:
        carried = _Scaled(value, 0) if value.is_constant else self._as_carried(value)
        return self._times(carried.tensor, carried.exponent - exponent)

    def _times(self, value: Tensor, exponent: float) -> Tensor:
        """In steps whose factors are themselves normal floats."""
        longest = -math.log2(self._arithmetic.smallest_normal)
        while exponent:
            step = max(-longest, min(exponent, longest))
            value, exponent = value * 2.0**step, exponent - step
        return value

    def _range(self, value: Tensor) -> Range | None:
        if value.is_constant:
            return range_of(value.value)
        return self._op.context.ranges.get(value.name)

    def _holds(self, value: Tensor, exponent: float) -> bool:
        """Is the value well within range, when it is carried with this exponent?"""
        found, arithmetic = self._range(value), self._arithmetic
        peak = found.peak * 2.0**-exponent if found and found.peak else 1
        return _HEADROOM * arithmetic.smallest_normal <= peak <= arithmetic.largest / _HEADROOM

    def _wanted(self, found: Range | None) -> int:
        arithmetic = self._arithmetic
        if found and is_mask(found, arithmetic) and found.peak > _HEADROOM * arithmetic.largest:
            return 0  # no scale keeps both a mask and the values beside it
        if found and too_large(found, arithmetic):
            excess = _HEADROOM_OF_SQUARES * found.peak / arithmetic.largest
            return _STEP * math.ceil(math.log2(excess) / _STEP)
        has_faint_rows = found and found.quietest_row < arithmetic.smallest_normal
        if found and (
            too_small(found, arithmetic) or (has_faint_rows and found.peak < _QUIET_PEAK)
        ):
            return _STEP * math.ceil(math.log2(found.peak / _QUIET_PEAK) / _STEP)
        return 0
