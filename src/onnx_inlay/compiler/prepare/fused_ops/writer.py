"""Write one fused node's plain form, in any opset and with no need of fixed sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_inlay.compiler.ir.graph import Value
from onnx_inlay.formats import schema
from onnx_inlay.formats.node_writer import NodeWriter
from onnx_inlay.formats.schema import ModelProto, NodeProto

CONTRIB = "com.microsoft"
PLAIN = "/inlay_plain/"
"""It follows the fused node's name in the names of its parts."""
_AXES_AS_INPUT = {"ReduceMax": 18, "ReduceSum": 13, "Squeeze": 13, "Unsqueeze": 13}
"""The opset from which each op's axes are an input."""


class NoPlainFormError(Exception):
    """The node has a setting that is not spelt out here, so it stays as it is."""


def ints(*values: int) -> Any:
    return np.array(values, np.int64)


class Writer(NodeWriter):
    """Plain numbers get the type of the node's first result."""

    def __init__(self, model: ModelProto, node: NodeProto, values: Mapping[str, Value]) -> None:
        self.node, self._values = node, values
        self.result_type = values[node.output[0]]
        standard = (each for each in model.opset_import if each.domain in ("", "ai.onnx"))
        self.opset = next((each.version for each in standard), 0)
        super().__init__(model.graph, node.name + PLAIN, self.result_type.dtype)

    def inputs(self, count: int) -> list[str]:
        """Give the first so many, with an empty name for each that is absent."""
        return [*self.node.input, *[""] * count][:count]

    def get(self, name: str, default: Any = None) -> Any:
        return schema.attribute(self.node, name, default)

    def settings(self, *, without: str = "") -> dict[str, Any]:
        """Give the node's attributes, but for those whose names start so."""
        names = (each.name for each in self.node.attribute)
        kept = (name for name in names if not (without and name.startswith(without)))
        return {name: self.get(name) for name in kept if self.get(name) is not None}

    def rank(self, name: str) -> int:
        if (shape := self._values[name].shape) is None:
            raise NoPlainFormError(f"the rank of {name!r} is unknown")
        return len(shape)

    def known_size(self, name: str, axis: int) -> int | None:
        """Give a size of one of the model's own values, if it is fixed."""
        size = (self._values[name].shape or {axis: None})[axis]
        return size if isinstance(size, int) else None

    def fixed_size(self, name: str, axis: int) -> int:
        if (size := self.known_size(name, axis)) is None:
            raise NoPlainFormError(f"a size of {name!r} is unknown")
        return size

    def size(self, x: str, axis: int) -> str:
        """Give a size as a scalar of the graph."""
        return self.op("Gather", self.op("Shape", x), np.int64(axis))

    def positions(self, count: Any) -> str:
        return self.op("Range", np.int64(0), count, np.int64(1))

    def as_float(self, x: str) -> str:
        return self.op("Cast", x, to=self.result_type.element)

    def plus(self, x: str, *terms: str) -> str:
        """Add those of the terms that are present."""
        for term in filter(None, terms):
            x = self.op("Add", x, term)
        return x

    def part(self, x: str, axis: int, start: int, end: int) -> str:
        return self.op("Slice", x, ints(start), ints(end), ints(axis))

    def along(self, op_type: str, x: str, axes: Sequence[int], **attributes: Any) -> str:
        if self.opset >= _AXES_AS_INPUT[op_type]:
            return self.op(op_type, x, ints(*axes), **attributes)
        return self.op(op_type, x, axes=axes, **attributes)

    def contrib(self, op_type: str, *operands: Any) -> str:
        result = self.op(op_type, *operands)
        self.nodes[-1].domain = CONTRIB
        return result
