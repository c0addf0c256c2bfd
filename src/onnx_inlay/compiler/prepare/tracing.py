"""Work out provenance across ONNX Runtime's optimiser, the one editor that records none."""

from collections.abc import Sequence

from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.order import execution_order
from onnx_inlay.compiler.ir.provenance import Provenance, SourceNode
from onnx_inlay.compiler.prepare.fused_ops.writer import PLAIN
from onnx_inlay.compiler.prepare.labels import labelled, out_of_branches
from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import GraphProto


def trace(source: Sequence[SourceNode], before: GraphProto, after: Graph) -> Provenance:
    """`before` is the labelled graph."""
    origins = {host: [index] for host, index in out_of_branches(before, after.nodes).items()}
    for host, node in enumerate(after.nodes):
        index = labelled(node.name)
        if index is not None and (node.op_type == source[index].op_type or PLAIN in node.name):
            origins[host] = [index]
    survivors = set(origins)
    hosts = {origins[host][0]: host for host in sorted(survivors, reverse=True)}
    opened = _ancestors(source, list(hosts))
    constant = _known_ahead(before)
    old_values = {name for node in before.node for name in node.output}
    listed_with: dict[int, int] = {}
    reader_host: dict[str, int] = {}
    for position in reversed(execution_order(before)):
        node = before.node[position]
        index = labelled(node.name)
        assert index is not None
        writers = [after.producer[name] for name in node.output if name in after.producer]
        readers = [reader_host[name] for name in node.output if name in reader_host]
        if index not in hosts and (writers or readers):
            hosts[index] = host = (writers or readers)[0]
            absorbed = host not in survivors and not constant.issuperset(node.output)
            if index not in opened and (writers or absorbed):
                for part in _new_nodes_up_to(host, after, survivors, old_values):
                    origins.setdefault(part, []).append(index)
            elif index not in opened:
                listed_with[index] = host
        if index in hosts:
            reader_host |= dict.fromkeys(schema.reads(node), hosts[index])
    _adopt_strays(after, origins)
    by_name = {after.nodes[host].name: sorted(indices) for host, indices in origins.items()}
    folded = {index: min(origins[host]) for index, host in listed_with.items() if origins[host]}
    return Provenance(source, by_name, folded)


def _ancestors(source: Sequence[SourceNode], indices: list[int]) -> set[int]:
    found = set()
    while indices:
        parent = source[indices.pop()].parent
        if parent is not None and parent not in found:
            found.add(parent)
            indices.append(parent)
    return found


def _known_ahead(graph: GraphProto) -> set[str]:
    known = schema.initializer_names(graph)
    for node in (graph.node[position] for position in execution_order(graph)):
        if node.op_type == "Shape" or known.issuperset(schema.reads(node)):
            known.update(node.output)
    return known


def _new_nodes_up_to(last: int, graph: Graph, survivors: set[int], old: set[str]) -> set[int]:
    """One node can become several, linked by new values."""
    region = {last}
    pending = [] if last in survivors else [last]
    while pending:
        for name in graph.reads[pending.pop()]:
            maker = graph.producer.get(name)
            is_new = name not in old and maker not in survivors
            if maker is not None and is_new and maker not in region:
                region.add(maker)
                pending.append(maker)
    return region


def _adopt_strays(graph: Graph, origins: dict[int, list[int]]) -> None:
    """A node that optimisation inserted counts as part of a neighbour."""
    for node in reversed(range(len(graph.nodes))):
        if node not in origins:
            near = (*graph.successors(node), *graph.predecessors(node))
            origins[node] = next((origins[other] for other in near if other in origins), [])[:1]
