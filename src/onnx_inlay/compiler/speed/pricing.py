"""What an edit saves, by the estimate of the nodes around it."""

import contextlib
import math
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from onnx_inlay.compiler.execution.devices import Progress
from onnx_inlay.compiler.execution.npu import Npu
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import contracts
from onnx_inlay.compiler.ir.edits import Change, edited
from onnx_inlay.compiler.ir.graph import Graph, Value
from onnx_inlay.compiler.ir.pieces import Piece, cut_out
from onnx_inlay.formats import schema
from onnx_inlay.isolation import ChildError
from onnx_inlay.storage.stamps import digest

CLEARLY = 0.95
"""Forms that do the same work in another order differ by a few per cent."""
_REACH = 4
"""Light nodes on each side. A target lays a value out for the product that makes or takes it."""
_RELATIVES = dict.fromkeys(
    ("RMSNormalization", "SimplifiedLayerNormalization"), "LayerNormalization"
)
"""For an op that the estimate has no cost for, one that takes the same inputs and works alike."""
_NPU_BYTES_PER_US = 45_000
"""The rate at which the estimate reads memory."""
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
        pieces = [priced for _, change in new for priced in _before_and_after(change)]
        distinct = {piece.digest: (graph, piece) for graph, piece in pieces}
        with self._npu.expecting_failures():
            found = self._npu.each(self._time, [*distinct.values()], self._report)
        times = dict(zip(distinct, found, strict=True))
        each = [times[piece.digest] for _, piece in pieces]
        for (kind, _), before, after in zip(new, each[::2], each[1::2], strict=True):
            self._known[kind] = Times(before, after)
        return [self._known.get(kind, Times()) for kind in kinds]

    def alone(self, graph: Graph, nodes: Sequence[int]) -> int | None:
        """Give the microseconds that these nodes take, with nothing around them."""
        with self._npu.expecting_failures():
            return self._time((graph, cut_out(graph, nodes)))

    def _time(self, priced: tuple[Graph, Piece]) -> int | None:
        """An op with no cost is not free. It costs what its relative does, or else its bytes."""
        graph, piece = priced
        try:
            found = self._npu.estimate(piece)
        except ChildError:
            return None
        if found.uncosted_ops and (costed := _with_relatives(piece)) is not piece:
            with contextlib.suppress(ChildError):
                found = self._npu.estimate(costed)
        values = (n for node in found.uncosted_nodes for n in _ends(graph, node))
        moved = sum(_bytes_on_the_npu(graph.values[name]) for name in values)
        return found.microseconds + math.ceil(moved / _NPU_BYTES_PER_US)

    def _report(self, done: int, total: int) -> None:
        self._progress("looking for faster forms", done, total)


def _with_relatives(piece: Piece) -> Piece:
    model = schema.parse(piece.skeleton.model)
    if not (uncosted := [node for node in model.graph.node if node.op_type in _RELATIVES]):
        return piece
    for node in uncosted:
        node.op_type = _RELATIVES[node.op_type]
    skeleton = piece.skeleton._replace(model=model.SerializeToString())
    return piece._replace(skeleton=skeleton, digest=digest(f"{piece.digest} costed".encode()))


def _ends(graph: Graph, node: int) -> list[str]:
    return [*graph.reads[node][:1], *graph.writes[node]]


def _bytes_on_the_npu(value: Value) -> int:
    """It holds floats in 16 bits."""
    return 2 * value.elements if value.is_float else value.size


def _before_and_after(change: Change) -> list[tuple[Graph, Piece]]:
    graph, edit, on_npu = change
    old = _neighbourhood(graph, graph.only_live(graph.named(edit.removed)), on_npu)
    after = edited(graph, [edit])
    new = after.only_live(after.named([*graph.names(old), *edit.stands_for]))
    return [(graph, cut_out(graph, old)), (after, cut_out(after, new))]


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
