"""What is known so far about where each node may run."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx_inlay.compiler.ir.pieces import Piece
from onnx_inlay.compiler.partition.reasons import Reason
from onnx_inlay.targets.protocol import Group


class Finding(NamedTuple):
    """A fault of the target's, and what was done about it."""

    fault: str
    cure: str
    culprit: Piece
    moved: list[int]
    copies: int


@dataclass(slots=True)
class Placement:
    """Each live node is in `accepted` or in `on_cpu`. Nodes only ever move towards the CPU."""

    accepted: dict[int, Group] = field(default_factory=dict)
    on_cpu: dict[int, Reason] = field(default_factory=dict)
    exposed: set[str] = field(default_factory=set)
    """Values that pieces must output, so that the target cannot fuse across them."""
    demoted: dict[Group, str] = field(default_factory=dict)
    in_float: dict[int, str] = field(default_factory=dict)
    """Why each of these nodes cannot run together with its Q and DQ nodes."""
    findings: list[Finding] = field(default_factory=list)

    @property
    def blamed(self) -> set[int]:
        return {node for finding in self.findings for node in finding.moved}

    def copy(self) -> "Placement":
        return Placement(
            dict(self.accepted),
            dict(self.on_cpu),
            set(self.exposed),
            dict(self.demoted),
            dict(self.in_float),
            list(self.findings),
        )

    def groups(self, nodes: Iterable[int] | None = None) -> list[Group]:
        """The accepted groups that hold any of these nodes, in execution order."""
        chosen = self.accepted if nodes is None else nodes
        found = {self.accepted[node] for node in chosen if node in self.accepted}
        return sorted(found, key=lambda group: group.nodes[-1])

    def still_accepted(self, nodes: Collection[int]) -> list[int]:
        return [node for node in nodes if node in self.accepted]
