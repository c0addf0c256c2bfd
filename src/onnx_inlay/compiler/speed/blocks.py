"""Cut a partition into blocks, such as a layer's attention, that can be estimated one by one."""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise

from onnx_inlay.compiler.ir.costs import contracts
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.partition.cut import Cut

_MOST_BLOCKS = 48
"""Neighbours are joined down to this many, as each distinct block takes a build."""


def blocks(cut: Cut, partition: Sequence[int]) -> list[list[int]]:
    """A block ends where all that was computed passes through one value, and holds a product."""
    graph, position = cut.prepared.graph, {node: at for at, node in enumerate(partition)}
    changes = [0] * (len(partition) + 1)
    for node in _main_flow(graph, partition):
        for name in graph.writes[node]:
            readers = (position.get(reader, 0) for reader in graph.consumers.get(name, ()))
            changes[position[node] + 1] += 1
            changes[max([position[node], *readers]) + 1] -= 1
    for group in cut.placement.groups(partition):
        inside = [position[node] for node in graph.only_live(group.nodes)]
        changes[min(inside) + 1] += 2
        changes[max(inside) + 1] -= 2
    ends = [at for at, crossing in enumerate(accumulate(changes)) if crossing <= 1]
    found: list[list[int]] = [[]]
    for start, end in pairwise(ends):
        nodes = list(partition[start:end])
        if _has_a_product(graph, nodes) and _has_a_product(graph, found[-1]):
            found.append([])
        found[-1] += nodes
    size = -(-len(found) // _MOST_BLOCKS)
    return [[*chain(*found[at : at + size])] for at in range(0, len(found), size)]


def _main_flow(graph: Graph, partition: Sequence[int]) -> set[int]:
    """What follows from a product or a table of floats. Masks and positions reach every block."""
    members = set(partition)
    starts = (node for node in partition if contracts(graph, node) or _looks_up(graph, node))
    return graph.reach(starts, lambda node: members.intersection(graph.successors(node)))


def _looks_up(graph: Graph, node: int) -> bool:
    table = graph.reads[node][0]
    is_table = graph.is_constant(table) and graph.values[table].is_float
    return graph.nodes[node].op_type == "Gather" and is_table


def _has_a_product(graph: Graph, nodes: Sequence[int]) -> bool:
    return any(contracts(graph, node) for node in nodes)
