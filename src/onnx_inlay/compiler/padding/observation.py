"""Learn every value's sizes by running the graph at several lengths.

Inference gives up at the first computed shape, and a run does not.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.errors import InputError
from onnx_inlay.formats import schema
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.ort.sessions import Feed, open_on_cpu, run_feeds

_SHAPE, _GIVEN = "/inlay_shape", "/inlay_unused"
_LONGEST_SHAPE = 8

Seen = tuple[int, ...]
"""One axis's size in each run."""


class Decided(NamedTuple):
    """A size that the data decide, at the first value that carries it."""

    flag: str
    value: str
    sample: Any
    axis: int | None
    """None where the value is the size itself."""
    bound: int

    @property
    def tries(self) -> list[int]:
        """The sample's own size comes first."""
        own = self.sample.item(0) if self.axis is None else self.sample.shape[self.axis]
        sizes = int(own), self.bound - 1, self.bound // 2, 2, 1
        return [min(max(size, 1), self.bound) for size in sizes]

    def at(self, size: int) -> Any:
        if self.axis is None:
            return np.full_like(self.sample, size)
        return self.sample.take(range(size), self.axis, mode="wrap")


class Observation(NamedTuple):
    axes: dict[str, tuple[Seen, ...]]
    """Of each tensor whose rank does not vary."""
    contents: Feed
    """Of the values that were asked for, in the first run."""


def varies(seen: Seen) -> bool:
    return len({*seen}) > 1


def observe(
    graph: Graph, feeds: Sequence[Feed], decided: Sequence[Decided], wanted: Collection[str]
) -> Observation:
    """The first feed is at the bounds, and sizes that the data decide are forced to vary."""
    tensors = [n for n in (*graph.inputs, *graph.producer) if graph.values[n].element]
    computed = [name for name in tensors if not graph.is_constant(name)]
    session = _session(graph, computed, wanted, [each.value for each in decided])
    runs = run_feeds(session, [feeds[0] | {each.value: each.at(each.bound) for each in decided}])
    for number, feed in enumerate([*feeds[1:], *[feeds[0]] * 4] if decided else feeds[1:]):
        sizes = ((each, each.tries[number % len(each.tries)]) for each in decided)
        try:
            runs += run_feeds(session, [feed | {d.value: d.at(size) for d, size in sizes}])
        except Exception:  # the model need not take every length
            continue
    shapes = {name: [run[name + _SHAPE].tolist() for run in runs] for name in computed}
    axes = {n: tuple(zip(*s, strict=True)) for n, s in shapes.items() if len({*map(len, s)}) == 1}
    for name in filter(graph.is_constant, graph.values):
        axes[name] = tuple((size,) * len(runs) for size in graph.values[name].dims)
    return Observation(axes, {name: runs[0][name] for name in wanted})


def find_decided(graph: Graph, feed: Feed, results: Mapping[str, tuple[str, int]]) -> list[Decided]:
    """`results` has a value and its bound for each node that a flag names."""
    makers = (graph.producer[value] for value, _ in results.values())
    earlier = sorted(graph.reach(makers, graph.predecessors) - graph.constant_nodes)
    names = [name for node in earlier for name in graph.writes[node] if graph.values[name].is_array]
    (values,) = run_feeds(_session(graph, [], names, []), [feed]) if results else [{}]
    return [_first_carrier(graph, values, flag, *found) for flag, found in results.items()]


def _first_carrier(graph: Graph, values: Feed, flag: str, result: str, bound: int) -> Decided:
    """Several nodes may take one size, and all must see it change."""

    def free_axes(name: str) -> list[int]:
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
        read = [name for name in graph.reads[node] if name in values]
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
