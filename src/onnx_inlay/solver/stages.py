"""Fewest partitions, in linear time. CPU vertices take even stages, accelerated ones odd stages."""

from onnx_inlay.solver.graph import Graph


def earliest_stages(graph: Graph) -> list[int]:
    """Put each vertex in the earliest stage that its inputs allow, starting with the CPU."""
    return _settle(graph, [int(flag) for flag in graph.accelerated])


def with_early_cpu(graph: Graph, stages: list[int]) -> list[int]:
    """Keep the accelerated vertices where they are, and run the CPU's as early as they can."""
    return _settle(graph, [stage if stage % 2 else 0 for stage in stages])


def mirrored(stages: list[int], last: int) -> list[int]:
    """The same schedule as the reversed graph sees it. `last` is even, so devices are kept."""
    return [last - stage for stage in stages]


def _settle(graph: Graph, stages: list[int]) -> list[int]:
    successors = graph.successors
    for vertex in graph.order:
        stage = stages[vertex]
        for successor in successors[vertex]:
            if stages[successor] < stage:
                stages[successor] = stage + (stage - stages[successor]) % 2
    return stages
