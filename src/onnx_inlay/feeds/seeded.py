"""Seeded inputs that a model is likely to accept: indices in range, and masks that make sense."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_inlay.errors import InputError
from onnx_inlay.feeds.roles import Roles
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import ELEMENTS, FLOAT, STRING
from onnx_inlay.formats.schema import ModelProto, NodeProto, Shape, TypeProto
from onnx_inlay.ort.sessions import Feed

SEEDED = "seeded"
_STYLES = (SEEDED, "seeded positive", "all-ones", "all-zero")
_LENGTHS = (8, 1, 64, 512)
_MOST_ELEMENTS, _MOST_SEEDED = 1 << 26, 1 << 28
"""Of an input whose size is a guess, and of any input."""
_HIGHEST_RANK = 64
_WIDEST_CALIBRATION = 1e4
_SEQUENCE_LENGTHS, _TOTAL_LENGTH = 5, 6  # GroupQueryAttention's inputs


class UnseedableError(InputError):
    """No array can be made for an input."""


def candidate_feeds(
    model: ModelProto, shapes: Mapping[str, Shape | None]
) -> Iterator[tuple[str, Feed]]:
    """Feeds and their descriptions, best first. The later ones are for models that are fussy."""
    types = {value.name: value.type for value in model.graph.input}
    types |= {n: t.optional_type.elem_type for n, t in types.items() if t.HasField("optional_type")}
    defaults = schema.initializer_names(model.graph)
    declared = {n: shapes.get(n, _declared_shape(types[n])) for n in types if n not in defaults}
    sizings = dict.fromkeys(_sizing(declared, length) for length in _LENGTHS)
    _refuse_the_unseedable(dict(zip(declared, next(iter(sizings)), strict=True)))
    for style in _STYLES:
        for index, sizing in enumerate(sizings):
            if not index or max(map(math.prod, sizing)) <= _MOST_ELEMENTS:
                sampler = _Sampler(model, style, dict(zip(declared, sizing, strict=True)))
                yield f"{style} inputs", {n: sampler.value(n, types[n]) for n in declared}


def _refuse_the_unseedable(shapes: Mapping[str, Sequence[int]]) -> None:
    for name, shape in shapes.items():
        if len(shape) > _HIGHEST_RANK:
            raise UnseedableError(
                f"input {name!r} has {len(shape)} dimensions, and NumPy holds {_HIGHEST_RANK}. "
                "Export the model with fewer."
            )
        if math.prod(shape) > _MOST_SEEDED:
            raise UnseedableError(
                f"input {name!r} has {math.prod(shape):,} elements, which is too many to seed. "
                "Check its size, or pass --inputs."
            )


def _declared_shape(kind: TypeProto) -> Shape | None:
    if kind.HasField("sequence_type"):
        return _declared_shape(kind.sequence_type.elem_type)
    return schema.shape_of(schema.ValueInfoProto(type=kind))


def _sizing(declared: Mapping[str, Shape | None], length: int) -> tuple[tuple[int, ...], ...]:
    """A free dimension near the front is taken for a batch, and any other for a length."""
    named: dict[str, int] = {}

    def size(shape: Shape, axis: int) -> int:
        if isinstance(given := shape[axis], int):
            return given
        guess = length if axis >= min(2, len(shape) - 1) else 1
        return named.setdefault(given, guess) if given else guess

    shapes = ((None,) if shape is None else shape for shape in declared.values())
    return tuple(tuple(size(shape, axis) for axis in range(len(shape))) for shape in shapes)


class _Sampler:
    def __init__(self, model: ModelProto, style: str, shapes: Mapping[str, Sequence[int]]) -> None:
        self._style, self._shapes = style, shapes
        self._random = np.random.default_rng(0)
        self._roles = Roles(model.graph)

    def value(self, name: str, kind: TypeProto) -> Any:
        if kind.HasField("sequence_type"):
            return [self.value(name, kind.sequence_type.elem_type)]
        if kind.HasField("map_type"):
            return {"a" if kind.map_type.key_type == STRING else 0: 1.0}
        shape = list(self._shapes[name])
        element = ELEMENTS.get(kind.tensor_type.elem_type, ELEMENTS[FLOAT])
        dtype = np.dtype(element.numpy or "float32")
        return np.asarray(self._array(name, shape, dtype)).astype(dtype)

    def _array(self, name: str, shape: list[int], dtype: np.dtype[Any]) -> Any:
        if dtype.kind == "O":
            return np.full(shape, "a")
        if self._style.startswith("all-"):
            return np.full(shape, int(self._style == "all-ones"))
        if math.prod(shape) > 1 and self._roles.is_mask(name, dtype.kind == "f"):
            mask = np.ones(shape)
            rows = mask.squeeze()
            if rows.shape[-1] >= 4:  # padding, since that is where large constants overflow
                rows[..., -(rows.shape[-1] // 4) :] = 0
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
        for node, slot in self._roles.uses(name):
            if node.op_type == "GroupQueryAttention" and slot in (_SEQUENCE_LENGTHS, _TOTAL_LENGTH):
                return np.full(shape, self._tokens() - (slot == _SEQUENCE_LENGTHS))
            if node.op_type == "Equal" and math.prod(shape) == 1:  # a switch, such as a sample rate
                setting = self._roles.number(node.input[1 - slot])
                if setting is not None and self._style == SEEDED:
                    return np.full(shape, setting)
            if node.op_type.startswith("Gather") and slot == 1 and (table := self._table(node)):
                axis = schema.attribute(node, "axis", 0)
                bounds.append(table[axis % len(table)])
        if shape and self._roles.is_position(name):
            return np.broadcast_to(np.arange(shape[-1]) % min(bounds, default=1 << 30), shape)
        if not bounds and dtype.itemsize <= 2:
            return self._random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape)
        return self._random.integers(0 if bounds else 1, max(min(bounds, default=3), 1), shape)

    def _table(self, gather: NodeProto) -> list[int] | None:
        table = self._roles.behind_dq.get(gather.input[0], gather.input[0])
        if table in self._roles.tensors:
            return list(self._roles.tensors[table].dims)
        return list(self._shapes.get(table, ()))

    def _tokens(self) -> int:
        return next((shape[1] for shape in self._shapes.values() if shape[1:]), 1)

    def _quantised_range(self, name: str) -> tuple[float, float] | None:
        for node, slot in self._roles.uses(name):
            if node.op_type == "QuantizeLinear" and not slot and len(node.input) == 3:
                scale, zero = map(self._roles.number, node.input[1:])
                if scale is not None and zero is not None:
                    limits = np.iinfo(zero.dtype)
                    low, high = (
                        (end - int(zero)) * float(scale) for end in (limits.min, limits.max)
                    )
                    return (low, high) if high - low < _WIDEST_CALIBRATION else None
        return None
