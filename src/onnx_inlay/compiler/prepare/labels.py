"""Label the user's nodes, so that they can be found again after ONNX Runtime has optimised them."""

import re
from collections.abc import Sequence

from onnx_inlay.compiler.ir.functions import expand
from onnx_inlay.compiler.ir.order import keep_nodes
from onnx_inlay.compiler.ir.provenance import SourceNode
from onnx_inlay.errors import ModelError
from onnx_inlay.formats import schema
from onnx_inlay.formats.limits import MOST_NODES
from onnx_inlay.formats.names import unique_names
from onnx_inlay.formats.schema import GraphProto, ModelProto, NodeProto

_LABEL = re.compile(r"inlay_source_(\d+)_")


def label(model: ModelProto) -> list[SourceNode]:
    """Calls of local functions are expanded, and the nodes in an If's branches labelled too."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    source: list[SourceNode] = []
    taken = {node.name for node in model.graph.node}

    def visit(nodes: Sequence[NodeProto], parent: int | None, in_call: bool) -> list[NodeProto]:
        if len(source) > MOST_NODES:
            raise ModelError(f"the model's functions expand to more than {MOST_NODES:,} nodes.")
        flat = []
        for node, name in zip(nodes, unique_names(nodes), strict=True):
            while parent is not None and (in_call or name in taken):
                name = f"{source[parent].name}/{name}"
                if name not in taken:
                    break
            taken.add(name)
            index = len(source)
            source.append(SourceNode(name, node.op_type, parent))
            node.name = f"inlay_source_{index}_"
            if function := functions.get((node.domain, node.op_type, node.overload)):
                flat += visit(expand(node, function, f"inlay_call_{index}/"), index, True)
                continue
            for branch in schema.subgraphs(node) if node.op_type == "If" else ():
                keep_nodes(branch, visit(branch.node, index, False))
            flat.append(node)
        return flat

    keep_nodes(model.graph, visit(model.graph.node, None, False))
    imported = {opset.domain for opset in model.opset_import}
    needed = {opset.domain: opset for f in model.functions for opset in f.opset_import}
    model.opset_import.extend(opset for domain, opset in needed.items() if domain not in imported)
    return source


def labelled(name: str) -> int | None:
    """The source node that a name comes from. ONNX Runtime adds to both ends of one."""
    found = _LABEL.search(name)
    return int(found[1]) if found else None


def restore_in_bodies(graph: GraphProto, source: Sequence[SourceNode]) -> None:
    """Control flow that remains goes into the artifact as it is, so it gets its names back."""
    for body in list(schema.all_graphs(graph))[1:]:
        for node in body.node:
            if (index := labelled(node.name)) is not None:
                node.name = source[index].name
