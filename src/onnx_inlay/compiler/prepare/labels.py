"""Label the user's nodes, so that they can be found again after ONNX Runtime has optimised them."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnx_inlay.compiler.ir.functions import expand
from onnx_inlay.compiler.ir.order import keep_nodes
from onnx_inlay.compiler.ir.provenance import SourceNode
from onnx_inlay.errors import ModelError
from onnx_inlay.formats import schema
from onnx_inlay.formats.limits import MOST_NODES
from onnx_inlay.formats.names import unique_names
from onnx_inlay.formats.schema import GraphProto, ModelProto, NodeProto

_LABEL = re.compile(r"inlay_source_(\d+)_")
_OUT_OF_A_BRANCH = re.compile(r"^(_if_(then|else)_branch_)+")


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


class _Writer(NamedTuple):
    node: NodeProto
    branch: tuple[str, str]
    """The If's label, and "then_branch" or "else_branch"."""


def out_of_branches(before: GraphProto, after: Sequence[NodeProto]) -> dict[int, int]:
    """The source node behind each position of `after` that came out of a folded If.

    ONNX Runtime renames such nodes, but only adds a prefix to their values' names.
    """
    writers: dict[str, list[_Writer]] = {}
    for value, writer in _writers_in_branches(before):
        writers.setdefault(value, []).append(writer)
    values = (_OUT_OF_A_BRANCH.sub("", node.output[0]) for node in after)
    options = {position: writers[v] for position, v in enumerate(values) if v in writers}
    # Two branches may use one name, so those that only one uses show which was taken.
    taken = {found[0].branch for found in options.values() if len(found) == 1}
    origins = {}
    for position, found in options.items():
        node = after[position]
        best = max(
            found, key=lambda writer: (writer.branch in taken, writer.branch[1] in node.name)
        )
        if node.op_type != "If" and (index := labelled(best.node.name)) is not None:
            origins[position] = index
    return origins


def _writers_in_branches(graph: GraphProto) -> Iterator[tuple[str, _Writer]]:
    """A branch's result also goes by the name of the If's output."""
    for node in (node for node in graph.node if node.op_type == "If"):
        for branch in node.attribute:
            aliases = dict(
                zip((value.name for value in branch.g.output), node.output, strict=False)
            )
            plain = (inner for inner in branch.g.node if inner.op_type != "If")
            place = node.name, branch.name
            own = [(value, _Writer(inner, place)) for inner in plain for value in inner.output]
            for value, writer in (*own, *_writers_in_branches(branch.g)):
                yield aliases.get(value, value), writer
