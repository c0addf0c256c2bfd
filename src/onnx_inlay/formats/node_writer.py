"""Add nodes to a graph without naming each value."""

from typing import Any

import numpy as np

from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import GraphProto, NodeProto


class NodeWriter:
    """It collects nodes for its caller to put in place. Constants go straight into the graph."""

    def __init__(self, graph: GraphProto, prefix: str, number_type: Any = None) -> None:
        """Every new name starts with `prefix`. A plain number gets the NumPy `number_type`."""
        self._graph, self._prefix, self._number_type = graph, prefix, number_type
        self.nodes: list[NodeProto] = []

    def op(self, op_type: str, *operands: Any, output: str = "", **attributes: Any) -> str:
        """Add a node, and give its result's name. An operand that is no name becomes a constant."""
        name = f"{self._prefix}{op_type}{len(self.nodes)}"
        inputs = [each if isinstance(each, str) else self.constant(each) for each in operands]
        node = schema.make_node(op_type, inputs, [output or name], **attributes)
        node.name = name
        self.nodes.append(node)
        return output or name

    def constant(self, value: Any) -> str:
        """Add an initializer, and give its name."""
        is_typed = isinstance(value, np.ndarray | np.generic)
        array = np.asarray(value, None if is_typed else self._number_type)
        name = f"{self._prefix}constant{len(self._graph.initializer)}"
        self._graph.initializer.append(schema.make_tensor(name, array))
        return name
