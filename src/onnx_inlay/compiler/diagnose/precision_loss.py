"""Find the nodes whose rounding ruins an answer.

The kernels are right here, so the search needs only the noise model.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain

from onnx_inlay.compiler.analysis.magnitudes import Range
from onnx_inlay.compiler.compare.end_to_end import EndToEnd
from onnx_inlay.compiler.compare.judge import UNHARMED, USABLE
from onnx_inlay.compiler.compare.metrics import Score
from onnx_inlay.compiler.diagnose.piece_runner import Parts
from onnx_inlay.compiler.ir.costs import contracts
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.partition import reasons

WORTHWHILE = 6.0
"""Decibels, or one bit. A cure that gains less is not worth a node on the CPU."""
_COMPARABLE = 8
"""A value this many times smaller than its neighbour adds little to a sum's rounding."""


def losses(
    end: EndToEnd, on_npu: set[int], ruined: Parts, ranges: Mapping[str, Range]
) -> Iterator[tuple[list[set[int]], str]]:
    """Sets of nodes that have the same ops, and what their rounding does."""
    graph, arithmetic = end.reference.graph, end.noise_model.arithmetic

    def peak(name: str) -> float:
        return ranges[name].peak if name in ranges else 0

    def out_of_range(group: Collection[int]) -> set[int]:
        normal = arithmetic.smallest_normal, arithmetic.largest
        return _around(graph, on_npu, group, lambda n: not normal[0] <= (peak(n) or 1) <= normal[1])

    def large_sources(group: Collection[int]) -> set[int]:
        least = max(map(peak, graph.boundary(group)[0]), default=0) / _COMPARABLE
        return sources(graph, on_npu, group, lambda name: peak(name) >= least)

    def both_ways(group: Collection[int]) -> set[int]:
        def readers(node: int) -> list[int]:
            floats = (name for name in graph.writes[node] if graph.values[name].is_float)
            found = (reader for name in floats for reader in graph.consumers.get(name, ()))
            return [n for n in found if n in on_npu and not contracts(graph, n)]

        return graph.reach(sources(graph, on_npu, group), readers)

    before = best = end.simulated(on_npu)
    # Not every copy of a loss ran alone, and an answer stays ruined until the last is cured.
    overflowing = {name for name, found in ranges.items() if found.high > arithmetic.largest}
    ruined = [*ruined, *([n] for n in sorted(on_npu) if overflowing & {*graph.writes[n]})]
    guilty: list[set[int]] = []
    for widen in (out_of_range, large_sources, partial(sources, graph, on_npu), both_ways):
        sets = merged([*map(widen, ruined), *guilty])
        if sets != guilty and not UNHARMED.met_by(best):
            after = end.simulated(on_npu.difference(*sets))
            best, guilty = (after, sets) if _gains(best, after, WORTHWHILE) else (best, guilty)
    for kind in _by_ops(graph, guilty):
        others = [nodes for nodes in guilty if nodes not in kind]
        if others and not _gains(end.simulated(on_npu.difference(*others)), best, WORTHWHILE / 2):
            guilty = others
    for kind in _by_ops(graph, guilty):
        values = (name for n in chain(*kind) for name in (*graph.reads[n], *graph.writes[n]))
        overflows = max(map(peak, values)) > arithmetic.largest
        how = "its values overflow {}" if overflows else "{} loses its values"
        yield kind, f"the model's answer falls to {before}, as {how.format(arithmetic.name)}"


def sources(
    graph: Graph,
    on_npu: Collection[int],
    group: Iterable[int],
    matters: Callable[[str], bool] = bool,
) -> set[int]:
    """The group, and the nodes that lead to it through floats without any heavy work."""

    def makers(node: int) -> list[int]:
        floats = (name for name in graph.reads[node] if graph.values[name].is_float)
        found = (graph.producer.get(name, -1) for name in floats if matters(name))
        return [maker for maker in found if maker in on_npu and not contracts(graph, maker)]

    return graph.reach(group, makers)


def merged(sets: Iterable[set[int]]) -> list[set[int]]:
    """Sets that overlap become one."""
    apart: list[set[int]] = []
    for nodes in filter(None, sets):
        touching = [other for other in apart if other & nodes]
        apart = [other for other in apart if not other & nodes] + [nodes.union(*touching)]
    return sorted(apart, key=min)


def _around(
    graph: Graph, on_npu: Collection[int], group: Collection[int], chosen: Callable[[str], bool]
) -> set[int]:
    """The nodes that write or read a connected set of chosen values."""

    def linked(node: int) -> list[int]:
        names = filter(chosen, (*graph.reads[node], *graph.writes[node]))
        return [other for name in names for other in graph.touching(name) if other in on_npu]

    return graph.reach(group, linked) if any(map(linked, group)) else set()


def _gains(before: Score, after: Score, least: float) -> bool:
    gain = max(after.overall - before.overall, after.slice - before.slice)
    return USABLE.met_by(after) and (gain >= least or after.agreement > before.agreement)


def _by_ops(graph: Graph, sets: Sequence[set[int]]) -> list[list[set[int]]]:
    kinds: dict[str, list[set[int]]] = {}
    for nodes in sets:
        kinds.setdefault(reasons.op_types(graph, nodes), []).append(nodes)
    return list(kinds.values())
