"""The parts of a plan that say how its partitions are connected."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Crossing:
    """A tensor on its way from one partition to another."""

    tensor: str
    bytes: int
    source: int | None
    """None for an input of the model."""
    target: int | None
    """None for an output."""


@dataclass(frozen=True, slots=True)
class Branch:
    """The nodes of a CPU partition that are connected to each other."""

    partition: int
    nodes: list[str]
    """Empty if the compiler added them all, as it does to pad."""
    op_types: list[str]
    cause: str
    """Why its heaviest node is on the CPU."""
    reads: list[str]
    writes: list[str]
    """The tensors that leave it."""
