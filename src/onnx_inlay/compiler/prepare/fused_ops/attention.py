"""Attention and its kin, from matrix products and Softmax."""

from itertools import accumulate, pairwise

import numpy as np

from onnx_inlay.compiler.prepare.fused_ops.products import integer_product
from onnx_inlay.compiler.prepare.fused_ops.writer import NoPlainFormError, Writer, ints
from onnx_inlay.formats.elements import FLOAT, INT32, INT64

_MASKED = -10_000.0
_SWALLOWING = -1e8
"""Float32 too loses the scores beside a lower fill, so a row that is all masked comes out even."""
_TO_HEADS = [0, 2, 1, 3]


def attention(w: Writer) -> list[str]:
    """Each projection is a product of its own, so that each can have its own scale."""
    x, weight, bias, mask, past, extra = w.inputs(6)
    parts = [
        w.plus(w.op("MatMul", x, w.part(weight, 1, *ends)), bias and w.part(bias, 0, *ends))
        for ends in _projections(w, weight)
    ]
    return _self_attention(w, parts, mask, past, extra)


def quantised_attention(w: Writer) -> list[str]:
    x, weight, bias, x_scale, weight_scale, mask, x_zero, weight_zero, past = w.inputs(9)
    projected = integer_product(w, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    parts = [w.part(projected, 2, *ends) for ends in _projections(w, weight)]
    return _self_attention(w, parts, mask, past, "")


def multi_head_attention(w: Writer) -> list[str]:
    _, _, _, bias, mask, extra, past_key, past_value = w.inputs(8)
    if any(w.node.input[8:]):
        raise NoPlainFormError("its cache is written in place")
    query, key, value = _given_heads(w, bias)
    earlier = w.size(past_key, 2) if past_key else ""
    if past_key:
        key, value = (
            w.op("Concat", past_key, key, axis=2),
            w.op("Concat", past_value, value, axis=2),
        )
    return [_attended(w, query, key, value, mask, extra, earlier), key, value]


def has_packed_heads(w: Writer) -> bool:
    """Only a GPU's MultiHeadAttention takes them."""
    return any(name and w.rank(name) == 5 for name in w.inputs(2))


def relative_position_bias(w: Writer) -> list[str]:
    """T5's. The table is stored with a row for each head, whatever its shape says."""
    table, *lengths = w.inputs(3)
    count, reach = w.fixed_size(table, 0), w.get("max_distance")
    queries, keys = (w.positions(w.op("Reshape", length, ints())) for length in lengths)
    offsets = w.op("Cast", w.op("Sub", keys, w.along("Unsqueeze", queries, [1])), to=FLOAT)
    within = w.op("Clip", offsets, np.float32(-reach), np.float32(reach))
    places = w.op("Add", w.op("Cast", within, to=INT64), np.int64(reach))
    buckets = w.op("Gather", _buckets(count, reach, w.get("is_bidirectional", 0)), places)
    return [w.op("Gather", w.op("Reshape", table, ints(1, -1, count)), buckets, axis=2)]


def _buckets(count: int, reach: int, is_bidirectional: int) -> object:
    """Give one for each offset within reach. Near ones have their own, and far ones share."""
    offsets = np.arange(-reach, reach + 1)
    count //= 2 if is_bidirectional else 1
    distances = abs(offsets) if is_bidirectional else np.maximum(-offsets, 0)
    near = count // 2
    steps = np.log(np.maximum(distances, near).astype(np.float32) / near) / np.log(reach / near)
    far = np.minimum(near + (steps.astype(np.float32) * (count - near)).astype(np.int64), count - 1)
    return np.where(distances < near, distances, far) + count * is_bidirectional * (offsets > 0)


def _projections(w: Writer, weight: str) -> list[tuple[int, int]]:
    """Give the columns of the queries, the keys and the values."""
    widths = w.get("qkv_hidden_sizes") or [w.fixed_size(weight, 1) // 3] * 3
    return list(pairwise(accumulate(widths, initial=0)))


def _self_attention(w: Writer, parts: list[str], mask: str, past: str, extra: str) -> list[str]:
    if w.get("do_rotary") or w.get("past_present_share_buffer"):
        raise NoPlainFormError("it rotates its heads, or its cache is written in place")
    query, *cached = (_heads(w, part) for part in parts)
    if past:
        halves = (w.op("Gather", past, np.int64(half)) for half in range(2))
        cached = [w.op("Concat", *pair, axis=2) for pair in zip(halves, cached, strict=True)]
    key, value = cached
    result = _attended(w, query, key, value, mask, extra, w.size(past, 3) if past else "")
    if not any(w.node.output[1:]):
        return [result]
    return [result, w.op("Concat", *(w.along("Unsqueeze", x, [0]) for x in cached), axis=0)]


def _given_heads(w: Writer, bias: str) -> list[str]:
    """Give the queries, the keys and the values by head, however they came."""
    query, key, value = w.inputs(3)
    if not key:
        parts = [_unpacked(w, query, place) for place in range(3)]
    elif w.rank(key) == 5:
        parts = [query, *(_unpacked(w, key, place) for place in range(2))]
    else:  # keys that are by head already have their bias too
        parts = [query, key, value] if w.rank(key) == 3 else [query]
    if bias:
        total = w.fixed_size(bias, 0)
        width = w.known_size(query, 2) if key else None
        starts = [place * (width or total // 3) for place in range(3)]
        terms = (w.part(bias, 0, *ends) for ends in pairwise([*starts, total]))
        parts = [w.op("Add", *pair) for pair in zip(parts, terms, strict=False)]
    return [*(_heads(w, part) for part in parts), key, value][:3]


def _unpacked(w: Writer, packed: str, place: int) -> str:
    return w.op("Reshape", w.op("Gather", packed, np.int64(place), axis=3), ints(0, 0, -1))


def _heads(w: Writer, x: str) -> str:
    return w.op("Transpose", w.op("Reshape", x, ints(0, 0, w.get("num_heads"), -1)), perm=_TO_HEADS)


def _attended(
    w: Writer, query: str, key: str, value: str, mask: str, extra: str, earlier: str
) -> str:
    """`extra` is added to the scores, and `earlier` is the number of keys from a cache."""
    scale = w.get("scale") or w.op("Pow", w.as_float(w.size(query, 3)), -0.5)
    keys_last = w.op("Transpose", key, perm=[0, 1, 3, 2])
    scores = w.plus(w.op("MatMul", w.op("Mul", query, scale), keys_last), extra)
    places, future = w.positions(w.size(key, 2)), ""
    if w.get("unidirectional"):
        own = w.along("Unsqueeze", w.plus(w.positions(w.size(query, 2)), earlier), [1])
        future = w.as_float(w.op("Greater", places, own))
    if mask:
        scores = _masked(w, scores, _kept(w, mask, places), future)
    if future:
        scores = w.op("Add", scores, w.op("Mul", future, 3 * _MASKED))
    weighted = w.op("MatMul", w.op("Softmax", scores, axis=3), value)
    return w.op("Reshape", w.op("Transpose", weighted, perm=_TO_HEADS), ints(0, 0, -1))


def _kept(w: Writer, mask: str, places: str) -> str:
    """Give ones for the keys that count, with the four axes of the scores."""
    if (rank := w.rank(mask)) in (2, 3):
        keys = w.along("Unsqueeze", mask, [1, 2] if rank == 2 else [1])
        return w.op("Sub", 1, w.as_float(w.op("Equal", keys, np.int32(0))))
    batch, count = w.known_size(w.node.input[0], 0), w.known_size(mask, 0)
    if rank != 1 or (batch and count not in (None, batch, 2 * batch)):
        raise NoPlainFormError("its mask is of a kind that only a GPU takes")
    ends, places = w.along("Unsqueeze", mask, [1, 2, 3]), w.op("Cast", places, to=INT32)
    if not batch or count != 2 * batch:
        return w.as_float(w.op("Less", places, ends))
    before_end = w.as_float(w.op("Less", places, w.part(ends, 0, 0, batch)))
    before_start = w.as_float(w.op("Less", places, w.part(ends, 0, batch, 2 * batch)))
    return w.op("Mul", before_end, w.op("Sub", 1, before_start))


def _masked(w: Writer, scores: str, kept: str, future: str) -> str:
    """A row that sees only padding gets no fill, as fp16 would lose its scores beside one."""
    if (fill := w.get("mask_filter_value", _MASKED)) > 0:
        raise NoPlainFormError("its mask raises the scores")
    seen = w.op("Mul", kept, w.op("Sub", 1, future)) if future else kept
    is_live = w.along("ReduceMax", seen, [3], keepdims=1)
    if fill < _SWALLOWING:
        scores = w.op("Mul", scores, is_live)
    hidden = w.op("Mul", w.op("Sub", 1, kept), is_live)
    return w.op("Add", scores, w.op("Mul", hidden, max(fill, _MASKED)))
