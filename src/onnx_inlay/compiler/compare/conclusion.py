"""Say what the verdicts on a model's outputs amount to."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnx_inlay.artifact.plan import OutputCheck, Verification
from onnx_inlay.compiler.compare.end_to_end import EndToEnd, shortfall
from onnx_inlay.compiler.compare.fidelity import Fidelity
from onnx_inlay.compiler.compare.judge import CLEAN, USABLE, Verdict
from onnx_inlay.compiler.compare.metrics import BROKEN, Score
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.request import Checks
from onnx_inlay.ort.sessions import Feed

_LEAST_FOR_QUANTISED = 10.0
"""Decibels. Any two runtimes round a quantised network differently, layer after layer."""


def acceptable(graph: Graph, verdict: Verdict) -> bool:
    if verdict.is_right or verdict.outcome == "wrong":
        return verdict.is_right
    is_quantised = verdict.score.metric == "snr" and graph.quantises_activations(graph.live)
    return is_quantised and verdict.score.overall >= _LEAST_FOR_QUANTISED


def lowest(verdicts: Mapping[str, Verdict]) -> float | None:
    """The worst score in decibels, or None if no output is compared."""
    return min((verdict.score.overall for verdict in verdicts.values()), default=None)


def conclude(
    end: EndToEnd,
    actual: Sequence[Feed],
    verdicts: Mapping[str, Verdict],
    host: str,
    demand: float | None = None,
    doubts: Sequence[str] = (),
) -> Verification:
    """`doubts` are other reasons why the check cannot tell."""
    graph, run, doubts = end.reference.graph, end.source_run, list(doubts)
    ruined = {name: found for name, found in verdicts.items() if not acceptable(graph, found)}
    if ruined:
        simulated = next(iter(ruined.values())).simulated
        doubts.append(
            f"it gives {shortfall(ruined)}, and rounding on the CPU alone gives {simulated}, "
            "so the outputs cannot show a fault. Judge it by its task"
        )
    if run.random:
        doubts.append(f"output {min(run.random)!r} differs between two runs of the source")
    elif all(_is_empty(value) for feed in run.outputs for value in feed.values()):
        doubts.append("every output is empty for these inputs, so nothing was compared")
    checks = [
        _check(graph, value.name, verdicts.get(value.name), demand)
        for value in graph.model.graph.output
    ]
    # The decibels of rows, and of labels that differ, leave out what does not match.
    exact = {
        n: v for n, v in verdicts.items() if v.score.agreement == 1 and v.score.metric != "rows"
    }
    worst = lowest(exact)
    return Verification(
        "inconclusive" if doubts else "verified",
        "; ".join(doubts or _caveats(end, actual, verdicts)) or None,
        host,
        run.label,
        None if worst is None else round(worst, 1),
        checks,
    )


def against_the_float_model(
    found: Verification, fidelity: Fidelity, inputs: str, checks: Checks
) -> Verification:
    """`found` has compared the artifact with its QDQ graph, which shows faults but not the loss."""
    least = USABLE.overall if checks.min_snr is None else checks.min_snr
    outputs = [_loss(name, score, least) for name, score in fidelity.scores.items()]
    found = replace(found, inputs=inputs, outputs=outputs, metric=fidelity.metric)
    found = replace(found, snr_db=round(fidelity.snr_db, 1))
    if found.status != "verified":
        return found
    if checks.demands or all(check.passed for check in outputs):
        is_lost = fidelity.slice_db < USABLE.slice
        caveat = f"one row, column or channel keeps only {fidelity.slice_db:.1f} dB"
        return replace(found, reason=caveat if is_lost else None)
    reason = (
        f"quantising leaves {fidelity.snr_db:.1f} dB of the float model's answer, which may be too "
        "little. Judge it by its task with --metric and --min-metric, or try --quantize auto"
    )
    return replace(found, status="inconclusive", reason=reason)


def _loss(name: str, score: Score, least: float) -> OutputCheck:
    if score.metric != "snr":
        mark = USABLE.share(score)
        return OutputCheck(
            name, score.metric, round(score.agreement, 4), score.agreement >= mark, mark
        )
    overall, part = round(score.overall, 1), round(score.slice, 1)
    return OutputCheck(name, "snr", overall, overall >= least, least, part)


def _caveats(end: EndToEnd, actual: Sequence[Feed], verdicts: Mapping[str, Verdict]) -> list[str]:
    caveats = []
    low = [found for found in verdicts.values() if found.score.overall < CLEAN.overall]
    if low:
        simulated = [found.simulated.overall for found in low if found.simulated]
        noise = f": the noise model gives {min(simulated):.1f} dB" if simulated else ""
        caveats.append(
            f"rounding adds up in this model{noise}. Judge it by its task, or set --min-snr"
        )
    if end.source_run.rounds_inputs and verdicts:
        how, outputs = end.source_run.other_outputs
        score = end.worst_against(outputs, actual).overall
        caveats.append(
            "the source's accuracy_level makes the CPU round where the NPU does not. "
            f"Against the source {how}, the score is {score:.1f} dB"
        )
    return caveats


def _check(graph: Graph, name: str, verdict: Verdict | None, demand: float | None) -> OutputCheck:
    if verdict is None:
        return OutputCheck(name, "random", None, None)
    score, passed = verdict.score, acceptable(graph, verdict)
    if score.metric != "snr":
        mark = USABLE.share(score)
        return OutputCheck(name, score.metric, round(score.agreement, 4), passed, mark)
    usual = _LEAST_FOR_QUANTISED if graph.quantises_activations(graph.live) else USABLE.overall
    part = None if score.overall == BROKEN else round(score.slice, 1)
    return OutputCheck(name, "snr", round(score.overall, 1), passed, demand or usual, part)


def _is_empty(value: object) -> bool:
    return isinstance(value, np.ndarray) and not value.size
