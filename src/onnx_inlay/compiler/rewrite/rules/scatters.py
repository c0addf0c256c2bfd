"""Scatters, as slices where their places are constant, and as products where they add."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.rules.indexing import from_the_start, row_numbers
from onnx_inlay.compiler.rewrite.rules.linear_maps import weighted
from onnx_inlay.compiler.rewrite.shapes import cast, concat, reshape, take, transpose
from onnx_inlay.compiler.rewrite.views import Node, Tensor

_SCATTERS = "Scatter ScatterElements ScatterND"
_COMBINING = {"add": "Add", "max": "Max", "min": "Min", "mul": "Mul"}


@rule(_SCATTERS, for_speed=True)
def write_by_slices(node: Node, op: Builder) -> Replacement:
    """Writes at constant places, as the old values around the new ones.

    All those to one tensor go together, as the first to go would gain nothing beside the others.
    """
    require(_is_a_known_write(node), "constant places")
    while (earlier := node.x.producer) and _next_write(earlier, op):
        node = earlier
    x = _write(node, op, node.x)
    while later := _next_write(node, op):
        node, x = later, _write(later, op, x)
    return {node.y: x}


@rule(_SCATTERS, grows=True)
def scatter_by_comparing(node: Node, op: Builder) -> Tensor:
    """Compare each update's place with every cell. The work is their product, so for few cells."""
    reduction = node.get("reduction")
    require(reduction in ("add", "max", "min") and node.x.is_float, "floats that accumulate")
    data, places, updates, restore = _as_rows(node, op, node.x)
    (batch, cells, width), points = data.shape, updates.shape[1]
    op.afford(batch * cells * points * places.is_constant)
    hits = op.Equal(reshape(op, places, [batch, 1, points]), np.arange(cells).reshape(-1, 1))
    if reduction == "add":
        return restore(_plus(data, cast(op, hits, data.dtype) @ updates))
    new, old = reshape(op, updates, [batch, 1, points, width]), [batch, cells, 1, width]
    offered = op.Where(reshape(op, hits, [batch, cells, points, 1]), new, reshape(op, data, old))
    best = op.call(f"Reduce{_COMBINING[reduction]}", offered, axes=[2], keepdims=0)[0]
    return restore(op.call(_COMBINING[reduction], data, best)[0])


@rule(_SCATTERS, grows=True)
def sum_by_cell(node: Node, op: Builder) -> Tensor:
    """At constant places, each cell gathers its own updates. The fullest cell sets the work."""
    require(node.get("reduction") == "add" and node.inputs[1].is_constant, "sums at known places")
    data, places, updates, restore = _as_rows(node, op, node.x)
    require(data.shape[0] == 1, "the same places in every column")
    cells = places.value.ravel()
    counts, order = np.bincount(cells, minlength=data.shape[1]), np.argsort(cells, kind="stable")
    op.afford(len(counts) * counts.max())
    is_real = np.arange(counts.max()) < counts[:, None]
    members = np.zeros(is_real.shape, np.int64)
    members[is_real] = order
    return restore(_plus(data, weighted(op, updates, 1, members, is_real)))


def _is_a_known_write(node: Node) -> bool:
    return (
        node.op_type in _SCATTERS.split() and node.inputs[1].is_constant and node.inputs[2].size > 0
    )


def _next_write(node: Node, op: Builder) -> Node | None:
    """Give the write to this one's result, if nothing else reads that."""
    if not _is_a_known_write(node) or node.y.is_output or len(node.y.readers) != 1:
        return None
    (reader,) = node.y.readers
    is_free = {node.index, reader.index} <= {*op.context.on_npu}
    is_onto_it = _is_a_known_write(reader) and reader.x is node.y is not reader.inputs[2]
    return reader if is_free and is_onto_it else None


def _write(node: Node, op: Builder, x: Tensor) -> Tensor:
    op.standing_for = node
    if box := _box(node):
        shape, box = _on_few_axes(x.shape, box, op.context.target.fast_rank)
        new = reshape(op, node.inputs[2], [*map(len, box), *shape[len(box) :]])
        return reshape(op, _written(node, op, reshape(op, x, shape), new, box), x.shape)
    rows = _as_rows(node, op, x)
    places = rows.places.value.ravel()
    require(rows.data.shape[0] == 1 and len({*places}) == len(places), "distinct places")
    return rows.restore(_written(node, op, rows.data, rows.updates, [np.arange(1), places]))


def _on_few_axes(shape: list[int], box: list[Any], most: int) -> tuple[list[int], list[Any]]:
    """Drop axes of one, and then merge the last ones that are written whole."""
    while len(shape) > most and 1 in shape:
        axis = shape.index(1)
        shape, box = shape[:axis] + shape[axis + 1 :], box[:axis] + box[axis + 1 :]
    while box and np.array_equal(box[-1], np.arange(shape[len(box) - 1])):
        box = box[:-1]
    kept = max(len(box), most - 1)
    return ([*shape[:kept], math.prod(shape[kept:])] if len(shape) > kept else shape), box


def _plus(data: Tensor, sums: Tensor) -> Tensor:
    return sums if data.is_constant and not data.value.any() else data + sums


