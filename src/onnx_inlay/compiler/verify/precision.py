"""Find where rounding ruins an answer, and move the nodes that hold those values to the CPU.

The kernels are right here, so the search needs only the noise model.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import chain

from onnx_inlay.compiler.ir.costs import contracts
from onnx_inlay.compiler.ir.pieces import cut_out
from onnx_inlay.compiler.numerics import ranges
from onnx_inlay.compiler.numerics.judge import Marks
from onnx_inlay.compiler.numerics.metrics import Score
from onnx_inlay.compiler.numerics.reference import Reference
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.recipe import Finding, Move, Recipe
from onnx_inlay.compiler.verify.cheapest_move import cheapest_move
from onnx_inlay.compiler.verify.trials import Parts
from onnx_inlay.targets.protocol import Arithmetic

UNHARMED = Marks(45, 30, 20, 0.9)
"""Outputs that score this much have lost nothing worth a cure."""
_USABLE = Marks(20, 10, 0, 0.8)
_WORTHWHILE = 6.0
"""Decibels. A cure that gains less is not worth a node on the CPU."""
_COMPARABLE = 8


class PrecisionCurer:
    def __init__(self, cut: Cut, reference: Reference, arithmetic: Arithmetic) -> None:
        self._cut, self._graph = cut, cut.prepared.graph
        self._reference, self._arithmetic = reference, arithmetic
        self._on_npu = set(chain(*cut.npu_partitions))

    def cure(
        self, recipe: Recipe, losses: Parts, simulate: Callable[[Collection[int]], Score]
    ) -> Recipe | None:
        """`simulate` scores the model's outputs, were just the given nodes to round."""
        before = simulate(self._on_npu)
        if UNHARMED.met_by(before):
            return None
        # Not every copy of a loss ran alone, and an answer stays ruined until the last is cured.
        losses = [*losses, *([node] for node in sorted(self._on_npu) if self._overflows(node))]
        best, guilty = before, list[set[int]]()
        for widen in (self._out_of_range, self._large_sources, self._all_sources):
            sets = _merged([widen(group) for group in losses] + guilty)
            after = simulate(self._on_npu.difference(*sets)) if sets != guilty else best
            if _gains(best, after):
                best, guilty = after, sets
            if UNHARMED.met_by(best):
                break
        for kind in _by_ops(guilty, self._op_types):
            others = [nodes for nodes in guilty if nodes not in kind]
            if others and not _gains(simulate(self._on_npu.difference(*others)), best, 3):
                guilty = others
        for kind in _by_ops(guilty, self._op_types):
            name = self._arithmetic.name
            overflows = any(self._out_of_range(nodes, large=True) for nodes in kind)
            how = f"its values overflow {name}" if overflows else f"{name} loses its values"
            recipe = self._move(recipe, kind, f"the model's answer falls to {before}, as {how}")
        return recipe if guilty else None

    def cure_far(self, recipe: Recipe, losses: Sequence[tuple[Sequence[int], str]]) -> Recipe:
        """For losses at an edge, which follow from an input's size alone."""
        for nodes in _merged([self._all_sources(group) for group, _ in losses]):
            why = next(why for group, why in losses if group[0] in nodes)
            recipe = self._move(
                recipe, [nodes], f"{why}, as {self._arithmetic.name} loses its values"
            )
        return recipe

    def _out_of_range(self, group: Collection[int], *, large: bool = False) -> set[int]:
        """The nodes that write or read a connected set of values beyond the range."""
        graph, arithmetic = self._graph, self._arithmetic

        def beyond(name: str) -> bool:
            peak = self._peak(name)
            return peak > arithmetic.largest or (
                not large and 0 < peak < arithmetic.smallest_normal
            )

        def linked(node: int) -> list[int]:
            names = [n for n in (*graph.reads[node], *graph.writes[node]) if beyond(n)]
            near = (
                n
                for name in names
                for n in (graph.producer.get(name, -1), *graph.consumers.get(name, ()))
            )
            return [other for other in near if other in self._on_npu]

        return graph.reach(group, linked) if any(map(linked, group)) else set()

    def _large_sources(self, group: Sequence[int]) -> set[int]:
        least = max(map(self._peak, self._graph.boundary(group)[0]), default=0) / _COMPARABLE
        return self._sources(group, lambda name: self._peak(name) >= least)

    def _all_sources(self, group: Sequence[int]) -> set[int]:
        return self._sources(group, lambda _: True)

    def _sources(self, group: Sequence[int], matters: Callable[[str], bool]) -> set[int]:
        """The group, and the nodes that lead to it through floats without any heavy work."""
        graph = self._graph

        def makers(node: int) -> list[int]:
            floats = (name for name in graph.reads[node] if graph.values[name].is_float)
            found = (graph.producer.get(name, -1) for name in floats if matters(name))
            return [
                maker for maker in found if maker in self._on_npu and not contracts(graph, maker)
            ]

        return graph.reach(group, makers)

    def _overflows(self, node: int) -> bool:
        found = (self._ranges[name] for name in self._graph.writes[node] if name in self._ranges)
        return any(each.high > self._arithmetic.largest for each in found)

    def _peak(self, name: str) -> float:
        return self._ranges[name].peak if name in self._ranges else 0

    @cached_property
    def _ranges(self) -> dict[str, ranges.Range]:
        graph = self._graph
        names = {name for n in self._on_npu for name in (*graph.reads[n], *graph.writes[n])}
        floats = (n for n in sorted(names) if graph.values[n].is_float and not graph.is_constant(n))
        return ranges.measure(self._reference, floats)

    def _op_types(self, nodes: Collection[int]) -> str:
        return reasons.op_types(self._graph, nodes)

    def _move(self, recipe: Recipe, sets: Sequence[set[int]], fault: str) -> Recipe:
        graph, prepared = self._graph, self._cut.prepared
        guilty = sorted(chain(*sets))
        moved = cheapest_move(graph, self._cut.placement, guilty)
        if followers := sorted(set(moved) - set(guilty)):
            recipe = recipe.deciding(Move(graph.names(followers), reasons.FOLLOWS_A_REPAIR))
        piece = cut_out(graph, sets[0])
        cure = f"moved {self._op_types(guilty)} to the CPU"
        names = prepared.user_nodes(piece.nodes), prepared.user_nodes(moved)
        finding = Finding(fault, cure, *names, len(sets), piece, self._reference.feeds_for(piece))
        return recipe.deciding(Move(graph.names(guilty), reasons.imprecise(fault)), finding)


def _gains(before: Score, after: Score, least: float = _WORTHWHILE) -> bool:
    gain = max(new - old for old, new in zip(before.decibels[:2], after.decibels, strict=False))
    return _USABLE.met_by(after) and (gain >= least or after.agreement > before.agreement)


def _merged(sets: Sequence[set[int]]) -> list[set[int]]:
    """Sets that overlap become one."""
    apart: list[set[int]] = []
    for nodes in filter(None, sets):
        touching = [other for other in apart if other & nodes]
        apart = [other for other in apart if not other & nodes] + [nodes.union(*touching)]
    return sorted(apart, key=min)


def _by_ops(sets: Sequence[set[int]], key: Callable[[set[int]], str]) -> list[list[set[int]]]:
    kinds: dict[str, list[set[int]]] = {}
    for nodes in sets:
        kinds.setdefault(key(nodes), []).append(nodes)
    return list(kinds.values())
