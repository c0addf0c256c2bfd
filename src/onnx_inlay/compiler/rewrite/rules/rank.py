"""Merge axes around what is refused or slow for its rank.

All the nodes around a tensor of too high a rank are rebuilt together. Each reshapes its inputs to
few axes and its results back, and those reshapes cancel, so the tensor itself never exists.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import UnfitError, require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.rules.images import ON_AN_IMAGE
from onnx_inlay.compiler.rewrite.shapes import around, reduced_axes, reshape, take, transpose
from onnx_inlay.compiler.rewrite.views import Node, Tensor

_ALONG_AN_AXIS = ops.family("ArgMax ArgMin Concat Hardmax LogSoftmax LpNormalization Softmax TopK")
_REDUCTIONS = ops.family("ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum")
_BY_CHANNEL = ops.family(
    """
    BatchNormalization GlobalAveragePool GlobalLpPool GlobalMaxPool GroupNormalization
    InstanceNormalization LRN
    """
)
"""To these, the places after the batch and the channels have no order."""
_New = dict[Tensor, Tensor]


@rule(for_speed=True, for_quantised=True)
def fewer_axes(node: Node, op: Builder) -> Replacement:
    target = op.context.target
    require(max(x.rank for x in (*node.inputs, *node.outputs)) > target.fast_rank, "many axes")
    return _merged(node, op, target.fast_rank)


@rule(for_quantised=True)
def axes_within_the_limit(node: Node, op: Builder) -> Replacement:
    """The region is smaller, so it may fit where that of `fewer_axes` holds an unknown op."""
    highest = op.context.target.highest_rank
    require(max(x.rank for x in (*node.inputs, *node.outputs)) >= highest, "many axes")
    return _merged(node, op, highest)


@rule(for_speed=True, for_quantised=True)
def alone_on_fewer_axes(node: Node, op: Builder) -> Replacement:
    """Between nodes that need all their axes, as the convolutions of a volume do."""
    require(node.x.rank > op.context.target.fast_rank, "many axes")
    is_spatial = node.op_type in _BY_CHANNEL or node.op_type in ON_AN_IMAGE
    require(is_spatial or op.context.refused, "an op that is slow on many axes, or a refusal")
    require(node.op_type not in ops.RESHAPES and not op.graph.is_qdq(node.index), "real work")
    results = zip(_lowered(node, {}, op), node.outputs, strict=True)
    return [reshape(op, new, old.shape) for new, old in results]


def _merged(node: Node, op: Builder, highest: int) -> Replacement:
    graph = op.graph

    def too_high(name: str) -> bool:
        return len(graph.values[name].dims) > highest and not graph.is_constant(name)

    def linked(index: int) -> list[int]:
        names = [name for name in (*graph.reads[index], *graph.writes[index]) if too_high(name)]
        return [other for name in names for other in graph.touching(name)]

    region, new = graph.reach([node.index], linked), _New()
    require(len(region) > 1 or node.op_type not in ops.RESHAPES, "more than a reshape")
    for old in (Node(op, index) for index in sorted(region)):
        op.standing_for = old
        for result, lowered in zip(old.outputs, _lowered(old, new, op), strict=True):
            new[result] = reshape(op, lowered, result.shape)
    return {old: value for old, value in new.items() if old.is_output or not too_high(old.name)}


def _lowered(node: Node, new: _New, op: Builder) -> Sequence[Tensor]:
    """The node's results, in any shape."""
    op_type, x = node.op_type, new.get(node.x, node.x)
    if op_type in ops.RESHAPES:
        return [x]
    if op_type == "Transpose":
        return [transpose(op, x, node.get("perm") or range(x.rank)[::-1])]
    if op_type in ops.ELEMENTWISE:
        return _elementwise(node, new, op)
    if op_type == "Split" or (op_type == "Gather" and node.inputs[1].is_constant):
        axis = x.axis(node.get("axis"))
        return [_picked(node, new, op, axis, places) for places in _parts(node, axis)]
    if op_type in _ALONG_AN_AXIS:
        require(op.opsets[""] >= 13 or "max" not in op_type[1:], "an axis that is not flattened")
        axis = x.axis(node.get("axis"))
        data = node.inputs if op_type == "Concat" else [node.x]
        return op.copy(node, {old: around(op, new.get(old, old), axis) for old in data}, axis=1)
    if op_type in _BY_CHANNEL:
        require(x.rank > 3, "several axes after the channels")
        planes = reshape(op, x, [*x.shape[:2], math.prod(x.shape[2:-1]), x.shape[-1]])
        return op.copy(node, {node.x: planes})
    if op_type in ON_AN_IMAGE:
        return [_two_axes_at_a_time(node, x, op)]
    if op_type in _REDUCTIONS:
        for axis in reduced_axes(node):
            reduced = op.call(op_type, around(op, x, axis), axes=[1], keepdims=1)[0]
            x = reshape(op, reduced, [*x.shape[:axis], 1, *x.shape[axis + 1 :]])
        return [x]
    if op_type == "Gather":
        indices = new.get(node.inputs[1], node.inputs[1])
        table = around(op, x, x.axis(node.get("axis")))
        return [op.Gather(table, reshape(op, indices, [indices.size]), axis=1)]
    if op_type == "MatMul":
        return [matmul(op, x, new.get(node.inputs[1], node.inputs[1]))]
    (axis, places), *others = _picks(node).items()
    x = _picked(node, new, op, axis, places)
    for axis, places in others:
        x = take(op, x, axis, places)
    return [x]


