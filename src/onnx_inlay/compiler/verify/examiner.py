"""Run pieces on the target with the CPU's own values at their inputs, and judge what comes out."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Literal, NamedTuple

from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.pieces import Piece, side_by_side
from onnx_inlay.compiler.partition.placement import Placement
from onnx_inlay.compiler.verify.metrics import (
    BROKEN,
    EXACT,
    Standard,
    exceeds_fp16,
    scores,
    show,
)
from onnx_inlay.compiler.verify.noise_model import twin
from onnx_inlay.compiler.verify.reference import Reference
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.storage.stamps import digest

# docs/verifying.md gives the measurements behind these.
_BEYOND_DOUBT = 50.0
_STRICT = Standard(enough=35, floor=10, margin=10)
_LENIENT = Standard(enough=20, floor=0, margin=12)
_GROUPS_IN_A_WINDOW = 8


class Symptom(NamedTuple):
    kind: Literal["offering", "building", "running", "values"]
    detail: str


Test = Callable[[Piece], Symptom | None]


class Fault(NamedTuple):
    nodes: Sequence[int]
    symptom: Symptom
    test: Test
    """Shows the symptom again on any piece that has the fault."""
    standard: Standard | None = None
    """Set where the test judges a piece's own outputs, so that many can be judged at once."""


class TrialError(Exception):
    """A piece gave no values to judge."""

    def __init__(self, kind: Literal["offering", "building", "running"], cause: object) -> None:
        self.symptom = Symptom(kind, f"{kind} it failed: {plain_message(cause)}")


