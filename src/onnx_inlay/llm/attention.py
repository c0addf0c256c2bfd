"""GroupQueryAttention, spelt out for the NPU over a cache of fixed length."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import NodeProto
from onnx_inlay.llm.draft import CACHE, Draft
from onnx_inlay.llm.network import COSINES, PAST_KEY, PAST_VALUE, SINES
from onnx_inlay.llm.positions import Positions

ANGLES, MASK, UNIT = "angles", "mask", "unit"
"""Roles: of sines and cosines, of a mask of 0 and 1, and of values that were scaled to within 1."""
BELOW_ALL = 20.0
"""A hidden key scores this much less than any other, and 4,096 such get a share of 1e-5."""
_HIDDEN = -10_000.0
_KNOWN_ATTRIBUTES = (
    *("num_heads", "kv_num_heads", "scale", "softcap", "local_window_size"),
    *("do_rotary", "rotary_interleaved"),
)
_TO_HEADS = [0, 2, 1, 3]


class Form(NamedTuple):
    """They give the same results, at speeds that differ with the sizes and the arithmetic."""

    by_head: bool
    """One chain of ops for each head of the cache, or one for all."""
    joins_scores: bool
    """Join the scores of old and new keys, or else the keys themselves."""


FORMS = Form(True, False), Form(True, True), Form(False, False)
"""The first is the fastest most often. The one that is left out was never so."""


def obstacle(node: NodeProto) -> str | None:
    """Name what keeps this attention from being spelt out, if anything does."""
    if any(node.input[SINES + 1 :]):
        return "a bias, a sink or a quantised cache"
    for each in (each for each in node.attribute if each.name not in _KNOWN_ATTRIBUTES):
        if schema.attribute_value(each) not in (0, -1, "NONE"):
            return f"the attribute {each.name}"
    return None


def role(node: NodeProto, part: str) -> str:
    return f"{node.output[0]}/{part}"


def query_scale(node: NodeProto, size: int) -> float:
    scale = schema.attribute(node, "scale") or size**-0.5
    return float(scale / (schema.attribute(node, "softcap") or 1))


class Attention:
    """Writes that of each layer in one draft. Only the new keys and values leave the NPU."""

    def __init__(
        self, draft: Draft, positions: Positions, form: Form, cache_scales: Mapping[str, Any]
    ) -> None:
        """`cache_scales` has, by role, what each channel of a narrow cache is divided by."""
        self._draft, self._positions, self._form = draft, positions, form
        self._scales, self._op = cache_scales, draft.op
        _, self._groups, self._context, self._size = positions.cache_shape
        # In floats that is much the faster. Integers have no range to spare for a fill.
        self._adds_mask = not cache_scales
        self._angle_rows: dict[tuple[str, ...], tuple[str, str, int]] = {}
        self._masks: dict[tuple[int, int], str] = {}

    def write(self, node: NodeProto, operands: list[str]) -> str:
        """Give the node's result, from its queries, keys and values, which may be packed."""
        draft, tokens, self._node = self._draft, self._positions.tokens, node
        self._heads = heads = schema.attribute(node, "num_heads")
        counts = heads, self._groups, self._groups
        if len(operands) == 1:
            operands = draft.split(operands[0], [count * self._size for count in counts], 2)
        query, key, value = map(self._by_head, operands, counts)
        query, key = self._rotated(query, "query"), self._rotated(key, "key")
        for part, each in (("query", query), ("key", key), ("value", value)):
            draft.roles[each] = role(node, part)

        key_scales, value_scales = (self._scales.get(role(node, part)) for part in ("key", "value"))
        factor = np.float32(query_scale(node, self._size))
        if key_scales is not None and value_scales is not None:
            key = self._op("Mul", key, 1 / key_scales, role=UNIT)
            value = self._op("Mul", value, 1 / value_scales, role=UNIT)
            factor = factor * key_scales.repeat(heads // self._groups, axis=1)
        query = self._op("Mul", query, factor, role=role(node, "scaled query"))
        key = self._op("Transpose", key, perm=[0, 1, 3, 2])
        attended = self._attended(query, *self._keys(key), *self._values(value))
        if value_scales is not None:
            attended = self._op("Mul", attended, value_scales, role=node.output[0])

        if tokens > 1:
            attended = draft.reshape(attended, 1, heads, tokens, self._size)
            attended = self._op("Transpose", attended, perm=_TO_HEADS)
        result = draft.reshape(attended, 1, tokens, heads * self._size)
        draft.roles[result] = node.output[0]
        return result

    def _by_head(self, value: str, count: int) -> str:
        if (tokens := self._positions.tokens) == 1:
            return self._draft.reshape(value, 1, count, 1, self._size)
        rows = self._draft.reshape(value, 1, tokens, count, self._size)
        return self._op("Transpose", rows, perm=_TO_HEADS)

    def _rotated(self, value: str, part: str) -> str:
        node, op, own = self._node, self._op, role(self._node, part)
        if not schema.attribute(node, "do_rotary"):
            return value
        cos, sin, half = self._angles()
        if schema.attribute(node, "rotary_interleaved"):  # queries and keys are shuffled alike
            order = [*range(0, 2 * half, 2), *range(1, 2 * half, 2), *range(2 * half, self._size)]
            value = op("Gather", value, np.array(order, np.int32), axis=3)
        sizes = [size for size in (half, half, self._size - 2 * half) if size]
        a, b, *rest = self._draft.split(value, sizes, 3)
        a_cos, b_sin, a_sin, b_cos = (
            op("Mul", *pair, role=own) for pair in ((a, cos), (b, sin), (a, sin), (b, cos))
        )
        turned = op("Sub", a_cos, b_sin, role=own), op("Add", a_sin, b_cos, role=own)
        return op("Concat", *turned, *rest, axis=3, role=own)

    def _keys(self, new: str) -> tuple[str, str]:
        old, new = self._cached(PAST_KEY, new, self._positions.key_places)
        transposed = self._draft.reshape(old, 1, self._groups, self._size, self._context)
        return self._past(transposed, 3), new

    def _values(self, new: str) -> tuple[str, str]:
        old, new = self._cached(PAST_VALUE, new, self._positions.value_places)
        return self._past(old, 2), new

    def _cached(self, slot: int, new: str, places: str) -> tuple[str, str]:
        """Have the CPU write new entries into a cache, which it does in place under genai."""
        draft, name = self._draft, self._node.input[slot]
        described = draft.stored_type(CACHE), self._positions.cache_shape
        old, stored = draft.input(name, *described), draft.store(new, CACHE)
        written = draft.host("ScatterND", old, places, stored)
        draft.output(written, draft.network.decoder.caches[name], *described)
        return draft.load(old, CACHE), draft.load(stored, CACHE)

    def _past(self, cache: str, axis: int) -> str:
        ends = (np.array([number]) for number in (0, self._positions.past, axis))
        return self._op("Slice", cache, *ends)

    def _attended(self, query: str, *keys_and_values: str) -> str:
        """The queries that share a key are stacked as rows, which saves copying the keys."""
        draft = self._draft
        stacked = draft.reshape(query, 1, self._groups, -1, self._size)
        if not self._form.by_head or self._groups == 1:
            return self._chain(stacked, *keys_and_values)
        parts = (draft.split(each, [1] * self._groups, 1) for each in (stacked, *keys_and_values))
        return self._op("Concat", *map(self._chain, *parts), axis=1)

    def _chain(self, query: str, old_keys: str, keys: str, old_values: str, values: str) -> str:
        op, raw = self._op, role(self._node, "products")
        mean = UNIT if self._scales else self._node.output[0]
        if not self._form.joins_scores:
            scores = op("MatMul", query, op("Concat", old_keys, keys, axis=3), role=raw)
            every = op("Concat", old_values, values, axis=2)
            return op("MatMul", self._shares(scores), every, role=mean)
        scores = op("Concat", *(op("MatMul", query, k, role=raw) for k in (old_keys, keys)), axis=3)
        sizes = [self._positions.past, self._positions.tokens]
        pairs = zip(
            self._draft.split(self._shares(scores), sizes, 3), (old_values, values), strict=True
        )
        return op("Add", *(op("MatMul", *pair, role=mean) for pair in pairs))

    def _shares(self, scores: str) -> str:
        node, op = self._node, self._op
        if cap := schema.attribute(node, "softcap"):
            capped = op("Tanh", scores, role=role(node, "capped"))
            scores = op("Mul", capped, np.float32(cap), role=role(node, "scores"))
        mask, masked = self._mask(), role(node, "masked")
        if self._adds_mask:
            scores = op("Add", scores, mask, role=masked)
        else:
            least = op("ReduceMin", scores, np.array([-1]))
            fill = op("Add", least, np.float32(-BELOW_ALL), role=masked)
            scores = op("Where", mask, scores, fill, role=masked)
        return op("Softmax", scores, axis=-1, role=role(node, "shares"))

    def _angles(self) -> tuple[str, str, int]:
        draft, key = self._draft, tuple(self._node.input[COSINES : SINES + 1])
        if key not in self._angle_rows:
            tables = [draft.network.operand(self._node, slot) for slot in (COSINES, SINES)]
            cos, sin = (self._from_host(self._positions.rows_of(t), ANGLES) for t in tables)
            self._angle_rows[key] = cos, sin, tables[0].shape[1]
        return self._angle_rows[key]

    def _mask(self) -> str:
        draft, window = self._draft, schema.attribute(self._node, "local_window_size", -1)
        copies = self._heads // self._groups if self._positions.tokens > 1 else 1
        if (key := (window, copies)) in self._masks:
            return self._masks[key]
        fill = np.float32(_HIDDEN if self._adds_mask else 1)
        mask = draft.host("Where", self._positions.visible(window), np.float32(0), fill)
        mask = self._from_host(mask, MASK)
        if copies > 1:
            mask = self._op("Concat", *[mask] * copies, axis=2)
        if not self._adds_mask:
            mask = self._op("Equal", mask, np.float32(0), role="is visible")
        self._masks[key] = mask
        return mask

    def _from_host(self, value: str, role: str) -> str:
        loaded = self._draft.load(self._draft.store(value, role, on_host=True), role)
        self._draft.roles[loaded] = role
        return loaded
