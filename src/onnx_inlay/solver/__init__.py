"""Divide a graph between an accelerator and the CPU. Integers only: nothing here knows ONNX."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from onnx_inlay.solver.cut import cheapest_stages
from onnx_inlay.solver.graph import Graph, Tensor
from onnx_inlay.solver.groups import contract_groups
from onnx_inlay.solver.stages import earliest_stages

__all__ = ["Partitioning", "Schedule", "Tensor", "partition", "schedule"]


@dataclass(frozen=True, slots=True)
class Partitioning:
    """The result of `partition`."""

    partitions: list[list[int]]
    """The accelerator's nodes: a list for each partition. Both levels are in execution order."""
    demoted: list[int]
    """Indices of the groups that could not stay whole. `supported` placed their members."""


@dataclass(frozen=True, slots=True)
class Schedule:
    """A stage for every node: even stages run on the CPU, odd ones on the accelerator."""

    stages: list[int]
    order: list[int]
    demoted: list[int]

    @property
    def partition_count(self) -> int:
        return (max(self.stages, default=0) + 1) // 2


def partition(
    supported: Sequence[bool], tensors: Iterable[Tensor], groups: Iterable[Iterable[int]] = ()
) -> Partitioning:
    """Find the fewest accelerator partitions that keep groups whole, and move few bytes.

    Args:
        supported: For each of the nodes 0..n-1, in any order: can the accelerator run it alone?
        tensors: `(producer, consumers, size in bytes)` for each tensor between nodes.
        groups: Disjoint lists of nodes that the accelerator runs as a whole, whatever `supported`
            says. Where two cannot both stay whole, the earlier one does.

    Raises:
        GraphError: The graph has a cycle, a node is out of range, or groups overlap.
    """
    solved = schedule(supported, tensors, groups)
    partitions: list[list[int]] = [[] for _ in range(solved.partition_count)]
    for node in solved.order:
        if (stage := solved.stages[node]) % 2:
            partitions[stage // 2].append(node)
    return Partitioning(partitions, solved.demoted)


def schedule(
    supported: Sequence[bool],
    tensors: Iterable[Tensor],
    groups: Iterable[Iterable[int]] = (),
    *,
    few_bytes: bool = True,
) -> Schedule:
    """Stage every node. `few_bytes=False` skips the cut, which never changes the stage count."""
    nodes = Graph.checked(supported, tensors)
    vertices, vertex_of, demoted = contract_groups(nodes, [list(group) for group in groups])
    stages = cheapest_stages(vertices) if few_bytes else earliest_stages(vertices)
    return Schedule([stages[vertex] for vertex in vertex_of], nodes.order, demoted)
