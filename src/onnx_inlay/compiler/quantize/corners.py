"""Make the feeds that a model's structure allows, and that its samples may lack.

A *corner* is a sample with one thing changed: its length, its masks, its ids, its places, or the
inputs whose range the caller gave. It may also set integers inside the graph.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis.domains import THOUSANDS, index_extents
from onnx_inlay.compiler.analysis.facts import Facts
from onnx_inlay.compiler.analysis.intervals import Interval, intervals
from onnx_inlay.compiler.analysis.sensitivity import Use
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.quantize import origins, tables
from onnx_inlay.compiler.quantize.masks import (
    Mask,
    compared_counts,
    unmasked,
    with_other_masks,
)
from onnx_inlay.compiler.request import Job
from onnx_inlay.errors import InputError
from onnx_inlay.feeds.given import evenly_spread
from onnx_inlay.feeds.ranges import clipped
from onnx_inlay.feeds.variants import resized
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.shell import flag

_MACS_FOR_A_KIND = 1 << 32
"""The work that the corners of one kind may take, unless it needs more: a fraction of a second."""
_MACS_FOR_A_NODE, _MACS_FOR_AN_ELEMENT = 1 << 19, 1 << 8
"""What it costs to measure a node's result, in multiply-adds of the same time."""
_FEWEST_RUNS, _MOST_RUNS = 2, 64
_RUNS_FOR_A_BASE = 4
"""Each sample that corners are made from gives about so many of a kind."""
_SHARE_OF_MIXED_ENDS = 3 / 4

_Pattern = Callable[[Any, np.random.Generator], Any]


def possible_intervals(facts: Facts) -> dict[str, Interval]:
    """Give each value's bounds by structure and the caller's ranges, with no help from samples."""
    given = {name: domain.given for name, domain in facts.domains.items() if domain.given}
    return intervals(facts.graph, {}, inputs=given)


