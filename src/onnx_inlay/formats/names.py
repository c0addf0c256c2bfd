"""Give every node a name of its own."""

from collections.abc import Sequence

from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import GraphProto, NodeProto


def unique_names(nodes: Sequence[NodeProto]) -> list[str]:
    """The names that reports use. An unnamed node is `Op_index`, and a repeat gets `#2`."""
    given = {node.name for node in nodes}
    names: dict[str, None] = {}
    repeats: dict[str, int] = {}
    for index, node in enumerate(nodes):
        name = stem = node.name or f"{node.op_type}_{index}"
        while name in names or (name != node.name and name in given):
            repeats[stem] = repeats.get(stem, 1) + 1
            name = f"{stem}#{repeats[stem]}"
        names[name] = None
    return list(names)


def name_uniquely(graph: GraphProto) -> None:
    """ONNX Runtime refuses a graph in which two nodes share a name."""
    for body in schema.all_graphs(graph):
        for node, name in zip(body.node, unique_names(body.node), strict=True):
            node.name = name
