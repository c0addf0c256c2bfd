"""An artifact's inputs and outputs, as its plan and its manifest list them."""

from dataclasses import replace

from onnx_inlay.artifact.interface import Conversion, Edge, Interface
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import ELEMENTS
from onnx_inlay.solver import Turn


def interface_of(cut: Cut, conversion: Conversion) -> Interface:
    graph = cut.prepared.graph

    def edge(declared: schema.ValueInfoProto) -> Edge:
        name, shape = declared.name, schema.shape_of(declared)
        integers, picture = cut.integer_edges.get(name), conversion.pictures.get(name)
        value = graph.values[integers.integers if integers else name]
        element = ELEMENTS.get(value.element)
        found = Edge(
            name,
            (element.numpy if value.is_array and element else None) or value.type,
            None if shape is None else list(shape),
            picture=picture,
            channels_last=name in conversion.channels_last,
        )
        if integers:
            return replace(found, scale=integers.scale, zero_point=integers.zero_point)
        return replace(found, scale=1 / 255, zero_point=0) if picture and cut.integer_io else found

    return Interface([*map(edge, graph.model.graph.input)], [*map(edge, graph.model.graph.output)])


def edge_notes(cut: Cut) -> list[str]:
    graph = cut.prepared.graph
    names = (*graph.inputs, *sorted(graph.outputs))
    floats = [n for n in names if graph.values[n].is_float and n not in cut.integer_edges]
    if not (cut.integer_io and floats):
        return []
    return [f"--integer-io leaves in float what is not quantised: {', '.join(map(repr, floats))}."]


def left_out(cut: Cut) -> set[int]:
    """Give the Q and DQ nodes whose work `--integer-io` hands to the app."""
    return {edge.converter for edge in cut.integer_edges.values() if edge.replaces_it}


def as_shipped(cut: Cut) -> Cut:
    """Give the cut without the CPU's partitions that hold only nodes which are left out.

    Those nodes are listed with the partition beside them.
    """
    gone, turns, on_cpu = left_out(cut), list(cut.partitions), dict(cut.on_cpu)
    for index in reversed(range(len(turns))):
        if len(turns) > 1 and gone.issuperset(turns[index].nodes):
            nodes = turns.pop(index).nodes
            beside = turns[max(index - 1, 0)]
            turns[max(index - 1, 0)] = Turn(beside.accelerated, sorted([*beside.nodes, *nodes]))
            on_cpu = {node: reason for node, reason in on_cpu.items() if node not in nodes}
    return replace(cut, partitions=turns, on_cpu=on_cpu) if gone else cut
