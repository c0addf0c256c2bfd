"""Which of the user's nodes each prepared node does the work of. It is many-to-many."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from onnx_inlay.compiler.ir.edits import Edit


class SourceNode(NamedTuple):
    name: str
    op_type: str
    parent: int | None = None
    """The function call or If that it is inside."""


@dataclass(frozen=True, slots=True)
class Provenance:
    source: Sequence[SourceNode]
    origins: Mapping[str, Sequence[int]]
    """The source nodes behind each prepared node, by its name, even once it is replaced."""
    folded: Mapping[int, int]
    """For a source node that left no work behind, a neighbour to list it with."""

    def behind(self, nodes: Iterable[str]) -> list[SourceNode]:
        indices = {index: None for node in nodes for index in self.origins.get(node, ())}
        return [self.source[index] for index in indices]

    def names(self, nodes: Iterable[str]) -> list[str]:
        return [origin.name for origin in self.behind(nodes)]

    def lineage(self, index: int | None) -> Iterator[int]:
        """A source node, then each node that it is inside."""
        while index is not None:
            yield index
            index = self.source[index].parent

    def after(self, edits: Iterable[Edit]) -> Self:
        origins = dict(self.origins)
        for edit in edits:
            for added, replaced in edit.stands_for.items():
                origins[added] = sorted({index for old in replaced for index in origins[old]})
        return replace(self, origins=origins)
