"""Build the partitions of all variants again, over one set of weights."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from onnx_inlay.compiler.compare.judge import worst
from onnx_inlay.compiler.compare.marks import USABLE
from onnx_inlay.compiler.diagnose.piece_runner import Inputs, PieceRunner, failure_in
from onnx_inlay.compiler.emit.assembly import Part
from onnx_inlay.compiler.execution.devices import Devices
from onnx_inlay.compiler.interface.integers import new_names
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.partition.size_limit import context_bytes
from onnx_inlay.errors import CompileError, VerificationError
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed

_CURE = "Compile without --share-weights."


def share_weights(
    parts: Sequence[Part],
    inputs: Sequence[Inputs | None],
    sets: Sequence[int],
    folder: Path,
    devices: Devices,
) -> list[Part]:
    """Where a variant has inputs, each partition is checked again in the process that built it.

    If the parts are divided into numbered `sets`, each set gets binaries of its own.
    """
    pairs = zip(parts, inputs, strict=True)
    owned = [(part.cut, own, piece) for part, own in pairs for piece in part.cut.pieces()]
    feeds = [own.feeds_for(piece) if own else [] for _, own, piece in owned]
    models = [folder / f"piece{index}.onnx" for index in range(len(owned))]
    pieces, limit = [piece for *_, piece in owned], devices.npu.target.largest_context
    in_sets = zip(parts, sets or [0] * len(parts), strict=True)
    binaries = [(own, number) for part, own in in_sets for number in _binaries(part.cut, limit)]
    results: dict[int, list[Feed]] = {}
    for binary in dict.fromkeys(binaries):
        members = [index for index, number in enumerate(binaries) if number == binary]
        chosen = [pieces[n] for n in members], [models[n] for n in members]
        try:
            found = devices.npu.build_together(*chosen, [feeds[n] for n in members])
        except ChildError as error:
            raise CompileError(
                f"the weights cannot be shared: {plain_message(error)}. {_CURE}"
            ) from None
        results |= zip(members, found, strict=True)
    for index, (cut, own, piece) in enumerate(owned):
        nodes = cut.prepared.graph.only_live(piece.nodes)
        old = {new: old for old, new in new_names(cut.integer_edges).items()}
        actual = [{old.get(name, name): each[name] for name in each} for each in results[index]]
        verdicts = PieceRunner(cut, devices).judge([nodes], own, actual) if own else {}
        poor = (found for found in verdicts.values() if not USABLE.met_by(found.score))
        if failure := failure_in(worst(poor)):
            raise VerificationError(f"with shared weights, {failure}. {_CURE}")
    shared = iter(models)
    return [
        part._replace(built=[piece._replace(model=next(shared)) for piece in part.built])
        for part in parts
    ]


def _binaries(cut: Cut, limit: int) -> Iterator[int]:
    """The one that each partition goes into. Variants have their weights in one order."""
    graph, number, held = cut.prepared.graph, 0, 0
    for nodes in cut.npu_partitions:
        size = sum(context_bytes(graph, node) for node in nodes)
        if held and held + size > limit:
            number, held = number + 1, 0
        held += size
        yield number
