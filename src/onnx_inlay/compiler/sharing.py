"""Build the partitions of all variants again, over one set of weights."""

import math
from collections.abc import Sequence
from pathlib import Path

from onnx_inlay.compiler.assembly import Part
from onnx_inlay.compiler.execution.devices import Devices
from onnx_inlay.compiler.numerics.judge import MANY_NODES
from onnx_inlay.compiler.stages import Settled
from onnx_inlay.compiler.verify.trials import Inputs, Trials, worst_verdict, wrong_values
from onnx_inlay.errors import CompileError, VerificationError
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message

_CURE = "Compile without --share-weights."


def share_weights(
    parts: Sequence[Part], done: Sequence[Settled], folder: Path, devices: Devices
) -> list[Part]:
    """Each partition is checked again, in the process that built it."""
    owned = [(one, piece) for one in done for piece in one.cut.pieces()]
    feeds = [one.reference.feeds_for(piece) if one.reference else [] for one, piece in owned]
    models = [folder / f"piece{index}.onnx" for index in range(len(owned))]
    try:
        results = devices.npu.build_together([piece for _, piece in owned], models, feeds)
    except ChildError as error:
        raise CompileError(
            f"the weights cannot be shared: {plain_message(error)}. {_CURE}"
        ) from None
    for (one, piece), actual in zip(owned, results, strict=True):
        if one.reference:
            inputs, nodes = (
                Inputs(one.reference.feeds_for),
                one.cut.prepared.graph.only_live(piece.nodes),
            )
            trials, exposed = Trials(one.cut, devices), one.cut.placement.exposed
            verdicts = trials.judge([nodes], exposed, inputs, MANY_NODES, math.inf, actual)
            if symptom := wrong_values(worst_verdict(verdicts.values()), inputs):
                raise VerificationError(f"with shared weights, {symptom.detail}. {_CURE}")
    shared = iter(models)
    return [
        part._replace(built=[piece._replace(model=next(shared)) for piece in part.built])
        for part in parts
    ]
