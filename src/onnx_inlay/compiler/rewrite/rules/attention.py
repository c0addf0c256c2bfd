"""ONNX Runtime's own attention ops, from matrix products and Softmax."""

import numpy as np

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.shapes import cast, reshape, take, transpose
from onnx_inlay.compiler.rewrite.views import Node, Tensor
from onnx_inlay.targets.abilities import takes_attention

_MASKED = -10_000.0
_TO_HEADS = [0, 2, 1, 3]


@rule("RotaryEmbedding")
def rotary_by_halves(node: Node, op: Builder) -> Tensor:
    x, cos, sin = node.x, node.required("cos_cache"), node.required("sin_cache")
    if x.rank == 3:
        count = node.get("num_heads") or x.shape[2] // (2 * cos.shape[-1])
        x = _heads(op, x, count)
    length, size = x.shape[2:]
    if positions := node.input("position_ids"):
        positions = cast(op, positions, np.int32)
        if positions.size == 1 and node.proto.domain:  # where the sequence starts
            positions = reshape(op, positions, [1, 1]) + np.arange(length)
        cos, sin = (op.Gather(table, positions, axis=0) for table in (cos, sin))
    half = (node.get("rotary_embedding_dim") or size) // 2
    cos, sin = (take(op, table, 2, range(half)) for table in (cos, sin))
    y = _rotated(op, x, cos, sin, node.get("interleaved"))
    return y if node.x.rank == 4 else reshape(op, transpose(op, y, _TO_HEADS), node.y.shape)


@rule("GroupQueryAttention", for_speed=True)
def group_query_attention(node: Node, op: Builder) -> Replacement:
    """Over a whole prompt, or with `--attention npu` over a cache of fixed length."""
    known = ops.family("query key value seqlens_k total_sequence_length cos_cache sin_cache")
    require(_given(node) <= {*known, "past_key", "past_value"}, "no other inputs")
    require(not node.get("sliding_window_cache"), "a cache that keeps every position")
    heads, groups = node.get("num_heads"), node.get("kv_num_heads")
    batch, length, _ = node.x.shape
    if node.input("key"):
        counts = zip(node.inputs, (heads, groups, groups), strict=False)
        query, key, value = (_heads(op, x, count) for x, count in counts)
    else:
        packed, ends = _heads(op, node.x, heads + 2 * groups), np.cumsum([0, heads, groups, groups])
        query, key, value = (take(op, packed, 1, range(*ends[n : n + 2])) for n in range(3))
    positions = _positions(node, op)
    if node.get("do_rotary"):
        tables = (node.required(name) for name in ("cos_cache", "sin_cache"))
        rows = (op.Gather(table, reshape(op, positions, [length]), axis=0) for table in tables)
        cos, sin = (reshape(op, picked, [1, *picked.shape]) for picked in rows)
        query, key = (
            _rotated(op, x, cos, sin, node.get("rotary_interleaved")) for x in (query, key)
        )
    places = np.arange(node.required("past_key").shape[2] if node.input("past_key") else length)
    op.afford(heads // groups * length * len(places))
    if node.input("past_key"):
        key = _written(op, node.required("past_key"), key, positions)
        value = _written(op, node.required("past_value"), value, positions)
    # The queries that share a key are stacked, which saves copying the keys.
    stacked = reshape(op, query, [batch, groups, heads // groups * length, query.shape[3]])
    scores = _scores(node, op, stacked, key)
    if cap := node.get("softcap"):
        scores = op.Tanh(scores / cap) * cap
    stacked_positions = take(op, positions, 0, np.tile(np.arange(length), heads // groups))
    hidden = op.Less(stacked_positions, places)
    if (window := node.get("local_window_size", -1)) > 0:
        hidden = op.Or(hidden, op.Greater(stacked_positions, places + window - 1))
    scores = scores + cast(op, hidden, scores.dtype) * _MASKED
    return [_attended(node, op, scores, value), key, value]


def _positions(node: Node, op: Builder) -> Tensor:
    """Of each new token, as a column."""
    (batch, length, _), last = node.x.shape, node.required("seqlens_k")
    back = np.arange(1 - length, 1)[:, None]
    if node.input("past_key"):
        require(takes_attention(op.context.target), "--attention npu")
        require(
            batch == 1 and node.required("past_key").shape == node.outputs[1].shape, "a fixed cache"
        )
        return reshape(op, last, [1, 1]) + back
    require(set(last.value.ravel()) == {length - 1}, "sequences without padding")
    return op.constant(back + length - 1, np.int32)


def _written(op: Builder, cache: Tensor, new: Tensor, positions: Tensor) -> Tensor:
    """Only the new rows are touched. A blend would pass over the whole cache three times."""
    _, groups, context, size = cache.shape
    rows = reshape(op, positions, [1, positions.size]) + context * np.arange(groups)[:, None]
    indices = cast(op, reshape(op, rows, [rows.size, 1]), np.int64)
    old, updates = (reshape(op, x, [x.size // size, size]) for x in (cache, new))
    return reshape(op, op.ScatterND(old, indices, updates), cache.shape)


def _given(node: Node) -> set[str]:
    formals = zip(node.schema.inputs, node.proto.input, strict=False)
    return {formal.name for formal, name in formals if name}


def _heads(op: Builder, x: Tensor, count: int) -> Tensor:
    return transpose(op, reshape(op, x, [*x.shape[:2], count, x.shape[2] // count]), _TO_HEADS)


def _scores(node: Node, op: Builder, query: Tensor, key: Tensor) -> Tensor:
    scale: float = node.get("scale") or query.shape[3] ** -0.5
    return (query * scale) @ transpose(op, key, [0, 1, 3, 2])


def _attended(node: Node, op: Builder, scores: Tensor, value: Tensor) -> Tensor:
    batch, length, _ = node.y.shape
    weighted = op.Softmax(scores, axis=3) @ value
    by_head = reshape(op, weighted, [batch, node.get("num_heads"), length, value.shape[3]])
    return reshape(op, transpose(op, by_head, _TO_HEADS), node.y.shape)


def _rotated(op: Builder, x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`cos` and `sin` are [batch, length, half the rotated size]."""
    half, size = cos.shape[2], x.shape[3]
    places = np.arange(2 * half)
    angle, second = (places // 2, places % 2) if interleaved else (places % half, places // half)
    partner = places ^ 1 if interleaved else (places + half) % (2 * half)
    cos, sin = (
        reshape(op, take(op, t, 2, angle), [t.shape[0], 1, t.shape[1], 2 * half])
        for t in (cos, sin)
    )
    turned = take(op, x, 3, places) * cos + take(op, x, 3, partner) * (sin * (2.0 * second - 1))
    if size == 2 * half:
        return turned
    return op.Concat(turned, take(op, x, 3, range(2 * half, size)), axis=3)
