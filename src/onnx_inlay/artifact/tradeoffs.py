"""The parts of a plan that give its estimated time, and the precisions that were tried."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class DeviceMs:
    low: float
    typical: float
    high: float


@dataclass(frozen=True, slots=True)
class ChipTime:
    soc: str
    device_ms: DeviceMs | None


@dataclass(frozen=True, slots=True)
class Measured:
    """One variant's time as a program on a device gave it, beside the compile's estimate."""

    file: str
    host: str
    chip: str | None
    """As the device names it."""
    milliseconds: float
    estimate_us: int | None
    device_ms: DeviceMs | None


@dataclass(frozen=True, slots=True)
class SlowPart:
    """A block of the model, estimated alone."""

    nodes: list[str]
    """Of every copy. The first copy's heaviest comes first."""
    copies: int
    estimate_us: int
    """Of one copy."""
    spilt_bytes: int


@dataclass(frozen=True, slots=True)
class Speed:
    """The NPU's time, as its maker's compiler estimates it. Nothing here was measured."""

    estimate_us: int
    """On the reference chip, summed over partitions."""
    untuned_us: int
    """The same, before the rewrites for speed."""
    device_ms: DeviceMs | None
    """On the chip that was asked for. None for one with no published latencies."""
    uncosted: list[str]
    """The nodes that the estimate has no cost for."""
    uncosted_ops: int = 0
    """How many of the NPU's own ops it has none for."""
    spilt_bytes: int = 0
    reference_chip: str = ""
    call_ms: float | None = None
    """The part of `device_ms` that each partition adds, however little it does."""
    slowest: list[SlowPart] = field(default_factory=list)
    chips: list[ChipTime] = field(default_factory=list)
    """Each one's time, if there are several."""


@dataclass(frozen=True, slots=True)
class PrecisionTrial:
    """Simulated on the CPU. Its scores are against the float model, on the worst held-out feed."""

    name: str
    snr_db: float
    worst_slice_db: float
    metric: float | None
    npu_partitions: int
    estimate_us: int | None
    weight_bytes: int
    meets_demand: bool
    missed_when_built: bool = False
    device_ms: float | None = None
    """The typical estimate for the chip that was asked for."""
    kl: float | None = None
    """For a genai folder: the divergence of its next token from the source's."""


@dataclass(frozen=True, slots=True)
class KeptWide:
    nodes: list[str]
    precision: str
    why: str


@dataclass(frozen=True, slots=True)
class Precision:
    """What `--quantize` did."""

    asked: str
    chosen: str
    """The name of one of the trials."""
    demand: str
    meets_demand: bool
    """As it was built."""
    calibration_feeds: int
    held_out_feeds: int
    trials: list[PrecisionTrial]
    kept_wide: list[KeptWide]
