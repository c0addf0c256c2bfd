"""Gathers and scatters, in the forms and with the indices that a target takes."""

import math

import numpy as np

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import rule
from onnx_inlay.compiler.rewrite.shapes import cast, reshape, transpose
from onnx_inlay.compiler.rewrite.views import Node, Tensor


@rule("GatherND")
def gather_nd_as_gather(node: Node, op: Builder) -> Tensor:
    """Each tuple of indices becomes the number of a row of the flattened data."""
    x, indices = node.inputs
    batch_axes, depth = node.get("batch_dims", 0), indices.shape[-1]
    sizes = x.shape[batch_axes : batch_axes + depth]
    batches, rows = math.prod(x.shape[:batch_axes]), math.prod(sizes)
    row = row_numbers(op, indices, sizes)
    if batches > 1:
        row = row + np.repeat(np.arange(batches) * rows, row.size // batches)
    table = reshape(op, x, [batches * rows, x.size // (batches * rows)])
    return reshape(op, op.Gather(table, row, axis=0), node.y.shape)


def row_numbers(op: Builder, indices: Tensor, sizes: list[int]) -> Tensor:
    """Give each tuple of indices its place among axes of these sizes, once they are flattened."""
    depth = len(sizes)
    tuples = from_the_start(op, reshape(op, indices, [indices.size // depth, depth]), sizes)
    row = op.Gather(tuples, 0, axis=1)
    for axis in range(1, depth):
        row = row * sizes[axis] + op.Gather(tuples, axis, axis=1)
    return row


def from_the_start(op: Builder, indices: Tensor, sizes: int | list[int]) -> Tensor:
    """As int32, with the size added to each negative index."""
    indices = cast(op, indices, np.int32)
    return indices + cast(op, op.Less(indices, 0), np.int32) * sizes


@rule("Gather GatherElements Scatter ScatterElements ScatterND")
def indices_from_the_start(node: Node, op: Builder) -> Tensor:
    x, indices, *updates = node.inputs
    negative = (indices.value < 0).any() if indices.is_constant else not op.context.refused
    require(negative or node.op_type == "Scatter", "negative indices to be the trouble")
    sizes = (
        x.shape[: indices.shape[-1]] if node.op_type == "ScatterND" else x.shape[node.get("axis")]
    )
    positive = cast(op, from_the_start(op, indices, sizes), indices.dtype)
    if node.op_type == "Scatter" and op.opsets[""] >= 11:
        return op.ScatterElements(x, positive, *updates, axis=node.get("axis"))
    return op.copy(node, {indices: positive})[0]


@rule("Gather")
def gather_planes(node: Node, op: Builder) -> Tensor:
    """With an axis of one after its own. A Gather of rows from several matrices can be wrong."""
    x, indices = node.inputs
    matrices = math.prod(x.shape[:-2])
    takes_rows = node.get("axis") % x.rank == x.rank - 2 and matrices > 1
    require(takes_rows and not indices.is_constant, "computed rows of several matrices")
    planes = reshape(op, x, [matrices, x.shape[-2], 1, x.shape[-1]])
    return reshape(
        op, op.Gather(planes, reshape(op, indices, [indices.size]), axis=1), node.y.shape
    )


@rule("Trilu")
def trilu_as_where(node: Node, op: Builder) -> Tensor:
    x, (rows, columns) = node.x, node.x.shape[-2:]
    op.afford(rows * columns)
    diagonals = op.constant(np.arange(columns) - np.arange(rows)[:, None], np.int32)
    k = cast(op, node.input("k") or op.constant(0), np.int32)
    dropped = op.Less(diagonals, k) if node.get("upper") else op.Greater(diagonals, k)
    return op.Where(dropped, 0, x)


@rule("DepthToSpace SpaceToDepth")
def blocks_by_transposing(node: Node, op: Builder) -> Tensor:
    block, to_space = node.get("blocksize"), node.op_type == "DepthToSpace"
    batch, depth, height, width = (node.x if to_space else node.y).shape
    channels = depth // block**2
    if node.get("mode") == "CRD":
        deep, order = [batch, channels, block, block, height, width], [0, 1, 4, 2, 5, 3]
    else:
        deep, order = [batch, block, block, channels, height, width], [0, 3, 4, 1, 5, 2]
    if not to_space:
        deep, order = [deep[axis] for axis in order], np.argsort(order).tolist()
    return reshape(op, transpose(op, reshape(op, node.x, deep), order), node.y.shape)