def _box(node: Node) -> list[Any]:
    """Give the places along each of the first axes, if the write is to all their combinations."""
    x, indices = node.x, node.inputs[1].value
    if node.op_type == "ScatterND":
        tuples = indices.reshape(-1, indices.shape[-1]) % x.shape[: indices.shape[-1]]
        box = [np.array([*dict.fromkeys(column.tolist())]) for column in tuples.T]
        if math.prod(map(len, box)) != len(tuples):
            return []
        every = np.stack(np.meshgrid(*box, indexing="ij"), axis=-1).reshape(tuples.shape)
        return box if np.array_equal(every, tuples) else []
    axis = x.axis(node.get("axis"))
    lines = np.moveaxis(indices, axis, -1).reshape(-1, indices.shape[axis]) % x.shape[axis]
    if (lines != lines[0]).any() or len({*lines[0]}) < len(lines[0]):
        return []
    return [lines[0] if each == axis else np.arange(n) for each, n in enumerate(indices.shape)]


def _written(node: Node, op: Builder, x: Tensor, new: Tensor, box: Sequence[Any]) -> Tensor:
    """Cut the box out one axis at a time, and put each part back on the way out."""
    wholes = [x]
    for axis, places in enumerate(box):
        wholes.append(take(op, wholes[-1], axis, places))
    if combining := _COMBINING.get(node.get("reduction")):
        new = op.call(combining, wholes[-1], new)[0]
    for axis, places in reversed([*enumerate(box)]):
        new = _put_back(op, wholes[axis], new, axis, places)
    return new


def _put_back(op: Builder, whole: Tensor, part: Tensor, axis: int, places: Any) -> Tensor:
    others = np.setdiff1d(np.arange(whole.shape[axis]), places)
    before, after = others[others < places[0]], others[others >= places[0]]
    pieces = [take(op, whole, axis, before)] if before.size else []
    pieces.append(part)
    pieces += [take(op, whole, axis, after)] if after.size else []
    order = np.argsort(np.concatenate([before, places, after]))
    return take(op, concat(op, pieces, axis), axis, order)


class _Rows(NamedTuple):
    """Any scatter, as one of whole rows in each of a batch of matrices."""

    data: Tensor
    """[batch, cells, width]"""
    places: Tensor
    """[batch, points], as int32 and from the start."""
    updates: Tensor
    """[batch, points, width]"""
    restore: Callable[[Tensor], Tensor]
    """It gives a result like `data` the scatter's own shape."""


def _as_rows(node: Node, op: Builder, x: Tensor) -> _Rows:
    _, indices, updates = node.inputs
    if node.op_type != "ScatterND":
        return _elements_as_rows(node, op, x)
    sizes = x.shape[: indices.shape[-1]]
    places, width = row_numbers(op, indices, sizes), x.size // math.prod(sizes)
    data, rows = (reshape(op, each, [1, each.size // width, width]) for each in (x, updates))
    return _Rows(data, reshape(op, places, [1, places.size]), rows, _reshaping(op, x.shape))


def _elements_as_rows(node: Node, op: Builder, x: Tensor) -> _Rows:
    """The axes along which the indices only repeat make up the width."""
    updates, axis = node.inputs[2], x.axis(node.get("axis"))
    others = [each for each in range(x.rank) if each != axis]
    require(all(x.shape[each] == updates.shape[each] for each in others), "whole lines of updates")
    indices = _without_repeats(op, node.inputs[1], others)
    varying = [each for each in others if indices.shape[each] > 1]
    order = [*varying, axis, *(each for each in others if each not in varying)]
    batch = math.prod(x.shape[each] for each in varying)

    def arranged(tensor: Tensor) -> Tensor:
        length = tensor.shape[axis]
        shape = [batch, length, tensor.size // (batch * length)]
        return reshape(op, transpose(op, tensor, order), shape)

    def restore(result: Tensor) -> Tensor:
        unfolded = reshape(op, result, [x.shape[each] for each in order])
        return transpose(op, unfolded, np.argsort(order).tolist())

    places = reshape(op, arranged(indices), [batch, indices.shape[axis]])
    return _Rows(arranged(x), from_the_start(op, places, x.shape[axis]), arranged(updates), restore)


def _without_repeats(op: Builder, indices: Tensor, axes: Sequence[int]) -> Tensor:
    """Give the indices with a size of one along each of these axes where they are all alike."""
    if indices.is_constant:
        array = indices.value
        for axis in axes:
            first = array.take([0], axis)
            array = first if (array == first).all() else array
        return op.constant(array)
    maker = indices.producer
    if not (maker and maker.op_type in ("Expand", "Tile")):
        return indices
    shape = [1] * (indices.rank - maker.x.rank) + maker.x.shape
    pairs = enumerate(zip(shape, indices.shape, strict=True))
    is_broadcast = all(few == many or (few == 1 and axis in axes) for axis, (few, many) in pairs)
    return reshape(op, maker.x, shape) if is_broadcast else indices


def _reshaping(op: Builder, shape: Sequence[int]) -> Callable[[Tensor], Tensor]:
    return lambda result: reshape(op, result, shape)
