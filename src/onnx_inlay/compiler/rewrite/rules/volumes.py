"""Sampling of volumes, from ops on at most four axes."""

import math
from itertools import product

import numpy as np

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import rule
from onnx_inlay.compiler.rewrite.shapes import cast, reshape, take, transpose
from onnx_inlay.compiler.rewrite.views import Node, Tensor


@rule("GridSample", grows=True)
def sample_every_plane(node: Node, op: Builder) -> Tensor:
    """Sample all planes at each point, and weigh them by how near they are. For a small depth."""
    batch, channels, depth, height, width = _volume(node)
    rows, columns = math.prod(node.y.shape[2:4]), node.y.shape[4]
    grid = reshape(op, node.inputs[1], [batch, rows, columns, 3])
    planes = reshape(op, node.x, [batch, channels * depth, height, width])
    (sampled,) = op.copy(node, {node.x: planes, node.inputs[1]: take(op, grid, 3, [0, 1])})
    z = reshape(op, take(op, grid, 3, [2]), [batch, 1, 1, rows * columns])
    distances = op.Abs(_in_pixels(node, op, z, depth) - np.arange(depth).reshape(-1, 1))
    weighted = reshape(op, sampled, [batch, channels, depth, z.shape[3]]) * op.Relu(1.0 - distances)
    return reshape(op, op.ReduceSum(weighted, axes=[2], keepdims=1), node.y.shape)


@rule("GridSample", grows=True)
def gather_the_corners(node: Node, op: Builder) -> Tensor:
    """Read the eight voxels around each point. The work does not grow with the depth."""
    batch, channels, *sizes = _volume(node)
    voxels, points = math.prod(sizes), math.prod(node.y.shape[2:])
    by_channel = reshape(op, node.x, [batch, channels, voxels])
    table = reshape(op, transpose(op, by_channel, [0, 2, 1]), [batch * voxels, channels])
    grid = reshape(op, node.inputs[1], [batch * points, 3])
    by_axis = []
    for axis, size in enumerate(sizes):
        place = _in_pixels(node, op, take(op, grid, 1, [2 - axis]), size)
        by_axis.append(_neighbours(op, place, size, math.prod(sizes[axis + 1 :])))
    first = np.repeat(np.arange(batch) * voxels, points).reshape(-1, 1)
    total = None
    for (z, z_weight), (y, y_weight), (x, x_weight) in product(*by_axis):
        rows = z + y + x + first if batch > 1 else z + y + x
        corner = op.Gather(table, reshape(op, rows, [batch * points]), axis=0)
        term = corner * (z_weight * y_weight * x_weight)
        total = total + term if total else term
    assert total is not None
    by_point = reshape(op, total, [batch, points, channels])
    return reshape(op, transpose(op, by_point, [0, 2, 1]), node.y.shape)


def _volume(node: Node) -> list[int]:
    require(node.x.rank == 5 and node.x.is_float, "a volume of floats")
    require(node.get("mode") in ("linear", "bilinear", "nearest"), "no cubic weights")
    return node.x.shape


def _in_pixels(node: Node, op: Builder, coordinate: Tensor, size: int) -> Tensor:
    """Give the place along one axis. With zeros for padding, it may lie outside."""
    padding, half = node.get("padding_mode"), (size - node.get("align_corners")) / 2
    if padding == "reflection":  # about -1 and 1, so the period is four
        turns = (coordinate - 1.0) * 0.25
        coordinate = op.Abs(turns - op.Floor(turns) - 0.5) * 4.0 - 1.0
    place = coordinate * half + (size - 1) / 2
    if padding != "zeros":
        place = op.Clip(place, min=0.0, max=size - 1.0)
    return op.Round(place) if node.get("mode") == "nearest" else place


def _neighbours(op: Builder, place: Tensor, size: int, stride: int) -> list[tuple[Tensor, Tensor]]:
    """Give the offset and the weight of two voxels, which are inside and hold all the weight."""
    lower = op.Clip(op.Floor(place), min=0.0, max=max(size - 2.0, 0.0))
    nearest = [lower, lower + 1.0] if size > 1 else [lower]
    return [(cast(op, at, np.int32) * stride, op.Relu(1.0 - op.Abs(place - at))) for at in nearest]
