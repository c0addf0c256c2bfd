"""What an input is for, as the nodes that read it show. Its name is no evidence."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import ELEMENTS, STRING, element_of
from onnx_inlay.formats.schema import GraphProto, NodeProto, TensorProto

_KEEP_VALUES = frozenset(
    ["Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"]
)
_PICK_VALUES = _KEEP_VALUES | {"Gather", "GatherND", "Slice", "Tile"}
_MASK_SLOTS = {("Attention", 3), ("EmbedLayerNormalization", 7), ("MultiHeadAttention", 4)}
_POSITION_SLOTS = {("GroupQueryAttention", 9), ("RotaryEmbedding", 1), ("RotaryEmbedding", 3)}
LEAST_FILL = 100
"""In size. A score this far down is nothing after Softmax."""


class Roles:
    def __init__(self, model: GraphProto) -> None:
        graphs = list(schema.all_graphs(model))
        self.tensors = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        self.behind_dq: dict[str, str] = {}
        self._readers: dict[str, list[tuple[NodeProto, int]]] = {}
        for node in (node for graph in graphs for node in graph.node):
            if node.op_type == "Constant" and node.attribute and node.output:
                self.tensors[node.output[0]] = node.attribute[0].t
            if node.op_type == "DequantizeLinear" and node.input and node.output:
                self.behind_dq[node.output[0]] = node.input[0]
            for slot, name in enumerate(node.input):
                self._readers.setdefault(name, []).append((node, slot))

    def uses(
        self, name: str, through: Collection[str] = _KEEP_VALUES
    ) -> Iterator[tuple[NodeProto, int]]:
        """The nodes that read these values, seen through those that only pass them on."""
        pending, seen = [name], {name}
        while pending:
            for node, slot in self._readers.get(pending.pop(), ()):
                if node.op_type not in through or slot or _casts_to_bool(node):
                    yield node, slot
                else:
                    pending += set(node.output) - seen
                    seen.update(node.output)

    def is_mask(self, name: str, is_float: bool) -> bool:
        """Is it read as ones and zeros that keep and drop other values?"""
        uses = [*self.uses(name, _PICK_VALUES)]
        if any(node.op_type.startswith("Gather") for node, _ in uses):  # ids, with a padding id
            return False
        return any(self._selects(node, slot, is_float) for node, slot in uses)

    def is_position(self, name: str) -> bool:
        """Does it become an angle?"""
        uses = self.uses(name, _PICK_VALUES | {"Concat", "Div", "MatMul", "Mul"})
        return any(
            (node.op_type, slot) in _POSITION_SLOTS
            or node.op_type in ("Sin", "Cos")
            or (node.op_type in ("Mul", "MatMul") and self.is_position(node.output[0]))
            for node, slot in uses
        )

    def number(self, name: str) -> Any:
        return scalar(self.tensors.get(name))

    def _selects(self, node: NodeProto, slot: int, is_float: bool) -> bool:
        if node.op_type in ("Equal", "Sub") and len(node.input) == 2:
            other = self.number(node.input[1 - slot])
            if node.op_type == "Equal":
                return other in (0, 1)
            return other == 1 and any(map(self._fills, self.uses(node.output[0])))
        if (node.op_type, slot) in _MASK_SLOTS or node.op_type in ("CumSum", "ReduceSum"):
            return not is_float and (bool(slot) == ((node.op_type, slot) in _MASK_SLOTS))
        return _casts_to_bool(node) or (node.op_type, slot) == ("Where", 0)

    def _fills(self, use: tuple[NodeProto, int]) -> bool:
        node, slot = use
        if node.op_type == "Mul":
            return bool(abs(self.number(node.input[1 - slot]) or 0) >= LEAST_FILL)
        return _casts_to_bool(node)


def _casts_to_bool(node: NodeProto) -> bool:
    return node.op_type == "Cast" and schema.attribute(node, "to") == element_of("bool")


def scalar(tensor: TensorProto | None) -> Any:
    """The value of a tensor that holds one plain number, or None."""
    if tensor is None or math.prod(tensor.dims) != 1 or tensor.data_type not in ELEMENTS:
        return None
    if not (dtype := ELEMENTS[tensor.data_type].numpy) or tensor.data_type == STRING:
        return None
    if tensor.raw_data:
        return np.frombuffer(tensor.raw_data, dtype)[0]
    typed = (
        *tensor.float_data,
        *tensor.int64_data,
        *(() if dtype == "float16" else tensor.int32_data),
    )
    return np.array(typed).astype(dtype)[0] if typed else None
