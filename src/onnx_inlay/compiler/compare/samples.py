"""Choose the feeds to verify with: the caller's, or made-up ones that the source takes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.compare.metrics import Score
from onnx_inlay.compiler.compare.oracle import Oracle
from onnx_inlay.compiler.request import Job
from onnx_inlay.errors import InputError
from onnx_inlay.feeds.ranges import brought_within
from onnx_inlay.feeds.seeded import SEEDED, UnseedableError, candidate_feeds
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import lacks_kernel, plain_message
from onnx_inlay.ort.sessions import Feed

_MOST_NAMED = 7


class UnverifiableError(Exception):
    """Why there is no reference."""


class Samples(NamedTuple):
    labels: Sequence[str]
    feeds: Sequence[Feed]

    @property
    def label(self) -> str:
        if len(self.labels) > _MOST_NAMED:
            return f"{self.labels[0]} and {len(self.labels) - 1} more feeds"
        return ", ".join(dict.fromkeys(self.labels))

    def hardest(self, count: int, scores: Sequence[Score]) -> "Samples":
        """Keep so many: the worst by these scores, and the shortest and the longest."""
        positions = range(len(self.feeds))
        worst, *others = sorted(positions, key=lambda n: min(scores[n].snr_db, scores[n].slice))
        sizes = [sum(map(np.size, feed.values())) for feed in self.feeds]
        ends = [sizes.index(min(sizes)), sizes.index(max(sizes))] if len(set(sizes)) > 1 else []
        chosen = sorted([*dict.fromkeys([worst, *ends, *others])][:count])
        return Samples([self.labels[n] for n in chosen], [self.feeds[n] for n in chosen])


def choose_samples(job: Job, oracle: Oracle) -> Samples:
    """Raises `InputError` if the source rejects the caller's feeds."""
    samples = _given(job, oracle) if job.feeds else _borrowed(job, oracle) or _seeded(job, oracle)
    outputs = oracle.answers(samples.feeds)
    found = _nans(outputs)
    if len(found) == sum(map(len, outputs)) and all(n.size and n.all() for n in found):
        way_out = "Give feeds that it has an answer for" if job.feeds else "Pass --inputs"
        raise UnverifiableError(f"the source gives only NaN with {samples.label}. {way_out}")
    return samples


def _given(job: Job, oracle: Oracle) -> Samples:
    feeds = [brought_within(job.ranges, feed) for feed in job.feeds]
    labels = job.feed_labels if len(job.feed_labels) == len(feeds) else job.feed_labels * len(feeds)
    samples = Samples(labels, feeds)
    try:
        oracle.answers(feeds)
    except ChildError as error:
        if lacks_kernel(error):
            raise UnverifiableError(
                f"the CPU cannot run the source: {plain_message(error)}"
            ) from None
        raise InputError(
            f"{job.source.name} fails on the CPU with {samples.label}: {plain_message(error)}. "
            "Give inputs that it accepts."
        ) from None
    blank = _blank_inputs(feeds)
    for seeded in _telling_feeds(job) if blank else ():
        alike = {n: v for n, v in seeded.items() if np.shape(v) == np.shape(feeds[0][n])}
        mixed = feeds[0] | {name: alike[name] for name in blank if name in alike}
        more = [*feeds, mixed if alike.keys() == seeded.keys() else seeded]
        with contextlib.suppress(ChildError):
            oracle.answers(more)
            label = f"seeded values for {', '.join(blank)}, which showed nothing"
            return Samples([*labels, label], more)
    return samples


def _borrowed(job: Job, oracle: Oracle) -> Samples | None:
    """Real values show faults that noise does not, so they go first if the model takes them."""
    samples = Samples([label for label, _ in job.borrowed], [feed for _, feed in job.borrowed])
    with contextlib.suppress(ChildError):
        return samples if samples.feeds and oracle.answers(samples.feeds) else None
    return None


def _seeded(job: Job, oracle: Oracle) -> Samples:
    usable, failures = list[Samples](), []
    for label, feed in _candidates(job):
        if usable and not label.startswith(SEEDED):  # constant inputs hide most faults
            break
        try:
            outputs = oracle.answers([feed])
        except ChildError as error:
            failures.append(plain_message(error))
            if lacks_kernel(error):
                break
            continue
        usable.append(Samples([label], [feed]))
        if not any(nans.any() for nans in _nans(outputs)):
            return usable[-1]
    if usable:
        return usable[0]
    raise UnverifiableError(f"the CPU cannot run the source on seeded inputs: {failures[0]}")


def _telling_feeds(job: Job) -> Iterator[Feed]:
    with contextlib.suppress(UnseedableError):
        yield from (feed for label, feed in _candidates(job) if label.startswith(SEEDED))


def _candidates(job: Job) -> Iterator[tuple[str, Feed]]:
    longest = job.sizes.at(job.sizes.bounded_dims).shapes
    for label, feed in candidate_feeds(job.model, longest):
        yield label, brought_within(job.ranges, feed)


def _blank_inputs(feeds: Sequence[Feed]) -> list[str]:
    """Inputs that are empty or one value throughout, in every feed.

    Integers are often that way for good reason, so they count only if nothing else varies.
    """
    names = [n for n, value in feeds[0].items() if isinstance(value, np.ndarray)]
    sizeable = [n for n in names if feeds[0][n].size != 1 and feeds[0][n].dtype.kind in "fiu"]
    blank = [n for n in sizeable if all(len(np.unique(feed.get(n, ()))) < 2 for feed in feeds)]
    return blank if blank == sizeable else [n for n in blank if feeds[0][n].dtype.kind == "f"]


def _nans(outputs: Sequence[Feed]) -> list[Any]:
    arrays = (value for feed in outputs for value in feed.values() if isinstance(value, np.ndarray))
    return [np.isnan(array) for array in arrays if array.dtype.kind == "f"]
