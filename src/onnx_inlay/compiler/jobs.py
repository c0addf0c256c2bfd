"""Read a model and its feeds into one job for each variant."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnx_inlay.artifact.interface import Conversion
from onnx_inlay.artifact.manifest import MANIFEST_KEY
from onnx_inlay.artifact.plan import Plan
from onnx_inlay.artifact.publishing import files_of
from onnx_inlay.compiler.interface.choosing import choose
from onnx_inlay.compiler.interface.converting import convert
from onnx_inlay.compiler.interface.flags import InterfaceFlags
from onnx_inlay.compiler.ir.order import keep_outputs
from onnx_inlay.compiler.request import Job
from onnx_inlay.errors import InputError, ModelError
from onnx_inlay.feeds.bounds import UpTo, check_bounds, excess, free_dims, with_followers
from onnx_inlay.feeds.constants import freeze_inputs, read_constants
from onnx_inlay.feeds.given import Feeds, Given, Inputs, open_feeds, paths_in
from onnx_inlay.feeds.interface import (
    DYNAMIC,
    Input,
    Sizes,
    check_input_sizes,
    fits,
    inputs_of,
    show_shape,
)
from onnx_inlay.feeds.limits import check_variant_count
from onnx_inlay.feeds.ranges import check_within, read_ranges
from onnx_inlay.feeds.variants import Dims, choices, resized, rows
from onnx_inlay.formats import schema
from onnx_inlay.formats.names import name_uniquely
from onnx_inlay.formats.schema import ModelProto
from onnx_inlay.formats.source import Source, StrPath
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.storage.stamps import stamp

_MOST_BORROWED = 4
"""Feeds. Each is held again at every size."""
_MOST_CHECKED = 64
"""Of the feeds in folders, for each variant. Each is held in memory, and simulated."""
_MOST_CHECKED_WITH_BOUNDS = 3
"""There, each takes as long as a feed at the bounds."""
_HELD_OUT, _MOST_HELD_OUT = 5, 8
"""One feed in this many is not calibrated on, but checked."""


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
    ranges: Mapping[str, Any] | None = None,
    interface: InterfaceFlags | Conversion | None = None,
) -> list[Job]:
    """One for each variant. If any `outputs` are given, the model loses its others.

    `interface` has the caller's flags, or what came of them in an earlier compile.
    """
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
    dims, shapes, up_to, conversion = dims or {}, shapes or {}, up_to or {}, interface
    if isinstance(conversion, InterfaceFlags):
        conversion, dims, shapes = choose(model, conversion, dims, shapes, up_to)
    conversion, unconverted = conversion or Conversion(), None
    if conversion.changes_the_source:
        unconverted = skeleton._replace(model=model.SerializeToString())
        convert(model, conversion)
        declared = _as_converted(declared, model)
    skeleton = skeleton._replace(model=model.SerializeToString())
    opened = open_feeds(inputs, declared, constants, conversion)
    if calibrates and not opened.given:
        raise InputError(
            "--quantize needs real inputs to calibrate on. Pass --inputs with a folder of "
            "several dozen .npz files or pictures."
        )
    promised = read_ranges(ranges or {}, inputs_of(model.graph))
    files = [*paths_in(inputs), *files_of(source)]
    jobs = []
    for sizes, positions in _variants(model, dims, shapes, up_to, opened):
        sized = opened.at(sizes)
        given = sized.given
        fitting = [given[position] for position in positions]
        others = [] if fitting else [_resized(one, sizes.at(sizes.bounded_dims)) for one in given]
        most = _MOST_CHECKED_WITH_BOUNDS if sizes.bounds else _MOST_CHECKED
        samples, checked = list[Given](), sized.chosen(positions, most)
        if calibrates:
            samples, checked = _divided(fitting or others)
        for one in (*samples, *checked, *others[:_MOST_BORROWED]) if promised else ():
            check_within(promised, one.read(), one.label)
        feeds, labels = [one.read() for one in checked], [one.label for one in checked]
        notes = _feed_notes(opened, fitting if calibrates else checked, len(fitting))
        notes += _overruled(dims, shapes, declared)
        read = files, constants, stamps, notes
        borrowed = [(one.label, one.read()) for one in others[:_MOST_BORROWED]]
        job = Job(
            source, skeleton, model, sizes, feeds, labels, *read, borrowed, samples, len(checked)
        )
        job = replace(job, kept_outputs=list(outputs), ranges=promised)
        jobs.append(replace(job, conversion=conversion, unconverted=unconverted))
    return jobs


def _as_converted(declared: Sequence[Input], model: ModelProto) -> list[Input]:
    now = {value.name: value for value in inputs_of(model.graph)}
    return [now.get(value.name, value) for value in declared]


def _divided(given: Sequence[Given]) -> tuple[list[Given], list[Given]]:
    """Give the feeds to calibrate on, and those to hold out. A lone one must serve for both."""
    step = max(_HELD_OUT, len(given) // _MOST_HELD_OUT)
    held = range(len(given) - 1, -1, -step)[:_MOST_HELD_OUT]
    calibrating = [each for position, each in enumerate(given) if position not in held]
    return calibrating or list(given), [given[position] for position in reversed(held)]


def _variants(
    model: ModelProto,
    dims: Dims,
    shapes: Mapping[str, Sequence[int | str]],
    up_to: UpTo,
    opened: Feeds,
) -> list[tuple[Sizes, list[int]]]:
    """List each variant's sizes, with the positions of the feeds that fit it."""
    inputs, given = inputs_of(model.graph), [one for one in opened.given if not one.pictures]
    free = {dim: place for dim, place in free_dims(inputs).items() if dim not in dims}
    if twice := [name for name in up_to if name in dims]:
        raise InputError(f"--dim and --up-to both give {twice[0]!r}. Drop one of them.")
    check_bounds(up_to, model.graph, free)
    every = [with_followers(row, free, [one.feed for one in given]) for row in rows(up_to)]
    for one in given:
        if all(too_long := [excess(one.feed, bounds, free) for bounds in every]):
            raise InputError(f"{one.label} has {too_long[0]}, beyond every bound. Raise --up-to.")
    variants = []
    for bounds in every:
        kept_free = {**dims, **{name: DYNAMIC for name in bounds if name in free}}
        limits = tuple((name, int(most)) for name, most in bounds.items())
        feeds_at = partial(_feeds_at, opened, limits)
        for unbounded, own in choices(inputs, kept_free, shapes, feeds_at):
            sizes, feeds = unbounded._replace(bounds=limits), feeds_at(unbounded)
            check_input_sizes(inputs, sizes)
            variants.append((sizes, [n for n in own if not excess(feeds[n], bounds, free)]))
        check_variant_count(len(variants))
    return variants


