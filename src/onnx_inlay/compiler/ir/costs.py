"""Estimate a node's work in multiply-accumulates. It says nothing about any device's speed."""

import math
from collections.abc import Iterable

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.formats import schema


def total_macs(graph: Graph, nodes: Iterable[int]) -> int:
    return sum(macs(graph, node) for node in nodes)


def contracts(graph: Graph, node: int) -> bool:
    """Does it sum products, as MatMul and Conv do? Other nodes touch each element about once."""
    names = (*graph.reads[node][:1], *graph.writes[node])
    return macs(graph, node) > max((graph.values[name].elements for name in names), default=1)


def macs(graph: Graph, index: int) -> int:
    node = graph.nodes[index]
    op_type = node.op_type
    if op_type in ops.MOVES_DATA or index in graph.constant_nodes:
        return 0
    if bodies := list(schema.subgraphs(node)):  # at the least, one body uses each weight once
        captured = sum(graph.values[n].elements for n in graph.reads[index] if n not in node.input)
        own = max(sum(math.prod(t.dims) for t in schema.all_tensors(body)) for body in bodies)
        return max(captured + own, 1)
    inputs = [graph.values[name] for name in node.input if name]
    outputs = [graph.values[name] for name in graph.writes[index]]
    touched = max((value.elements for value in (*inputs[:1], *outputs)), default=1)
    if len(inputs) < 2 or not inputs[0].dims or not outputs:
        return touched
    first, result = inputs[0], outputs[0].elements
    weights = inputs[3] if op_type.startswith("QLinear") and len(inputs) > 3 else inputs[1]
    if "MatMul" in op_type:
        return result * first.dims[-1]
    if op_type.endswith("Gemm"):  # whichever way the first operand is transposed
        return first.elements * (outputs[0].dims or [1])[-1]
    if "ConvTranspose" in op_type:
        return first.elements * math.prod(weights.dims[1:])
    if "Conv" in op_type:
        return result * math.prod(weights.dims[1:])
    if op_type in ("LSTM", "GRU", "RNN"):
        return math.prod(first.dims[:2]) * sum(value.elements for value in inputs[1:3])
    if "Attention" in op_type:  # scores and their weighted sum, over at least the new tokens
        return 2 * result * max(value.dims[-2] if len(value.dims) > 1 else 1 for value in outputs)
    return touched
