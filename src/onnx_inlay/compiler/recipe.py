"""Every decision that a compile has made, as one immutable value.

Nodes are given by their names in the prepared graph, which rewrites leave alone. `user_nodes` are
named as in the user's own model.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from onnx_inlay.compiler.ir.edits import Edit
from onnx_inlay.compiler.ir.pieces import Piece
from onnx_inlay.feeds.interface import Sizes
from onnx_inlay.ort.sessions import Feed


class Reason(NamedTuple):
    """Why a node is on the CPU."""

    cause: str
    next_step: str
    blocks: bool = True
    """False where the CPU is simply the better place."""
    root: int | None = None
    """The node that others inherit this reason from."""
    refused: bool = False
    """The target would not take it, but might take another form of it."""
    kind: str | None = None
    """What it shares with other reasons that are one cause, whatever their ops and words."""


@dataclass(frozen=True, slots=True)
class Move:
    """These nodes go to the CPU, with their Q and DQ nodes."""

    nodes: tuple[str, ...]
    reason: Reason
    unasked: bool = False
    """The target must not even be shown them."""


@dataclass(frozen=True, slots=True)
class Demotion:
    """The fusions that hold these nodes are taken apart."""

    nodes: tuple[str, ...]
    why: str
    keep_apart: bool = False
    """The values between them also become outputs, so that the target cannot fuse them again."""


@dataclass(frozen=True, slots=True)
class Pardon:
    """These nodes stay on the NPU despite a fault, with a warning."""

    nodes: tuple[str, ...]
    warning: str
    edge: str | None
    """The inputs that show the fault, if the feeds do not."""


Decision = Move | Demotion


@dataclass(frozen=True, slots=True, eq=False)
class Finding:
    """A fault of the target's, and what was done about it."""

    fault: str
    cure: str
    user_nodes: list[str]
    moved: list[str]
    copies: int
    culprit: Piece
    feeds: Sequence[Feed] = ()
    """The culprit's inputs, where it took values to show the fault."""
    changed: Sequence[str] = ()
    """The user's nodes that the cure changed, if it did more than move them."""


@dataclass(frozen=True, slots=True, eq=False)
class Rewrite:
    """A rule, applied in one place."""

    rule: str
    edit: Edit
    user_nodes: list[str]
    why: str
    exact: bool
    lineage: frozenset[tuple[str, str]]
    """The rule and op type of this rewrite, and of those whose results it rewrites."""
    bystanders: frozenset[str]
    """The other nodes that showed the trouble. If they show it still, this cured nothing."""
    cures: bool
    """Was it for a fault or for accuracy, which take runs of the target to find?"""
    finding: Finding | None = None
    to_beat: float | None = None
    """For a rewrite that should buy accuracy, the model's score without it."""


@dataclass(frozen=True, slots=True)
class Rejection:
    """A rule that was tried on some nodes, and is not tried on them again."""

    rule: str
    nodes: Sequence[str]
    why: str


@dataclass(frozen=True, slots=True)
class Recipe:
    sizes: Sizes
    as_written: str | None = None
    """Why the graph is not optimised."""
    baked: tuple[str, ...] = ()
    """Constant values that are computed ahead, as the target cannot."""
    rewrites: tuple[Rewrite, ...] = ()
    rejections: tuple[Rejection, ...] = ()
    decisions: tuple[Decision, ...] = ()
    pardons: tuple[Pardon, ...] = ()
    placement_findings: tuple[Finding, ...] = ()
    repair_rounds: int = 0
    best_score: float | None = None
    """Of the artifacts that fell short of a demand."""

    @property
    def findings(self) -> list[Finding]:
        by_rewriting = [rewrite.finding for rewrite in self.rewrites if rewrite.finding]
        return [*by_rewriting, *self.placement_findings]

    def deciding(self, decision: Decision, finding: Finding | None = None) -> Self:
        findings = (*self.placement_findings, finding) if finding else self.placement_findings
        return replace(self, decisions=(*self.decisions, decision), placement_findings=findings)

    def rejecting(self, rule: str, nodes: Sequence[str], why: str) -> Self:
        return replace(self, rejections=(*self.rejections, Rejection(rule, nodes, why)))

    def undoing(self, rewrite: Rewrite, why: str) -> Self:
        """Later rewrites of what it added go with it."""
        if rewrite not in self.rewrites:
            return self
        kept: list[Rewrite] = []
        gone: set[str] = set()
        for other in self.rewrites:
            if other is rewrite or not gone.isdisjoint(other.edit.removed):
                gone.update(other.edit.stands_for)
            else:
                kept.append(other)
        return replace(self, rewrites=tuple(kept)).rejecting(
            rewrite.rule, rewrite.edit.removed, why
        )

    def makers(self) -> dict[str, Rewrite]:
        """The rewrite that added each node that is not the source's."""
        return {name: rewrite for rewrite in self.rewrites for name in rewrite.edit.stands_for}

    def news_since(self, old: Self) -> Iterator[str]:
        """What this recipe decides that the old one did not, for the log."""
        if self.sizes != old.sizes:
            yield "leaving free the inputs that only control flow reads"
        if self.as_written != old.as_written:
            yield f"compiling the graph as written, because {self.as_written}"
        if self.baked != old.baked:
            yield f"computing constants ahead, as the target refuses to: {len(self.baked)}"
        for rewrite in (rewrite for rewrite in self.rewrites if rewrite not in old.rewrites):
            yield f"rule {rewrite.rule} rewrites {', '.join(rewrite.user_nodes)}: {rewrite.why}"
        for rejection in self.rejections[len(old.rejections) :]:
            yield f"rule {rejection.rule} is given up: {rejection.why}"
        for decision in self.decisions[len(old.decisions) :]:
            if isinstance(decision, Move):
                yield f"nodes go to the CPU ({len(decision.nodes)}): {decision.reason.cause}"
            else:
                yield f"nodes lose their fusion ({len(decision.nodes)}): {decision.why}"
        yield from (pardon.warning for pardon in self.pardons[len(old.pardons) :])
