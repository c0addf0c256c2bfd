"""The solver's view of a graph."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from onnx_inlay.errors import GraphError

Tensor = tuple[int, Sequence[int], int]
"""A producer, its consumers, and a size in bytes."""


@dataclass(frozen=True, slots=True)
class Graph:
    accelerated: list[bool]
    tensors: list[Tensor]
    successors: list[list[int]]
    order: list[int]
    """A topological order. It leaves out whatever lies on or after a cycle."""

    @classmethod
    def of(cls, accelerated: list[bool], tensors: list[Tensor]) -> Self:
        successors: list[list[int]] = [[] for _ in accelerated]
        waiting = [0] * len(accelerated)
        for producer, consumers, _ in tensors:
            successors[producer].extend(consumers)
            for consumer in consumers:
                waiting[consumer] += 1
        # Depth first, so that neighbours stay close in the order.
        ready = [vertex for vertex, count in enumerate(waiting) if not count][::-1]
        order = []
        while ready:
            order.append(vertex := ready.pop())
            for successor in successors[vertex]:
                waiting[successor] -= 1
                if not waiting[successor]:
                    ready.append(successor)
        return cls(accelerated, tensors, successors, order)

    @classmethod
    def checked(cls, supported: Sequence[bool], tensors: Iterable[Tensor]) -> Self:
        """Build a graph from a caller's arguments."""
        count = len(supported)
        plain: list[Tensor] = []
        for producer, consumers, size in tensors:
            consumers = tuple(consumers)
            for node in (producer, *consumers):
                if not 0 <= node < count:
                    raise GraphError(
                        f"tensor {len(plain)} names node {node}, but `supported` has {count} nodes."
                    )
            if size < 0:
                raise GraphError(f"tensor {len(plain)} has the negative size {size}.")
            plain.append((producer, consumers, int(size)))  # NumPy integers would overflow
        graph = cls.of([bool(flag) for flag in supported], plain)
        if not graph.acyclic:
            stuck = min(set(range(count)).difference(graph.order))
            raise GraphError(f"the graph has a cycle: node {stuck} can never run.")
        return graph

    @property
    def acyclic(self) -> bool:
        return len(self.order) == len(self.accelerated)

    def reversed(self) -> Self:
        """The same vertices with every edge turned round. It has no tensors."""
        predecessors: list[list[int]] = [[] for _ in self.accelerated]
        for vertex, successors in enumerate(self.successors):
            for successor in successors:
                predecessors[successor].append(vertex)
        return type(self)(self.accelerated, [], predecessors, self.order[::-1])