def _two_axes_at_a_time(node: Node, x: Tensor, op: Builder) -> Tensor:
    """Treat the volume as a stack of images, and then as one image whose rows are its planes."""
    require(x.rank == 5 and x.shape[:2] == node.y.shape[:2], "a volume that keeps its channels")
    (batch, channels, depth, height, width), sizes = x.shape, node.y.shape[2:]
    on_image = ON_AN_IMAGE[node.op_type]
    images = reshape(op, x, [batch, channels * depth, height, width])
    planes = on_image(node, op, images, [3, 4])
    stacked = reshape(op, planes, [batch, channels, depth, sizes[1] * sizes[2]])
    return on_image(node, op, stacked, [2, None])


def _parts(node: Node, axis: int) -> list[Any]:
    """The places along its axis that each result of a Split or a Gather has."""
    if node.op_type == "Gather":
        return [node.inputs[1].value.ravel() % node.x.shape[axis]]
    ends = np.cumsum([y.shape[axis] for y in node.outputs])
    return np.split(np.arange(ends[-1]), ends[:-1])


def _picked(node: Node, new: _New, op: Builder, axis: int, places: Any) -> Tensor:
    """A part of a transposed tensor is taken first, which leaves fewer axes to transpose."""
    maker = node.x.producer
    if maker and maker.op_type == "Transpose" and maker.y in new and len(places) == 1:
        order = maker.get("perm") or range(node.x.rank)[::-1]
        return transpose(op, take(op, new.get(maker.x, maker.x), order[axis], places), order)
    return take(op, new.get(node.x, node.x), axis, places)


def _picks(node: Node) -> dict[int, Sequence[int]]:
    """For ops that take, along each axis, some places of it."""
    shape = node.x.shape
    if node.op_type in ("Expand", "Tile"):
        require(node.y.rank == len(shape), "as many axes after as before")
        return {
            axis: [n % shape[axis] for n in range(size)] for axis, size in enumerate(node.y.shape)
        }
    if node.op_type != "Slice":
        raise UnfitError(f"it knows no lower rank for {node.op_type}")
    starts, ends = node.get("starts"), node.get("ends")
    axes, steps = node.get("axes") or range(len(starts)), node.get("steps") or [1] * len(starts)
    bounds = zip(axes, starts, ends, steps, strict=True)
    return {
        node.x.axis(axis): range(shape[axis])[start:end:step] for axis, start, end, step in bounds
    }


def _elementwise(node: Node, new: _New, op: Builder) -> list[Tensor]:
    """Neighbouring axes merge where every input is broadcast along both or neither."""
    shape = node.y.shape
    is_qdq = node.op_type.endswith("uantizeLinear")
    require(not is_qdq or node.inputs[1].size == 1, "one scale for the whole tensor")
    data = [x for x in (node.inputs[:1] if is_qdq else node.inputs) if x.rank]
    padded = {x: [1] * (len(shape) - x.rank) + x.shape for x in data}
    sizeable = [axis for axis, size in enumerate(shape) if size > 1]
    alike = groupby(sizeable, key=lambda axis: [sizes[axis] == 1 for sizes in padded.values()])
    runs = [list(axes) for _, axes in alike]
    if len(sizeable) <= op.context.target.fast_rank:  # the last axes then keep their layout
        runs = [[axis] for axis in sizeable]
    merged = {
        x: reshape(
            op, new.get(x, x), [math.prod(sizes[axis] for axis in run) for run in runs] or [1]
        )
        for x, sizes in padded.items()
    }
    return op.copy(node, merged)


def matmul(op: Builder, a: Tensor, b: Tensor) -> Tensor:
    """With at most one batch axis. The result has the right elements, in any shape."""
    if b.rank <= 2:
        return reshape(op, a, [a.size // a.shape[-1], a.shape[-1]]) @ b
    require(a.rank >= 2, "a matrix")
    batch = list(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    factors = []
    for x in (a, b):
        x = reshape(op, x, [1] * (len(batch) + 2 - x.rank) + x.shape)
        for axis, size in enumerate(batch):
            x = take(op, x, axis, [place % x.shape[axis] for place in range(size)])
        factors.append(reshape(op, x, [math.prod(batch), *x.shape[-2:]]))
    return factors[0] @ factors[1]
