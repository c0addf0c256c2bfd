"""Divide a graph between an accelerator and the CPU. Integers only: nothing here knows ONNX."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnx_inlay.solver.cut import cheapest_stages
from onnx_inlay.solver.graph import Graph, Tensor
from onnx_inlay.solver.groups import contract_groups
from onnx_inlay.solver.stages import earliest_stages

__all__ = ["Partitioning", "Schedule", "Tensor", "Turn", "partition", "schedule"]


@dataclass(frozen=True, slots=True)
class Partitioning:
    """The result of `partition`."""

    partitions: list[list[int]]
    """The accelerator's nodes: a list for each partition. Both levels are in execution order."""
    demoted: list[int]
    """Indices of the groups that could not stay whole. `supported` placed their members."""


class Turn(NamedTuple):
    """Nodes that one device runs in one go, in execution order."""

    accelerated: bool
    nodes: list[int]


@dataclass(frozen=True, slots=True)
class Schedule:
    """Every node's turn. The devices alternate, and no turn is empty."""

    turns: list[Turn]
    demoted: list[int]

    @property
    def partition_count(self) -> int:
        return sum(turn.accelerated for turn in self.turns)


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
    partitions = [turn.nodes for turn in solved.turns if turn.accelerated]
    return Partitioning(partitions, solved.demoted)


def schedule(
    supported: Sequence[bool],
    tensors: Iterable[Tensor],
    groups: Iterable[Iterable[int]] = (),
    *,
    few_bytes: bool = True,
) -> Schedule:
    """`few_bytes=False` skips the cut, which never changes the number of partitions."""
    nodes = Graph.checked(supported, tensors)
    vertices, vertex_of, demoted = contract_groups(nodes, [list(group) for group in groups])
    stages = cheapest_stages(vertices) if few_bytes else earliest_stages(vertices)
    # The CPU has the even stages.
    turns = [Turn(stage % 2 == 1, []) for stage in range(1 + max(stages, default=0))]
    for node in nodes.order:
        turns[stages[vertex_of[node]]].nodes.append(node)
    return Schedule([turn for turn in turns if turn.nodes], demoted)
