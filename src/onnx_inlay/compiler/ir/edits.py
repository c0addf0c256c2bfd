"""Replace some of a graph's nodes by others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnx_inlay.compiler.ir.graph import Graph, Value
from onnx_inlay.compiler.ir.order import keep_nodes, tidy
from onnx_inlay.formats.schema import ModelProto, NodeProto, TensorProto
from onnx_inlay.storage.stamps import digest


@dataclass(frozen=True, slots=True, eq=False)
class Edit:
    """The added nodes write every value of the removed ones that is still read."""

    removed: Sequence[str]
    added: Sequence[NodeProto]
    constants: Sequence[TensorProto]
    values: Mapping[str, Value]
    """Of the new values and constants."""
    stands_for: Mapping[str, Sequence[str]]
    """The removed nodes whose work each added node does."""


def edited(graph: Graph, edits: Sequence[Edit]) -> Graph:
    """An edit may remove what an earlier one added."""
    model = ModelProto()
    model.CopyFrom(graph.model)
    nodes = {node.name: node for node in graph.nodes}
    values, digests = dict(graph.values), dict(graph.digests)
    for edit in edits:
        for name in edit.removed:
            del nodes[name]
        nodes |= {node.name: node for node in edit.added}
        values |= edit.values
        digests |= {tensor.name: digest(tensor.SerializeToString()) for tensor in edit.constants}
        model.graph.initializer.extend(edit.constants)
    keep_nodes(model.graph, nodes.values())
    tidy(model)
    result = Graph(model, graph.folder, values, digests)
    result.body_macs = graph.body_macs
    return result
