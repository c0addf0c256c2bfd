"""Have a model's fp16 parts compute in float32, which is what the quantiser reads."""

from collections.abc import Mapping
from pathlib import Path

from onnx_inlay.compiler.ir.graph import Value, is_random
from onnx_inlay.compiler.ir.order import keep_nodes, tidy
from onnx_inlay.compiler.prepare import constants
from onnx_inlay.compiler.prepare.shapes import infer_values
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import FLOAT
from onnx_inlay.formats.schema import ModelProto, NodeProto, TensorProto

_HALF = TensorProto.FLOAT16
_TYPED_BY_ATTRIBUTE = ("Constant", "ConstantOfShape", "EyeLike")


def widen(model: ModelProto, folder: Path) -> bool:
    """Say whether there was any fp16. The model's inputs and outputs keep their types.

    Each fp16 value gets a twin in float32. Whichever of the two is not computed is a Cast of the
    other, and goes if nothing reads it.
    """
    graph, values = model.graph, infer_values(model, folder)
    twins = {name: f"{name}/float32" for name, value in values.items() if value.element == _HALF}
    if not twins:
        return False
    weights = [tensor.name for tensor in graph.initializer if tensor.name in twins]
    given = dict.fromkeys([*weights, *(value.name for value in graph.input if value.name in twins)])
    nodes = [_cast(name, twins[name], FLOAT) for name in given]
    outputs = {value.name for value in graph.output}
    for node in graph.node:
        results = [name for name in node.output if name in twins]
        if _stays(node, values):
            nodes += [node, *(_cast(name, twins[name], FLOAT) for name in results)]
            continue
        node.input[:] = [twins.get(name, name) for name in node.input]
        if _only_rounds(node, values) and outputs.isdisjoint(node.output):
            twins[node.output[0]] = node.input[0]
            kept = _cast(node.input[0], node.output[0], values[node.output[0]].element)
            nodes.append(kept)  # for a subgraph that reads it
            continue
        node.output[:] = [twins.get(name, name) for name in node.output]
        if node.op_type == "Cast" and results:
            next(each for each in node.attribute if each.name == "to").i = FLOAT
        nodes += [node, *(_cast(twins[name], name, _HALF) for name in results)]
    keep_nodes(graph, nodes)
    tidy(model)
    constants.fold(model, folder, [twins[name] for name in weights])
    return True


def _stays(node: NodeProto, values: Mapping[str, Value]) -> bool:
    """Is its type fixed by something other than its inputs?"""
    handles_others = any(not values[name].element for name in (*node.input, *node.output) if name)
    has_bodies = any(schema.subgraphs(node))
    return node.op_type in _TYPED_BY_ATTRIBUTE or is_random(node) or has_bodies or handles_others


def _only_rounds(node: NodeProto, values: Mapping[str, Value]) -> bool:
    """Is it a Cast between the two types? Its input has been given its twin's name."""
    if node.op_type != "Cast":
        return False
    source = values[node.input[0]].element if node.input[0] in values else FLOAT
    return source == FLOAT and values[node.output[0]].element in (FLOAT, _HALF)


def _cast(source: str, result: str, element: int) -> NodeProto:
    node = schema.make_node("Cast", [source], [result], to=element)
    node.name = f"{result}/Cast"
    return node
