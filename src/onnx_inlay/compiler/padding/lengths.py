"""Feeds of the lengths at which a padded model is studied and verified."""

import contextlib
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from onnx_inlay.artifact.bounds import exceeded_in
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.randomness import seeded
from onnx_inlay.compiler.request import Job
from onnx_inlay.errors import InputError
from onnx_inlay.feeds.seeded import candidate_feeds
from onnx_inlay.feeds.variants import resized
from onnx_inlay.formats.schema import all_graphs
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed

_Lengths = Mapping[str, int]
_MOST_GIVEN = 3
"""Of the caller's feeds. Each takes the emulator as long as one at the bound."""


def at_several_lengths(job: Job, cpu: Cpu) -> Job:
    """Its feeds gain the shortest that the source takes, one at the bounds and one between."""
    bounds, sample = job.sizes.bounded_dims, _sample(job, cpu)
    longest = resized(sample, job.sizes.at(bounds))
    try:
        cpu.run(job.skeleton, [longest])
    except ChildError as error:
        hint = ""
        if job.feeds and job.sizes.named:
            flags = " ".join(f"--up-to {shlex.quote(f'{name}=N')}" for name in job.sizes.named)
            hint = f" If another dimension grows with it, bound that too, among: {flags}."
        raise InputError(
            f"{job.source.name} fails on the CPU at {_shown(bounds)}: {plain_message(error)}. "
            f"Give a bound that it accepts.{hint}"
        ) from None

    def taken(choices: Iterable[_Lengths]) -> Iterator[tuple[str, Feed]]:
        for lengths in choices:
            feed = resized(sample, job.sizes.at(lengths))
            with contextlib.suppress(ChildError):
                (outputs,) = cpu.run(job.skeleton, [feed])
                if lengths != bounds and (min(lengths.values()) or _is_telling(outputs)):
                    yield _shown(lengths), feed

    least = min(bounds.values(), default=0)
    short = (*[0] * _has_a_cache(job), 3, *(2**power for power in range(least.bit_length())))
    chosen = next(taken(_choices(bounds, sorted(short))), None)
    between = next(taken(_choices(bounds, (least // 2 + 1, least // 2, least * 3 // 4))), None)
    if bounds and not chosen:
        raise InputError(
            f"{job.source.name} runs at no size below {_shown(bounds)}. Give that size with --dim."
        )
    made = dict(filter(None, [chosen, between, (_shown(bounds), longest) if bounds else None]))
    neighbours = ({name: bound - less for name, bound in bounds.items()} for less in (1, 2))
    apart = (bounds | {name: bounds[name] // 2} for name in bounds if len(bounds) > 1)
    more = [
        feed
        for _, feed in taken(
            each for each in (*neighbours, *apart) if min(each.values(), default=0) > 0
        )
    ]
    feeds = [*job.feeds[:_MOST_GIVEN], *made.values()] or [sample]
    labels = [*job.feed_labels[:_MOST_GIVEN], *made] or ["seeded inputs"]
    size_feeds = [longest, sample, *made.values(), *more]
    skeleton = job.skeleton._replace(model=seeded(job.model).SerializeToString())
    return replace(
        job,
        skeleton=skeleton,
        feeds=feeds,
        feed_labels=labels,
        size_feeds=size_feeds,
        is_seeded=True,
    )


def within_bounds(job: Job, padded: Graph, cpu: Cpu) -> Job:
    """Without the feeds for which the data decide on too large a size."""
    if len(job.sizes.bounds) == len(job.sizes.bounded_dims):
        return job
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


def _choices(bounds: _Lengths, sizes: Iterable[int]) -> Iterator[_Lengths]:
    """Dimensions may be independent, or a constant apart as a cache and its mask are."""
    least = min(bounds.values(), default=0)
    for size in (size for size in sizes if bounds and size < least):
        yield dict.fromkeys(bounds, size)
        yield {name: bound - least + size for name, bound in bounds.items()}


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


def _has_a_cache(job: Job) -> bool:
    """Which starts empty. Any other length starts at one."""
    nodes = (node for graph in all_graphs(job.model.graph) for node in graph.node)
    joined = {name for node in nodes if node.op_type == "Concat" for name in node.input}
    return not joined.isdisjoint(job.sizes.bounded_inputs)


def _is_telling(outputs: Feed) -> bool:
    arrays = [value for value in outputs.values() if isinstance(value, np.ndarray)]
    is_finite = all(np.isfinite(array).all() for array in arrays if array.dtype.kind == "f")
    return is_finite and any(array.size for array in arrays or [np.ones(1)])


def _shown(lengths: _Lengths) -> str:
    return ", ".join(f"{name}={size}" for name, size in lengths.items())
