"""`--integer-io`: have a quantised graph take and give its integers.

The graph that is searched and judged keeps its float edges, where Q and DQ nodes lie on the CPU.
Only what is shipped loses them. A target binds values by name, so the integers then take the
edges' names, in each piece as well.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from onnx_inlay.compiler.ir.graph import DEQUANTISE, QUANTISE, Graph
from onnx_inlay.compiler.ir.order import keep_nodes, rename_values, tidy
from onnx_inlay.compiler.ir.pieces import Piece
from onnx_inlay.feeds.roles import scalar
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import FLOAT
from onnx_inlay.formats.schema import ModelProto, NodeProto
from onnx_inlay.storage.stamps import digest

_ONLY_MOVING = {"Compress", "Gather", "Identity", "Pad", "Reshape", "Slice", "Transpose"}
"""Padding and layouts put these between an edge and its Q or DQ node."""


class IntegerEdge(NamedTuple):
    converter: int
    """The Q or DQ node whose integers it has."""
    integers: str
    scale: float
    zero_point: int
    replaces_it: bool
    """Is that node left out? Otherwise one more undoes its work, exactly."""


def integer_edges(graph: Graph, on_cpu: Collection[int]) -> dict[str, IntegerEdge]:
    """Give those of the float edges that are quantised with a single scale."""

    def readers(name: str) -> Iterable[int]:
        return (n for n in graph.consumers.get(name, ()) if graph.nodes[n].input[0] == name)

    def makers(name: str) -> Iterable[int]:
        return [graph.producer[name]] if name in graph.producer else []

    found: dict[str, IntegerEdge] = {}
    for name in (*graph.inputs, *sorted(graph.outputs)):
        is_input = name in graph.inputs
        if graph.values[name].element != FLOAT or (is_input and name in graph.outputs):
            continue
        if is_input:
            node = _nearest(graph, name, QUANTISE, readers, graph.writes)
        else:
            node = _nearest(graph, name, DEQUANTISE, makers, graph.reads)
        if node is None or (encoding := _encoding(graph, node)) is None:
            continue
        own, other = graph.nodes[node].input[0], graph.nodes[node].output[0]
        floats, integers = (own, other) if is_input else (other, own)
        taken = {*graph.inputs, *graph.outputs, *(edge.integers for edge in found.values())}
        replaces_it = floats == name and node in on_cpu and integers not in taken
        replaces_it &= is_input or name not in graph.consumers
        if graph.values[integers].is_array:
            found[name] = IntegerEdge(node, integers, *encoding, replaces_it)
    return found


def new_names(edges: Mapping[str, IntegerEdge]) -> dict[str, str]:
    floats = {name: f"{name}/inlay_float" for name in edges}
    return floats | {edge.integers: name for name, edge in edges.items() if edge.replaces_it}


def with_new_names(piece: Piece, edges: Mapping[str, IntegerEdge]) -> Piece:
    if not (names := new_names(edges)):
        return piece
    model = schema.parse(piece.skeleton.model)
    rename_values(model.graph, names)
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
    return piece._replace(
        inputs={names.get(alias, alias): name for alias, name in piece.inputs.items()},
        outputs=[names.get(name, name) for name in piece.outputs],
        skeleton=piece.skeleton._replace(model=model.SerializeToString()),
        digest=digest(f"{piece.digest} {names}".encode()),
    )


def give_integer_edges(model: ModelProto, graph: Graph, edges: Mapping[str, IntegerEdge]) -> None:
    """Change a model whose values have the graph's names."""
    if not edges:
        return
    names = new_names(edges)
    left_out = {graph.writes[edge.converter][0] for edge in edges.values() if edge.replaces_it}
    keep_nodes(model.graph, [n for n in model.graph.node if left_out.isdisjoint(n.output)])
    rename_values(model.graph, names)
    for name, edge in edges.items():
        if name in graph.inputs:
            model.graph.node.append(_like(graph, edge, DEQUANTISE, name, names[name]))
        elif not edge.replaces_it:
            model.graph.node.append(_like(graph, edge, QUANTISE, names[name], name))
    for value in (*model.graph.input, *model.graph.output):
        if edge_found := edges.get(value.name):
            value.type.tensor_type.elem_type = graph.values[edge_found.integers].element
    inner = [value for value in model.graph.value_info if value.name not in edges]
    del model.graph.value_info[:]
    model.graph.value_info.extend(inner)
    tidy(model)


def _nearest(
    graph: Graph, name: str, op_type: str, step: Callable[[str], Iterable[int]], values: Any
) -> int | None:
    """Find such a node from a value, by steps through nodes that only move data."""
    pending = list(step(name))
    while pending:
        node = pending.pop(0)
        if graph.nodes[node].op_type == op_type:
            return node
        if graph.nodes[node].op_type in _ONLY_MOVING:
            pending += step(values[node][0])
    return None


def _encoding(graph: Graph, node: int) -> tuple[float, int] | None:
    settings = [
        scalar(graph.initializers.get(name)) for name in graph.nodes[node].input[1:] if name
    ]
    if any(each is None for each in settings):
        return None
    scale, zero_point, *_ = (*settings, 0)
    return float(scale), int(zero_point)


def _like(graph: Graph, edge: IntegerEdge, op_type: str, source: str, result: str) -> NodeProto:
    converter = graph.nodes[edge.converter]
    node = schema.make_node(op_type, [source, *converter.input[1:]], [result])
    node.name, node.domain = f"{result}/{op_type}", converter.domain
    return node
