"""Feeds of the lengths at which a padded model is studied and verified."""

import contextlib
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnx_inlay.artifact.bounds import exceeded_in
from onnx_inlay.compiler.analysis.size_expressions import Point
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.randomness import seeded
from onnx_inlay.compiler.padding.points import Points
from onnx_inlay.compiler.padding.sweep import affordable_runs, first_difference
from onnx_inlay.compiler.request import Job
from onnx_inlay.errors import InputError
from onnx_inlay.feeds.interface import Sizes
from onnx_inlay.feeds.seeded import candidate_feeds
from onnx_inlay.feeds.variants import resized
from onnx_inlay.formats.schema import all_graphs
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed, open_on_cpu, run_feeds
from onnx_inlay.shell import flag

_MOST_GIVEN = 3
"""Of the caller's feeds. Each takes the emulator as long as one at the bound."""
_SHAPES_DISAGREE = re.compile("broadcast|mismatch|same|match", re.IGNORECASE)
"""In ONNX Runtime's words for it. A table that is too short fails in others."""


class _Lengths(NamedTuple):
    shortest: Point | None
    between: Point | None
    longest: Point
    others: list[Point]
    """For sampling. A dimension is zero in one of them only if the source ran so."""


def at_several_lengths(job: Job, cpu: Cpu) -> Job:
    """Add feeds of the shortest size that the source takes, of one between, and of the longest."""
    sample, made = _sample(job, cpu), {}
    longest, others = sample, []
    if job.sizes.bounded_dims:
        found = _lengths(job, sample, cpu)
        longest = resized(sample, job.sizes.at(found.longest))
        for point in (found.shortest, found.between):
            if point and point != found.longest:
                made[_shown(point)] = resized(sample, job.sizes.at(point))
        made[_shown(found.longest)] = longest
        others = [resized(sample, job.sizes.at(point)) for point in found.others]
    return replace(
        job,
        skeleton=job.skeleton._replace(model=seeded(job.model).SerializeToString()),
        feeds=[*job.feeds[:_MOST_GIVEN], *made.values()] or [sample],
        feed_labels=[*job.feed_labels[:_MOST_GIVEN], *made] or ["seeded inputs"],
        size_feeds=[longest, sample, *list(made.values())[:-1], *job.feeds[:_MOST_GIVEN], *others],
        is_seeded=True,
    )


def within_bounds(job: Job, padded: Graph, cpu: Cpu) -> Job:
    """Settle the feeds for a padded graph.

    They lose those for which the data decide on too large a size, and gain one at any size where
    the padded graph differs from the source on the CPU.
    """
    if len(job.sizes.bounds) > len(job.sizes.bounded_dims):
        job = _without_excesses(job, padded, cpu)
    runs = affordable_runs(padded)
    if not job.sizes.bounded_dims or runs <= len(job.feeds):
        return job
    sample, repeatable = job.size_feeds[1], seeded(padded.model).SerializeToString()
    models = job.skeleton, Skeleton(repeatable, padded.folder)
    point = None
    with contextlib.suppress(ChildError):  # verification says why a model cannot run at all
        point = cpu.call(_sweep, *models, sample, job.sizes, runs)
    if point is None or _shown(point) in job.feed_labels:
        return job
    feeds, labels = list(job.feeds), list(job.feed_labels)
    feeds.insert(max(len(feeds) - 1, 1), resized(sample, job.sizes.at(point)))
    labels.insert(max(len(labels) - 1, 1), _shown(point))
    return replace(job, feeds=feeds, feed_labels=labels)


def _lengths(job: Job, sample: Feed, cpu: Cpu) -> _Lengths:
    bounds, arguments = job.sizes.bounded_dims, (job.skeleton, job.sizes, sample)
    try:
        try:
            found = cpu.call(_try_lengths, *arguments, _cache_dims(job), True)
        except ChildError as error:
            if error.kind != "crash":  # which an empty tensor can cause
                raise
            found = cpu.call(_try_lengths, *arguments, (), False)
    except ChildError as error:
        hint = ""
        if job.feeds and job.sizes.named and _SHAPES_DISAGREE.search(str(error)):
            flags = flag("--up-to", *(f"{name}=N" for name in job.sizes.named))
            hint = f" If another dimension grows with it, bound that too, among: {flags}."
        raise InputError(
            f"{job.source.name} fails on the CPU at {_shown(bounds)}: {plain_message(error)}. "
            f"Give a bound that it accepts.{hint}"
        ) from None
    if found.shortest in (None, found.longest) and max(bounds.values()) > 1:
        raise InputError(
            f"{job.source.name} runs at no size below {_shown(found.longest)}. "
            "Give that size with --dim."
        )
    return found


