"""The same work on tensors of another shape, which a target's tiles may fit far better."""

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
