"""Norms that are fused with an embedding, a sum or an activation."""

from collections.abc import Callable

import numpy as np

from onnx_inlay.compiler.prepare.fused_ops.writer import Writer, ints
from onnx_inlay.formats.elements import INT32


def embed_layer_norm(w: Writer) -> list[str]:
    gamma, beta, mask, positions = w.inputs(9)[5:]
    total = _embedded(w, positions, lambda rows, _slot: rows)
    return [_layer_norm(w, total, gamma, beta), _lengths(w, mask), total]


def quantised_embed_layer_norm(w: Writer) -> list[str]:
    """The inputs from the third to the seventh have a scale six later, and a zero point eleven."""
    given = w.inputs(18)

    def dequantised(values: str, slot: int) -> str:
        return w.op("DequantizeLinear", values, given[slot + 6], given[slot + 11])

    gamma, beta = (dequantised(given[slot], slot) for slot in (5, 6))
    return [_layer_norm(w, _embedded(w, "", dequantised), gamma, beta), _lengths(w, given[7])]


def group_norm(w: Writer) -> list[str]:
    return [_by_groups(w, w.node.input[0])]


def skip_group_norm(w: Writer) -> list[str]:
    x, _, _, skip, bias = w.inputs(5)
    is_last = w.get("channels_last", 1)
    if w.rank(skip) == 2:
        skip = w.along("Unsqueeze", skip, [1, 2] if is_last else [2, 3])
    if bias and not is_last:
        bias = w.along("Unsqueeze", bias, [1, 2])
    total = w.plus(x, skip, bias)
    return [_by_groups(w, total), total]


def _embedded(w: Writer, positions: str, as_floats: Callable[[str, int], str]) -> str:
    """Sum the rows of the three tables. `as_floats` gets each with its table's slot."""
    ids, segments, *_ = given = w.inputs(5)
    indices = {2: ids, 3: positions or w.positions(w.size(ids, 1)), 4: segments}
    rows = (as_floats(w.op("Gather", given[slot], at), slot) for slot, at in indices.items() if at)
    return w.plus(*rows)


def _layer_norm(w: Writer, x: str, gamma: str, beta: str) -> str:
    return w.op("LayerNormalization", x, gamma, beta, axis=-1, epsilon=w.get("epsilon", 1e-12))


def _lengths(w: Writer, mask: str) -> str:
    """Count each sequence's real tokens. With no mask, ONNX Runtime gives zeros."""
    if not mask:
        batch = w.part(w.op("Shape", w.node.input[0]), 0, 0, 1)
        return w.op("Expand", np.int32(0), batch)
    ones = w.op("Cast", w.op("Equal", mask, np.int32(1)), to=INT32)
    return w.along("ReduceSum", ones, [1], keepdims=0)


def _by_groups(w: Writer, x: str) -> str:
    """As InstanceNormalization, which is the NPU's fastest form."""
    groups, is_last = w.get("groups"), w.get("channels_last", 1)
    if is_last:
        x = w.op("Transpose", x, perm=[0, 3, 1, 2])
    grouped = w.op("Reshape", x, ints(0, groups, -1))
    plain = [1] * groups, [0] * groups
    normal = w.op("InstanceNormalization", grouped, *plain, epsilon=w.get("epsilon", 1e-5))
    # These two stay in float32 where the rest is fp16.
    gamma, beta = (w.along("Unsqueeze", w.as_float(each), [1, 2]) for each in w.node.input[1:3])
    y = w.op("Add", w.op("Mul", w.op("Reshape", normal, w.op("Shape", x)), gamma), beta)
    if w.get("activation"):
        y = w.op("Mul", y, w.op("Sigmoid", y))
    return w.op("Transpose", y, perm=[0, 2, 3, 1]) if is_last else y
