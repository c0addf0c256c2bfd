"""The size that a value has when the gates before it are open, as those of a Sigmoid may not be."""

from collections.abc import Callable

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.feeds.roles import scalar

_PICKING = (ops.WITHIN_INPUT - ops.RESHAPES) - ops.family("Cast Expand Tile Transpose")
_PASSING = ops.WITHIN_INPUT | ops.family("AveragePool DequantizeLinear QuantizeLinear Resize")
_DEEPEST = 32
"""Nodes. The end of a model that follows its last weights has far fewer."""


def full_scale(graph: Graph, name: str, size_of: Callable[[str], float]) -> float:
    """Give that size, or zero if no gate leads to the value. `size_of` measures a signal."""

    def scale(value: str, is_picked: bool, depth: int) -> float:
        if value not in graph.producer or depth > _DEEPEST:
            return 0
        node = graph.nodes[graph.producer[value]]
        op_type, inputs = node.op_type, [*filter(None, node.input)]
        # A whole row of Softmax sums to one, so it is never silent.
        if op_type in ops.GATES or (op_type == "Softmax" and is_picked):
            return 1
        if op_type in _PASSING:
            return scale(inputs[0], is_picked or op_type in _PICKING, depth + 1)
        if op_type not in ("Concat", "Mul", "Sub"):
            return 0
        scales = [scale(each, is_picked, depth + _DEEPEST // 4) for each in inputs]
        if op_type == "Concat":
            return min(scales)
        if op_type == "Sub":
            return scales[1] if scalar(graph.initializers.get(inputs[0])) == scales[1] else 0
        if not any(scales):
            return 0
        first, second = (own or size_of(each) for own, each in zip(scales, inputs, strict=True))
        return first * second

    return scale(name, False, 0)
