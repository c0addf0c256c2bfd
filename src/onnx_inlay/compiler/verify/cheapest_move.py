"""Choose which nodes go to the CPU with a guilty one."""

from collections.abc import Collection

from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.partition.placement import Placement
from onnx_inlay.compiler.partition.scheduling import partition_count

_MOST_GIVEN_UP = 0.1
"""Of the compute that stays on the NPU, for the sake of fewer partitions."""


def cheapest_move(graph: Graph, placement: Placement, guilty: Collection[int]) -> list[int]:
    """The set that leaves the fewest partitions. A chain from an input or to an output is free."""
    before = graph.reach(guilty, graph.predecessors)
    after = graph.reach(guilty, graph.successors)
    moved = set(guilty)
    for more in (before & after, before, after):
        wider = moved | (more & placement.accepted.keys())
        extra = total_macs(graph, wider - set(guilty))
        staying = total_macs(graph, placement.accepted.keys() - wider)
        fewer = added_partitions(graph, placement, wider) < added_partitions(
            graph, placement, moved
        )
        if fewer and staying and extra <= _MOST_GIVEN_UP * staying:
            moved = wider
    return sorted(moved)


def added_partitions(graph: Graph, placement: Placement, moved: Collection[int]) -> int:
    now = partition_count(graph, placement, placement.accepted)
    return partition_count(graph, placement, placement.accepted.keys() - set(moved)) - now
