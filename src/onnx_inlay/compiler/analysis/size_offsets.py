"""Find the distance between two integers that the data decide, where the data cancel out."""

from collections.abc import Mapping

import numpy as np

from onnx_inlay.compiler.analysis.size_contents import MOST_ELEMENTS, tensor_of_constant
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import Value, is_random
from onnx_inlay.compiler.ir.order import execution_order
from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import GraphProto, NodeProto, TensorProto

Element = tuple[str, int]
"""A value's name, and a place in it."""
Sum = Mapping[Element | None, int]
"""A multiple of each element. None has the constant term."""


def following_from_sizes(graph: GraphProto) -> set[str]:
    """Return the values that follow from constants and shapes alone."""
    found = schema.initializer_names(graph) - {value.name for value in graph.input}
    for node in (graph.node[index] for index in execution_order(graph)):
        is_repeatable = found.issuperset(schema.reads(node)) and not is_random(node)
        if is_repeatable or node.op_type in ("Shape", "Size"):
            found.update(node.output)
    return found


def combined(first: Sum, second: Sum, times: int) -> Sum:
    """Add a multiple of the second sum to the first."""
    totals = {key: first.get(key, 0) + times * second.get(key, 0) for key in (*first, *second)}
    return {key: total for key, total in totals.items() if total}


class Offsets:
    """Each element of each small integer tensor, as a sum of others."""

    def __init__(self, graph: GraphProto, values: Mapping[str, Value]) -> None:
        self._values = values
        self._sums: dict[str, list[Sum]] = {}
        self._results: dict[str, str] = {}
        inputs = {value.name for value in graph.input}
        for tensor in (tensor for tensor in graph.initializer if tensor.name not in inputs):
            self._constant(tensor.name, tensor)
        for node in (graph.node[index] for index in execution_order(graph)):
            if node.op_type == "Constant" and (value := tensor_of_constant(node)):
                self._constant(node.output[0], value)
            elif len(node.output) == 1 and self._is_small(node.output[0]) and not is_random(node):
                self._sums[node.output[0]] = self._followed(node) or self.of(self._first_like(node))

    def of(self, name: str) -> list[Sum]:
        """Return a sum for each element. A large or unfixed tensor has none."""
        if name in self._sums or not self._is_small(name):
            return self._sums.get(name, [])
        return [{(name, place): 1} for place in range(self._values[name].elements)]

    def constants(self, name: str) -> list[int] | None:
        sums = self.of(name)
        is_constant = sums and all(each.keys() <= {None} for each in sums)
        return [each.get(None, 0) for each in sums] if is_constant else None

    def _is_small(self, name: str) -> bool:
        value = self._values.get(name, Value("", None))
        is_index = value.dtype in (np.int32, np.int64)
        return is_index and value.fixed and value.elements <= MOST_ELEMENTS

    def _constant(self, name: str, tensor: TensorProto) -> None:
        if self._is_small(name) and not tensor.external_data:
            numbers = schema.array_of(tensor).ravel().tolist()
            self._sums[name] = [combined({}, {None: number}, 1) for number in numbers]

    def _followed(self, node: NodeProto) -> list[Sum]:
        """Return nothing for an op that is not linear."""
        count, operands = self._values[node.output[0]].elements, [*map(self.of, node.input)]
        is_vector = len(self._values[node.output[0]].dims) <= 1
        if node.op_type in ops.RESHAPES or node.op_type == "Cast":
            return operands[0]
        if not (is_vector and all(operands)):
            return []
        if node.op_type == "Concat":
            return [each for operand in operands for each in operand]
        if node.op_type not in ("Add", "Mul", "Sub"):
            return []
        pairs = list(zip(*(each * (count // len(each)) for each in operands), strict=True))
        if node.op_type != "Mul":
            return [combined(a, b, 1 if node.op_type == "Add" else -1) for a, b in pairs]
        pairs = [(a, b) if b.keys() <= {None} else (b, a) for a, b in pairs]
        if all(factor.keys() <= {None} for _, factor in pairs):
            return [combined({}, each, factor.get(None, 0)) for each, factor in pairs]
        return []

    def _first_like(self, node: NodeProto) -> str:
        """Return the result of the first node that does the same work. Exporters repeat it."""
        operands = [self.of(name) or name for name in node.input]
        work = repr((node.op_type, operands, [a.SerializeToString() for a in node.attribute]))
        return self._results.setdefault(work, node.output[0])
