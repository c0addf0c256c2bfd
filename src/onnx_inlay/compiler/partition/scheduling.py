"""Hand a graph to the solver."""

from collections.abc import Collection, Iterable, Sequence

from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.partition.placement import Placement
from onnx_inlay.solver import Schedule, Tensor, schedule


def solve(
    graph: Graph,
    on_npu: Collection[int],
    groups: Iterable[Sequence[int]],
    *,
    few_bytes: bool = True,
    constants_too: bool = False,
) -> Schedule:
    """Constants are no edges, unless asked for: each follows its owner."""
    count = len(graph.nodes)
    # One more CPU node feeds the inputs and another takes the outputs, as those cross too.
    feeder, taker = count, count + 1
    tensors: list[Tensor] = []
    for value in graph.model.graph.input:
        readers = graph.consumers.get(value.name, [])
        tensors.append((feeder, readers, graph.values[value.name].size))
    for node in range(count) if constants_too else graph.live:
        for name in graph.writes[node]:
            readers = graph.consumers.get(name, []) + [taker] * (name in graph.outputs)
            tensors.append((node, readers, graph.values[name].size))
    supported = [node in on_npu for node in range(count + 2)]
    whole = (group for group in groups if all(supported[node] for node in group))
    return schedule(supported, tensors, whole, few_bytes=few_bytes)


def whole_groups(graph: Graph, placement: Placement) -> list[list[int]]:
    """The live nodes of each group that has several."""
    groups = (graph.only_live(group.nodes) for group in placement.groups())
    return [nodes for nodes in groups if len(nodes) > 1]


def partition_count(graph: Graph, placement: Placement, on_npu: Collection[int]) -> int:
    return solve(graph, on_npu, whole_groups(graph, placement), few_bytes=False).partition_count


def cycles(graph: Graph, placement: Placement) -> list[int]:
    """The nodes of the groups that cannot stay whole."""
    groups = whole_groups(graph, placement)
    demoted = solve(graph, placement.accepted, groups, few_bytes=False).demoted
    return [node for index in demoted for node in groups[index]]
