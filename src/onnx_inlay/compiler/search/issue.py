"""Something that stands between a recipe and the best artifact."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from onnx_inlay.compiler.diagnose.piece_runner import Inputs, PieceError
from onnx_inlay.compiler.recipe import Kind, Names, Reason
from onnx_inlay.compiler.search.evaluation import Evaluation

Severity = Callable[[Evaluation], float]
"""How much of an issue an evaluation has. It is gone at zero."""


class Price(IntEnum):
    """The most that a cure costs."""

    NOTHING = 0
    CPU_NODES = 1
    PARTITIONS = 2


@dataclass(frozen=True, slots=True)
class Issue:
    kind: Kind
    places: Sequence[Names]
    """The nodes of each copy of it."""
    evidence: str
    severity: Severity
    least_gain: float = 1
    """A smaller fall in severity is no cure."""
    shows_in_outputs: bool = False
    """Its severity takes a run of the whole artifact, so a cure must first pass the checks."""
    worth: Price = Price.PARTITIONS
    note: str | None = None
    """What the report says if it stays."""
    is_listed: bool = False
    """The caller's ranges rule it out, so it is worth only a free cure, and is otherwise listed."""
    reason: Reason | None = None
    """What the report says of nodes that go to the CPU for it. With none, they do not."""
    rule: str | None = None
    """The only one that is worth trying."""
    any_rule: bool = False
    """For a hazard, the rules that are not for ranges are tried too."""
    futile: bool = False
    """The nodes are a rewrite's, which has not paid."""
    failure: PieceError | None = None
    inputs: Inputs | None = None
    narrowed: "Callable[[], Issue] | None" = None
    """The same, with only the guilty nodes and all of their copies. This takes many builds."""

    @property
    def nodes(self) -> Names:
        return tuple(name for place in self.places for name in place)

    @property
    def condition(self) -> str | None:
        """The unusual input that it takes, if any."""
        return self.inputs.condition if self.inputs else None


def unchanged(places: Sequence[Names]) -> Severity:
    """A severity: how many of these places no rewrite has touched."""
    return lambda other: sum(len(other.graph.named(place)) == len(place) for place in places)


def on_the_npu(found_in: Evaluation, places: Sequence[Names]) -> Severity:
    """A severity: how many of these places have work on the NPU, in any form."""
    return lambda other: sum(bool(successors(found_in, place, other)) for place in places)


def successors(before: Evaluation, place: Iterable[str], after: Evaluation) -> list[int]:
    """The nodes that do a place's work on the NPU in a later evaluation."""
    names = set(place)
    for rewrite, edit in after.prepared.edits.items():
        if rewrite not in before.prepared.edits and not names.isdisjoint(rewrite.nodes):
            names.update(edit.stands_for)
    return sorted(node for node in after.graph.named(names) if node in after.cut.on_npu)
