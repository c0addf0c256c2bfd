"""What quantisation cost, apart from what the NPU does: a comparison with the float model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnx_inlay.artifact.plan import ErrorGrowth, OutputLoss, QuantisationLoss, Verification
from onnx_inlay.compiler.check import metrics
from onnx_inlay.compiler.check.source_run import SourceRun
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir.order import execution_order
from onnx_inlay.compiler.request import Job
from onnx_inlay.errors import InputError
from onnx_inlay.formats import schema
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed, run_on_cpu

_MOST_LISTED = 5
_CLEAN = 60.0
"""Decibels. A fall to this, from an exact input, is no growth to speak of."""
_HURT_DB, _HURT_TOP1 = 10.0, 0.9
"""An error of a third of the signal, or another top answer one time in ten."""
_SCORE_WORDS = ("logit", "prob", "score")


def with_quantisation_loss(
    found: Verification, job: Job, original: Job, run: SourceRun, actual: Sequence[Feed], cpu: Cpu
) -> Verification:
    """`original` is the float model, and `actual` the artifact's outputs."""
    wanted = original_outputs(original, run, cpu)
    names = [name for name, value in wanted[0].items() if _alike(value, actual[0].get(name))]
    if not names:
        raise InputError(
            f"the reference {original.source.name} has no output with the name and shape of one "
            f"of {job.source.name}. Give the model that it was quantised from."
        )
    outputs = [_loss(name, wanted, run.outputs, actual) for name in names]
    growth = _growth(job, original, run.feeds[0], cpu)
    loss = QuantisationLoss(Path(original.source.name).name, outputs, growth)
    reasons = [found.reason, *map(_warning, outputs)]
    return replace(found, reason="; ".join(filter(None, reasons)) or None, quantisation=loss)


def original_outputs(original: Job, run: SourceRun, cpu: Cpu) -> list[Feed]:
    try:
        return cpu.run(original.skeleton, run.feeds)
    except ChildError as error:
        raise InputError(
            f"the reference {original.source.name} fails with {run.label}: "
            f"{plain_message(error)}. Give the model that the source was quantised from."
        ) from None


def _loss(
    name: str, wanted: Sequence[Feed], quantised: Sequence[Feed], actual: Sequence[Feed]
) -> OutputLoss:
    right, *sides = ([feed[name] for feed in side] for side in (wanted, quantised, actual))
    source_db, artifact_db = (round(_snr(right, side), 1) for side in sides)
    first = right[0]
    named = any(word in name.lower() for word in _SCORE_WORDS)
    if not (
        first.dtype.kind == "f" and first.ndim and first.shape[-1] > 1 and (first.ndim < 3 or named)
    ):
        return OutputLoss(name, source_db, artifact_db, None, None)
    best, *others = (
        np.concatenate([x.argmax(-1).ravel() for x in side]) for side in (right, *sides)
    )
    source_top1, artifact_top1 = (round(float((best == other).mean()), 4) for other in others)
    return OutputLoss(name, source_db, artifact_db, source_top1, artifact_top1)


def _warning(loss: OutputLoss) -> str | None:
    opening = f"quantisation hurt output {loss.name!r}: on the CPU it"
    if loss.source_top1 is not None and loss.source_top1 < _HURT_TOP1:
        return f"{opening} keeps {loss.source_top1:.0%} of the float model's top answers"
    return f"{opening} scores {loss.source_db:.1f} dB" if loss.source_db < _HURT_DB else None


def _growth(job: Job, original: Job, feed: Feed, cpu: Cpu) -> list[ErrorGrowth]:
    """Quantisers keep most tensors' names, which is how the two models are lined up."""
    graph = original.model.graph
    written = {name for node in job.model.graph.node for name in node.output}
    shared = [name for node in graph.node for name in node.output if name and name in written]
    try:
        scores = cpu.call(_tensor_scores, original.skeleton, job.skeleton, shared, feed)
    except ChildError:
        return []
    found, reached = [], dict[str, float]()
    for node in (graph.node[index] for index in execution_order(graph)):
        before = min((reached.get(name, _CLEAN) for name in node.input), default=_CLEAN)
        for name in node.output:
            reached[name] = min(scores.get(name, before), _CLEAN)
            if (lost := round(before - reached[name], 1)) > 0:
                found.append(ErrorGrowth(name, node.name, round(reached[name], 1), lost))
    # The same fall adds more error lower down, so they are ranked by the error that they add.
    found.sort(key=lambda at: 10 ** (-(at.snr_db + at.lost_db) / 10) - 10 ** (-at.snr_db / 10))
    return found[:_MOST_LISTED]


def _tensor_scores(
    original: Skeleton, quantised: Skeleton, names: Sequence[str], feed: Feed
) -> dict[str, float]:
    """This runs in a child, so that the values need not be sent anywhere."""
    sides = []
    for skeleton in (original, quantised):
        model = schema.parse(skeleton.model)
        del model.graph.output[:]
        model.graph.output.extend(schema.ValueInfoProto(name=name) for name in names)
        sides += run_on_cpu(skeleton._replace(model=model.SerializeToString()), [feed])
    right, other = sides
    floats = (n for n in names if _alike(right[n], other[n]) and right[n].dtype.kind == "f")
    return {name: _snr([right[name]], [other[name]]) for name in floats}


def _snr(expected: Sequence[Any], actual: Sequence[Any]) -> float:
    signal, other = (np.concatenate([x.ravel() for x in side]) for side in (expected, actual))
    return metrics.numbers(signal.astype(np.float64), other, 1e-30, np.inf).overall


def _alike(first: Any, second: Any) -> bool:
    arrays = isinstance(first, np.ndarray) and isinstance(second, np.ndarray)
    return arrays and first.shape == second.shape and first.dtype.kind == second.dtype.kind != "O"
