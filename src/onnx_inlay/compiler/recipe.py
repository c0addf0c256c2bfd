"""Every decision that a compile has made, as one immutable value that can be written as JSON.

Nodes are given by their names in the prepared graph, which rewrites leave alone.
"""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from typing import Literal, NamedTuple, Self

from onnx_inlay.feeds.interface import Sizes

Kind = Literal["refused", "crashed", "wrong", "imprecise", "hazardous", "slow"]
"""Of issue."""
Names = tuple[str, ...]


class Remedy(NamedTuple):
    """A flag that might help. `advice/` tries it, and has the words for it."""

    kind: str
    names: Names = ()
    """Of what it is about, such as inputs."""


class Reason(NamedTuple):
    """Why a node is on the CPU."""

    cause: str
    next_step: str
    """What to say if no remedy helps."""
    blocks: bool = True
    """False where the CPU is simply the better place."""
    root: int | None = None
    """The node that others inherit this reason from."""
    refused: bool = False
    """The target would not take it, but might take another form of it."""
    family: str | None = None
    """What it shares with other reasons that are one cause, whatever their ops and words."""
    remedies: tuple[Remedy, ...] = ()


@dataclass(frozen=True, slots=True)
class Move:
    """These nodes go to the CPU, with their Q and DQ nodes."""

    nodes: Names
    reason: Reason
    unasked: bool = False
    """The target must not even be shown them."""


@dataclass(frozen=True, slots=True)
class Demotion:
    """The fusions that hold these nodes are taken apart."""

    nodes: Names
    why: str
    keep_apart: bool = False
    """The values between them also become outputs, so that the target cannot fuse them again."""


@dataclass(frozen=True, slots=True)
class Rewrite:
    """A rule, applied in one place."""

    nodes: Names
    """Those that it replaces."""
    rule: str
    anchor: str
    """The node that the rule starts from."""
    op_type: str
    cures: Kind
    why: str
    exact: bool
    same_bits: bool
    """Did the CPU give exactly the same values for it?"""


Decision = Move | Demotion | Rewrite
FLOAT = "fp16"


@dataclass(frozen=True, slots=True)
class Precisions:
    """Each is "w8a8", "w8a16", "w4a16" or `FLOAT`."""

    usual: str
    other: str = FLOAT
    in_other: frozenset[str] = frozenset()

    def of(self, node: str) -> str:
        return self.other if node in self.in_other else self.usual


@dataclass(frozen=True, slots=True)
class Recipe:
    sizes: Sizes
    as_written: str | None = None
    """Why the graph is not optimised."""
    baked: Names = ()
    """Constant values that are computed ahead, as the target cannot."""
    decisions: tuple[Decision, ...] = ()
    precisions: Precisions | None = None
    fitting: tuple[Rewrite, ...] = ()
    """Those that were made before quantising. The decisions are then about the QDQ graph."""

    @property
    def rewrites(self) -> tuple[Rewrite, ...]:
        return tuple(each for each in self.decisions if isinstance(each, Rewrite))

    @property
    def placings(self) -> list[Move | Demotion]:
        return [each for each in self.decisions if not isinstance(each, Rewrite)]

    def deciding(self, *decisions: Decision) -> Self:
        return replace(self, decisions=(*self.decisions, *decisions))

    def without(self, decisions: Collection[Decision]) -> Self:
        return replace(self, decisions=tuple(d for d in self.decisions if d not in decisions))

    def since(self, earlier: Self) -> list[Decision]:
        known = set(earlier.decisions)
        return [decision for decision in self.decisions if decision not in known]

    def to_json(self) -> str:
        decisions = [{type(each).__name__: asdict(each)} for each in self.decisions]
        plain = asdict(self) | {"sizes": self.sizes._asdict(), "decisions": decisions}
        return json.dumps(plain, default=sorted)