def _feeds_at(opened: Feeds, bounds: tuple[tuple[str, int], ...], sizes: Sizes) -> list[Feed]:
    return [one.feed for one in opened.at(sizes._replace(bounds=bounds)).given]


def _feed_notes(opened: Feeds, used: Sequence[Given], fitting: int) -> list[str]:
    notes = [*dict.fromkeys(note for one in used for note in one.notes), *opened.notes]
    if len(used) < fitting:
        notes.append(
            f"Only {len(used)} of {fitting:,} feeds were checked, evenly spread. "
            "One that has an --inputs of its own always is."
        )
    return notes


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
    if path is None:
        return None
    return read_jobs(path, None, None, None, job.constants, interface=job.conversion)[0]


def read_jobs_of(
    artifacts: Sequence[tuple[Source, Plan]], path: StrPath, inputs: Inputs | None
) -> list[tuple[Source, Job]]:
    """Pair each variant with the source at its sizes. Given feeds, only those that they fit."""
    first = artifacts[0][1]
    conversion = first.interface.conversion if first.interface else Conversion()
    read = partial(read_jobs, const=first.constants, outputs=first.kept_outputs)
    _compiled_shapes(artifacts[0][0], plain := read(path, None, None, None)[0])
    unsized = read(path, None, None, None, interface=conversion)[0]
    declared = inputs_of(schema.parse(plain.source.skeleton().model).graph)
    declared = _as_converted(declared, unsized.model)
    opened = open_feeds(inputs, declared, unsized.constants, conversion)
    unplaced = set(range(len(opened.given)))
    pairs = []
    for artifact, plan in artifacts:
        shapes = _compiled_shapes(artifact, unsized)
        job = read(path, None, shapes, None, interface=conversion)[0]
        job = replace(job, sizes=job.sizes._replace(bounds=tuple(plan.bounds.items())))
        sized = opened.at(job.sizes)
        positions = [n for n, one in enumerate(sized.given) if _fit(one.feed, job)]
        unplaced.difference_update(positions)
        checked = sized.chosen(positions, _MOST_CHECKED)
        if checked or not opened.given:
            feeds, labels = [one.read() for one in checked], [one.label for one in checked]
            notes = _feed_notes(opened, checked, len(positions))
            pairs.append((artifact, replace(job, feeds=feeds, feed_labels=labels, notes=notes)))
    if unplaced:
        misfit = opened.given[min(unplaced)]
        given = (f"{n!r} {show_shape(np.shape(misfit.feed[n]))}" for n in unsized.sizes.shapes)
        raise InputError(
            f"{artifacts[0][0].name} is not compiled for {', '.join(given)}, as {misfit.label} "
            "has. Give a feed of a compiled size."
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
