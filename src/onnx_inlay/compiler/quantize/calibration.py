"""Run the float graph on samples, and keep only sums of what it computes."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis.masks import real_elements, with_other_padding
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.pieces import giving
from onnx_inlay.compiler.quantize import operands
from onnx_inlay.compiler.quantize.moments import Moments, moments_of
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import FLOAT
from onnx_inlay.ort.sessions import Feed, open_on_cpu, run_feeds

_DROPPED_BITS = 19
"""Of a float32, to give its bin. Sixteen bins to the octave are left."""
_BINS = 1 << 32 - _DROPPED_BITS
_FEEDS_AT_ONCE = 16
"""For each child's call, so that progress shows and the time limit holds."""
_VALUES_AT_ONCE = 1 << 29
"""Bytes. A graph that computes more is run several times on each feed."""
_FAR_BELOW = 1000
"""A row of scores whose best is this far below the usual best is masked throughout."""


@dataclass(slots=True)
class Spread:
    """Of one value's finite elements."""

    counts: Any = field(default_factory=lambda: np.zeros(_BINS, np.float32))
    low: float = math.inf
    high: float = -math.inf
    is_whole: bool = True
    has_minus_infinity: bool = False
    lowest_peak: float = math.inf
    """Of the rows that a Softmax takes."""

    @property
    def peak(self) -> float:
        return max(self.high, -self.low)

    @property
    def histogram(self) -> tuple[Any, Any]:
        """The middle of each bin that has elements, and their number."""
        bins = np.flatnonzero(self.counts)
        bits = (bins << _DROPPED_BITS | 1 << _DROPPED_BITS - 1).astype(np.uint32)
        middles = np.where(bins % (_BINS // 2), bits.view(np.float32), 0).astype(np.float64)
        return middles.clip(self.low, self.high), self.counts[bins].astype(np.float64)

    def add(self, elements: Any) -> None:
        self.has_minus_infinity |= bool(np.isneginf(elements).any())
        if (finite := elements[np.isfinite(elements)]).size:
            self.counts += np.bincount(finite.view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)
            self.low = min(self.low, float(finite.min()))
            self.high = max(self.high, float(finite.max()))
            self.is_whole = self.is_whole and bool((finite == finite.round()).all())

    def add_rows(self, scores: Any, axis: int) -> None:
        if (peaks := (peaks := scores.max(axis))[np.isfinite(peaks)]).size:
            unmasked = peaks[peaks >= peaks.max() - _FAR_BELOW]
            self.lowest_peak = min(self.lowest_peak, float(unmasked.min()))


@dataclass(slots=True)
class Calibration:
    spreads: dict[str, Spread] = field(default_factory=dict)
    moments: dict[int, Moments] = field(default_factory=dict)
    """Of what each product with a weight takes in."""


def calibrate(
    graph: Graph,
    nodes: Sequence[int],
    samples: Sequence[Callable[[], Feed]],
    cpu: Cpu,
    progress: Callable[[int, int], None],
) -> Calibration:
    """Each sample is read in a child, when its turn comes."""
    found = Calibration()
    for start in range(0, len(samples), _FEEDS_AT_ONCE):
        progress(start, len(samples))
        found = cpu.call(_observe, graph, nodes, samples[start : start + _FEEDS_AT_ONCE], found)
    progress(len(samples), len(samples))
    return found


def _observe(
    graph: Graph, nodes: Sequence[int], samples: Sequence[Callable[[], Feed]], found: Calibration
) -> Calibration:
    touched = (name for node in nodes for name in (*graph.reads[node], *graph.writes[node]))
    floats = (n for n in touched if graph.values[n].element == FLOAT and not graph.is_constant(n))
    members = set(nodes)
    for names in graph.in_batches(dict.fromkeys(floats), _VALUES_AT_ONCE):
        session = open_on_cpu(giving(graph, schema.parse(graph.skeleton().model), names))
        for feed in (read() for read in samples):
            other = with_other_padding(graph, feed)
            values, *again = run_feeds(session, [feed, other] if other else [feed])
            for name, array in values.items():
                real = real_elements(array, again[0][name]) if again else None
                readers = (node for node in graph.consumers.get(name, ()) if node in members)
                _record(graph, name, array, real, readers, found)
    return found


def _record(
    graph: Graph, name: str, array: Any, real: Any, readers: Iterable[int], found: Calibration
) -> None:
    spread = found.spreads.setdefault(name, Spread())
    spread.add(array.ravel() if real is None else array[real])
    for node in readers:
        if graph.nodes[node].op_type == "Softmax":
            scores = array if real is None else np.where(real, array, -np.inf)
            spread.add_rows(scores, operands.attribute(graph, node, "axis", -1))
        elif operands.roles(graph, node).get(1) == "weight" and name == graph.nodes[node].input[0]:
            data = array if real is None else np.where(real, array, 0)
            if new := moments_of(graph, node, data):
                found.moments[node] = new.plus(found.moments.get(node))
