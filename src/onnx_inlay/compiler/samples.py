"""Seeded inputs that a model is likely to accept: indices in range, and masks that make sense."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onnx_inlay.compiler.interface import inputs_of
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import ELEMENTS, FLOAT, STRING
from onnx_inlay.formats.schema import ModelProto, NodeProto, Shape, TensorProto, TypeProto
from onnx_inlay.targets.protocol import Feed

_STYLES = ("seeded", "seeded positive", "all-ones", "all-zero")
_FREE_SIZES = (1, 8, 64)
_KEEP_VALUES = {
    "Cast",
    "Expand",
    "Flatten",
    "Identity",
    "Reshape",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}
_SEQUENCE_LENGTHS, _TOTAL_LENGTH = 5, 6  # GroupQueryAttention's inputs


def candidate_feeds(
    model: ModelProto, shapes: Mapping[str, Shape | None]
) -> Iterator[tuple[str, Feed]]:
    """Feeds and their descriptions, best first. The later ones are for models that are fussy."""
    required = [value for value in inputs_of(model.graph) if value.required]
    declared = {value.name: shapes.get(value.name, value.shape) for value in required}
    any_free = any(not isinstance(s, int) for shape in declared.values() for s in shape or ())
    types = {value.name: value.type for value in model.graph.input}
    for style in _STYLES:
        for free in _FREE_SIZES if any_free else _FREE_SIZES[:1]:
            sampler = _Sampler(model, style, free, declared)
            yield f"{style} inputs", {name: sampler.value(name, types[name]) for name in declared}


class _Sampler:
    def __init__(
        self, model: ModelProto, style: str, free: int, shapes: Mapping[str, Shape | None]
    ) -> None:
        self._style, self._free, self._shapes = style, free, shapes
        self._random = np.random.default_rng(0)
        graphs = list(schema.all_graphs(model.graph))
        self._tensors = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        self._readers: dict[str, list[tuple[NodeProto, int]]] = {}
        for node in (node for graph in graphs for node in graph.node):
            if node.op_type == "Constant" and node.attribute and node.output:
                self._tensors[node.output[0]] = node.attribute[0].t
            for slot, name in enumerate(node.input):
                self._readers.setdefault(name, []).append((node, slot))

    def value(self, name: str, kind: TypeProto) -> Any:
        if kind.HasField("sequence_type"):
            return [self.value(name, kind.sequence_type.elem_type)]
        if kind.HasField("map_type"):
            return {"a" if kind.map_type.key_type == STRING else 0: 1.0}
        declared = self._shapes[name] or schema.shape_of(schema.ValueInfoProto(type=kind))
        shape = self._sized((None,) if declared is None else declared)
        element = ELEMENTS.get(kind.tensor_type.elem_type, ELEMENTS[FLOAT])
        dtype = np.dtype(element.numpy or "float32")
        return np.asarray(self._array(name, shape, dtype)).astype(dtype)

    def _sized(self, shape: Shape) -> list[int]:
        return [size if isinstance(size, int) else self._free for size in shape]

    def _array(self, name: str, shape: list[int], dtype: np.dtype[Any]) -> Any:
        if dtype == object:
            return np.full(shape, "a")
        if self._style.startswith("all-"):
            return np.full(shape, int(self._style == "all-ones"))
        if "mask" in name.lower():
            mask = np.ones(shape)
            if shape and shape[-1] >= 4:  # padding, since that is where large constants overflow
                mask[..., -(shape[-1] // 4) :] = 0
            return mask
        if dtype.kind == "b":
            return self._random.random(shape) < 0.7
        if dtype.kind != "f":
            return self._integers(name, shape, dtype)
        if self._style == "seeded positive":
            return self._random.uniform(0.5, 1.5, shape)
        low, high = self._quantised_range(name) or (-4, 4)
        spread = self._random.normal((low + high) / 2, (high - low) / 8, shape)
        return abs(spread) + 0.5 if math.prod(shape) == 1 else spread  # often a rate or a scale

    def _integers(self, name: str, shape: list[int], dtype: np.dtype[Any]) -> Any:
        bounds = []
        for node, slot in self._uses(name):
            if node.op_type == "GroupQueryAttention" and slot in (_SEQUENCE_LENGTHS, _TOTAL_LENGTH):
                return np.full(shape, self._tokens() - (slot == _SEQUENCE_LENGTHS))
            if node.op_type.startswith("Gather") and slot == 1 and (table := self._table(node)):
                axis = next((a.i for a in node.attribute if a.name == "axis"), 0)
                bounds.append(table[axis % len(table)])
        if "position" in name.lower() and shape:
            return np.broadcast_to(np.arange(shape[-1]) % min(bounds, default=1 << 30), shape)
        if not bounds and dtype.itemsize <= 2:
            return self._random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape)
        return self._random.integers(0 if bounds else 1, max(min(bounds, default=3), 1), shape)

    def _uses(self, name: str) -> Iterator[tuple[NodeProto, int]]:
        """The nodes that read these values, seen through those that only rearrange them."""
        pending, seen = [name], {name}
        while pending:
            for node, slot in self._readers.get(pending.pop(), ()):
                if node.op_type not in _KEEP_VALUES or slot:
                    yield node, slot
                else:
                    pending += set(node.output) - seen
                    seen.update(node.output)

    def _table(self, gather: NodeProto) -> list[int] | None:
        table = gather.input[0]
        for tensor in self._tensors.keys() - {table} if table not in self._tensors else ():
            if any(
                table in node.output and not slot for node, slot in self._readers.get(tensor, ())
            ):
                table = tensor  # a quantised table, behind its DQ
                break
        if table in self._tensors:
            return list(self._tensors[table].dims)
        return self._sized(self._shapes.get(table) or ())

    def _tokens(self) -> int:
        lengths = (self._sized(shape)[1] for shape in self._shapes.values() if shape and shape[1:])
        return next(lengths, 1)

    def _quantised_range(self, name: str) -> tuple[float, float] | None:
        for node, slot in self._uses(name):
            if node.op_type == "QuantizeLinear" and not slot and len(node.input) == 3:
                scale, zero = (scalar(self._tensors.get(name)) for name in node.input[1:])
                if scale is not None and zero is not None:
                    limits = np.iinfo(zero.dtype)
                    low, high = (
                        (end - int(zero)) * float(scale) for end in (limits.min, limits.max)
                    )
                    return max(low, -4), min(high, 4)
        return None


def scalar(tensor: TensorProto | None) -> Any:
    """The value of a tensor that holds one plain number, or None."""
    if tensor is None or math.prod(tensor.dims) != 1 or tensor.data_type not in ELEMENTS:
        return None
    if not (dtype := ELEMENTS[tensor.data_type].numpy) or tensor.data_type == STRING:
        return None
    if tensor.raw_data:
        return np.frombuffer(tensor.raw_data, dtype)[0]
    typed = (*tensor.float_data, *(() if dtype == "float16" else tensor.int32_data))
    return np.array(typed).astype(dtype)[0] if typed else None
