"""The two checks of a whole model: after preparation, and as the finished artifact."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.pieces import Piece
from onnx_inlay.compiler.verify.examiner import Examiner, Fault, Symptom, TrialError
from onnx_inlay.compiler.verify.metrics import BROKEN, EXACT, Standard, show
from onnx_inlay.compiler.verify.reference import CLOSE, Reference
from onnx_inlay.errors import VerificationError
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed

_FAITHFUL = Standard(enough=CLOSE, floor=BROKEN + 1)
_EXPLAINED = Standard(enough=20, floor=BROKEN + 1, margin=12)


class Ending(NamedTuple):
    worst: float | None
    """None if no output can be compared."""
    rounding_alone: float | None = None
    """The worst score of the noisy twin, where that explains a low one."""
    fault: Fault | None = None


def preparation_fault(graph: Graph, reference: Reference) -> str | None:
    """Optimising may change the answers no more than rounding to fp16 would."""
    try:
        found = reference.agreement(reference.values(reference.comparable))
    except ChildError as error:
        return f"the optimised graph fails on the CPU: {plain_message(error)}"
    if min(found.values(), default=EXACT) >= CLOSE:
        return None
    noise = reference.rounding_alone(graph.live)
    short = _below(found, {name: _FAITHFUL.bar(score) for name, score in noise.items()})
    return short and f"optimising it changed its answers: {short}"


def end_to_end(
    graph: Graph,
    examiner: Examiner,
    pieces: Sequence[Piece],
    outputs: Sequence[Feed],
    min_snr: float | None,
) -> Ending:
    reference = examiner.reference
    assert reference is not None
    found = reference.agreement(outputs)
    standard = _EXPLAINED if min_snr is None else Standard(min_snr, min_snr)
    worst = min(found.values(), default=None)
    if worst is None or worst >= (CLOSE if min_snr is None else min_snr):
        return Ending(worst)
    on_npu = set(chain(*(piece.nodes for piece in pieces)))
    noise = reference.rounding_alone(on_npu.union(*map(graph.successors, on_npu)))
    bars = {name: standard.bar(score) for name, score in noise.items()}
    if not (short := _below(found, bars)):
        return Ending(worst, min(noise.values()))
    if not pieces:
        raise VerificationError(
            f"the artifact differs from the source even on the CPU alone: {short}. "
            "Lower --min-snr, or pass --no-verify."
        )

    def impact(piece: Piece) -> Mapping[str, float]:
        """The model's scores if this piece alone ran on the NPU."""
        try:
            return reference.agreement(reference.outputs_with(examiner.outputs_of(piece)))
        except ChildError:
            return dict.fromkeys(bars, BROKEN)

    def test(piece: Piece) -> Symptom | None:
        try:
            short = _below(impact(piece), bars)
        except TrialError as failure:
            return failure.symptom
        return _spoils(short) if short else None

    guilty = min(pieces, key=lambda piece: min(s - bars[n] for n, s in impact(piece).items()))
    return Ending(worst, None, Fault(graph.only_live(guilty.nodes), _spoils(short), test))


def _spoils(shortfall: str) -> Symptom:
    return Symptom("values", f"its error on the NPU spoils the model's answer: {shortfall}")


def _below(found: Mapping[str, float], bars: Mapping[str, float]) -> str | None:
    short = [name for name, score in found.items() if score < bars[name]]
    return f"{show(found[short[0]])} at output {short[0]!r}" if short else None
