"""A Reshape that ONNX Runtime would take for a Transpose, which aborts its layout pass."""

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import rule
from onnx_inlay.compiler.rewrite.views import Node, Tensor


@rule("Reshape Flatten")
def reshape_as_squeeze(node: Node, op: Builder) -> Tensor:
    x, shape = node.x, node.y.shape
    require(max(x.rank, len(shape)) <= op.context.target.highest_rank, "few axes")
    require(
        [n for n in x.shape if n != 1] == [n for n in shape if n != 1], "only axes of one to change"
    )
    dropped, added = ([axis for axis, n in enumerate(side) if n == 1] for side in (x.shape, shape))
    squeezed = op.Squeeze(x, axes=dropped) if dropped else x
    return op.Unsqueeze(squeezed, axes=added) if added else squeezed
