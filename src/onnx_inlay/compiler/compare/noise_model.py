"""Run some of a model's nodes on the CPU as a right NPU would: with its rounding and its range.

Some graphs amplify rounding, so no fixed threshold tells noise from a wrong kernel. How far the
noise model strays shows how far a right NPU may.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import contracts
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.formats.elements import FLOAT, element_of
from onnx_inlay.formats.node_writer import NodeWriter
from onnx_inlay.formats.schema import GraphProto, ModelProto, NodeProto
from onnx_inlay.targets.protocol import Arithmetic

_SCRAMBLE = 20011.0
_REACH = 3**0.5
"""Of uniform noise whose root mean square is one."""
_FITTED = 64.0
"""The largest input at which the kernels' errors were measured."""
_ARITHMETIC = ops.COMPARISONS | {"Add", "Sub", "Mul", "Div", "Where", "MatMul", "Gemm", "Conv"}
"""Their constants are data. Other ops' are often scales, where noise would change a shape."""


class Noise(NamedTuple):
    strength: float = 0
    """In rounding steps, for kernels that round along the way. Zero is rounding alone."""
    seed: int = 0


ROUNDING = Noise()
KERNELS = Noise(1)
"""Also what the target's table gives for each op, and what each group was measured to add."""
PROVOKING = tuple(Noise(4, seed) for seed in range(1, 5))
"""Whether a decision flips is chance, so it gets several strong tries."""


class NoiseModel(NamedTuple):
    graph: Graph
    arithmetic: Arithmetic
    fused: Collection[str] = ()
    """Values inside fusions, which the target never holds as floats."""
    measured: Mapping[str, float] = {}
    """The relative error that the group which writes a value showed when it ran alone."""

    def applied(
        self,
        model: ModelProto,
        positions: Collection[int],
        aliases: Mapping[str, str],
        noise: Noise,
    ) -> ModelProto:
        """Disturb what the nodes at `positions` read and write. `aliases` has the real names."""
        graph, noisy = self.graph, ModelProto()
        noisy.CopyFrom(model)
        chosen = [noisy.graph.node[position] for position in sorted(positions)]
        disturber = _Disturber(self, noisy.graph, noise)
        made_here = {name for node in chosen for name in node.output}
        for node in chosen:
            for slot, name in enumerate(node.input):
                if name and name not in made_here:
                    node.input[slot] = disturber.entering(name, aliases.get(name, name), node)
            for slot, name in enumerate(node.output):
                if name and not graph.is_constant(name):
                    node.output[slot] = disturber.written(name, node)
        noisy.graph.node.extend(disturber.writer.nodes)
        return noisy