def _try_lengths(
    source: Skeleton, sizes: Sizes, sample: Feed, caches: Collection[str], tries_empty: bool
) -> _Lengths:
    """Run the source at the sizes that the analysis proposes. This is done in a child."""
    session, own = open_on_cpu(source), sizes.lengths_in(sample)
    points = Points(source, sizes, own)

    def run(point: Point) -> Feed:
        return run_feeds(session, [resized(sample, sizes.at(point))])[0]

    def first(candidates: Iterable[Point], *, telling: bool = False) -> Point | None:
        for point in candidates:
            with contextlib.suppress(Exception):
                if _is_telling(run(point)) or not telling:
                    return point
        return None

    if (longest := first(points.longest())) is None:
        run(longest := sizes.bounded_dims)  # for its error
    short = [*points.shortest(caches), own]
    shortest = first(short, telling=True) or first(short)
    empties = [first(points.empty(name)) for name in own if tries_empty]
    others = [*points.scattered(), *filter(None, empties)]
    return _Lengths(shortest, first(points.between()), longest, others)


def _sweep(
    source: Skeleton, padded: Skeleton, sample: Feed, sizes: Sizes, runs: int
) -> Point | None:
    points = Points(source, sizes, sizes.lengths_in(sample)).spread(runs)
    return first_difference(source, padded, sample, sizes, points)


def _without_excesses(job: Job, padded: Graph, cpu: Cpu) -> Job:
    excesses = []

    def fits(feed: Feed) -> bool:
        try:
            cpu.run(padded.skeleton(), [feed])
        except ChildError as error:
            excesses.append(exceeded_in(error))
            return excesses[-1] is None
        return True

    kept = [n for n, feed in enumerate(job.feeds) if fits(feed)]
    if not kept:
        raise InputError(f"{excesses[0]} with every feed. Raise --up-to, or give a shorter feed.")
    feeds, labels = [job.feeds[n] for n in kept], [job.feed_labels[n] for n in kept]
    samples = [each for each in job.samples if fits(each.read())]
    return replace(job, feeds=feeds, feed_labels=labels, samples=samples)


def _sample(job: Job, cpu: Cpu) -> Feed:
    """An empty one cannot be made longer."""
    for feed in (*job.feeds, *(feed for _, feed in job.borrowed)):
        if all(np.size(feed[name]) for name in job.sizes.bounded_inputs):
            return feed
    shapes = job.sizes.at(job.sizes.bounded_dims).shapes
    made_up = [feed for _, feed in candidate_feeds(job.model, shapes)]
    for feed in made_up:
        with contextlib.suppress(ChildError):
            cpu.run(job.skeleton, [feed])
            return feed
    return made_up[0]


def _cache_dims(job: Job) -> set[str]:
    """Return the dimensions along which an input is extended. They start empty in real use."""
    found = set()
    for node in (node for graph in all_graphs(job.model.graph) for node in graph.node):
        for name in node.input if node.op_type == "Concat" else ():
            shape = job.sizes.shapes.get(name) or ()
            axis = next((each.i for each in node.attribute if each.name == "axis"), 0)
            if -len(shape) <= axis < len(shape):
                found.add(str(shape[axis]))
    return found


def _is_telling(outputs: Feed) -> bool:
    arrays = [value for value in outputs.values() if isinstance(value, np.ndarray)]
    is_finite = all(np.isfinite(array).all() for array in arrays if array.dtype.kind == "f")
    return is_finite and any(array.size for array in arrays or [np.ones(1)])


def _shown(lengths: Point) -> str:
    return ", ".join(f"{name}={size}" for name, size in lengths.items())
