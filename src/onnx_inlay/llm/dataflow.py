"""Questions about a decoder's graph, which are asked before the compiler has prepared it."""

import math
from collections.abc import Iterable
from typing import Any

from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import INT32, INT64
from onnx_inlay.formats.schema import GraphProto


def ancestors(graph: GraphProto, names: Iterable[str]) -> set[str]:
    """Return these values, and all that they are computed from."""
    sources = {name: node.input for node in graph.node for name in node.output if name}
    found: set[str] = set()
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        if name not in found:
            found.add(name)
            waiting.extend(sources.get(name, ()))
    return found


def small_integers(graph: GraphProto) -> dict[str, Any]:
    """Return each constant that holds one integer, as a number or a list as its shape has it."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in (node for node in graph.node if node.op_type == "Constant"):
        if node.attribute and node.attribute[0].name == "value":
            tensors[node.output[0]] = node.attribute[0].t
    return {
        name: schema.array_of(tensor).tolist()
        for name, tensor in tensors.items()
        if tensor.data_type in (INT32, INT64)
        and math.prod(tensor.dims) == 1
        and not tensor.external_data
    }
