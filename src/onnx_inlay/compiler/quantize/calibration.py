"""Run the float graph on samples and on corners, and keep only sums of what it computes."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, islice
from typing import Any, Literal, NamedTuple

import numpy as np

from onnx_inlay.compiler.analysis.facts import Facts
from onnx_inlay.compiler.analysis.intervals import Interval
from onnx_inlay.compiler.analysis.masks import real_elements, with_other_padding
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.pieces import giving
from onnx_inlay.compiler.quantize import operands
from onnx_inlay.compiler.quantize.corners import Corners, possible_intervals
from onnx_inlay.compiler.quantize.inputs import sampled_inputs, unvarying
from onnx_inlay.compiler.quantize.masks import Mask, masks_of
from onnx_inlay.compiler.quantize.moments import Moments, moments_of
from onnx_inlay.compiler.quantize.origins import structural_values
from onnx_inlay.compiler.quantize.relevance import Relevance
from onnx_inlay.compiler.quantize.spreads import Spread
from onnx_inlay.compiler.quantize.swings import swings
from onnx_inlay.compiler.request import Job
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import FLOAT
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.sessions import Feed, open_on_cpu, run_feeds

_FEEDS_AT_ONCE = 16
"""For each child's call, so that progress shows and the time limit holds."""
_VALUES_AT_ONCE = 1 << 29
"""Bytes. A graph that computes more is run several times on each feed."""


@dataclass(slots=True)
class Calibration:
    spreads: dict[str, Spread] = field(default_factory=dict)
    moments: dict[int, Moments] = field(default_factory=dict)
    """Of what each product with a weight takes in, on the samples."""
    sampled: dict[str, Interval] = field(default_factory=dict)
    """The ends of each input in the samples."""
    masks: dict[str, Mask] = field(default_factory=dict)
    possible: dict[str, Interval] = field(default_factory=dict)
    """What no feed can take a value beyond."""
    swings: dict[str, float] = field(default_factory=dict)
    """How many times larger each sum or factor is at one length than at another."""


class _Run(NamedTuple):
    read: Callable[[], Feed]
    kind: Literal["sample", "length", "value"]
    inner: tuple[str, ...] = ()
    """The values inside the graph that the feed sets."""


def calibrate(
    facts: Facts, job: Job, nodes: Sequence[int], cpu: Cpu, progress: Callable[[int, int], None]
) -> Calibration:
    """Measure the values of these nodes. Each sample is read in a child, when its turn comes.

    Raises `ChildError` if a sample fails, and `InputError` if an input's range is unknown.
    """
    graph, samples = facts.graph, [each.read for each in job.samples]
    inputs = sampled_inputs(samples, cpu)
    sampled = {name: each.ends for name, each in inputs.items()}
    masks = masks_of(facts, sampled, samples[0]())
    corners, structural = Corners(facts, job, nodes, masks), structural_values(graph, masks)
    corners.refuse_unknown_ranges(unvarying(inputs))

    runs = [_Run(read, "sample") for read in samples]
    runs += (_Run(partial(dict, feed), "length") for feed in corners.of_lengths())
    for feed in corners.of_values(cpu):
        runs.append(
            _Run(partial(dict, feed), "value", tuple(n for n in feed if n in graph.producer))
        )
    relevance = Relevance(graph, structural, facts.whole | masks.keys())
    observe = partial(cpu.call, _observe, graph, nodes, relevance)
    found, done = Calibration(), 0
    for batch in _batches(runs):
        progress(done, len(runs))
        done += len(batch)
        try:
            found = observe(batch, found)
        except ChildError:
            if batch[0].kind == "sample":
                raise
            for run in batch:
                with contextlib.suppress(ChildError):  # the source fails on such a feed too
                    found = observe([run], found)
    progress(done, len(runs))
    possible, swinging = possible_intervals(facts), swings(graph, found.spreads, structural)
    return replace(found, sampled=sampled, masks=masks, possible=possible, swings=swinging)


def _batches(runs: Iterable[_Run]) -> Iterator[list[_Run]]:
    """The runs of one batch share a session."""
    for _, alike in groupby(runs, lambda run: (run.kind == "sample", run.inner)):
        pending = iter(list(alike))
        while batch := list(islice(pending, _FEEDS_AT_ONCE)):
            yield batch


def _observe(
    graph: Graph,
    nodes: Sequence[int],
    relevance: Relevance,
    runs: Sequence[_Run],
    found: Calibration,
) -> Calibration:
    touched = (name for node in nodes for name in (*graph.reads[node], *graph.writes[node]))
    floats = (n for n in touched if graph.values[n].element == FLOAT and not graph.is_constant(n))
    members = set(nodes)
    for names in graph.in_batches(dict.fromkeys(floats), _VALUES_AT_ONCE):
        session = open_on_cpu(_computing(graph, [*names, *relevance.deciders], runs[0].inner))
        for run in runs:
            other = with_other_padding(graph, feed := run.read())
            values, *again = run_feeds(session, [feed, other] if other else [feed])
            relevant = relevance.on(values)
            for name in names:
                array, marks = values[name], relevant.get(name)
                real = None if marks is None else np.broadcast_to(marks, array.shape)
                found.spreads.setdefault(name, Spread()).add_fills(_marked(array, real))
                if again and (same := real_elements(array, again[0][name])) is not None:
                    real = same if real is None else real & same
                readers = (node for node in graph.consumers.get(name, ()) if node in members)
                _record(graph, name, array, real, readers, run, found)
    return found


def _computing(graph: Graph, names: Iterable[str], inner: Collection[str]) -> Skeleton:
    """Give a model that computes these values, and takes the `inner` ones as inputs."""
    model = schema.parse(graph.skeleton().model)
    for name in inner:
        outputs = model.graph.node[graph.producer[name]].output
        outputs[:] = [f"{name}/replaced" if each == name else each for each in outputs]
        model.graph.input.append(graph.info(name))
    return giving(graph, model, names)


def _marked(array: Any, marks: Any) -> Any:
    return array.ravel() if marks is None else array[marks]


def _record(
    graph: Graph,
    name: str,
    array: Any,
    real: Any,
    readers: Iterable[int],
    run: _Run,
    found: Calibration,
) -> None:
    spread = found.spreads[name]
    if run.kind == "sample":
        spread.add_sample(_marked(array, real))
    else:
        spread.add_corner(_marked(array, real), is_of_a_length=run.kind == "length")
    for node in readers:
        is_data = operands.roles(graph, node).get(1) == "weight"
        if graph.nodes[node].op_type == "Softmax":
            scores = array if real is None else np.where(real, array, -np.inf)
            spread.add_rows(scores, operands.attribute(graph, node, "axis", -1))
        elif run.kind == "sample" and is_data and name == graph.nodes[node].input[0]:
            data = array if real is None else np.where(real, array, 0)
            if new := moments_of(graph, node, data):
                found.moments[node] = new.plus(found.moments.get(node))