class _Disturber:
    def __init__(self, facts: NoiseModel, model: GraphProto, noise: Noise) -> None:
        self._graph, self._arithmetic, self._fused, self._measured = facts
        self._noise, self.writer = noise, NodeWriter(model, "inlay_noise/", np.float32)
        self._entered: dict[str, str] = {}
        self._numbers: dict[float, str] = {}

    def entering(self, name: str, real: str, reader: NodeProto) -> str:
        """Returns the value to read in its place."""
        graph, value = self._graph, self._graph.values[real]
        if graph.is_constant(real) and not (value.is_float and reader.op_type in _ARITHMETIC):
            return name
        if name not in self._entered:
            if value.is_float:
                self._entered[name] = self._op("Cast", self._rounded(name), to=value.element)
            elif self._is_narrowed(real):
                self._entered[name] = self._op("Cast", self._stepped(name, real), to=value.element)
        return self._entered.get(name, name)

    def written(self, name: str, node: NodeProto) -> str:
        """Returns the value to write in its place."""
        value, exact = self._graph.values[name], f"{name}/inlay_exact"
        if value.is_float and name in self._fused:
            result = self._fitted(self._op("Cast", exact, to=FLOAT), node)
        elif value.is_float:
            result = self._rounded(self._dithered(exact, name, node))
        elif value.dtype.itemsize <= 2 and value.elements > 1 and self._graph.is_quantised(name):
            result = self._stepped(exact, name)
        else:
            return name
        self._op("Cast", result, output=name, to=value.element)
        return exact

    def _op(self, op_type: str, *operands: str | float, **settings: Any) -> str:
        """Add a node. Equal numbers are one constant, as each more slows a session's start."""
        for number in operands:
            if not isinstance(number, str) and number not in self._numbers:
                self._numbers[number] = self.writer.constant(number)
        names = (each if isinstance(each, str) else self._numbers[each] for each in operands)
        return self.writer.op(op_type, *names, **settings)

    def _rounded(self, x: str) -> str:
        largest = self._arithmetic.largest
        within = self._clipped(self._op("Cast", x, to=FLOAT), -largest, largest)
        narrow = self._op("Cast", within, to=element_of(self._arithmetic.dtype))
        return self._op("Cast", narrow, to=FLOAT)

    def _dithered(self, x: str, real: str, node: NodeProto) -> str:
        if not self._noise.strength or node.op_type in ops.MOVES_DATA:
            return x
        largest = self._arithmetic.largest
        x = self._clipped(self._op("Cast", x, to=FLOAT), -largest, largest)
        along_the_way = self._noise.strength * self._arithmetic.rounding
        error = self._uniform(x, max(along_the_way, _REACH * self._measured.get(real, 0)))
        # Whole numbers, such as a mask's ones, come out of any kernel unchanged.
        error = self._op("Mul", error, self._op("Ceil", self._fraction(x)))
        return self._fitted(self._op("Add", x, self._op("Mul", x, error)), node)

    def _fitted(self, y: str, node: NodeProto) -> str:
        """The error of a table or a fit does not shrink with its result.

        It has one sign, as it does not average out in the sums that follow, and chance would.
        """
        known = self._arithmetic.kernel_errors.get(node.op_type)
        if not (known and self._noise.strength):
            return y
        x = self._clipped(self._op("Cast", node.input[0], to=FLOAT), -_FITTED, _FITTED)
        size = self._op("Add", self._op("Mul", self._op("Abs", x), known.of_input), known.absolute)
        return self._op("Add", y, size)

    def _stepped(self, x: str, real: str) -> str:
        limits = np.iinfo(self._graph.values[real].dtype)
        spare_bits = limits.bits - self._arithmetic.weight_bits
        reach = 2 ** (spare_bits - 1) if self._is_narrowed(real) else 0.75  # a third move
        x = self._op("Cast", x, to=FLOAT)
        steps = self._op("Floor", self._op("Add", self._uniform(x, reach), 0.5))
        return self._clipped(self._op("Add", x, steps), limits.min, limits.max)

    def _is_narrowed(self, name: str) -> bool:
        """Is it an activation in a weight's place, with more bits than a weight may have?"""
        graph = self._graph
        wide = 8 * graph.values[name].dtype.itemsize > self._arithmetic.weight_bits
        dequantisers = [node for node in graph.consumers.get(name, ()) if graph.is_qdq(node)]
        return wide and any(
            contracts(graph, node) and graph.writes[dequantiser][0] in graph.nodes[node].input[1:]
            for dequantiser in dequantisers
            for node in graph.successors(dequantiser)
        )

    def _uniform(self, x: str, reach: float) -> str:
        """Hashed from the values: the CPU lacks random ops in some opsets."""
        spread = self._op("Log", self._op("Add", self._op("Abs", x), 1e-30))
        hashed = self._fraction(self._op("Mul", spread, _SCRAMBLE + 977 * self._noise.seed))
        return self._op("Mul", self._op("Sub", hashed, 0.5), 2 * reach)

    def _fraction(self, x: str) -> str:
        return self._op("Sub", x, self._op("Floor", x))

    def _clipped(self, x: str, low: float, high: float) -> str:
        return self._op("Min", self._op("Max", x, low), high)
