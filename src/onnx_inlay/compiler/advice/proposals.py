"""What each remedy changes in a compile, and the words that advise it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from onnx_inlay.compiler.compare.samples import Samples
from onnx_inlay.compiler.recipe import Remedy
from onnx_inlay.compiler.request import Job, Policy
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.feeds.bounds import excess, free_dims, with_followers
from onnx_inlay.feeds.constants import freeze_inputs
from onnx_inlay.feeds.given import Given
from onnx_inlay.feeds.interface import Sizes, fits, inputs_of
from onnx_inlay.formats.schema import ModelProto
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.shell import flag

_LEAST_BOUND = 8
_MOST_QUANTISED = 1 << 26
"""Bytes of weights. Rounding more takes longer than a report is worth."""
_WITH_THE_LARGEST = "with the largest size that you need as N"


class Case(NamedTuple):
    """The compile that is being advised, and the nodes that the advice is about."""

    job: Job
    policy: Policy
    best: Evaluation
    nodes: Collection[int]


class Proposal(NamedTuple):
    words: str
    subject: str
    """It names the idea where that fails, with no flag to tempt a reader."""
    job: Job | None = None
    policy: Policy | None = None
    """With neither a job nor a policy, no plan can try it, and the words stand alone."""
    tried_with: str = "so"
    with_attention: bool = False
    undoes_repairs: bool = False
    """The nodes were moved for a fault that the flag would make moot."""


def propose(remedy: Remedy, case: Case) -> Proposal | None:
    """Give None where the caller has done that already."""
    return _PROPOSERS[remedy.kind](case, *remedy.names)


def _keep_idle(case: Case) -> Proposal:
    words = "Pass --keep-idle to keep such partitions on the NPU."
    return Proposal(words, "Keeping them", policy=replace(case.policy, keep_idle=True))


def _more_partitions(case: Case) -> Proposal:
    policy = replace(case.policy, max_partitions=None)
    return Proposal("Raise --max-partitions, or drop it.", "Allowing more", policy=policy)


def _unpin(case: Case, pattern: str) -> Proposal:
    policy = replace(case.policy, pins=[pin for pin in case.policy.pins if pin != pattern])
    return Proposal("Drop that flag.", "Leaving them free", policy=policy)


def _rewrite(case: Case) -> Proposal:
    policy = replace(case.policy, rewrite=True)
    return Proposal("", "Rewriting", policy=policy, undoes_repairs=True)


def _ask_for_less(case: Case) -> Proposal:
    demands = case.best.evaluator.checks.demands
    given = {"--min-snr": demands.min_snr, "--min-metric": demands.min_metric}
    words = f"Lower {' or '.join(name for name, mark in given.items() if mark is not None)}."
    return Proposal(words, "Asking for less", None, case.policy, "with no demand", False, True)


def _attention(case: Case) -> Proposal:
    words = "Pass --attention npu. A long cache then takes the NPU's memory, and may be slower."
    return Proposal(words, "Attention on the NPU", job=case.job, with_attention=True)


def _save_failures(case: Case) -> Proposal:
    if folder := case.best.evaluator.checks.save_failures:
        return Proposal(f"Report the model in {folder} to the plugin's makers.", "")
    words = "Pass --save-failures DIR, and report the model that it writes to the plugin's makers."
    return Proposal(words, "")


def _quantise(case: Case) -> Proposal | None:
    if case.policy.quantize:
        return None
    words, graph = (
        "Pass --quantize auto, with a folder of real inputs as --inputs.",
        case.best.graph,
    )
    weights = sum(graph.values[name].size for name in graph.initializers)
    if weights > _MOST_QUANTISED or not (feed := _a_feed(case)):
        return Proposal(f"{words} That was not tried, as it takes a calibration.", "")
    job = replace(case.job, samples=[Given("a feed", feed, [], partial(dict, feed))])
    # One feed shows no range, and any will do to see what the chip takes.
    alike = {name: array for name, array in feed.items() if len(np.unique(array)) == 1}
    ranges = {
        name: (min(a.min(), 0), max(a.max(), 1)) for name, a in alike.items() if _is_numeric(a)
    }
    job = replace(job, ranges={**ranges, **job.ranges})
    return Proposal(words, "Quantising", job, replace(case.policy, quantize="w8a16"), "as w8a16")


def _quantise_again(case: Case, precision: str, otherwise: str) -> Proposal | None:
    """This is about the float model, which is not at hand."""
    words = f"Compile the float model with --quantize {precision}, or {otherwise}."
    return None if case.policy.quantize else Proposal(words, "")


def _constants(case: Case, *names: str) -> Proposal:
    flags = flag("--const", *(f"{name}=VALUE" for name in names))
    words, job = f"Pass {flags} with the value that you use.", case.job
    if not (feed := _a_feed(case)):
        return Proposal(f"{words} That was not tried, as the source ran on no feed.", "")
    constants = {name: feed[name] for name in names}
    freeze_inputs(model := ModelProto.FromString(job.model.SerializeToString()), constants)
    shapes = {name: shape for name, shape in job.sizes.shapes.items() if name not in constants}
    job = replace(
        job,
        model=model,
        skeleton=job.skeleton._replace(model=model.SerializeToString()),
        constants=job.constants | constants,
        sizes=job.sizes._replace(shapes=shapes),
        ranges={name: ends for name, ends in job.ranges.items() if name not in constants},
    )
    values = " and ".join(str(array.tolist()) for array in constants.values())
    return Proposal(words, "A constant in that place", job, tried_with=f"with {values}")


def _ranges(case: Case) -> Proposal | None:
    graph, domains = case.best.graph, case.best.facts.domains
    read = {name for n in graph.reach(case.nodes, graph.predecessors) for name in graph.reads[n]}
    ranges = {
        name: (domain.sampled.low, domain.sampled.high)
        for name, domain in domains.items()
        if name in read and domain.kind != "mask" and np.isfinite(domain.sampled.peak)
        if name not in case.job.ranges and graph.values[name].dtype.kind in "fiu"
    }
    if not ranges:
        return None
    flags = flag("--range", *(f"{name}=LOW:HIGH" for name in ranges))
    words = f"If your inputs never come to that, pass {flags} with the values that they take."
    job = replace(case.job, ranges={**case.job.ranges, **ranges})
    subject = "Keeping to the samples' ranges"
    return Proposal(words, subject, job, None, "with the samples' ranges", undoes_repairs=True)


def _bound_a_node(case: Case, label: str) -> Proposal | None:
    job, best = case.job, case.best
    if label in dict(job.sizes.bounds) or all(n.name != label for n in job.model.graph.node):
        return None
    own = (n for n in best.graph.live if label in best.prepared.user_nodes([n]))
    results = (best.graph.values[name] for node in own for name in best.graph.writes[node])
    pairs = (pair for v in results for pair in zip(v.shape or (), v.observed or (), strict=False))
    seen = max((size for declared, size in pairs if declared != size), default=0)
    bound = max(2 * seen, _LEAST_BOUND)
    words = f"Pass {flag('--up-to', f'{label}=N')}, {_WITH_THE_LARGEST}."
    job = replace(job, sizes=job.sizes._replace(bounds=(*job.sizes.bounds, (label, bound))))
    return Proposal(words, "A bound on that size", job, tried_with=f"with {bound:,} as N")


def _bound_an_input(case: Case, name: str) -> Proposal | None:
    value, bounded = case.best.graph.values[name], case.job.sizes.bounded_dims
    pairs = zip(value.shape or (), value.dims, strict=True)
    seen = {dim: size for dim, size in pairs if isinstance(dim, str) and dim not in bounded}
    return _bound_dims(case.job, seen, "in place of its `dynamic`") if seen else None


def _bound_a_cache(case: Case, dim: str, grown: str) -> Proposal:
    """A dimension that is as long as the grown cache, such as a mask's, is bounded with it."""
    named, length = case.job.sizes.named, int(grown)
    seen = {dim: named.get(dim, length - 1)} | {d: n for d, n in named.items() if n == length}
    return _bound_dims(case.job, seen, "in place of any other size")


