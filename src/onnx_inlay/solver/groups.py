"""Contract each group to one vertex, and demote the groups that would close a cycle."""

from collections.abc import Container

from onnx_inlay.errors import GraphError
from onnx_inlay.solver.graph import Graph, Tensor


def contract_groups(nodes: Graph, groups: list[list[int]]) -> tuple[Graph, list[int], list[int]]:
    """Return the contracted graph, each node's vertex in it, and the demoted groups."""
    _check_disjoint(groups, len(nodes.accelerated))
    if not groups:
        return nodes, list(range(len(nodes.accelerated))), []
    vertices, vertex_of = _contract(nodes, groups, demoted=())
    if vertices.acyclic:
        return vertices, vertex_of, []
    # Contracting never removes a cycle, so a group refused here could not be restored later.
    order = _MergingOrder(nodes)
    demoted = [index for index, group in enumerate(groups) if not order.merge(group)]
    return *_contract(nodes, groups, set(demoted)), demoted


def _check_disjoint(groups: list[list[int]], count: int) -> None:
    owner: dict[int, int] = {}
    for index, group in enumerate(groups):
        for node in group:
            if not 0 <= node < count:
                raise GraphError(
                    f"group {index} names node {node}, but `supported` has {count} nodes."
                )
            if owner.setdefault(node, index) != index:
                raise GraphError(
                    f"node {node} is in groups {owner[node]} and {index}; groups must be disjoint."
                )


def _contract(
    nodes: Graph, groups: list[list[int]], demoted: Container[int]
) -> tuple[Graph, list[int]]:
    """A group's vertex takes its first member's number. The other numbers stay, unconnected."""
    accelerated = nodes.accelerated.copy()
    vertex_of = list(range(len(accelerated)))
    for index, group in enumerate(groups):
        if group and index not in demoted:
            for node in group:
                vertex_of[node] = group[0]
                accelerated[node] = False
            accelerated[group[0]] = True
    tensors: list[Tensor] = []
    for producer, consumers, size in nodes.tensors:
        source = vertex_of[producer]
        if outside := [vertex for node in consumers if (vertex := vertex_of[node]) != source]:
            tensors.append((source, tuple(outside), size))
    return Graph.of(accelerated, tensors), vertex_of


class _MergingOrder:
    """A topological order kept valid while groups merge, after Pearce and Kelly.

    A cycle through a group lies between its first and last member, which bounds each search.
    """

    def __init__(self, nodes: Graph) -> None:
        self._successors = nodes.successors
        self._predecessors = nodes.reversed().successors
        self._members: dict[int, list[int]] = {}
        self._leader = list(range(len(nodes.order)))
        self._position = [0] * len(nodes.order)
        for position, node in enumerate(nodes.order):
            self._position[node] = position

    def merge(self, group: list[int]) -> bool:
        """Merge the group unless a path leaves it and comes back."""
        if not group:
            return True
        position = self._position
        places = [position[node] for node in group]
        window = range(min(places), max(places) + 1)
        after = self._reach(group, self._successors, window)
        if after is None:
            return False
        leader = group[0]
        if not after:
            position[leader] = window[-1]
        else:
            before = self._reach(group, self._predecessors, window) or []
            pool = sorted([*places, *(position[vertex] for vertex in before + after)])
            for vertex, place in zip([*before, leader], pool, strict=False):
                position[vertex] = place
            for vertex, place in zip(after, pool[-len(after) :], strict=True):
                position[vertex] = place
        self._members[leader] = group
        for node in group:
            self._leader[node] = leader
        return True

    def _reach(self, group: list[int], edges: list[list[int]], window: range) -> list[int] | None:
        """Outside vertices reached within the window, in order; None if they lead back in."""
        inside = set(group)
        seen: set[int] = set()
        stack = list(inside)
        while stack:
            vertex = stack.pop()
            for node in self._members.get(vertex, (vertex,)):
                for neighbour in edges[node]:
                    other = self._leader[neighbour]
                    if other in inside:
                        if vertex not in inside:
                            return None
                    elif other not in seen and self._position[other] in window:
                        seen.add(other)
                        stack.append(other)
        return sorted(seen, key=self._position.__getitem__)
