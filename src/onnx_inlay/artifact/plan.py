"""A plan: where each node went and why. Reports show it, and artifacts store it as JSON.

Every field added after format 1 needs a default, which stored plans then take.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self, cast

from onnx_inlay.artifact.chat import Chat
from onnx_inlay.artifact.flow import Branch, Crossing
from onnx_inlay.artifact.interface import Interface, InterfaceAdvice
from onnx_inlay.artifact.records import read_record
from onnx_inlay.artifact.tradeoffs import DeviceMs, Measured, Precision, Speed
from onnx_inlay.errors import ArtifactError

FORMAT = 1
Device = Literal["npu", "cpu"]
Status = Literal["verified", "inconclusive", "not verified", "failed"]
FusionStatus = Literal["planned", "built", "demoted", "dropped"]


@dataclass(frozen=True, slots=True)
class TargetRecord:
    name: str
    soc: str
    sdk_version: str
    options: dict[str, str] = field(default_factory=dict)
    """The provider options that it was built with."""
    socs: list[str] = field(default_factory=list)
    """Every chip that it is for. `soc` is the first."""

    def __post_init__(self) -> None:
        if not self.socs:
            self.socs.append(self.soc)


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
    estimate_us: int | None = None
    """Its share of `Speed.estimate_us`."""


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
    """What preparation or a rewrite did to it."""
    devices: list[Device] = field(default_factory=list)
    """Both, if it became several nodes that went apart. `device` is then the CPU."""
    partitions: list[int] = field(default_factory=list)
    parent: str | None = None
    """The function call or If that it came out of."""
    folded: bool = False
    """Nothing runs for it, and it is listed with a neighbour."""

    def __post_init__(self) -> None:
        if not self.devices:
            self.devices.append(self.device)
            self.partitions.append(self.partition)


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
    """All the nodes that one cause keeps off the NPU."""

    op_type: str
    """Of the node where the trouble starts."""
    cause: str
    next_step: str
    nodes: list[str]
    partitions_saved: int
    macs: int
    op_types: list[str] = field(default_factory=list)
    """Of all the nodes where it does."""

    def __post_init__(self) -> None:
        if not self.op_types:
            self.op_types.append(self.op_type)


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
    changed: list[str] = field(default_factory=list)
    """All that it moved, rewrote or kept from fusing."""

    def __post_init__(self) -> None:
        if not self.changed:
            self.changed.extend(self.moved or self.nodes)


@dataclass(frozen=True, slots=True)
class Rewrite:
    rule: str
    nodes: list[str]
    why: str
    exact: bool
    """Is it the same function, rounding apart?"""
    saved_us: int | None = None
    """Its share of what tuning saved the whole. Below zero, it is the price of a cure."""


@dataclass(frozen=True, slots=True)
class OutputCheck:
    name: str
    metric: Literal["snr", "labels", "rows", "random"]
    score: float | None
    """Decibels for "snr", and otherwise the share that is right. None if it is random."""
    passed: bool | None
    pass_mark: float | None = None
    worst_slice_db: float | None = None
    """Of its worst row, column or channel."""
    is_marginal: bool = False
    """It passed, but has lost enough for its task to notice."""


@dataclass(frozen=True, slots=True)
class OutputLoss:
    """One output, against the float model's. A top-1 share is None unless it holds scores."""

    name: str
    source_db: float
    artifact_db: float
    source_top1: float | None
    artifact_top1: float | None
    source_slice_db: float | None = None
    """Of its worst row, column or channel."""


@dataclass(frozen=True, slots=True)
class ErrorGrowth:
    tensor: str
    node: str
    snr_db: float
    lost_db: float
    """Against the worst of the node's inputs."""


@dataclass(frozen=True, slots=True)
class QuantisationLoss:
    """The source on the CPU and the artifact, each against the model that was quantised."""

    reference: str
    outputs: list[OutputLoss]
    growth: list[ErrorGrowth]
    """Where quantisation's error grows most."""


@dataclass(frozen=True, slots=True)
class Decoding:
    """A real text through a compiled language model, against its source."""

    tokens: int
    agreeing: int
    """Those after which both would choose the same next token."""
    snr_db: float
    """Of the worst pass's logits."""


@dataclass(frozen=True, slots=True)
class Hazard:
    """An input that would make the NPU wrong, and that the caller's `--range` rules out."""

    nodes: list[str]
    condition: str
    next_step: str


@dataclass(frozen=True, slots=True)
class InputRange:
    """The values of one input for which the result holds."""

    name: str
    low: float
    high: float
    source: Literal["given", "samples", "structure"]
    """From `--range`, from the samples with a margin, or from how the graph reads it."""


