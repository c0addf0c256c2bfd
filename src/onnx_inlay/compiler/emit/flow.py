"""Write down what crosses between partitions, and which nodes make each output."""

from collections.abc import Iterator, Sequence

from onnx_inlay.artifact.flow import Branch, Crossing
from onnx_inlay.artifact.plan import Partition
from onnx_inlay.compiler.emit.edges import left_out
from onnx_inlay.compiler.ir.costs import contracts, macs
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.prepare.prepared import Prepared


def crossings(cut: Cut) -> Iterator[Crossing]:
    graph, gone = cut.prepared.graph, left_out(cut)
    members = [[node for node in turn.nodes if node not in gone] for turn in cut.partitions]
    maker = {
        name: at for at, nodes in enumerate(members) for n in nodes for name in graph.writes[n]
    }
    outputs = graph.outputs | {graph.reads[node][0] for node in gone}
    for index, nodes in enumerate(members):
        entering, leaving = graph.boundary(nodes)
        for name in entering:
            yield Crossing(name, graph.values[name].size, maker.get(name), index)
        for name in (name for name in leaving if name in outputs):
            yield Crossing(name, graph.values[name].size, index, None)


def branches(cut: Cut, partitions: Sequence[Partition]) -> Iterator[Branch]:
    graph = cut.prepared.graph
    for turn, partition in zip(cut.partitions, partitions, strict=False):
        listed = set(partition.nodes)
        for nodes in () if turn.accelerated else _connected(graph, turn.nodes):
            reasons = {node: cut.on_cpu[node] for node in nodes}
            heaviest = max(nodes, key=lambda node: (reasons[node].blocks, macs(graph, node)))
            yield Branch(
                partition.index,
                [name for name in cut.prepared.user_nodes(nodes) if name in listed],
                list(dict.fromkeys(graph.nodes[node].op_type for node in nodes)),
                reasons[heaviest].cause,
                *graph.boundary(nodes),
            )


def output_nodes(prepared: Prepared) -> dict[str, list[str]]:
    graph = prepared.graph
    names = (value.name for value in graph.model.graph.output if value.name in graph.producer)
    return {name: prepared.user_nodes(_last_layer(graph, graph.producer[name])) for name in names}


def _last_layer(graph: Graph, last: int) -> list[int]:
    """Go back from a node to the nearest products, as far as nothing else reads the values."""
    layer, pending = dict[int, None](), {last}
    while pending:
        pending.remove(node := max(pending))
        if node == last or all(reader in layer for reader in graph.successors(node)):
            layer[node] = None
            if not contracts(graph, node):
                pending.update(graph.only_live(graph.predecessors(node)))
    return list(layer)


def _connected(graph: Graph, nodes: Sequence[int]) -> Iterator[list[int]]:
    left = set(nodes)

    def neighbours(node: int) -> set[int]:
        return left.intersection([*graph.predecessors(node), *graph.successors(node)])

    for node in nodes:
        if node in left:
            found = graph.reach([node], neighbours)
            left -= found
            yield sorted(found)
