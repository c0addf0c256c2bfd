"""A Reshape that ONNX Runtime would take for a Transpose, which aborts its layout pass."""

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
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


@rule()
def without_empty_parts(node: Node, op: Builder) -> Replacement:
    """A Concat without its inputs that have no elements, and so without what made them."""
    joins = node.y.readers if node.op_type != "Concat" and not node.y.size else [node]
    results = {}
    for join in joins:
        parts = [part for part in join.inputs if part.size] if join.op_type == "Concat" else []
        require(0 < len(parts) < len(join.proto.input), "a Concat with an empty input")
        results[join.y] = op.Concat(*parts, axis=join.get("axis")) if parts[1:] else parts[0]
    return results
