"""What the caller asked for, read and checked before any work starts."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnx_inlay.artifact.manifest import MANIFEST_KEY
from onnx_inlay.artifact.plan import Plan, Verification
from onnx_inlay.artifact.publishing import files_of
from onnx_inlay.compiler.user_metric import Metric
from onnx_inlay.errors import CompileError, InputError, ModelError, VerificationError
from onnx_inlay.feeds.constants import freeze_inputs, read_constants
from onnx_inlay.feeds.given import Given, Inputs, given_feeds, paths_in
from onnx_inlay.feeds.interface import DYNAMIC, Input, Sizes, fits, inputs_of, show_shape
from onnx_inlay.feeds.variants import Dims, choices, resized
from onnx_inlay.formats import schema
from onnx_inlay.formats.names import name_uniquely
from onnx_inlay.formats.schema import ModelProto
from onnx_inlay.formats.source import Skeleton, Source, StrPath
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.storage.stamps import Stamp, stamp

_MOST_BORROWED = 4
"""Feeds. Each is held again at every size."""
_MOST_CHECKED = 2
"""Of the feeds to calibrate on, those with which each part of the artifact is checked."""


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
    """To calibrate on. `feeds` then holds only the first few."""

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

    def __post_init__(self) -> None:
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
    def demands(self) -> str:
        """Those for accuracy, as flags."""
        flags = {"--min-snr": self.min_snr, "--min-metric": self.min_metric}
        return " and ".join(
            f"{flag} {least:g}" for flag, least in flags.items() if least is not None
        )

    def require_reached(self, snr_db: float | None, metric: float | None, how: str) -> None:
        for flag, least, reached, form in (
            ("--min-snr", self.min_snr, snr_db, "{:.1f} dB"),
            ("--min-metric", self.min_metric, metric, "{:.6g}"),
        ):
            if least is not None and reached is not None and reached < least:
                raise VerificationError(
                    f"{flag} {least:g} is out of reach {how}. "
                    f"The best was {form.format(reached)}. Ask for that or less."
                )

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


def read_jobs(
    path: StrPath,
    dims: Dims | None,
    shapes: Mapping[str, Sequence[int | str]] | None,
    inputs: Inputs | None,
    const: Mapping[str, Any] | None = None,
    *,
    calibrates: bool = False,
) -> list[Job]:
    """One for each variant."""
    source = Source.from_file(path)
    assert source.path is not None
    stamps = {source.path: stamp(source.path)}
    stamps |= {file: stamp(file) for file in source.external_files.values()}
    skeleton = source.skeleton()
    model = schema.parse(skeleton.model, source.name)
    compiled = any(node.op_type == "EPContext" for node in model.graph.node)
    if compiled or MANIFEST_KEY in source.outline.metadata:
        raise ModelError(f"{source.name} is compiled already. Give the model it was made from.")
    name_uniquely(model.graph)
    declared = inputs_of(model.graph)
    constants = read_constants(const or {}, declared)
    freeze_inputs(model, constants)
    skeleton = skeleton._replace(model=model.SerializeToString())
    given = given_feeds(inputs, declared, constants, hollow=calibrates)
    if calibrates and not given:
        raise InputError(
            "--quantize needs real inputs to calibrate on. Pass --inputs with a folder of "
            "several dozen .npz files."
        )
    files = [*paths_in(inputs), *files_of(source)]
    all_feeds = [one.feed for one in given]
    jobs = []
    for sizes, own in choices(inputs_of(model.graph), dims or {}, shapes or {}, all_feeds):
        fitting = [given[n] for n in own]
        others = [] if own else [_resized(one, sizes) for one in given]
        checked = fitting[: _MOST_CHECKED if calibrates else None]
        feeds, labels = [one.read() for one in checked], [one.label for one in checked]
        notes = [*dict.fromkeys(note for one in fitting for note in one.notes)]
        notes += _overruled(dims or {}, shapes or {}, declared)
        read = files, constants, stamps, notes
        borrowed = [(one.label, one.read()) for one in others[:_MOST_BORROWED]]
        samples = (fitting or others) if calibrates else ()
        jobs.append(Job(source, skeleton, model, sizes, feeds, labels, *read, borrowed, samples))
    return jobs


def _resized(given: Given, sizes: Sizes) -> Given:
    read = partial(_read_resized, given.read, sizes)
    return given._replace(label=f"{given.label}, resized", read=read)


def _read_resized(read: Callable[[], Feed], sizes: Sizes) -> Feed:
    return resized(read(), sizes)


def _overruled(dims: Dims, shaped: Collection[str], declared: Sequence[Input]) -> list[str]:
    return [
        f"--dim and --shape both give {name!r} of input {value.name!r}, and --shape wins."
        for value in declared
        for name in dims
        if value.name in shaped and name in (value.shape or ())
    ]


def read_original(path: StrPath | None, job: Job) -> Job | None:
    return None if path is None else read_jobs(path, None, None, None, job.constants)[0]


def read_jobs_of(
    artifacts: Sequence[Source], path: StrPath, inputs: Inputs | None, const: Mapping[str, Any]
) -> list[tuple[Source, Job]]:
    """Pair each variant with the source at its sizes. Given feeds, only those that they fit."""
    fed = read_jobs(path, None, None, inputs, const)
    pairs = []
    for artifact in artifacts:
        shapes = _compiled_shapes(artifact, fed[0])
        job = read_jobs(path, None, shapes, None, const)[0]
        fitting = [other for other in fed if other.feeds and _fit(other.feeds[0], job.sizes)]
        for other in fitting:
            feeds, labels = job.feeds + other.feeds, job.feed_labels + other.feed_labels
            job = replace(job, feeds=feeds, feed_labels=labels, notes=other.notes)
        if job.feeds or not fed[0].feeds:
            pairs.append((artifact, job))
    for job in (job for job in fed if job.feeds):
        if not any(_fit(job.feeds[0], paired.sizes) for _, paired in pairs):
            given = ", ".join(f"{n!r} {show_shape(shape)}" for n, shape in job.sizes.shapes.items())
            raise InputError(
                f"{artifacts[0].name} is not compiled for {given}, as {job.feed_labels[0]} has. "
                "Give a feed of a compiled size."
            )
    return pairs


def _fit(feed: Feed, sizes: Sizes) -> bool:
    return all(fits(np.shape(feed[name]), shape) for name, shape in sizes.shapes.items())


def _compiled_shapes(artifact: Source, job: Job) -> dict[str, list[int | str]]:
    compiled = schema.parse(artifact.skeleton().model, artifact.name).graph
    source = job.model.graph
    takes, gives = ({v.name for v in inputs_of(g) if v.required} for g in (compiled, source))
    if takes != gives or [v.name for v in compiled.output] != [v.name for v in source.output]:
        raise InputError(
            f"{artifact.name} and {job.source.name} have different inputs or outputs. "
            "Give the model that the artifact was compiled from."
        )
    return {
        value.name: [size if isinstance(size, int) else DYNAMIC for size in value.shape]
        for value in inputs_of(compiled)
        if value.required and value.element and value.shape is not None
    }
