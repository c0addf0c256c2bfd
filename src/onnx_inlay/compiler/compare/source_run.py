"""The feeds to verify with, and the source's own outputs for them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir.graph import is_random
from onnx_inlay.compiler.request import Job
from onnx_inlay.errors import InputError
from onnx_inlay.feeds.seeded import SEEDED, UnseedableError, candidate_feeds
from onnx_inlay.formats.schema import Shape, all_graphs
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import lacks_kernel, plain_message
from onnx_inlay.ort.sessions import Feed

_Run = tuple[str, list[Feed], list[Feed]]
"""A description, feeds, and their outputs."""


class UnverifiableError(Exception):
    """Why there is no reference."""


class SourceRun:
    """The source runs on the CPU just as it is written."""

    def __init__(self, job: Job, cpu: Cpu) -> None:
        self._job, self._cpu = job, cpu
        nodes = [node for graph in all_graphs(job.model.graph) for node in graph.node]
        nodes += (node for function in job.model.functions for node in function.node)
        # Only the packed kernel heeds this attribute.
        self.rounds_inputs = any(
            attribute.name == "accuracy_level" and attribute.i > 1
            for node in nodes
            for attribute in node.attribute
        )
        self.label, self.feeds, self.outputs = self._given() if job.feeds else self._made_up()
        found = _nans(self.outputs)
        if len(found) == sum(map(len, self.outputs)) and all(n.size and n.all() for n in found):
            raise UnverifiableError(f"the source gives only NaN with {self.label}. Pass --inputs")
        is_repeatable = job.is_seeded or not any(map(is_random, nodes))
        self.random = set() if is_repeatable else self._differ_between_runs()
        """Outputs that two runs do not agree on."""

    @cached_property
    def other_outputs(self) -> tuple[str, list[Feed]]:
        """Another fair way to run the source, and what it gives."""
        how = "without its accuracy_level" if self.rounds_inputs else "as ONNX Runtime optimises it"
        with contextlib.suppress(ChildError):
            optimise = not self.rounds_inputs
            return how, self._cpu.run(self._job.skeleton, self.feeds, optimise=optimise)
        return how, self.outputs

    def _run(self, feeds: Sequence[Feed]) -> list[Feed]:
        return self._cpu.run(self._job.skeleton, feeds, prepack=self.rounds_inputs)

    def _given(self) -> _Run:
        job, labels = self._job, self._job.feed_labels
        label = f"{labels[0]} and {len(labels) - 1} more feeds" if labels[7:] else ", ".join(labels)
        try:
            outputs = self._run(job.feeds)
        except ChildError as error:
            if lacks_kernel(error):
                raise UnverifiableError(
                    f"the CPU cannot run the source: {plain_message(error)}"
                ) from None
            raise InputError(
                f"{job.source.name} fails on the CPU with {label}: {plain_message(error)}. "
                "Give inputs that it accepts."
            ) from None
        blank = _blank_inputs(job.feeds)
        for _, seeded in self._telling_feeds() if blank else ():
            alike = {n: v for n, v in seeded.items() if np.shape(v) == np.shape(job.feeds[0][n])}
            mixed = job.feeds[0] | {name: alike[name] for name in blank if name in alike}
            feed = mixed if alike.keys() == seeded.keys() else seeded
            with contextlib.suppress(ChildError):
                more = self._run([feed])
                label += f" and seeded values for {', '.join(blank)}, which showed nothing"
                return label, [*job.feeds, feed], outputs + more
        return label, job.feeds, outputs

    def _telling_feeds(self) -> Iterator[tuple[str, Feed]]:
        candidates = candidate_feeds(self._job.model, _longest(self._job))
        with contextlib.suppress(UnseedableError):
            yield from ((label, feed) for label, feed in candidates if label.startswith(SEEDED))

    def _made_up(self) -> _Run:
        """Real values show faults that noise does not, so they go first if the model takes them."""
        if self._job.borrowed:
            labels, feeds = map(list, zip(*self._job.borrowed, strict=True))
            with contextlib.suppress(ChildError):
                return ", ".join(labels), feeds, self._run(feeds)
        return self._seeded()

    def _seeded(self) -> _Run:
        job, failures = self._job, []
        usable: list[_Run] = []
        for label, feed in candidate_feeds(job.model, _longest(job)):
            if usable and not label.startswith(SEEDED):  # constant inputs hide most faults
                break
            try:
                outputs = self._run([feed])
            except ChildError as error:
                failures.append(plain_message(error))
                if error.kind == "timeout" or lacks_kernel(error):
                    break
                continue
            usable.append((label, [feed], outputs))
            if not any(nans.any() for nans in _nans(outputs)):
                return usable[-1]
        if usable:
            return usable[0]
        raise UnverifiableError(f"the CPU cannot run the source on seeded inputs: {failures[0]}")

    def _differ_between_runs(self) -> set[str]:
        # In one session, because a new one would start from the same seed.
        again = self._run(self.feeds * 2)[len(self.feeds) :]
        pairs = list(zip(self.outputs, again, strict=True))
        return {
            name for first, second in pairs for name in first if _differ(first[name], second[name])
        }


def _longest(job: Job) -> Mapping[str, Shape | None]:
    return job.sizes.at(job.sizes.bounded_dims).shapes


def _differ(first: Any, second: Any) -> bool:
    try:
        np.testing.assert_equal(first, second)
    except AssertionError:
        return True
    return False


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
