"""What quantisation cost, apart from what the NPU does: a comparison with the float model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnx_inlay.artifact.plan import ErrorGrowth, OutputLoss, QuantisationLoss, Verification
from onnx_inlay.compiler.analysis.masks import real_elements, with_other_padding
from onnx_inlay.compiler.compare import metrics
from onnx_inlay.compiler.compare.end_to_end import EndToEnd
from onnx_inlay.compiler.compare.marks import FAR_WORSE, ONE_STEP
from onnx_inlay.compiler.compare.oracle import Oracle
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import DEQUANTISE, QUANTISE, Graph
from onnx_inlay.compiler.ir.order import execution_order
from onnx_inlay.compiler.request import Job
from onnx_inlay.errors import InputError
from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import NodeProto
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed, run_on_cpu

_MOST_LISTED = 5
_HURT_DB, _HURT_TOP1 = 10.0, 0.9
"""An error of a third of the signal, or another top answer one time in ten."""
_FLOOR = 1 / 32
_PASSING_ON = ops.RESHAPES | {"Add", QUANTISE, DEQUANTISE}
_RUINED_SLICE_DB = 3.0
"""The error is nearly as large as the values."""


def with_quantisation_loss(
    found: Verification, job: Job, original: Job, end: EndToEnd, actual: Sequence[Feed], cpu: Cpu
) -> Verification:
    """`original` is the float model, and `actual` the artifact's outputs."""
    graph, wanted = end.graph, original_outputs(original, end.feeds, cpu)
    names = [name for name, value in wanted[0].items() if _alike(value, actual[0].get(name))]
    if not names:
        raise InputError(
            f"the reference {original.source.name} has no output with the name and shape of one "
            f"of {job.source.name}. Give the model that it was quantised from."
        )
    in_float = EndToEnd(Oracle(original, cpu), end.reference, end.noise_model)
    sides = [in_float.unpadded(side) for side in (wanted, end.expected, actual)]
    outputs = [_loss(name, sides, _holds_scores(graph, name)) for name in names]
    growth = _growth(job, original, end.feeds[0], with_other_padding(graph, end.feeds[0]), cpu)
    loss = QuantisationLoss(Path(original.source.name).name, outputs, growth)
    reasons = [found.reason, *map(_warning, outputs)]
    return replace(found, reason="; ".join(filter(None, reasons)) or None, quantisation=loss)


def original_outputs(original: Job, feeds: Sequence[Feed], cpu: Cpu) -> list[Feed]:
    try:
        return cpu.run(original.skeleton, feeds)
    except ChildError as error:
        raise InputError(
            f"the reference {original.source.name} fails with these inputs: "
            f"{plain_message(error)}. Give the model that the source was quantised from."
        ) from None


def _holds_scores(graph: Graph, name: str) -> bool:
    """One row for each item, or the result of a Softmax, or of a product with no sum after it."""
    node = graph.producer.get(name)
    while node is not None and graph.nodes[node].op_type in _PASSING_ON:
        computed = [read for read in graph.reads[node] if not graph.is_constant(read)]
        node = graph.producer.get(computed[0]) if len(computed) == 1 else None
    last = "" if node is None else graph.nodes[node].op_type
    return len(graph.values[name].dims) < 3 or any(
        op in last for op in ("Softmax", "MatMul", "Gemm")
    )


def _loss(name: str, runs: Sequence[Sequence[Feed]], holds_scores: bool) -> OutputLoss:
    """`runs` are the float model's, the source's and the artifact's."""
    right, *sides = ([feed[name] for feed in run] for run in runs)
    source_db, artifact_db = (round(_snr(right, side), 1) for side in sides)
    loss, first = OutputLoss(name, source_db, artifact_db, None, None), right[0]
    if first.dtype.kind != "f":
        return loss
    worst_slice = min(map(_worst_slice, right, sides[0]))
    loss = replace(loss, source_slice_db=round(worst_slice, 1))
    if not (holds_scores and first.ndim and first.shape[-1] > 1):
        return loss
    is_real = np.concatenate([x.any(-1).ravel() for x in right])
    best, *others = (
        np.concatenate([x.argmax(-1).ravel() for x in side]) for side in (right, *sides)
    )
    shares = ((best == other)[is_real].mean() if is_real.any() else 1 for other in others)
    source_top1, artifact_top1 = (round(float(share), 4) for share in shares)
    return replace(loss, source_top1=source_top1, artifact_top1=artifact_top1)


