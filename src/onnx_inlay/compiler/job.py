"""What the caller asked for, read and checked before any work starts."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_inlay.artifact.manifest import MANIFEST_KEY
from onnx_inlay.artifact.publishing import files_of
from onnx_inlay.errors import InputError, ModelError
from onnx_inlay.feeds.constants import freeze_inputs, read_constants, without_constants
from onnx_inlay.feeds.files import read_feed
from onnx_inlay.feeds.interface import DYNAMIC, Sizes, check_feed, inputs_of
from onnx_inlay.feeds.variants import Dims, choices
from onnx_inlay.formats import schema
from onnx_inlay.formats.names import name_uniquely
from onnx_inlay.formats.schema import ModelProto
from onnx_inlay.formats.source import Skeleton, Source, StrPath
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.storage.stamps import Stamp, stamp

Inputs = StrPath | Mapping[str, Any] | Sequence[StrPath | Mapping[str, Any]]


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

    def __post_init__(self) -> None:
        if self.max_partitions is not None and self.max_partitions < 0:
            raise InputError(f"max_partitions is {self.max_partitions}. Give zero or more.")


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

    def __post_init__(self) -> None:
        if self.original and not self.verify:
            raise InputError(
                "--reference is part of verification, so it cannot go with --no-verify."
            )
        if self.min_snr is not None and not (self.verify and math.isfinite(self.min_snr)):
            raise InputError(
                "--min-snr needs a number of decibels, and cannot go with --no-verify."
            )

    @property
    def demand(self) -> str | None:
        """The flag that needs the status to be "verified"."""
        if self.min_snr is not None:
            return "--min-snr"
        return "--strict" if self.strict and self.verify else None


def read_jobs(
    path: StrPath,
    dims: Dims | None,
    shapes: Mapping[str, Sequence[int | str]] | None,
    inputs: Inputs | None,
    const: Mapping[str, Any] | None = None,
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
    constants = read_constants(const or {}, inputs_of(model.graph))
    freeze_inputs(model, constants)
    skeleton = skeleton._replace(model=model.SerializeToString())
    expected = inputs_of(model.graph)
    given = [inputs] if isinstance(inputs, str | os.PathLike | Mapping) else list(inputs or ())
    files = [Path(item) for item in given if not isinstance(item, Mapping)]
    feeds, labels = [], []
    for item in given:
        feed = item if isinstance(item, Mapping) else read_feed(Path(item))
        labels.append("the given feed" if isinstance(item, Mapping) else Path(item).name)
        feed = without_constants(feed, constants, labels[-1])
        feeds.append(check_feed(feed, expected, labels[-1]))
    files += files_of(source)
    jobs = []
    for sizes, own in choices(expected, dims or {}, shapes or {}, feeds):
        chosen = [feeds[position] for position in own], [labels[position] for position in own]
        jobs.append(Job(source, skeleton, model, sizes, *chosen, files, constants, stamps))
    return jobs


def read_original(path: StrPath | None, job: Job) -> Job | None:
    return None if path is None else read_jobs(path, None, None, None, job.constants)[0]


def read_job_of(
    artifact: Source, path: StrPath, inputs: Inputs | None, const: Mapping[str, Any]
) -> Job:
    """The source, with the sizes that an artifact of it was compiled for."""
    compiled = schema.parse(artifact.skeleton().model, artifact.name).graph
    source = read_jobs(path, None, None, None, const)[0].model.graph
    takes, gives = ({v.name for v in inputs_of(g) if v.required} for g in (compiled, source))
    if takes != gives or [v.name for v in compiled.output] != [v.name for v in source.output]:
        raise InputError(
            f"{artifact.name} and {path} have different inputs or outputs. "
            "Give the model that the artifact was compiled from."
        )
    shapes = {
        value.name: [size if isinstance(size, int) else DYNAMIC for size in value.shape]
        for value in inputs_of(compiled)
        if value.required and value.element and value.shape is not None
    }
    return read_jobs(path, None, shapes, inputs, const)[0]
