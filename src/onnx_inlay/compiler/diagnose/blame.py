"""Find the fewest nodes whose rounding ruins an answer.

The kernels are right here, so the search needs only the noise model, on the CPU.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain

from onnx_inlay.compiler.compare.marks import SPARE
from onnx_inlay.compiler.ir.costs import contracts, total_macs
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.cut import Cut

Quality = Callable[[Collection[int]], float]
"""The answer's decibels, were just these nodes on the NPU."""
_MOST_SIMULATIONS = 96
"""For one search. Whatever is still suspect after them counts as guilty."""


def light_nodes(cut: Cut) -> set[int]:
    """Give the NPU's nodes that are in no group with a product."""
    graph = cut.prepared.graph
    groups = _groups(cut, cut.on_npu)
    return {*chain(*(g for g in groups if not any(contracts(graph, node) for node in g)))}


def around(cut: Cut, nodes: Iterable[int]) -> set[int]:
    """Give the light nodes that floats connect with these."""
    graph, light = cut.prepared.graph, light_nodes(cut)

    def linked(node: int) -> list[int]:
        floats = (n for n in (*graph.reads[node], *graph.writes[node]) if graph.values[n].is_float)
        return [other for name in floats for other in graph.touching(name) if other in light]

    return graph.reach(nodes, linked)


def guilty(
    cut: Cut, quality: Quality, suspects: Iterable[Collection[int]], least: float, wanted: float
) -> tuple[set[int], float]:
    """Give the nodes that must leave the NPU, and the quality that is then kept at least.

    They come from the first of the `suspects` without which the quality reaches `least`. Up to
    `wanted`, they are enough to gain nearly all that those can.
    """
    for nodes in filter(None, suspects):
        if (best := quality(cut.on_npu.difference(nodes))) >= least:
            aim = max(least, min(wanted, best - SPARE))
            return _Acquittal(cut, quality, nodes, aim).remaining(), aim
    return set(), least


def places_by_ops(graph: Graph, nodes: Collection[int]) -> list[list[list[int]]]:
    """Divide nodes into connected places, and sort those by the ops that they have."""
    left, kinds = set(nodes), dict[str, list[list[int]]]()

    def neighbours(node: int) -> set[int]:
        return left.intersection([*graph.predecessors(node), *graph.successors(node)])

    while left:
        place = graph.reach([min(left)], neighbours)
        left -= place
        kinds.setdefault(reasons.op_types(graph, sorted(place)), []).append(sorted(place))
    return list(kinds.values())


class _Acquittal:
    """Gives suspects back to the NPU while the quality holds: whole kinds first, heavy first."""

    def __init__(self, cut: Cut, quality: Quality, suspects: Collection[int], aim: float) -> None:
        self._cut, self._graph, self._quality, self._aim = cut, cut.prepared.graph, quality, aim
        self._suspects, self._budget = set(suspects), _MOST_SIMULATIONS

    def remaining(self) -> set[int]:
        kinds: dict[str, list[int]] = {}
        for group in _groups(self._cut, self._suspects):
            kinds.setdefault(reasons.op_types(self._graph, group), []).extend(group)
        self._give_back(self._heaviest_first(kinds.values()), is_known_to_fail=True)
        groups = _groups(self._cut, self._suspects)
        self._give_back(self._heaviest_first(groups), is_known_to_fail=True)
        return self._suspects

    def _give_back(self, parts: Sequence[Sequence[int]], *, is_known_to_fail: bool = False) -> bool:
        if not (is_known_to_fail or self._budget <= 0):
            self._budget -= 1
            fewer = self._suspects.difference(*parts)
            if self._quality(self._cut.on_npu - fewer) >= self._aim:
                self._suspects = fewer
                return True
        if len(parts) > 1 and self._budget > 0:
            first_went = self._give_back(parts[: len(parts) // 2])
            self._give_back(parts[len(parts) // 2 :], is_known_to_fail=first_went)
        return False

    def _heaviest_first(self, parts: Iterable[Sequence[int]]) -> list[Sequence[int]]:
        return sorted(parts, key=lambda part: -total_macs(self._graph, part))


def _groups(cut: Cut, nodes: Collection[int]) -> list[list[int]]:
    return [cut.prepared.graph.only_live(group.nodes) for group in cut.placement.groups(nodes)]