def _warning(loss: OutputLoss) -> str | None:
    opening = f"quantisation hurt output {loss.name!r}: on the CPU it"
    if loss.source_top1 is not None and loss.source_top1 < _HURT_TOP1:
        return f"{opening} keeps {loss.source_top1:.0%} of the float model's top answers"
    if loss.source_db < _HURT_DB:
        return f"{opening} scores {loss.source_db:.1f} dB"
    if loss.source_slice_db is not None and loss.source_slice_db < _RUINED_SLICE_DB:
        return f"{opening} scores {loss.source_slice_db:.1f} dB in one row, column or channel"
    return None


def _growth(job: Job, original: Job, feed: Feed, other: Feed | None, cpu: Cpu) -> list[ErrorGrowth]:
    """Quantisers keep most tensors' names, which is how the two models are lined up."""
    graph = original.model.graph
    written = {name for node in job.model.graph.node for name in node.output}
    shared = [name for node in graph.node for name in node.output if name and name in written]
    try:
        scores = cpu.call(_tensor_scores, original.skeleton, job.skeleton, shared, feed, other)
    except ChildError:
        return []
    nodes = [graph.node[index] for index in execution_order(graph)]
    scores = _as_far_as_it_reaches(nodes, scores)
    found, reached = [], dict[str, float]()
    for node in nodes:
        before = min((reached.get(name, ONE_STEP) for name in node.input), default=ONE_STEP)
        for name in node.output:
            reached[name] = min(scores.get(name, before), ONE_STEP)
            if (lost := round(before - reached[name], 1)) > 0:
                found.append(ErrorGrowth(name, node.name, round(reached[name], 1), lost))
    # The same fall adds more error lower down, so they are ranked by the error that they add.
    found.sort(key=lambda at: 10 ** (-(at.snr_db + at.lost_db) / 10) - 10 ** (-at.snr_db / 10))
    return found[:_MOST_LISTED]


def _as_far_as_it_reaches(nodes: Sequence[NodeProto], scores: dict[str, float]) -> dict[str, float]:
    """Leave out each value whose readers all score far better: its change was on purpose.

    A quantiser drops a Relu and keeps its name, and people make a mask milder.
    """
    later: dict[str, float] = {}
    kept = {}
    for node in reversed(nodes):
        reaching = []
        for name in node.output:
            if name in scores and scores[name] + FAR_WORSE >= later.get(name, -np.inf):
                kept[name] = scores[name]
            reaching.append(kept.get(name, later.get(name, np.inf)))
        later |= {name: min(later.get(name, np.inf), *reaching) for name in node.input}
    return kept


def _tensor_scores(
    original: Skeleton, quantised: Skeleton, names: Sequence[str], feed: Feed, other: Feed | None
) -> dict[str, float]:
    """`other` has other padding. This runs in a child, so that the values need not be sent."""
    sides = []
    for skeleton, feeds in ((original, [feed, other or feed]), (quantised, [feed])):
        model = schema.parse(skeleton.model)
        del model.graph.output[:]
        model.graph.output.extend(schema.ValueInfoProto(name=name) for name in names)
        sides += run_on_cpu(skeleton._replace(model=model.SerializeToString()), feeds)
    right, again, found = sides
    scores = {}
    for name in (n for n in names if _alike(right[n], found[n]) and right[n].dtype.kind == "f"):
        real = real_elements(right[name], again[name])
        part = ... if real is None else real
        pair = right[name][part], found[name][part]
        is_ruined = (worst_slice := _worst_slice(*pair)) < _RUINED_SLICE_DB
        scores[name] = min(_snr(pair[:1], pair[1:]), worst_slice if is_ruined else np.inf)
    return scores


def _snr(expected: Sequence[Any], actual: Sequence[Any]) -> float:
    signal, other = (np.concatenate([x.ravel() for x in side]) for side in (expected, actual))
    return metrics.numbers(signal.astype(np.float64), other, 1e-30, np.inf).overall


def _worst_slice(expected: Any, actual: Any) -> float:
    floor = _FLOOR * min(metrics.rms(expected), 1) or 1
    return metrics.numbers(expected, actual, floor, np.inf).slice


def _alike(first: Any, second: Any) -> bool:
    arrays = isinstance(first, np.ndarray) and isinstance(second, np.ndarray)
    return arrays and first.shape == second.shape and first.dtype.kind == second.dtype.kind != "O"