class Corners:
    """`nodes` are to be quantised. A small model gets more corners, as its runs show less."""

    def __init__(
        self, facts: Facts, job: Job, nodes: Sequence[int], masks: Mapping[str, Mask]
    ) -> None:
        graph = self._graph = facts.graph
        self._facts, self._job, self._masks = facts, job, masks
        self._quantised = {name for n in nodes for name in (*graph.reads[n], *graph.writes[n])}
        elements = sum(graph.values[v].elements for v in self._quantised & graph.producer.keys())
        cost = total_macs(graph, graph.live) + _MACS_FOR_A_NODE * len(graph.live)
        cost += _MACS_FOR_AN_ELEMENT * elements
        self._runs = min(max(_MACS_FOR_A_KIND // cost, _FEWEST_RUNS), _MOST_RUNS)
        chosen = evenly_spread(job.samples, max(self._runs // _RUNS_FOR_A_BASE, 1))
        self._bases = [sample.read() for sample in chosen]
        if job.sizes.bounded_dims:
            self._bases = [self._sized_like(each, job.size_feeds[0]) for each in self._bases]
        self._random = np.random.default_rng(0)

    def refuse_unknown_ranges(self, unvarying: Mapping[str, str]) -> None:
        """Stop at an input that does not vary in the samples, and that nothing else bounds."""
        known = self._masks.keys() | compared_counts(self._facts).keys()
        for name, domain in self._facts.domains.items():
            value = self._graph.values[name]
            is_always_empty = value.fixed and not value.elements
            is_bounded = domain.given or domain.kind == "index" or name in known or is_always_empty
            if name in unvarying and not is_bounded and self._sets_a_scale(name):
                raise InputError(
                    f"input {name!r} is {unvarying[name]} in every feed to calibrate on, so its "
                    "range is unknown. Give feeds in which it varies, or say what it takes with "
                    f"{flag('--range', f'{name}=LOW:HIGH')}. "
                    "If it never changes, fix it with --const."
                )

    def of_lengths(self) -> Iterator[Feed]:
        """Give feeds with more and fewer real positions."""
        job = self._job
        models = (*job.size_feeds, *job.feeds) if job.sizes.bounded_dims else ()
        by_shapes = {tuple(np.shape(feed[n]) for n in sorted(feed)): feed for feed in models}
        shortest_first = sorted(by_shapes.values(), key=lambda f: sum(map(np.size, f.values())))
        # A short feed has few elements, so every base gives the shortest that has any.
        filled = [feed for feed in shortest_first if all(map(np.size, feed.values()))]
        for number, base in enumerate(self._bases):
            yield from with_other_masks(self._facts, self._masks, base)
            for model in filled[:1] if number else shortest_first:
                yield self._sized_like(base, model)

    def of_values(self, cpu: Cpu) -> Iterator[Feed]:
        """Give feeds with other ids, other places, and the ends of the caller's ranges."""
        for changes in (self._ranges(), self._places(), self._rankings(), self._rows(cpu)):
            yield from changes

    def _sized_like(self, feed: Feed, model: Feed) -> Feed:
        """Give a feed the sizes of another, and its counts, which may have to agree with them."""
        sizes = self._job.sizes
        shapes: dict[str, Any] = {name: np.shape(model[name]) for name in sizes.bounded_inputs}
        found = resized(feed, sizes._replace(shapes=shapes))
        unfit = [name for name in shapes if np.shape(found[name]) != shapes[name]]
        domains = self._facts.domains
        counts = (name for name in domains if domains[name].kind == "count" and name not in shapes)
        return found | {name: model[name] for name in (*unfit, *counts) if name in model}

    def _sets_a_scale(self, name: str) -> bool:
        """Does its size reach a quantised value? That of an angle does not."""
        reached = origins.as_numbers(self._graph, name, ops.PERIODIC) & self._quantised
        return any(self._graph.values[value].is_float for value in reached)

    def _fed(self, *, given: bool) -> list[str]:
        """Give the inputs other than masks that have a range from the caller, or that have none."""
        names = (n for n, domain in self._facts.domains.items() if bool(domain.given) == given)
        return [n for n in names if n not in self._masks and np.size(self._bases[0].get(n, ()))]

    def _each_base(self, count: int) -> Iterator[tuple[int, Feed]]:
        return enumerate(islice(cycle(self._bases), count))

    def _ranges(self) -> Iterator[Feed]:
        """The inputs first go through each pattern together, and then each takes any."""
        ranges = {name: self._job.ranges[name] for name in self._fed(given=True)}
        count = max(self._runs, len(_PATTERNS)) if ranges else 0
        for number, base in self._each_base(count):
            changes = {}
            for name, (low, high) in ranges.items():
                pattern = _PATTERNS[number] if number < len(_PATTERNS) else self._later_pattern()
                shares = pattern(np.asarray(base[name], np.float64), self._random)
                changes[name] = clipped(low + (high - low) * shares, base[name].dtype, low, high)
            yield base | changes

    def _later_pattern(self) -> _Pattern:
        """Mixed ends take a sum farthest, and only many draws show how far."""
        is_mixed = self._random.random() < _SHARE_OF_MIXED_ENDS
        return _mixed_ends if is_mixed else _PATTERNS[self._random.integers(len(_PATTERNS))]

    def _places(self) -> Iterator[Feed]:
        """Move the inputs that are indices or angles along, as far as they can go."""
        for name in self._fed(given=False):
            direct = self._facts.domains[name].uses.direct
            extents = index_extents(self._graph, name)
            is_angle = Use.ANGLE in direct and not self._sets_a_scale(name)
            is_only_looked_up = not self._sets_a_scale(name) and all(
                self._graph.nodes[node].op_type == "Gather"
                and self._graph.nodes[node].input[0] in self._graph.initializers
                for node in extents
            )
            is_index = self._facts.domains[name].kind == "index"
            if is_angle or (is_index and extents and not is_only_looked_up):
                size = min((int(np.min(each)) for each in extents.values()), default=THOUSANDS)
                shares = np.linspace(
                    1, 0, max(self._runs // 2, _FEWEST_RUNS), endpoint=not is_angle
                )
                for number, base in self._each_base(len(shares)):
                    array = np.asarray(base[name])
                    first, last = -array.min(), size - 1 - array.max()
                    offset = round(first + shares[number] * max(last - first, 0))
                    yield base | {name: np.asarray(array + offset, array.dtype)}

    def _rankings(self) -> Iterator[Feed]:
        """Set the places that an ArgMax finds, where they are read as numbers."""
        graph, possible = self._graph, possible_intervals(self._facts)
        nodes = (node for node in graph.live if graph.nodes[node].op_type in ops.RANKINGS)
        ends = {}
        for name in (graph.nodes[node].output[-1] for node in nodes):
            reached = origins.as_numbers(graph, name) & self._quantised
            is_read = any(graph.values[value].is_float for value in reached)
            if is_read and graph.values[name].fixed and np.isfinite(possible[name].high):
                ends[name] = possible[name].high
        patterns = _PATTERNS[:4]
        for number, base in self._each_base(max(self._runs // 2, len(patterns)) if ends else 0):
            changes = {}
            for name, last in ends.items():
                value, pattern = graph.values[name], patterns[min(number, len(patterns) - 1)]
                shares = pattern(np.zeros(value.dims), self._random)
                changes[name] = clipped(last * shares, value.dtype, 0, last)
            yield base | changes

    def _rows(self, cpu: Cpu) -> Iterator[Feed]:
        """Pick every row of each table or, if that takes too many runs, the most extreme."""
        graph, possible = self._graph, possible_intervals(self._facts)
        inputs, picks = origins.input_origins(graph), {}
        for name, nodes in tables.lookups(graph, inputs).items():
            rows = cpu.call(tables.rows_by_rarity, graph, nodes, possible[name])
            if not rows.size:
                continue
            value, arrays = graph.values[name], []
            for start in range(0, len(rows), value.elements)[: self._runs]:
                arrays.append(np.resize(np.roll(rows, -start), value.dims))
            # Such as a speaker's or a segment's, which is the same at every position.
            is_uniform = all(len(np.unique(self._bases[0].get(n, ()))) == 1 for n in inputs[name])
            if is_uniform and value.elements > 1:
                arrays += (np.full(value.dims, row) for row in rows[: self._runs])
            picks[name] = [array.astype(value.dtype) for array in arrays]
        for number, base in self._each_base(max(map(len, picks.values()), default=0)):
            changes = {name: arrays[number % len(arrays)] for name, arrays in picks.items()}
            yield unmasked(self._masks, base) | changes


def stretched(sample: Any, random: np.random.Generator) -> Any:
    """Bring a sample's elements to lie from zero to one. A constant one gives way to noise."""
    finite = np.nan_to_num(sample, posinf=0, neginf=0)
    spread = np.ptp(finite)
    return (finite - finite.min()) / spread if spread else random.random(sample.shape)


def _mixed_ends(sample: Any, random: np.random.Generator) -> Any:
    return random.integers(2, size=sample.shape)


_PATTERNS: tuple[_Pattern, ...] = (
    lambda sample, _: np.ones(sample.shape),
    lambda sample, _: np.zeros(sample.shape),
    _mixed_ends,
    lambda sample, random: random.random(sample.shape),
    stretched,
)
"""Each gives, for every element of a sample, how far along its range that element is to lie."""
