"""Split a partition whose context would be too large for a device, where the fewest bytes cross."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from onnx_inlay.compiler.ir.graph import Graph


def split(
    graph: Graph, nodes: list[int], groups: Iterable[Sequence[int]], limit: int
) -> list[list[int]]:
    """The fewest runs of nodes that each fit. No group is cut, even if it is too large alone."""
    held = [0, *accumulate(context_bytes(graph, node) for node in nodes)]
    if held[-1] <= limit:
        return [nodes]
    position = {node: index for index, node in enumerate(nodes)}
    places = set(range(len(nodes) + 1))
    for group in (group for group in groups if group[0] in position):
        places -= set(range(position[min(group)] + 1, position[max(group)] + 1))
    crossing = _crossing_bytes(graph, nodes, position)
    ordered = sorted(places)
    best: dict[int, tuple[int, int, list[int]]] = {0: (0, 0, [0])}
    for index, end in enumerate(ordered[1:], 1):
        first = bisect_left(ordered, held[end] - limit, key=held.__getitem__)
        count, crossed, cuts = min(best[start] for start in ordered[min(first, index - 1) : index])
        best[end] = count + 1, crossed + crossing[end], [*cuts, end]
    return [nodes[start:end] for start, end in pairwise(best[len(nodes)][2])]


def context_bytes(graph: Graph, node: int) -> int:
    """A target stores float weights in 16 bits."""
    read = {name for part in graph.with_constants([node]) for name in graph.reads[part]}
    weights = (graph.values[name] for name in read if name in graph.initializers)
    return sum(2 * weight.elements if weight.is_float else weight.size for weight in weights)


def _crossing_bytes(graph: Graph, nodes: Sequence[int], position: dict[int, int]) -> list[int]:
    """For a cut before each node, and after the last."""
    changes = [0] * (len(nodes) + 1)
    for index, node in enumerate(nodes):
        for name in graph.writes[node]:
            last = max(
                (position.get(n, index) for n in graph.consumers.get(name, ())), default=index
            )
            changes[index + 1] += graph.values[name].size
            changes[last + 1] -= graph.values[name].size
    return list(accumulate(changes))