def _bound_dims(job: Job, seen: Mapping[str, int], how: str) -> Proposal:
    inputs = inputs_of(job.model.graph)
    most = {dim: max(size, 2) for dim, size in seen.items()}
    bounds = dict(job.sizes.bounds) | with_followers(most, free_dims(inputs), job.feeds)
    shapes = dict(job.sizes.shapes)
    for value in (value for value in inputs if value.shape and shapes.get(value.name)):
        pairs = zip(value.shape or (), shapes[value.name] or (), strict=True)
        shapes[value.name] = tuple(dim if dim in bounds else size for dim, size in pairs)
    named = {dim: size for dim, size in job.sizes.named.items() if dim not in bounds}
    sizes = job.sizes._replace(shapes=shapes, named=named, bounds=tuple(bounds.items()))
    words = f"Pass {flag('--up-to', *(f'{dim}=N' for dim in seen))} {how}, {_WITH_THE_LARGEST}."
    tried_with = f"with {' and '.join(f'{size:,}' for size in most.values())} as N"
    return Proposal(words, "A bound on that size", _at(job, sizes), tried_with=tried_with)


def _fix_an_input(case: Case, name: str) -> Proposal:
    value, sizes = case.best.graph.values[name], case.job.sizes
    shape = sizes.shapes.get(name) or value.shape or ()
    seen = {dim: n for dim, n in zip(shape, value.dims, strict=False) if isinstance(dim, str)}
    flags = flag("--dim", *(f"{dim}=N" for dim in seen))
    if None in shape or not seen:
        sized = (str(size) if isinstance(size, int) else "N" for size in shape)
        flags = flag("--shape", f"{name}={'x'.join(sized)}")
    fixed = _fixed(sizes._replace(shapes=sizes.shapes | {name: tuple(value.dims)}), seen)
    words = f"You can fix it with {flags} in place of its `dynamic`, with a size as each N."
    return Proposal(words, "A fixed size", _at(case.job, fixed), tried_with=f"at {value.dims}")


