"""Fill an attention mask with a number that the target's floats hold, in place of the lowest."""

import numpy as np

from onnx_inlay.compiler.check.ranges import is_mask, too_large
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.views import Node, Tensor

_CARRIES_A_MASK = ops.REARRANGES | ops.family("Add Cast Concat Div Gemm Max Min Mul Sub Where")


@rule(" ".join(_CARRIES_A_MASK), exact=False, for_range=True)
def mask_fill(node: Node, op: Builder) -> Replacement:
    graph, largest = op.graph, op.context.target.arithmetic.largest
    found = op.context.ranges.get(node.y.name)
    require(found and is_mask(found, op.context.target.arithmetic), "a mask")

    def onward(index: int) -> list[int]:
        return graph.successors(index) if graph.nodes[index].op_type in _CARRIES_A_MASK else []

    def backward(index: int) -> list[int]:
        known = (name for name in graph.reads[index] if name in op.context.ranges)
        masked = (n for n in known if too_large(op.context.ranges[n], op.context.target.arithmetic))
        return [graph.producer[name] for name in masked]

    region = graph.reach([node.index], lambda index: onward(index) + backward(index))
    fill = -(2.0 ** np.floor(np.log2(largest)))
    new: dict[Tensor, Tensor] = {}
    results = {}
    for old in (Node(op, index) for index in sorted(region)):
        op.standing_for = old
        if old.op_type == "Softmax":
            # The lowest float swallows the scores, so a row that is all masked comes out even.
            (results[old.y],) = op.copy(old, {old.x: op.Max(new[old.x], fill / 2)})
            continue
        require(old.op_type in _CARRIES_A_MASK and not old.y.is_output, "a mask for Softmax alone")
        for constant in (tensor for tensor in old.inputs if tensor.is_constant and tensor.is_float):
            if abs(constant.value).max() > -fill:
                new[constant] = op.constant(np.clip(constant.value, fill, -fill), constant.dtype)
        new |= zip(old.outputs, op.copy(old, new), strict=True)
    return results
