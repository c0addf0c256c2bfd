"""Reshapes and empty tensors that abort ONNX Runtime's layout pass, or a target's build."""

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.shapes import reshape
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


@rule("MatMul Gemm")
def product_as_convolution(node: Node, op: Builder) -> Tensor:
    """A target may merge the Reshapes on both sides into a product, and then fail to build it."""
    x, weight, *bias = node.inputs
    neighbours = [x.producer, *node.y.readers]
    is_between = all(each and each.op_type in ops.RESHAPES for each in neighbours)
    require(is_between and not op.context.refused, "a product between Reshapes")
    require(x.is_float and weight.is_constant and weight.rank == 2, "a matrix of float weights")
    is_plain = node.op_type == "MatMul" or (
        (node.get("alpha"), node.get("beta"), node.get("transA")) == (1, 1, 0)
    )
    require(is_plain, "no factors, and an input as it is")
    is_transposed = node.op_type == "Gemm" and node.get("transB")
    kernels = weight.value if is_transposed else weight.value.T
    pixels = reshape(op, x, [x.size // x.shape[-1], x.shape[-1], 1, 1])
    y = reshape(op, op.Conv(pixels, kernels[..., None, None]), node.y.shape)
    return y + bias[0] if bias else y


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