def _fix_the_bounded(case: Case) -> Proposal | None:
    job = case.job
    if not (bounds := job.sizes.bounded_dims):
        return None
    seen = job.sizes.lengths_in(job.feeds[0]) if job.feeds else bounds
    flags = flag("--dim", *(f"{dim}=N" for dim in seen))
    words = f"List the sizes that you need with {flags} in place of the bound, such as 16,64 as N."
    return Proposal(words, "A fixed size", _at(job, _fixed(job.sizes, seen)))


def _fixed(sizes: Sizes, seen: Mapping[str, int]) -> Sizes:
    bounds = tuple(bound for bound in sizes.bounds if bound[0] not in seen)
    return sizes.at(seen)._replace(named={**sizes.named, **seen}, bounds=bounds)


def _at(job: Job, sizes: Sizes) -> Job:
    """Give the job at other sizes, with the feeds that fit those."""
    dims = free_dims(inputs_of(job.model.graph))

    def is_fit(feed: Feed) -> bool:
        is_shaped = all(fits(np.shape(feed[name]), shape) for name, shape in sizes.shapes.items())
        return is_shaped and not excess(feed, dict(sizes.bounds), dims)

    kept = [pair for pair in zip(job.feeds, job.feed_labels, strict=False) if is_fit(pair[0])]
    feeds, labels = [feed for feed, _ in kept], [label for _, label in kept]
    samples = [each for each in job.samples if is_fit(each.feed)]
    return replace(job, sizes=sizes, feeds=feeds, feed_labels=labels, samples=samples)


def _a_feed(case: Case) -> Feed | None:
    samples = case.best.evaluator.baseline.samples
    return samples.feeds[0] if isinstance(samples, Samples) else None


def _is_numeric(array: np.ndarray) -> bool:
    return array.dtype.kind in "fiu"


_PROPOSERS: Mapping[str, Callable[..., Proposal | None]] = {
    "ask for less": _ask_for_less,
    "attention": _attention,
    "bound a cache": _bound_a_cache,
    "bound a node": _bound_a_node,
    "bound an input": _bound_an_input,
    "constants": _constants,
    "fix an input": _fix_an_input,
    "fix the bounded": _fix_the_bounded,
    "keep idle": _keep_idle,
    "more partitions": _more_partitions,
    "quantise": _quantise,
    "quantise again": _quantise_again,
    "ranges": _ranges,
    "rewrite": _rewrite,
    "save failures": _save_failures,
    "unpin": _unpin,
}
