"""Learn from runs what reasoning cannot: where the data decide a size, and an unknown op's."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis.size_expressions import Point
from onnx_inlay.compiler.analysis.size_sampling import Observed
from onnx_inlay.compiler.analysis.sizes import CHOOSING, Decided, SizeAnalysis
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.errors import InputError
from onnx_inlay.formats import schema
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.ort.sessions import Feed, open_on_cpu, run_feeds

_SHAPE, _GIVEN = "/inlay_shape", "/inlay_unused"
_LONGEST_SHAPE = 8
_FORCED_SIZES = 6


class Observer:
    """Runs the graph on each feed, but only once some value's shape is asked for."""

    def __init__(
        self, graph: Graph, feeds: Sequence[tuple[Point, Feed]], decided: Sequence[Decided]
    ) -> None:
        self._graph, self._feeds, self._decided = graph, feeds, decided

    def shapes_of(self, name: str) -> Observed:
        if not self._graph.values[name].element:
            return []
        return [(point, run[name + _SHAPE].tolist()) for point, run in self._runs]

    @cached_property
    def _runs(self) -> list[tuple[Point, Feed]]:
        """Sizes that the data decide are forced to vary."""
        graph, decided = self._graph, self._decided
        tensors = [name for name in graph.producer if graph.values[name].element]
        session = _session(graph, tensors, [], [each.value for each in decided])
        runs: list[tuple[Point, Feed]] = []
        by_point = {tuple(point.values()): (point, feed) for point, feed in self._feeds}
        distinct = list(by_point.values())
        for number in range(max(len(distinct), _FORCED_SIZES if decided else 0)):
            point, feed = distinct[number % len(distinct)]
            sizes = {each.dimension: _forced_size(each, number) for each in decided}
            forced = {each.value: _at(each, sizes[each.dimension]) for each in decided}
            with contextlib.suppress(Exception):  # the model need not take every length
                runs.append(({**point, **sizes}, run_feeds(session, [feed | forced])[0]))
        return runs


def sample_size(decided: Decided) -> int:
    sample, axis = decided.sample, decided.axis
    return min(int(sample.item(0) if axis is None else sample.shape[axis]), decided.bound)


def _forced_size(decided: Decided, run: int) -> int:
    bound = decided.bound
    sizes = bound, sample_size(decided), bound - 1, bound // 2, 2, 1
    return min(max(sizes[run % _FORCED_SIZES], 1), bound)


def _at(decided: Decided, size: int) -> Any:
    if decided.axis is None:
        return np.full_like(decided.sample, size)
    return decided.sample.take(range(size), decided.axis, mode="wrap")


def find_decided(
    graph: Graph, feed: Feed, results: Mapping[str, tuple[str, int]], without: SizeAnalysis
) -> list[Decided]:
    """Find where each flagged node's size arises, among the values that `without` cannot explain.

    `results` has a value and its bound for each node that a flag names.
    """
    makers = (graph.producer[value] for value, _ in results.values())
    earlier = sorted(graph.reach(makers, graph.predecessors) - graph.constant_nodes)
    names = [name for node in earlier for name in graph.writes[node] if graph.values[name].is_array]
    (values,) = run_feeds(_session(graph, [], names, []), [feed])
    return [_first_carrier(graph, without, values, flag, *found) for flag, found in results.items()]


def _first_carrier(
    graph: Graph, without: SizeAnalysis, values: Feed, flag: str, result: str, bound: int
) -> Decided:
    """Several nodes may take one size, and all must see it change."""

    def free_axes(name: str) -> list[int]:
        if name in without.shapes and name != result:
            return []
        declared = graph.values[name].shape or (None,) * values[name].ndim
        return [axis for axis, size in enumerate(declared) if not isinstance(size, int)]

    size = max((values[result].shape[axis] for axis in free_axes(result)), default=0)
    if not size:
        raise InputError(
            f"--up-to {flag} needs a feed on which that node's result has a free size above zero. "
            "Pass one as the first of --inputs."
        )

    def axis_of(name: str) -> int | None:
        return next((a for a in free_axes(name) if values[name].shape[a] == size), None)

    def carrying(node: int) -> list[str]:
        if graph.nodes[node].op_type in CHOOSING:
            return []
        read = [n for n in graph.reads[node] if n in values and n not in without.of_sizes]
        small = (name for name in read if values[name].size <= _LONGEST_SHAPE)
        return [
            *(n for n in read if axis_of(n) is not None),
            *(n for n in small if size in values[n]),
        ]

    chain = graph.reach(
        [graph.producer[result]], lambda n: [graph.producer[v] for v in carrying(n)]
    )
    carriers = (name for node in sorted(chain) for name in carrying(node))
    first = next((n for n in carriers if values[n].size == 1 or axis_of(n) is not None), result)
    return Decided(flag, first, values[first], axis_of(first), bound)


def _session(
    graph: Graph, shapes: Collection[str], contents: Collection[str], given: Collection[str]
) -> Any:
    model = schema.parse(graph.skeleton().model)
    del model.graph.output[:], model.graph.value_info[:]
    for name in given:
        outputs = model.graph.node[graph.producer[name]].output
        outputs[:] = [name + _GIVEN if each == name else each for each in outputs]
        model.graph.input.append(schema.tensor_info(name, graph.values[name].element, None))
    for name in shapes:
        model.graph.node.append(schema.make_node("Shape", [name], [name + _SHAPE]))
    for name in (*(name + _SHAPE for name in shapes), *contents):
        model.graph.output.add(name=name)
    return open_on_cpu(Skeleton(model.SerializeToString(), graph.folder))