class Examiner:
    def __init__(
        self, graph: Graph, devices: Devices, reference: Reference | None, min_snr: float | None
    ) -> None:
        """Without a reference, pieces are only built."""
        self._graph, self.reference = graph, reference
        self._store, self._cpu, self._npu = devices
        self._demanded = None if min_snr is None else Standard(min_snr, min_snr)

    def examine(
        self, pieces: Sequence[Piece], placement: Placement, progress: Progress
    ) -> tuple[list[float | None], list[Fault]]:
        """Each piece's worst score, and the faults in any of them."""
        if self.reference:
            self.reference.learn(n for p in pieces for n in (*p.inputs.values(), *p.outputs))
        work = partial(self._examine, placement=placement)
        results = self._npu.each(
            work, pieces, partial(progress, "verifying" if self.reference else "checking")
        )
        return [score for score, _ in results], [fault for _, found in results for fault in found]

    def test(self, piece: Piece, standard: Standard | None = None) -> Symptom | None:
        """Without a standard, any values will do."""
        try:
            if standard:
                return _wrong_values(self._shortfalls(piece, self._scores(piece), standard))
            self.outputs_of(piece)
        except TrialError as failure:
            return failure.symptom
        return None

    def outputs_of(self, piece: Piece, *, whole: bool = True) -> list[Feed]:
        try:
            built = self._npu.build(piece)
        except ChildError as error:
            raise TrialError("building", error) from None
        if len(built.declined) == len(piece.nodes):
            raise TrialError("offering", "the plugin takes none of it")
        if whole and built.added and not built.declined:
            raise TrialError("building", f"the plugin refuses a {built.added[0]} that it needs")
        if self.reference is None:
            return []
        feeds = self.reference.feeds_for(piece)
        try:
            return self._npu.run(built.model, feeds)
        except ChildError as error:
            raise TrialError("running", error) from None

    def wrong_among(
        self, parts: Sequence[Sequence[int]], placement: Placement, standard: Standard
    ) -> list[Fault]:
        """Judge many small parts in one build. A part that cannot be built alone is passed over."""
        piece = side_by_side(self._graph, parts, placement.exposed)
        try:
            short = self._shortfalls(piece, self._scores(piece), standard) if parts else {}
        except TrialError:
            halves = (parts[: len(parts) // 2], parts[len(parts) // 2 :]) if parts[1:] else ()
            return [f for half in halves for f in self.wrong_among(half, placement, standard)]
        faults = []
        for part in parts:
            written = (name for node in part for name in self._graph.writes[node])
            if symptom := _wrong_values({name: short[name] for name in written if name in short}):
                faults.append(self._fault(part, symptom, standard))
        return faults

    def overflows(self, nodes: Sequence[int]) -> bool:
        """Is a value at these nodes' edges too large for fp16?"""
        names = list(chain(*self._graph.boundary(nodes)))
        return bool(self.reference and exceeds_fp16(self.reference.values(names), names))

    def _examine(self, piece: Piece, placement: Placement) -> tuple[float | None, list[Fault]]:
        nodes = self._graph.only_live(piece.nodes)
        try:
            if self.reference is None:
                self.outputs_of(piece)
                return None, []
            arrays = (array for feed in self.reference.feeds_for(piece) for array in feed.values())
            inputs = [digest(array.tobytes()) for array in arrays]
            note = self._npu.key("verdict", piece.digest, inputs, self._demanded)
            if (passed := self._store.recall(note)) is not None:
                return passed, []
            found = self._scores(piece, whole=True)
        except TrialError as failure:
            return None, [Fault(nodes, failure.symptom, self.test)]
        worst = min(found.values(), default=EXACT)
        if not (faults := self._judge(piece, found, placement)):
            self._store.remember(note, worst)
        return worst, faults

    def _judge(self, piece: Piece, found: Mapping[str, float], placement: Placement) -> list[Fault]:
        """Rounding over many nodes can look like a wrong kernel. Over a few it cannot."""
        nodes = self._graph.only_live(piece.nodes)
        standard = self._demanded or _LENIENT
        if not self._demanded and min(found.values(), default=EXACT) < _BEYOND_DOUBT:
            tilings = self._tilings(nodes, placement)
            faults = [
                f for windows in tilings for f in self.wrong_among(windows, placement, _STRICT)
            ]
            # A mask's huge constant overflows in fp16, and does no harm.
            if faults and not self._shortfalls(piece, found, _STRICT):
                faults = [fault for fault in faults if not self.overflows(fault.nodes)]
            if faults:
                return faults
        symptom = _wrong_values(self._shortfalls(piece, found, standard))
        return [self._fault(nodes, symptom, standard)] if symptom else []

    def _tilings(self, nodes: Sequence[int], placement: Placement) -> list[list[list[int]]]:
        """Two staggered rows of windows, so that neighbours are together in at least one."""
        groups = [self._graph.only_live(group.nodes) for group in placement.groups(nodes)]
        size = _GROUPS_IN_A_WINDOW
        return [
            [list(chain(*groups[max(i, 0) : i + size])) for i in range(start, len(groups), size)]
            for start in ((0, -size // 2) if len(groups) > size else (0,))
        ]

    def _fault(self, nodes: Sequence[int], symptom: Symptom, standard: Standard) -> Fault:
        return Fault(nodes, symptom, partial(self.test, standard=standard), standard)

    def _expected(self, piece: Piece) -> list[Feed]:
        assert self.reference is not None
        self.reference.learn([*piece.inputs.values(), *piece.outputs])
        return self.reference.values(piece.outputs)

    def _scores(self, piece: Piece, *, whole: bool = False) -> dict[str, float]:
        expected = self._expected(piece)
        return scores(self._graph, expected, self.outputs_of(piece, whole=whole), piece.outputs)

    def _shortfalls(
        self, piece: Piece, found: Mapping[str, float], standard: Standard
    ) -> dict[str, float]:
        assert self.reference is not None
        doubtful = {name: score for name, score in found.items() if score < standard.enough}
        noise = dict.fromkeys(doubtful, EXACT)
        if any(score >= standard.floor for score in doubtful.values()):
            noisy = twin(self._graph, piece.skeleton, range(len(piece.nodes)), piece.inputs)
            with contextlib.suppress(ChildError):
                outputs = self._cpu.run(noisy, self.reference.feeds_for(piece))
                noise = scores(self._graph, self._expected(piece), outputs, doubtful)
        return {
            name: score for name, score in doubtful.items() if score < standard.bar(noise[name])
        }


def _wrong_values(shortfalls: Mapping[str, float]) -> Symptom | None:
    if not shortfalls:
        return None
    worst = min(shortfalls.values())
    verb = "gives" if worst == BROKEN else "is wrong:"
    against = "" if worst == BROKEN else " against the CPU"
    return Symptom("values", f"the NPU {verb} {show(worst)}{against}")
