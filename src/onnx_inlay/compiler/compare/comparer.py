"""Score a graph's values, each with the metric that fits what it holds."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from onnx_inlay.compiler.compare import metrics, ties
from onnx_inlay.compiler.compare.metrics import MISMATCH, NO_SCALE, Scale, Score
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import contracts
from onnx_inlay.compiler.ir.graph import QUANTISE, Graph
from onnx_inlay.feeds.roles import scalar
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.targets.protocol import Arithmetic

_LARGEST_EXACT_FLOAT = 2**24
_MOST_SCORES = 1000
"""More lone numbers than this lie so close together that any two sets of them would match."""
_DARKEST = 64
"""No pixel counts as darker. Being one level off, as rounding may leave it, then scores 36 dB."""
_FLOOR = 1 / 32
"""Of a value's size. A smaller element is mostly what is left when larger terms cancel."""


class Comparer:
    """For the values that some parts of a graph compute, each part from exact inputs."""

    def __init__(
        self,
        graph: Graph,
        parts: Iterable[Iterable[int]],
        arithmetic: Arithmetic,
        scales: Mapping[str, Scale] = {},
    ) -> None:
        self._graph, self.arithmetic, self._scales = graph, arithmetic, scales
        self._part_of = {node: part for part in map(set, parts) for node in part}
        self._selection: dict[str, int] = {}
        self._after_decision: set[str] = set()
        self._after_contraction: set[str] = set()
        self._after_steps: set[str] = set()
        for node, part in sorted(self._part_of.items()):
            self._follow(
                node, [name for name in graph.reads[node] if graph.producer.get(name) in part]
            )

    def _follow(self, node: int, reads: list[str]) -> None:
        graph = self._graph
        op_type, writes = graph.nodes[node].op_type, graph.writes[node]
        # A scatter puts the chosen items back in their places.
        ordering = graph.reads[node][:1] if op_type.startswith("Scatter") else reads
        selections = [self._selection[n] for n in ordering if n in reads and n in self._selection]
        can_round = self._can_round(node, reads)
        if op_type in ops.SELECTIONS and can_round:
            chosen = writes[1:] if op_type == "TopK" else writes  # its values come out sorted
            self._selection |= dict.fromkeys(chosen, node)
        elif selections:
            self._selection |= dict.fromkeys(writes, selections[0])
        for marked, starts in (
            (self._after_decision, can_round and ties.decides(graph, node)),
            (self._after_contraction, contracts(graph, node)),
            (self._after_steps, graph.quantises_activations([node])),
        ):
            if starts or not marked.isdisjoint(reads):
                marked.update(writes)

    def _can_round(self, node: int, reads: list[str]) -> bool:
        """Exact integers, such as lengths that are sorted, choose the same items on any device."""
        graph = self._graph
        if any(graph.values[n].is_float or graph.is_quantised(n) for n in graph.reads[node]):
            return True
        return not self._after_decision.isdisjoint(reads) or not self._after_steps.isdisjoint(reads)

    def deciding_values(self, names: Iterable[str]) -> list[str]:
        """The other values that scoring these needs from the CPU."""
        deciders = map(self._decider, names)
        nodes = [node for node in deciders if node is not None]
        return sorted({name for node in nodes for name in ties.deciding_values(self._graph, node)})

    def is_quantised_product(self, name: str) -> bool:
        return name in self._after_steps and name in self._after_contraction

    def can_jump(self, name: str) -> bool:
        return name in self._after_decision

    def score(
        self, name: str, cpu: Feed, actual: Any, noise: Mapping[str, float] | None = None
    ) -> Score:
        """`noise` says how far rounding on the way has moved each deciding value."""
        return self._score(name, cpu[name], actual, cpu, noise or {})

    def _score(
        self, name: str, expected: Any, actual: Any, cpu: Feed, noise: Mapping[str, float]
    ) -> Score:
        if isinstance(expected, Mapping) and isinstance(actual, Mapping):
            expected, actual = (np.array([m[key] for key in sorted(m)]) for m in (expected, actual))
        if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
            pairs = zip(expected, actual, strict=True)
            return metrics.worst(self._score(name, a, b, cpu, noise) for a, b in pairs)
        if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
            return Score() if expected is None and actual is None else MISMATCH
        decider = self._decider(name)
        if decider is not None and expected.shape == actual.shape and expected.size:
            doubt = {
                value: self.arithmetic.rounding * abs(cpu[value].astype(np.float64))
                + noise.get(value, 0)
                for value in ties.deciding_values(self._graph, decider)
            }
            pair = expected, _snapped(actual)
            return metrics.labels(ties.acceptable(self._graph, decider, pair, cpu, doubt))
        in_place = self._in_place(name, expected, actual)
        axis = self._selected_axis(name, expected)
        if axis is None or (in_place.agreement == 1 and in_place.element >= metrics.SAME_ROW_DB):
            return in_place
        is_signal = (
            expected.dtype.kind == "f" and expected.shape[axis] == expected.size > _MOST_SCORES
        )
        return in_place if is_signal else metrics.rows(expected, actual, axis)

    def _decider(self, name: str) -> int | None:
        part = self._part_of.get(self._graph.producer.get(name, -1), ())
        return ties.decider(self._graph, name, part)

    def _in_place(self, name: str, expected: Any, actual: Any) -> Score:
        if expected.shape != actual.shape:
            return MISMATCH
        if expected.dtype.kind == "f" and not self._holds_counts(name, expected):
            scale = self._scales.get(name, NO_SCALE)
            floor = self._floor(max(float(metrics.rms(expected)), scale.least))
            return metrics.numbers(expected, actual, floor, self.arithmetic.largest, scale)
        if name in self._graph.pixels:
            error = actual.astype(np.float64) - expected
            return metrics.errors(expected.astype(np.float64), error, _DARKEST, _DARKEST)
        if name in self._graph.producer and self._graph.is_quantised(name):
            signal = expected - self._zero_point(name, expected)
            steps = abs(actual.astype(np.float64) - expected)
            # Either side of a tie is a fair way to round.
            floor = max(float(metrics.rms(signal)) / 2, 2.0)
            return metrics.errors(signal, np.maximum(steps - 1, 0), floor, 1)
        return metrics.labels(expected == _snapped(actual))

    def _holds_counts(self, name: str, values: Any) -> bool:
        """Whole numbers too large for the target's floats, such as ids or a counter."""
        if name in self._after_contraction or name in self._after_decision or not values.size:
            return False
        large = 2 / self.arithmetic.rounding < values.max() < _LARGEST_EXACT_FLOAT
        return bool(large) and np.array_equal(values, np.round(values))

    def _floor(self, size: float) -> float:
        """Below this size, a value's error is the arithmetic's own and says nothing."""
        least = 4 * self.arithmetic.smallest_normal  # kernels flush what is near it to zero
        size = min(size, 1.0)
        return max(size * _FLOOR, min(least, size or least))

    def _selected_axis(self, name: str, expected: Any) -> int | None:
        """The axis along which the data chose the items."""
        if name not in self._selection or expected.dtype.kind in "OU":
            return None
        graph, selector = self._graph, self._selection[name]
        shape = graph.values[name].shape
        if shape is None or len(shape) != expected.ndim:
            return 0 if expected.ndim else None
        free = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
        source, result = (graph.values[side[selector][0]] for side in (graph.reads, graph.writes))
        counts = {new for old, new in zip(source.dims, result.dims, strict=False) if old != new}
        counted = [axis for axis, size in enumerate(shape) if size in (counts or result.dims[-1:])]
        return next(iter(free + counted), None)

    def _zero_point(self, name: str, values: Any) -> float:
        node = self._graph.nodes[self._graph.producer[name]]
        has_one = node.op_type == QUANTISE and len(node.input) == 3
        if has_one and (zero := scalar(self._graph.initializers.get(node.input[2]))) is not None:
            return float(zero)
        return float(values.mean()) if values.size and values.dtype.kind == "u" else 0.0


def _snapped(labels: Any) -> Any:
    """A target may be a bit off when it widens a whole number to float32."""
    if labels.dtype.kind != "f":
        return labels
    nearest = np.round(labels)
    return np.where(np.isclose(labels, nearest, rtol=1e-6, atol=1e-6), nearest, labels)


def whole_model(graph: Graph, arithmetic: Arithmetic, scales: Mapping[str, Scale] = {}) -> Comparer:
    return Comparer(graph, [range(len(graph.nodes))], arithmetic, scales)
