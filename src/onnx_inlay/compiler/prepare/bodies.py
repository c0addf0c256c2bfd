"""Count the work inside If, Loop and Scan, by making a model of each body. It runs in a child."""

from collections.abc import Sequence

from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.ir.graph import Graph, Value
from onnx_inlay.compiler.prepare.shapes import infer_values
from onnx_inlay.feeds.roles import scalar
from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import GraphProto, ModelProto, NodeProto
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.ort.errors import is_ort_error

_ENDLESS = 1 << 30
"""A `while` loop is exported with a limit past this."""


def count_bodies(skeleton: Skeleton, values: dict[str, Value]) -> tuple[dict[str, int], list[str]]:
    """Each such node's work by its name, and notes."""
    graph = Graph(schema.parse(skeleton.model), skeleton.folder, values, {})
    unknown = any(_trips(graph, node) is None for node in graph.nodes)
    return _count(graph), ["The share counts one trip of a Loop whose length is unknown."] * unknown


def _count(graph: Graph) -> dict[str, int]:
    """An If counts as its costlier branch."""
    return {
        node.name: max(1, *(_work(graph, node, body) for body in bodies))
        * (_trips(graph, node) or 1)
        for node in graph.nodes
        if (bodies := list(schema.subgraphs(node)))
    }


def _work(outer: Graph, node: NodeProto, body: GraphProto) -> int:
    source = outer.model
    model = ModelProto(ir_version=source.ir_version, opset_import=source.opset_import, graph=body)
    del model.graph.output[:], model.graph.value_info[:]
    for declared, value in zip(model.graph.input, _arguments(outer, node), strict=False):
        if value.element:
            declared.CopyFrom(schema.tensor_info(declared.name, value.element, tuple(value.dims)))
    holder = NodeProto(attribute=[{"g": body}])
    for name in schema.reads(holder):
        value = outer.values[name]
        if name in outer.initializers:
            model.graph.initializer.append(outer.initializers[name])
        else:
            model.graph.input.append(schema.tensor_info(name, value.element, tuple(value.dims)))
    try:
        graph = Graph(model, outer.folder, infer_values(model, outer.folder), {})
    except Exception as error:  # such as a branch that is not meant for these sizes
        if not is_ort_error(error):
            raise
        return 0
    graph.body_macs = _count(graph)
    return total_macs(graph, graph.live)


def _arguments(graph: Graph, node: NodeProto) -> Sequence[Value]:
    """What a body's inputs hold on its first trip."""
    values = [graph.values.get(name, Value("", None)) for name in node.input]
    if node.op_type == "Loop":
        return [Value("tensor(int64)", ()), Value("tensor(bool)", ()), *values[2:]]
    for slot, axis in _scanned(node):
        sizes = values[slot].dims
        del sizes[axis]
        values[slot] = Value(values[slot].type, tuple(sizes))
    return values if node.op_type == "Scan" else []


def _trips(graph: Graph, node: NodeProto) -> int | None:
    for slot, axis in _scanned(node):
        return graph.values[node.input[slot]].dims[axis]
    if node.op_type != "Loop":
        return 1
    for name in node.output[len(node.input) - 2 :]:  # one row for each trip
        if name and (observed := graph.values[name].observed):
            return observed[0]
    limit = scalar(graph.initializers.get(node.input[0]))
    return int(limit) if limit is not None and 0 <= limit < _ENDLESS else None


def _scanned(node: NodeProto) -> list[tuple[int, int]]:
    """The slot and axis of each input that a Scan walks along."""
    attributes = {attribute.name: attribute for attribute in node.attribute}
    count = attributes["num_scan_inputs"].i if node.op_type == "Scan" else 0
    axes = attributes["scan_input_axes"].ints if "scan_input_axes" in attributes else [0] * count
    return list(zip(range(len(node.input) - count, len(node.input)), axes, strict=False))
