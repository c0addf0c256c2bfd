"""What the caller asked for, read and checked before any work starts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnx_inlay.artifact.interface import Conversion
from onnx_inlay.artifact.plan import Demands, Plan, Verification
from onnx_inlay.compiler.user_metric import Metric
from onnx_inlay.errors import CompileError, InputError, ModelError, VerificationError
from onnx_inlay.feeds.given import Given
from onnx_inlay.feeds.interface import Sizes
from onnx_inlay.feeds.ranges import Ranges
from onnx_inlay.formats.schema import ModelProto
from onnx_inlay.formats.source import Skeleton, Source
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.storage.stamps import Stamp, stamp


@dataclass(frozen=True, slots=True)
class Job:
    source: Source
    skeleton: Skeleton
    model: ModelProto
    sizes: Sizes
    feeds: list[Feed]
    feed_labels: list[str]
    files: list[Path]
    """All that is read, and must not be overwritten."""
    constants: Feed
    """Inputs of the source that `model` holds as initializers."""
    stamps: Mapping[Path, Stamp]
    """Of the model's files, from before they were read."""
    notes: Sequence[str]
    """What was done to the feeds."""
    borrowed: Sequence[tuple[str, Feed]] = ()
    """For a variant that no feed fits: those of other sizes, repeated or cropped, with labels."""
    samples: Sequence[Given] = ()
    """To calibrate on. `feeds` then holds those that are held out."""
    held_out: int = 0
    ranges: Ranges = field(default_factory=dict)
    kept_outputs: Sequence[str] = ()
    """Empty if `model` has all of the source's."""
    size_feeds: Sequence[Feed] = ()
    """With bounds: a feed at them, a typical one, and some of other lengths."""
    is_seeded: bool = False
    """Have `skeleton`'s random nodes a seed? The artifact is then checked with the same."""
    conversion: Conversion = field(default_factory=Conversion)
    """What `model`, `skeleton` and the feeds have in place of the source's edges."""
    unconverted: Skeleton | None = None
    """The source without that conversion, if there is one."""
    shares_tables: bool = False
    """Has it other variants, with which it can store a table once?"""

    def refuse_changed_files(self) -> None:
        if any(stamp(path) != before for path, before in self.stamps.items()):
            raise ModelError(
                f"{self.source.name} changed while it was being read. "
                "Compile it again once it has been written."
            )


@dataclass(frozen=True, slots=True)
class Policy:
    """The caller's say in where nodes go."""

    pins: Sequence[str]
    max_partitions: int | None
    keep_idle: bool
    rewrite: bool
    speed: str = "off"
    quantize: str | None = None
    integer_io: bool = False
    advises: bool = True
    """Are flags tried, to advise them? None would reach a model that we wrote ourselves."""

    def __post_init__(self) -> None:
        if self.quantize not in (None, "auto", "w8a8", "w8a16", "w4a16"):
            raise InputError(f"--quantize is {self.quantize!r}. Give auto, w8a8, w8a16 or w4a16.")
        if self.max_partitions is not None and self.max_partitions < 0:
            raise InputError(f"max_partitions is {self.max_partitions}. Give zero or more.")
        if self.speed not in ("tune", "estimate", "off"):
            raise InputError(f"--speed is {self.speed!r}. Give tune, estimate or off.")


@dataclass(frozen=True, slots=True)
class Packaging:
    share_weights: bool = False
    embed: bool = False
    name: str = "model.onnx"
    """Of the first variant's file. Side files are named after it."""
    sharing: Sequence[int] = ()
    """A number for each variant, if only those with the same one have weights in common."""

    def __post_init__(self) -> None:
        if self.share_weights and self.embed:
            raise InputError("--share-weights needs a side file, so it cannot go with --embed.")


@dataclass(frozen=True, slots=True)
class Checks:
    """How to verify, and what to do about a fault."""

    verify: bool = False
    min_snr: float | None = None
    strict: bool = False
    save_failures: Path | None = None
    original: Job | None = None
    """The float model that the source was quantised from."""
    min_share: float | None = None
    require_verified: bool = False
    metric: Metric | None = None
    min_metric: float | None = None
    effort: str = "normal"
    stored_metric: float | None = None
    """An earlier compile's `min_metric`. The metric is code, so it is not stored with it."""

    def __post_init__(self) -> None:
        if self.effort not in ("quick", "normal", "thorough"):
            raise InputError(f"--effort is {self.effort!r}. Give quick, normal or thorough.")
        if self.min_metric is not None and not (self.metric and math.isfinite(self.min_metric)):
            raise InputError("--min-metric needs a number, and --metric FILE.py:FUNCTION.")
        if self.metric and not self.verify:
            raise InputError("--metric is part of verification, so it cannot go with --no-verify.")
        if self.min_share is not None and not 0 <= self.min_share <= 1:
            raise InputError(f"--min-share is {self.min_share:g}. Give a share from 0 to 1.")
        if self.require_verified and not self.verify:
            raise InputError("--require-verified cannot go with --no-verify.")
        if self.original and not self.verify:
            raise InputError(
                "--reference is part of verification, so it cannot go with --no-verify."
            )
        if self.min_snr is not None and not (self.verify and math.isfinite(self.min_snr)):
            raise InputError(
                "--min-snr needs a number of decibels, and cannot go with --no-verify."
            )

    @property
    def demands(self) -> Demands:
        least = self.stored_metric if self.min_metric is None else self.min_metric
        return Demands(self.min_snr, least)

    def after(self, stored: Demands) -> "Checks":
        """Give these, with an earlier compile's demands where they make none."""
        min_snr = stored.min_snr if self.min_snr is None else self.min_snr
        return replace(self, min_snr=min_snr, stored_metric=stored.min_metric)

    def require(self, found: Verification) -> None:
        """A demand that cannot be checked fails."""
        demands = {
            "--min-snr": self.min_snr is not None,
            "--min-metric": self.min_metric is not None and found.metric is None,
            "--require-verified": self.require_verified,
            "--strict": self.strict and self.verify,
        }
        for flag in (flag for flag, given in demands.items() if given):
            if found.status != "verified":
                raise VerificationError(
                    f"{flag} cannot be met, as the result is {found.status}: {found.reason}. "
                    f"Without {flag}, the artifact is written and says so."
                )

    def require_share(self, plan: Plan) -> None:
        if self.min_share is None or plan.npu_share >= self.min_share:
            return
        reached = math.floor(1e4 * plan.npu_share) / 1e4
        first = "".join(
            f" The first blocker is {blocker.op_type}: {blocker.cause}. {blocker.next_step}"
            for blocker in plan.blockers[:1]
        )
        raise CompileError(
            f"--min-share {self.min_share:g} is not met, as the NPU takes {reached:g} of the "
            f"compute.{first} `inlay explain` shows the whole plan."
        )


@dataclass(frozen=True, slots=True)
class Request:
    """All that holds for every variant."""

    policy: Policy
    checks: Checks
    packaging: Packaging | None = None
    """None for a plan, which builds nothing."""

    @property
    def builds(self) -> bool:
        return self.packaging is not None
