"""Every decision that a compile has made, as one immutable value.

Nodes are given by their names in the prepared graph, which rewrites leave alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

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


Decision = Move | Demotion


@dataclass(frozen=True, slots=True)
class Finding:
    """A fault of the target's, and what was done about it. Names are the user's own."""

    fault: str
    cure: str
    nodes: list[str]
    moved: list[str]
    copies: int
    culprit: Piece
    feeds: Sequence[Feed] = ()
    """The culprit's inputs, where it took values to show the fault."""


@dataclass(frozen=True, slots=True)
class Recipe:
    sizes: Sizes
    as_written: str | None = None
    """Why the graph is not optimised."""
    baked: tuple[str, ...] = ()
    """Constant values that are computed ahead, as the target cannot."""
    decisions: tuple[Decision, ...] = ()
    findings: tuple[Finding, ...] = ()
    repair_rounds: int = 0

    def deciding(self, *decisions: Decision) -> Self:
        return replace(self, decisions=(*self.decisions, *decisions))

    def finding(self, finding: Finding) -> Self:
        return replace(self, findings=(*self.findings, finding))

    def news_since(self, old: Self) -> Iterator[str]:
        """What this recipe decides that the old one did not, for the log."""
        if self.sizes != old.sizes:
            yield "leaving free the inputs that only control flow reads"
        if self.as_written != old.as_written:
            yield f"compiling the graph as written, because {self.as_written}"
        if self.baked != old.baked:
            yield f"computing {len(self.baked)} constants ahead, as the target refuses to"
        for decision in self.decisions[len(old.decisions) :]:
            if isinstance(decision, Move):
                yield f"{len(decision.nodes)} nodes go to the CPU: {decision.reason.cause}"
            else:
                yield f"{len(decision.nodes)} nodes lose their fusion: {decision.why}"
        for finding in self.findings[len(old.findings) :]:
            yield f"fault in {', '.join(finding.nodes)}: {finding.fault}; {finding.cure}"
