"""Which nodes of a float graph can work on integers, and what each of their inputs is."""

from typing import Any, Literal

import numpy as np

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import contracts, total_macs
from onnx_inlay.compiler.ir.graph import Graph, is_random
from onnx_inlay.compiler.prepare.weights import stored_bytes
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import FLOAT

Role = Literal["activation", "constant", "weight", "bias"]

PRODUCTS = ops.family("Conv ConvTranspose Gemm MatMul")
KEEPS_ENCODING = ops.REARRANGES | ops.family("MaxPool Resize TopK")
"""Their integers mean the same on both sides."""
_NORMS = ops.family(
    "BatchNormalization GroupNormalization InstanceNormalization LayerNormalization"
)
_DATA_SLOTS = dict.fromkeys(("Clip", "Dropout", "Pad", "Resize", "Upsample"), 1)
_DATA_SLOTS["BatchNormalization"] = 3
"""Later inputs are settings, such as Resize's scales, which rounding would change."""
_NO_ARITHMETIC = ops.family("Cast CastLike ConstantOfShape Range Shape Size")
_SLIGHT = 0.01
"""Of a model's compute: too little for its precision to show in the time."""


def quantisable(graph: Graph) -> list[int]:
    def can_be(index: int) -> bool:
        node = graph.nodes[index]
        if node.op_type in _NO_ARITHMETIC or is_random(node) or any(schema.subgraphs(node)):
            return False
        if _works_on_pixels(graph, index):
            return False
        data = [node.input[slot] for slot in roles(graph, index)]
        is_computed = any(graph.is_constant(n) and n not in graph.initializers for n in data)
        values = (graph.values[name] for name in (*data, *graph.writes[index]))
        is_regular = all(value.fixed and value.elements for value in values)
        return bool(data) and is_regular and not is_computed and "NBits" not in node.op_type

    delicate = delicate_nodes(graph) | graph.constant_nodes
    return [node for node in graph.live if node not in delicate and can_be(node)]


def _works_on_pixels(graph: Graph, index: int) -> bool:
    """Does it convert a picture's bytes, or lie between two nodes that do?"""
    near = [*graph.predecessors(index), *graph.successors(index)]
    is_between = len(near) > 1 and all(map(graph.converts_pixels, near))
    return graph.converts_pixels(index) or (is_between and not contracts(graph, index))


def roles(graph: Graph, index: int) -> dict[int, Role]:
    """Of the inputs that hold float data, by slot."""
    node, found = graph.nodes[index], dict[int, Role]()
    for slot, name in enumerate(node.input[: _DATA_SLOTS.get(node.op_type)]):
        if name and graph.values[name].element == FLOAT:
            found[slot] = "constant" if graph.is_constant(name) else "activation"
    if node.op_type in PRODUCTS | _NORMS and found.get(1) == "constant":
        is_matrix = node.op_type != "MatMul" or len(graph.values[node.input[1]].dims) == 2
        found[1] = "weight" if node.op_type in PRODUCTS and is_matrix else "constant"
    if node.op_type in PRODUCTS | _NORMS and found.get(2) == "constant":
        found[2] = "bias"
    return found


def multiplies_by(graph: Graph, index: int, slot: int) -> bool:
    """A target takes such an input at 16 bits only if it is signed, if at all."""
    return slot == 1 and graph.nodes[index].op_type in PRODUCTS | _NORMS


def attribute(graph: Graph, index: int, name: str, default: Any) -> Any:
    return schema.attribute(graph.nodes[index], name, default)


def channel_axis(graph: Graph, index: int) -> int:
    """The axis of a product's weight that has one entry for each output channel."""
    op_type = graph.nodes[index].op_type
    return 0 if op_type == "Conv" or attribute(graph, index, "transB", 0) else 1


def constant(graph: Graph, name: str) -> Any:
    """An initializer's array. A stored one is mapped, and not read."""
    tensor = graph.initializers[name]
    if not tensor.external_data:
        return schema.array_of(tensor)
    stored = stored_bytes(tensor, graph.folder)
    return np.frombuffer(stored, graph.values[name].dtype).reshape(tensor.dims)


def delicate_nodes(graph: Graph) -> set[int]:
    """Light preludes to an angle or an index, where an error of one step is a wrong answer."""
    found, everything = set[int](), total_macs(graph, graph.live)

    def float_makers(node: int) -> list[int]:
        floats = (name for name in graph.reads[node] if graph.values[name].is_float)
        return [graph.producer[name] for name in floats if name in graph.producer]

    for index in graph.live:
        op_type, result = graph.nodes[index].op_type, graph.values[graph.writes[index][0]]
        makes_integers = op_type == "Cast" and result.dtype.kind in "iu"
        takes_floats = any(graph.values[name].is_float for name in graph.reads[index])
        if takes_floats and (op_type in ops.PERIODIC | ops.ROUNDINGS or makes_integers):
            prelude = graph.reach([index], float_makers)
            is_slight = total_macs(graph, prelude) < _SLIGHT * everything
            if is_slight or not any(contracts(graph, node) for node in prelude):
                found |= prelude
    return found
