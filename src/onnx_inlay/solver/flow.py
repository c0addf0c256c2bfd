"""Dinic's maximum flow, on Python integers because byte counts overflow 32 bits."""

from collections.abc import Sequence

SOURCE, SINK = 0, 1
UNCUTTABLE = 1 << 200


class Network:
    """Prices for putting vertices on the source's side or the sink's, and the cheapest choice."""

    def __init__(self, vertices: int) -> None:
        self._arcs: list[list[int]] = [[] for _ in range(vertices)]
        # Arc `a` and its residual twin `a ^ 1` are neighbours in these lists.
        self._head: list[int] = []
        self._capacity: list[int] = []
        self.work = 0

    def connect(self, tail: int, head: int, capacity: int, back: int = 0) -> None:
        self._arcs[tail].append(len(self._head))
        self._arcs[head].append(len(self._head) + 1)
        self._head += (head, tail)
        self._capacity += (capacity, back)

    def charge_if_any_with_source(self, vertices: Sequence[int], price: int) -> None:
        self.connect(self._gather(vertices), SINK, price)

    def charge_if_any_with_sink(self, vertices: Sequence[int], price: int) -> None:
        self.connect(SOURCE, self._scatter(vertices), price)

    def charge_if_split(self, vertices: Sequence[int], price: int) -> None:
        if len(vertices) == 2:
            self.connect(vertices[0], vertices[1], price, price)
        else:
            self.connect(self._gather(vertices), self._scatter(vertices), price)

    def source_side(self) -> list[bool]:
        """The smallest source side of a minimum cut."""
        while (levels := self._levels())[SINK] >= 0:
            self._block(levels)
        return [level >= 0 for level in levels]

    def _gather(self, vertices: Sequence[int]) -> int:
        """A vertex that is with the source if any of these is."""
        if len(vertices) == 1:
            return vertices[0]
        self._arcs.append([])
        for vertex in vertices:
            self.connect(vertex, len(self._arcs) - 1, UNCUTTABLE)
        return len(self._arcs) - 1

    def _scatter(self, vertices: Sequence[int]) -> int:
        """A vertex that is with the sink if any of these is."""
        if len(vertices) == 1:
            return vertices[0]
        self._arcs.append([])
        for vertex in vertices:
            self.connect(len(self._arcs) - 1, vertex, UNCUTTABLE)
        return len(self._arcs) - 1

    def _levels(self) -> list[int]:
        arcs, head, capacity = self._arcs, self._head, self._capacity
        levels = [-1] * len(arcs)
        levels[SOURCE] = 0
        queue = [SOURCE]
        for vertex in queue:
            if vertex == SINK:
                continue
            for arc in arcs[vertex]:
                if capacity[arc] and levels[other := head[arc]] < 0:
                    levels[other] = levels[vertex] + 1
                    queue.append(other)
        self.work += len(queue)
        return levels

    def _block(self, levels: list[int]) -> None:
        """Saturate every path that follows the levels. The sink may be entered from any level."""
        arcs, head, capacity = self._arcs, self._head, self._capacity
        tried = [0] * len(arcs)
        path: list[int] = []
        vertex = SOURCE
        while True:
            if vertex == SINK:
                flow = min(capacity[arc] for arc in path)
                for arc in path:
                    capacity[arc] -= flow
                    capacity[arc ^ 1] += flow
                del path[next(step for step, arc in enumerate(path) if not capacity[arc]) :]
            else:
                options, wanted = arcs[vertex], levels[vertex] + 1
                for index in range(tried[vertex], len(options)):
                    arc = options[index]
                    if capacity[arc] and (levels[head[arc]] == wanted or head[arc] == SINK):
                        tried[vertex] = index
                        path.append(arc)
                        break
                else:
                    if not path:
                        return
                    levels[vertex] = -1
                    path.pop()
            vertex = head[path[-1]] if path else SOURCE
