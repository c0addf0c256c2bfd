"""A plan: where each node went and why. Reports show it, and artifacts store it as JSON."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, Self, TypeVar

from onnx_inlay.errors import ArtifactError

FORMAT = 1
Device = Literal["npu", "cpu"]
FusionStatus = Literal["planned", "built", "demoted", "dropped"]
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class TargetRecord:
    name: str
    soc: str
    sdk_version: str


@dataclass(frozen=True, slots=True)
class Partition:
    index: int
    device: Device
    nodes: list[str]
    input_bytes: int
    output_bytes: int
    macs: int
    """Estimated multiply-accumulates."""
    snr_db: float | None
    """Of its worst output against the CPU, if it was verified."""


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    op_type: str
    device: Device
    partition: int
    fusion: str | None
    reason: str | None
    """Set for every CPU node."""
    next_step: str | None
    macs: int
    note: str | None
    """What preparation did to it."""


@dataclass(frozen=True, slots=True)
class Fusion:
    kind: str
    nodes: list[str]
    status: FusionStatus
    reason: str | None
    split_by_units: bool
    """Would scheduling unit by unit have put its members in different partitions?"""


@dataclass(frozen=True, slots=True)
class Blocker:
    """Nodes of one op that one cause keeps off the NPU."""

    op_type: str
    cause: str
    next_step: str
    nodes: list[str]
    partitions_saved: int
    macs: int


@dataclass(frozen=True, slots=True)
class Repair:
    fault: str
    cure: str
    nodes: list[str]
    """The smallest set that shows the fault."""
    moved: list[str]
    """All that went to the CPU, in every copy."""
    copies: int
    """How many places were cured, this one included."""


@dataclass(frozen=True, slots=True)
class Verification:
    status: Literal["verified", "not verified"]
    reason: str | None = None
    """Why it is not verified, or what to know although it is."""
    host: str | None = None
    inputs: str | None = None
    snr_db: float | None = None
    """Of the finished artifact's worst output against the source on the CPU."""


@dataclass(frozen=True, slots=True)
class Plan:
    """Where each node of a model runs, and why. Names are those of the user's own model."""

    format: int
    model: str
    target: TargetRecord
    dims: dict[str, int]
    partitions: list[Partition]
    nodes: list[Node]
    fusions: list[Fusion]
    blockers: list[Blocker]
    """Ranked by the partitions that removing them would save."""
    repairs: list[Repair]
    verification: Verification | None
    """None for a plan that was not built."""
    notes: list[str]

    @property
    def npu_partitions(self) -> list[Partition]:
        return [partition for partition in self.partitions if partition.device == "npu"]

    def to_dict(self) -> dict[str, Any]:
        """The plan as plain values, ready for `json.dumps`."""
        return asdict(self)

    @classmethod
    def from_json(cls, text: str, name: str = "the artifact") -> Self:
        """Read a plan that `--json` printed or an artifact stores."""
        lists = {
            "partitions": Partition,
            "nodes": Node,
            "fusions": Fusion,
            "blockers": Blocker,
            "repairs": Repair,
        }
        try:
            data = json.loads(text)
            if data["format"] > FORMAT:
                raise ArtifactError(
                    f"{name} has a plan in format {data['format']}, and this release reads up to "
                    f"{FORMAT}. Upgrade onnx-inlay."
                )
            data |= {key: [_make(kind, row) for row in data[key]] for key, kind in lists.items()}
            data["target"] = _make(TargetRecord, data["target"])
            if data["verification"]:
                data["verification"] = _make(Verification, data["verification"])
            return _make(cls, data)
        except (ValueError, LookupError, TypeError, RecursionError):
            raise ArtifactError(f"{name} has a damaged plan. Compile it again.") from None


def _make(kind: type[_T], data: Mapping[str, Any]) -> _T:
    """Keys that a later release adds within the same format are ignored."""
    return kind(**{field.name: data[field.name] for field in fields(kind)})  # type: ignore[arg-type]
