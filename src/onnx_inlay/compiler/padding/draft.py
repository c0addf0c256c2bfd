"""The nodes of a padded graph, while they are being written."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis.size_expressions import CASTS, DIMENSION, Expression, Size
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.recipe import Reason
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import element_of
from onnx_inlay.formats.schema import AttributeProto, NodeProto, TensorProto

PREFIX = "inlay_padding"
FOR_PADDING = Reason(
    "it pads, crops or works out sizes for --up-to", "Nothing to change.", blocks=False
)


CHECKED = "checked"
"""The stage of a dimension's value that has passed every guard."""


def dimension_value(name: str, stage: str) -> str:
    """Name the int64[1] that holds a dimension's size. `guards` writes them."""
    return f"{PREFIX}/{name}/{stage}"


class Draft:
    """An operand is a value's name, an expression or a constant. Plain integers become int64."""

    def __init__(self, graph: Graph) -> None:
        self.opset = graph.opset
        self.nodes: list[NodeProto] = []
        self.tensors: dict[bytes, TensorProto] = {}
        self.held: dict[str, Reason] = {}
        """The nodes that must stay on the CPU."""
        self.stands_for: dict[str, str] = {}
        self.current = NodeProto()
        """The old node that is being replaced."""
        self.late_guards: list[str] = []
        """Guards that nothing reads, and that an output must therefore wait for."""
        self._results: dict[bytes, str] = {}
        self._expressions: dict[tuple[Expression, str], str] = {}

    def size(self, size: Any, stage: str = CHECKED) -> str:
        """Compute an expression or a number on the CPU, as a tensor of one element."""
        if not isinstance(size, Expression):
            return self.operand(np.array([size], np.int64 if type(size) is int else None))
        if size.op == DIMENSION:
            return dimension_value(size.operands[0], stage)
        if (size, stage) not in self._expressions:
            operands = [self.size(operand, stage) for operand in size.operands]
            if size.op in CASTS:
                name = self.cpu("Cast", *operands, to=element_of(np.dtype(CASTS[size.op]).name))
            else:
                name = self.cpu(size.op, *operands)
            self._expressions[size, stage] = name
        return self._expressions[size, stage]

    def shape(self, sizes: Sequence[Size]) -> str:
        """Compute several sizes on the CPU, as one vector."""
        if all(isinstance(size, int) for size in sizes):
            return self.operand(sizes)
        return self.cpu("Concat", *map(self.size, sizes), axis=0)

    def cpu(self, op_type: str, *operands: Any, **attributes: Any) -> str:
        """Work on sizes and masks. Asking twice gives one value, so equal names are equal sizes."""
        return self.cpu_with(op_type, operands, self._node(op_type, (), attributes).attribute)

    def cpu_with(
        self, op_type: str, operands: Sequence[Any], attributes: Iterable[AttributeProto]
    ) -> str:
        """As `cpu`, with another node's attributes."""
        node = self._node(op_type, operands, {})
        node.attribute.extend(attributes)
        if (key := node.SerializeToString()) not in self._results:
            self._results[key] = self.keep(self._named(node, PREFIX), FOR_PADDING)
        return self._results[key]

    def writing(self, result: str, op_type: str, *operands: Any, **attributes: Any) -> str:
        """As `cpu`, where the result must have this name."""
        node = self._node(op_type, operands, attributes)
        node.name = f"{result}/{op_type}"
        node.output.append(result)
        return self.keep(node, FOR_PADDING)

    def npu(self, op_type: str, *operands: Any, **attributes: Any) -> str:
        """Work on padded data, as part of the current node's."""
        node = self._named(self._node(op_type, operands, attributes), self.current.name)
        self.stands_for[node.name] = self.current.name
        return self.keep(node)

    def again(self, operands: Mapping[int, Any], **attributes: Any) -> Sequence[str]:
        """Write the current node with these inputs and attributes. None removes an attribute."""
        node = NodeProto.FromString(self.current.SerializeToString())
        given = {name: value for name, value in attributes.items() if value is not None}
        kept = [each for each in node.attribute if each.name not in attributes]
        del node.attribute[:]
        node.attribute.extend([*kept, *self._node(node.op_type, (), given).attribute])
        node.input.extend([""] * (max(operands, default=0) + 1 - len(node.input)))
        for slot, operand in operands.items():
            node.input[slot] = self.operand(operand)
        node.output[:] = [name and f"{name}/padded" for name in node.output]
        self.keep(node)
        return list(node.output)

    def keep(self, node: NodeProto, reason: Reason | None = None) -> str:
        self.nodes.append(node)
        if reason:
            self.held[node.name] = reason
        return str(node.output[0])

    def operand(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        if isinstance(value, Expression):
            return self.size(value)
        array = value if isinstance(value, np.ndarray | np.generic) else np.array(value, np.int64)
        tensor = schema.make_tensor("", np.asarray(array))
        key, tensor.name = tensor.SerializeToString(), f"{PREFIX}/constant{len(self.tensors)}"
        return self.tensors.setdefault(key, tensor).name

    def _node(
        self, op_type: str, operands: Sequence[Any], settings: Mapping[str, Any]
    ) -> NodeProto:
        node = schema.make_node(op_type, map(self.operand, operands), [])
        for name, value in settings.items():
            if isinstance(value, str):
                node.attribute.add(name=name, type=AttributeProto.STRING, s=value.encode())
            elif isinstance(value, int):
                node.attribute.add(name=name, type=AttributeProto.INT, i=value)
            else:
                node.attribute.add(name=name, type=AttributeProto.INTS, ints=value)
        return node

    def _named(self, node: NodeProto, prefix: str) -> NodeProto:
        node.name = f"{prefix}/{node.op_type}{len(self.nodes)}"
        node.output.append(node.name)
        return node
