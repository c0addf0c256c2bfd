"""Read a model and its feeds into one job for each variant."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnx_inlay.artifact.manifest import MANIFEST_KEY
from onnx_inlay.artifact.plan import Plan
from onnx_inlay.artifact.publishing import files_of
from onnx_inlay.compiler.ir.order import keep_outputs
from onnx_inlay.compiler.request import Job
from onnx_inlay.errors import InputError, ModelError
from onnx_inlay.feeds.bounds import UpTo, check_bounds, excess, free_dims, with_followers
from onnx_inlay.feeds.constants import freeze_inputs, read_constants
from onnx_inlay.feeds.given import Given, Inputs, given_feeds, paths_in
from onnx_inlay.feeds.interface import DYNAMIC, Input, Sizes, fits, inputs_of, show_shape
from onnx_inlay.feeds.variants import Dims, choices, resized, rows
from onnx_inlay.formats import schema
from onnx_inlay.formats.names import name_uniquely
from onnx_inlay.formats.schema import ModelProto
from onnx_inlay.formats.source import Source, StrPath
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.storage.stamps import stamp

_MOST_BORROWED = 4
"""Feeds. Each is held again at every size."""
_MOST_CHECKED = 2
"""Of the feeds to calibrate on, those with which each part of the artifact is checked."""


def read_jobs(
    path: StrPath,
    dims: Dims | None,
    shapes: Mapping[str, Sequence[int | str]] | None,
    inputs: Inputs | None,
    const: Mapping[str, Any] | None = None,
    *,
    calibrates: bool = False,
    up_to: UpTo | None = None,
    outputs: Collection[str] = (),
) -> list[Job]:
    """One for each variant. If any `outputs` are given, the model loses its others."""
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
    _keep_outputs(model, outputs)
    skeleton = skeleton._replace(model=model.SerializeToString())
    given = given_feeds(inputs, declared, constants, hollow=calibrates)
    if calibrates and not given:
        raise InputError(
            "--quantize needs real inputs to calibrate on. Pass --inputs with a folder of "
            "several dozen .npz files."
        )
    files = [*paths_in(inputs), *files_of(source)]
    jobs = []
    for sizes, fitting in _variants(model, dims or {}, shapes or {}, up_to or {}, given):
        others = [] if fitting else [_resized(one, sizes.at(sizes.bounded_dims)) for one in given]
        checked = fitting[: _MOST_CHECKED if calibrates else None]
        feeds, labels = [one.read() for one in checked], [one.label for one in checked]
        notes = [*dict.fromkeys(note for one in fitting for note in one.notes)]
        notes += _overruled(dims or {}, shapes or {}, declared)
        read = files, constants, stamps, notes
        borrowed = [(one.label, one.read()) for one in others[:_MOST_BORROWED]]
        samples = (fitting or others) if calibrates else ()
        job = Job(source, skeleton, model, sizes, feeds, labels, *read, borrowed, samples)
        jobs.append(replace(job, kept_outputs=list(outputs)))
    return jobs


def _variants(
    model: ModelProto,
    dims: Dims,
    shapes: Mapping[str, Sequence[int | str]],
    up_to: UpTo,
    given: Sequence[Given],
) -> Iterator[tuple[Sizes, list[Given]]]:
    """Each with the feeds that fit it."""
    inputs, feeds = inputs_of(model.graph), [one.feed for one in given]
    free = {dim: place for dim, place in free_dims(inputs).items() if dim not in dims}
    if twice := [name for name in up_to if name in dims]:
        raise InputError(f"--dim and --up-to both give {twice[0]!r}. Drop one of them.")
    check_bounds(up_to, model.graph, free)
    every = [with_followers(row, free, feeds) for row in rows(up_to)]
    for one in given:
        if all(too_long := [excess(one.feed, bounds, free) for bounds in every]):
            raise InputError(f"{one.label} has {too_long[0]}, beyond every bound. Raise --up-to.")
    for bounds in every:
        kept_free = {**dims, **{name: DYNAMIC for name in bounds if name in free}}
        for sizes, own in choices(inputs, kept_free, shapes, feeds):
            fitting = [given[n] for n in own if not excess(feeds[n], bounds, free)]
            yield sizes._replace(bounds=tuple((n, int(b)) for n, b in bounds.items())), fitting


def _keep_outputs(model: ModelProto, wanted: Collection[str]) -> None:
    present = [value.name for value in model.graph.output]
    if unknown := [name for name in wanted if name not in present]:
        raise InputError(
            f"the model has no output {unknown[0]!r}. It has {', '.join(map(repr, present))}."
        )
    keep_outputs(model.graph, wanted or present)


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
    artifacts: Sequence[tuple[Source, Plan]], path: StrPath, inputs: Inputs | None
) -> list[tuple[Source, Job]]:
    """Pair each variant with the source at its sizes. Given feeds, only those that they fit."""
    const, outputs = artifacts[0][1].constants, artifacts[0][1].kept_outputs
    fed = read_jobs(path, None, None, inputs, const, outputs=outputs)
    pairs = []
    for artifact, plan in artifacts:
        shapes = _compiled_shapes(artifact, fed[0])
        job = read_jobs(path, None, shapes, None, const, outputs=outputs)[0]
        job = replace(job, sizes=job.sizes._replace(bounds=tuple(plan.bounds.items())))
        fitting = [other for other in fed if other.feeds and _fit(other.feeds[0], job)]
        for other in fitting:
            feeds, labels = job.feeds + other.feeds, job.feed_labels + other.feed_labels
            job = replace(job, feeds=feeds, feed_labels=labels, notes=other.notes)
        if job.feeds or not fed[0].feeds:
            pairs.append((artifact, job))
    for job in (job for job in fed if job.feeds):
        if not any(_fit(job.feeds[0], paired) for _, paired in pairs):
            given = ", ".join(f"{n!r} {show_shape(shape)}" for n, shape in job.sizes.shapes.items())
            raise InputError(
                f"{artifacts[0][0].name} is not compiled for {given}, as {job.feed_labels[0]} has. "
                "Give a feed of a compiled size."
            )
    return pairs


def _fit(feed: Feed, job: Job) -> bool:
    if excess(feed, dict(job.sizes.bounds), free_dims(inputs_of(job.model.graph))):
        return False
    return all(fits(np.shape(feed[name]), shape) for name, shape in job.sizes.shapes.items())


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
