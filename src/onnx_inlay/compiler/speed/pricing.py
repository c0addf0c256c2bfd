"""What an edit saves, by the estimate of the nodes around it."""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from onnx_inlay.compiler.execution.devices import Progress
from onnx_inlay.compiler.execution.npu import Npu
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import contracts
from onnx_inlay.compiler.ir.edits import Change, edited
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.pieces import Piece, cut_out
from onnx_inlay.isolation import ChildError

CLEARLY = 0.95
"""Forms that do the same work in another order differ by a few per cent."""
_REACH = 4
"""Light nodes on each side. A target lays a value out for the product that makes or takes it."""
_MOST_KINDS = 128
"""Of edit, for one model. This bounds the time that tuning takes, and no clock does."""


class Times(NamedTuple):
    """Microseconds, or None where the target would not say."""

    before: int | None = None
    after: int | None = None

    @property
    def saved(self) -> int | None:
        return None if self.before is None or self.after is None else self.before - self.after

    @property
    def added(self) -> float:
        """For ranking. A form that the target will not estimate comes last."""
        return math.inf if self.after is None else self.after - (self.before or 0)

    @property
    def is_faster(self) -> bool:
        return bool(self.before and self.after and self.after + 1 < CLEARLY * self.before)


class Pricer:
    def __init__(self, npu: Npu, progress: Progress) -> None:
        self._npu, self._progress = npu, progress
        self._known: dict[Hashable, Times] = {}

    def times(self, changes: Sequence[Change]) -> list[Times]:
        kinds = [change.kind for change in changes]
        pairs = zip(kinds[::-1], changes[::-1], strict=True)
        new = [*{kind: change for kind, change in pairs if kind not in self._known}.items()][::-1]
        new = new[: _MOST_KINDS - len(self._known)]
        pieces = [piece for _, change in new for piece in _before_and_after(change)]
        distinct = {piece.digest: piece for piece in pieces}
        with self._npu.expecting_failures():
            found = self._npu.each(self._time, [*distinct.values()], self._report)
        times = dict(zip(distinct, found, strict=True))
        for (kind, _), before, after in zip(new, pieces[::2], pieces[1::2], strict=True):
            self._known[kind] = Times(times[before.digest], times[after.digest])
        return [self._known.get(kind, Times()) for kind in kinds]

    def _time(self, piece: Piece) -> int | None:
        try:
            return self._npu.estimate(piece).microseconds
        except ChildError:
            return None

    def _report(self, done: int, total: int) -> None:
        self._progress("looking for faster forms", done, total)


def _before_and_after(change: Change) -> tuple[Piece, Piece]:
    graph, edit, on_npu = change
    old = _neighbourhood(graph, graph.only_live(graph.named(edit.removed)), on_npu)
    after = edited(graph, [edit])
    new = after.only_live(after.named([*graph.names(old), *edit.stands_for]))
    return cut_out(graph, old), cut_out(after, new)


def _neighbourhood(graph: Graph, nodes: Sequence[int], on_npu: Collection[int]) -> list[int]:
    """Out to the nearest products on both sides, with their Q and DQ nodes."""
    found = set(nodes)
    for step in (graph.predecessors, graph.successors):
        front = [(node, _REACH) for node in nodes]
        while front:
            node, reach = front.pop()
            for other in (n for n in step(node) if n in on_npu and n not in found):
                is_free = graph.is_qdq(other) or graph.nodes[other].op_type in ops.RESHAPES
                found.add(other)
                if not contracts(graph, other) and (is_free or reach > 1):
                    front.append((other, reach - (not is_free)))
    near = (n for node in found for n in (*graph.predecessors(node), *graph.successors(node)))
    return sorted(found | {node for node in near if node in on_npu and graph.is_qdq(node)})
