"""Gathers and scatters, in the forms and with the indices that a target takes."""

import math

import numpy as np

from onnx_inlay.compiler.rewrites.builder import Builder
from onnx_inlay.compiler.rewrites.rule import rule
from onnx_inlay.compiler.rewrites.shapes import cast, reshape
from onnx_inlay.compiler.rewrites.views import Node, Tensor


@rule("GatherND")
def gather_nd_as_gather(node: Node, op: Builder) -> Tensor:
    """Each tuple of indices becomes the number of a row of the flattened data."""
    x, indices = node.inputs
    batch_axes, depth = node.get("batch_dims", 0), indices.shape[-1]
    sizes = x.shape[batch_axes : batch_axes + depth]
    tuples = _from_the_start(op, reshape(op, indices, [indices.size // depth, depth]), sizes)
    batches, rows = math.prod(x.shape[:batch_axes]), math.prod(sizes)
    row = op.constant(np.repeat(np.arange(batches) * rows, tuples.shape[0] // batches), np.int32)
    for axis in range(depth):
        row = row + op.Gather(tuples, axis, axis=1) * math.prod(sizes[axis + 1 :])
    table = reshape(op, x, [batches * rows, x.size // (batches * rows)])
    return reshape(op, op.Gather(table, row, axis=0), node.y.shape)


def _from_the_start(op: Builder, indices: Tensor, sizes: int | list[int]) -> Tensor:
    """As int32, with the size added to each negative index."""
    indices = cast(op, indices, np.int32)
    return indices + cast(op, op.Less(indices, 0), np.int32) * sizes