@dataclass(frozen=True, slots=True)
class Demands:
    """The caller's own marks. Where there are none, the usual ones hold."""

    min_snr: float | None = None
    min_metric: float | None = None

    def __bool__(self) -> bool:
        return self.min_snr is not None or self.min_metric is not None

    def __str__(self) -> str:
        flags = {"--min-snr": self.min_snr, "--min-metric": self.min_metric}
        given = (f"{flag} {least:g}" for flag, least in flags.items() if least is not None)
        return " and ".join(given)


@dataclass(frozen=True, slots=True)
class ChipCheck:
    soc: str
    status: Status
    snr_db: float | None


@dataclass(frozen=True, slots=True)
class Verification:
    """How an artifact compared with its source. Only `inlay.verify` gives "failed"."""

    status: Status
    reason: str | None = None
    """Why it is not verified, or what to know although it is."""
    host: str | None = None
    inputs: str | None = None
    snr_db: float | None = None
    """Of the finished artifact's worst output against the source on the CPU."""
    outputs: list[OutputCheck] = field(default_factory=list)
    edges: list[str] = field(default_factory=list)
    """The unusual inputs that were also tried."""
    quantisation: QuantisationLoss | None = None
    latency_seconds: dict[str, float] | None = None
    """Of the artifact as "npu" and the source as "cpu". Only a real NPU is timed."""
    decoding: Decoding | None = None
    hazards: list[Hazard] = field(default_factory=list)
    metric: float | None = None
    """The caller's own, on the worst feed."""
    ranges: list[InputRange] = field(default_factory=list)
    demands: Demands = Demands()
    """What the compile was held to. `inlay.verify` holds the artifact to the same."""
    effort: str | None = None
    chips: list[ChipCheck] = field(default_factory=list)
    """If there are several. The rest is then the worst one's."""
    measured: list[Measured] = field(default_factory=list)
    """From `--captured`."""
    files: dict[str, Status] = field(default_factory=dict)
    """From `inlay verify`: the status of each variant that ran."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True, slots=True)
class Variant:
    dims: dict[str, int]
    file: str | None
    """None for a plan that was not built."""
    npu_partitions: int
    npu_share: float
    status: str | None
    snr_db: float | None
    device_ms: DeviceMs | None = None
    verification: Verification | None = None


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
    """Ranked by the compute and the partitions that they cost."""
    repairs: list[Repair]
    verification: Verification | None
    """None for a plan that was not built."""
    notes: list[str]
    rewrites: list[Rewrite] = field(default_factory=list)
    constants: dict[str, Any] = field(default_factory=dict)
    """The source's inputs that `--const` fixed."""
    variants: list[Variant] = field(default_factory=list)
    """All that were compiled together, if there are several."""
    left_on_cpu: list[Blocker] = field(default_factory=list)
    """The CPU's nodes that no blocker holds, by reason."""
    in_float: list[str] = field(default_factory=list)
    """Quantised nodes that the NPU runs in float."""
    speed: Speed | None = None
    precision: Precision | None = None
    bounds: dict[str, int] = field(default_factory=dict)
    """Those of `--up-to`, and of the dimensions that follow them."""
    kept_outputs: list[str] = field(default_factory=list)
    """Empty if it has all of the source's."""
    release: str | None = None
    """Of onnx-inlay, which made it. None before 0.4."""
    interface: Interface | None = None
    """What the artifact takes and gives. None before 0.5."""
    interface_advice: list[InterfaceAdvice] = field(default_factory=list)
    chat: Chat | None = None
    """Only for a genai folder. The rest of the plan is then for one of its passes."""
    crossings: list[Crossing] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)
    output_nodes: dict[str, list[str]] = field(default_factory=dict)
    """The last layer before each output, the nearest node first."""
    npu_share: float = field(init=False)
    """Of the estimated compute, from 0 to 1."""

    def __post_init__(self) -> None:
        on_npu = sum(partition.macs for partition in self.npu_partitions)
        total = sum(partition.macs for partition in self.partitions)
        object.__setattr__(self, "npu_share", on_npu / total if total else 0.0)

    @property
    def npu_partitions(self) -> list[Partition]:
        return [partition for partition in self.partitions if partition.device == "npu"]

    def to_dict(self) -> dict[str, Any]:
        """The plan as plain values, ready for `json.dumps`."""
        return asdict(self)

    @classmethod
    def from_json(cls, text: str, name: str = "the artifact") -> Self:
        """Read a plan that `--json` printed or an artifact stores."""
        try:
            data = json.loads(text)
            if data["format"] > FORMAT:
                raise ArtifactError(
                    f"{name} has a plan in format {data['format']}, and this release reads up to "
                    f"{FORMAT}. Upgrade onnx-inlay."
                )
            return cast(Self, read_record(cls, data))
        except (ValueError, LookupError, TypeError, RecursionError):
            raise ArtifactError(f"{name} has a damaged plan. Compile it again.") from None
