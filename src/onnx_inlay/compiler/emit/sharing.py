"""Build the partitions of all variants again, over one set of weights."""

from collections.abc import Sequence
from pathlib import Path

from onnx_inlay.compiler.check.judge import USABLE, worst
from onnx_inlay.compiler.check.piece_runner import Inputs, PieceRunner, failure_in
from onnx_inlay.compiler.emit.assembly import Part
from onnx_inlay.compiler.execution.devices import Devices
from onnx_inlay.errors import CompileError, VerificationError
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message

_CURE = "Compile without --share-weights."


def share_weights(
    parts: Sequence[Part], inputs: Sequence[Inputs | None], folder: Path, devices: Devices
) -> list[Part]:
    """Where a variant has inputs, each partition is checked again in the process that built it."""
    pairs = zip(parts, inputs, strict=True)
    owned = [(part.cut, own, piece) for part, own in pairs for piece in part.cut.pieces()]
    feeds = [own.feeds_for(piece) if own else [] for _, own, piece in owned]
    models = [folder / f"piece{index}.onnx" for index in range(len(owned))]
    try:
        results = devices.npu.build_together([piece for *_, piece in owned], models, feeds)
    except ChildError as error:
        raise CompileError(
            f"the weights cannot be shared: {plain_message(error)}. {_CURE}"
        ) from None
    for (cut, own, piece), actual in zip(owned, results, strict=True):
        nodes = cut.prepared.graph.only_live(piece.nodes)
        verdicts = PieceRunner(cut, devices).judge([nodes], own, actual) if own else {}
        poor = (found for found in verdicts.values() if not USABLE.met_by(found.score))
        if failure := failure_in(worst(poor)):
            raise VerificationError(f"with shared weights, {failure}. {_CURE}")
    shared = iter(models)
    return [
        part._replace(built=[piece._replace(model=next(shared)) for piece in part.built])
        for part in parts
    ]
