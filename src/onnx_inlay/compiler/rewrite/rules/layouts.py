"""The same work on tensors of another shape, which a target's tiles may fit far better."""

import math

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.shapes import reshape
from onnx_inlay.compiler.rewrite.views import Node, Tensor

_WINDOWED = ops.family("AveragePool Conv ConvTranspose MaxPool")
_BY_AXIS = "dilations", "kernel_shape", "output_padding", "output_shape", "pads", "strides"
_SMALLEST_TABLE = 1 << 18
"""Elements. A smaller one is read whole in a few microseconds."""
_ROWS_IN_A_TILE = 8
_LONGEST_STRETCH = 32
"""Nodes. An MLP with its activation spelt out has half as many."""


@rule(" ".join(_WINDOWED), for_speed=True)
def tall_as_wide(node: Node, op: Builder) -> Replacement:
    """Turn a whole stretch of tensors that are one wide, so that they turn only at its ends."""
    graph = op.graph

    def is_tall(x: Tensor) -> bool:
        return x.rank == 4 and x.shape[3] == 1

    def turns(old: Node) -> bool:
        known = old.op_type in _WINDOWED or old.op_type in ops.ELEMENTWISE
        if not (known and old.index in op.context.on_npu and len(old.outputs) == 1):
            return False
        data = old.inputs[:2] if old.op_type in _WINDOWED else old.inputs
        return (
            is_tall(old.y) and old.y.shape[2] > 1 and all(x.shape[-1:] in ([], [1]) for x in data)
        )

    def linked(index: int) -> list[int]:
        near = (*graph.predecessors(index), *graph.successors(index))
        return [other for other in graph.only_live(near) if turns(Node(op, other))]

    def turned(x: Tensor) -> Tensor:
        return reshape(op, x, [*x.shape[:-2], 1, x.shape[-2]]) if x.rank > 1 else x

    require(turns(node), "a tensor that is one wide")
    region, new = graph.reach([node.index], linked), dict[Tensor, Tensor]()
    for old in (Node(op, index) for index in sorted(region)):
        op.standing_for = old
        settings = {name: value for name, value in old.attributes.items() if name in _BY_AXIS}
        swapped = {
            name: [value[n ^ 1] for n in range(len(value))] for name, value in settings.items()
        }
        (new[old.y],) = op.copy(old, {x: new.get(x) or turned(x) for x in old.inputs}, **swapped)
    leaving = map(op.tensor, graph.boundary(region)[1])
    return {old: reshape(op, new[old], old.shape) for old in leaving}


@rule("Gelu MatMul", for_speed=True)
def rows_as_image(node: Node, op: Builder) -> Replacement:
    """A long list of tokens as a square of them, for as long as each is worked on alone."""
    require(node.x.rank in (2, 3), "a list of rows")
    rows, graph = math.prod(node.x.shape[:-1]), op.graph
    sides = range(_ROWS_IN_A_TILE, math.isqrt(rows) + 1, _ROWS_IN_A_TILE)
    height = max((side for side in sides if not rows % (side * _ROWS_IN_A_TILE)), default=0)
    require(height > _ROWS_IN_A_TILE and not node.x.is_constant, "rows that fill many tiles")
    new = {node.x: reshape(op, node.x, [1, height, rows // height, node.x.shape[-1]])}

    def is_by_row(old: Node) -> bool:
        others = [x for x in old.inputs if x not in new]
        if old.index not in op.context.on_npu or not all(x.is_constant for x in others):
            return False
        if old.op_type == "MatMul":
            return old.x in new and [x.rank for x in others] == [2]
        is_flat = all(x.size == math.prod(x.shape[-1:]) for x in others)
        is_plain = old.op_type in ops.ELEMENTWISE and not graph.is_qdq(old.index)
        return is_plain and is_flat and old.y.shape[:-1] == node.x.shape[:-1]

    require(is_by_row(node), "work on each row alone")
    region: list[int] = []
    for index in sorted(graph.reach([node.index], graph.successors))[:_LONGEST_STRETCH]:
        is_linked = any(x.name in graph.reads[index] for x in new)
        if is_linked and index in op.context.on_npu and is_by_row(old := Node(op, index)):
            op.standing_for = old
            (new[old.y],) = op.copy(old, new)
            region.append(index)
    leaving = map(op.tensor, graph.boundary(region)[1])
    return {old: reshape(op, new[old], old.shape) for old in leaving}


@rule("Gather", for_speed=True)
def table_in_tiles(node: Node, op: Builder) -> Tensor:
    """Given a matrix and indices that it computes itself, the NPU may read the whole table."""
    table, indices = node.inputs
    is_large = table.is_constant and table.size >= _SMALLEST_TABLE
    require(is_large and table.rank == 2 and not node.get("axis"), "a large table")
    rows, width = table.shape
    require(not width % _ROWS_IN_A_TILE, "rows that fill their tiles")
    tiled = op.view(table, [rows, _ROWS_IN_A_TILE, width // _ROWS_IN_A_TILE])
    return reshape(op, op.Gather(tiled, reshape(op, indices, [indices.size])), node.y.shape)
