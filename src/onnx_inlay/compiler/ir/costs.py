"""Estimate a node's work in multiply-accumulates. It says nothing about any device's speed."""

import math
from collections.abc import Iterable, Sequence

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import Graph, Value
from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import NodeProto

_ABSENT = Value("", None)


def total_macs(graph: Graph, nodes: Iterable[int]) -> int:
    return sum(macs(graph, node) for node in nodes)


def contracts(graph: Graph, node: int) -> bool:
    """Does it sum products, as MatMul and Conv do? Other nodes touch each element about once."""
    names = (*graph.reads[node][:1], *graph.writes[node])
    return macs(graph, node) > max((graph.values[name].elements for name in names), default=1)


def macs(graph: Graph, index: int) -> int:
    node = graph.nodes[index]
    if node.op_type in ops.MOVES_DATA or index in graph.constant_nodes:
        return 0
    if node.name in graph.body_macs:
        return graph.body_macs[node.name]
    inputs = [graph.values.get(name, _ABSENT) for name in node.input]
    outputs = [graph.values[name] for name in graph.writes[index]]
    touched = max((value.elements for value in (*inputs[:1], *outputs)), default=1)
    if not (inputs and inputs[0].dims and outputs):
        return touched
    return _products(node, inputs, outputs) or touched


def _products(node: NodeProto, inputs: Sequence[Value], outputs: Sequence[Value]) -> int:
    """Zero for an op that sums none."""
    op_type, first, result = node.op_type, inputs[0], outputs[0]
    if op_type == "Einsum":
        return _einsum(schema.attribute(node, "equation", ""), inputs)
    if op_type in ("DFT", "STFT"):  # as a fast transform
        return result.elements * max(first.dims + result.dims).bit_length()
    if "Attention" in op_type:
        return _attention([*inputs, _ABSENT], outputs)
    if len(inputs) < 2:
        return 0
    weights = inputs[3] if op_type.startswith("QLinear") and len(inputs) > 3 else inputs[1]
    if "MatMul" in op_type:
        is_transposed = schema.attribute(node, "transA")
        return result.elements * first.dims[-2:][0 if is_transposed else -1]
    if op_type.endswith("Gemm"):  # whichever way the first operand is transposed
        return first.elements * (result.dims or [1])[-1]
    if "ConvTranspose" in op_type:
        return first.elements * math.prod(weights.dims[1:])
    if "Conv" in op_type:
        return result.elements * math.prod(weights.dims[1:])
    if op_type.endswith(("LSTM", "GRU", "RNN")):
        return math.prod(first.dims[:2]) * sum(value.elements for value in inputs[1:3])
    return 0


def _attention(inputs: Sequence[Value], outputs: Sequence[Value]) -> int:
    """The scores and their weighted sum, over every key. Some forms also project their input."""
    query, key, result = inputs[0], inputs[1], outputs[0]
    projects = len(key.dims) == 2
    is_packed = projects or not key.dims
    source = query if is_packed else key
    keys = source.dims[2 if len(source.dims) == 4 else min(1, len(source.dims) - 1)]
    caches = [value.dims[-2] for value in outputs[1:2] if len(value.dims) > 3]
    scores = (result if is_packed else query).elements + result.elements
    projection = math.prod(query.dims[:-1]) * key.elements * projects
    return projection + scores * max([keys, *caches])


def _einsum(equation: str, inputs: Sequence[Value]) -> int:
    """Operands are taken from left to right, and an axis goes once nothing later needs it."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = []
    for letters, value in zip(left.split(","), inputs, strict=False):
        before, _, after = letters.partition("...")
        unnamed = [str(axis) for axis in range(len(before + after) - len(value.dims), 0)]
        terms.append(dict(zip([*before, *unnamed, *after], value.dims, strict=False)))
    kept = right if arrow else [letter for letter in left if left.count(letter) == 1]
    total, held = 0, terms[0]
    for position, term in enumerate(terms[1:], 2):
        both = {axis: max(held.get(axis, 1), term.get(axis, 1)) for axis in (*held, *term)}
        total += math.prod(both.values())
        needed = {*kept, *(axis for later in terms[position:] for axis in later)}
        held = {axis: size for axis, size in both.items() if axis in needed or not axis.isalpha()}
    return total
