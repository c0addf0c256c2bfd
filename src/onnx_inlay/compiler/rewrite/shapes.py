"""Rearrangements that many rules need. Each adds no node where none is needed."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.views import Node, Tensor
from onnx_inlay.formats.elements import element_of

_MOST_SLICES = 3


def reshape(op: Builder, x: Tensor, shape: Sequence[int]) -> Tensor:
    """A reshape of a new reshape starts from that one's input, so no rank is passed through."""
    require(x.size, "tensors that are not empty")
    if x.shape == list(shape):
        return x
    for node in reversed(op.nodes):
        if node.op_type == "Reshape" and node.output[0] == x.name:
            x = op.tensor(node.input[0])
    return x if x.shape == list(shape) else op.Reshape(x, shape=np.array(shape, np.int64))


def transpose(op: Builder, x: Tensor, order: Sequence[int]) -> Tensor:
    """At the lowest rank that does it: axes of one go, and neighbours that stay so are merged."""
    sizeable = [axis for axis in range(x.rank) if x.shape[axis] > 1]
    runs: list[list[int]] = []
    for axis in (axis for axis in order if x.shape[axis] > 1):
        if runs and sizeable.index(axis) == sizeable.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    sizes = [math.prod(x.shape[axis] for axis in run) for run in sorted(runs)]
    wanted = [sorted(runs).index(run) for run in runs]
    result = [x.shape[axis] for axis in order]
    if len(runs) <= op.context.target.fast_rank:
        moved = op.Transpose(reshape(op, x, sizes), perm=wanted) if len(runs) > 1 else x
        return reshape(op, moved, result)
    # Bringing one axis to its place leaves at most four runs, whatever the rank.
    place = next(place for place, axis in enumerate(wanted) if axis != place)
    step = [
        *range(place),
        wanted[place],
        *(a for a in range(place, len(runs)) if a != wanted[place]),
    ]
    halfway = transpose(op, reshape(op, x, sizes), step)
    return reshape(op, transpose(op, halfway, [step.index(axis) for axis in wanted]), result)


def cast(op: Builder, x: Tensor, dtype: Any) -> Tensor:
    return x if x.dtype == dtype else op.Cast(x, to=element_of(np.dtype(dtype).name))


def on_rows(
    op: Builder, x: Tensor, axes: Sequence[int], work: Callable[[Tensor], Tensor]
) -> Tensor:
    """Apply `work` to a matrix with a row for each place in the other axes.

    It may keep a row's length or reduce it to one. With a single axis, any length will do.
    """
    others = [axis for axis in range(x.rank) if axis not in axes]
    order, length = [*others, *axes], math.prod(x.shape[axis] for axis in axes)
    rows = work(reshape(op, transpose(op, x, order), [x.size // max(length, 1), length]))
    kept = [x.shape[axis] for axis in axes]
    inner = kept if rows.shape[1] == length else [rows.shape[1], *[1] * (len(axes) - 1)]
    unfolded = reshape(op, rows, [*(x.shape[axis] for axis in others), *inner[: len(axes)]])
    return transpose(op, unfolded, np.argsort(order).tolist())


def reduced_axes(node: Node) -> list[int]:
    everything = [] if node.get("noop_with_empty_axes") else range(node.x.rank)
    return sorted(node.x.axis(axis) for axis in node.get("axes") or everything)


def around(op: Builder, x: Tensor, axis: int) -> Tensor:
    """As three axes: all before this one, itself, and all after it."""
    return reshape(
        op, x, [math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])]
    )


def take(op: Builder, x: Tensor, axis: int, places: Any) -> Tensor:
    """These places along an axis. A few runs of neighbours become slices, which cost less."""
    places = np.asarray(places, np.int64)
    if np.array_equal(places, np.arange(x.shape[axis])):
        return x
    shape = [*x.shape[:axis], len(places), *x.shape[axis + 1 :]]
    runs = np.split(places, 1 + np.flatnonzero(np.diff(places) != 1))
    if x.rank > op.context.target.fast_rank and len(runs) == 1 and places.size:
        inner = math.prod(x.shape[axis + 1 :])
        rows = reshape(op, x, [math.prod(x.shape[:axis]), x.shape[axis] * inner])
        bounds = {"starts": [places[0] * inner], "ends": [(places[-1] + 1) * inner]}
        return reshape(op, op.Slice(rows, axes=[1], **bounds), shape)
    if x.rank > op.context.target.fast_rank:
        x, axis = around(op, x, axis), 1
    if len(runs) > _MOST_SLICES or not places.size:
        return reshape(op, op.Gather(x, places.astype(np.int32), axis=axis), shape)
    slices = [op.Slice(x, starts=[run[0]], ends=[run[-1] + 1], axes=[axis]) for run in runs]
    return reshape(op, op.Concat(*slices, axis=axis) if slices[1:] else slices[0], shape)


def concat(op: Builder, parts: Sequence[Tensor], axis: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    shape = parts[0].shape
    if len(shape) <= op.context.target.fast_rank:
        return op.Concat(*parts, axis=axis)
    rows, length = math.prod(shape[:axis]), sum(part.shape[axis] for part in parts)
    joined = op.Concat(*(reshape(op, part, [rows, part.size // rows]) for part in parts), axis=1)
    return reshape(op, joined, [*shape[:axis], length, *shape[axis + 1 :]])


def leading_pads(node: Node, kernel: Sequence[int]) -> list[int]:
    """The padding at the start of each spatial axis of a pool or a convolution."""
    mode, count = node.get("auto_pad", "NOTSET"), len(kernel)
    if not (mode.startswith("SAME") or node.get("output_shape")):
        return list(node.get("pads") or [0] * count)[:count]
    few, many = (node.x, node.y) if node.op_type == "ConvTranspose" else (node.y, node.x)
    strides, dilations = (node.get(name) or [1] * count for name in ("strides", "dilations"))
    covered = (np.array(few.shape[2:]) - 1) * strides + (np.array(kernel) - 1) * dilations + 1
    total = np.maximum(covered + (node.get("output_padding") or 0) - many.shape[2:], 0)
    return [int(pad) for pad in (total // 2 if mode == "SAME_UPPER" else total - total // 2)]
