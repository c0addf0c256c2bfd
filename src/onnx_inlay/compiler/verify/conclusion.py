"""Say what the verdicts on a model's outputs amount to."""

from collections.abc import Mapping, Sequence

import numpy as np

from onnx_inlay.artifact.plan import OutputCheck, Verification
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.numerics.judge import MANY_NODES, Verdict
from onnx_inlay.compiler.numerics.metrics import BROKEN
from onnx_inlay.compiler.verify.end_to_end import EndToEnd, shortfall
from onnx_inlay.ort.sessions import Feed

_LEAST_FOR_QUANTISED = 10.0
"""Decibels. Any two runtimes round a quantised network differently, layer after layer."""


def acceptable(graph: Graph, verdict: Verdict) -> bool:
    if verdict.outcome != "rounding":
        return verdict.outcome == "right"
    numbers = verdict.score.metric == "snr"
    return numbers and _is_quantised(graph) and verdict.score.overall >= _LEAST_FOR_QUANTISED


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
    graph, answers, doubts = end.reference.graph, end.answers, list(doubts)
    ruined = {name: found for name, found in verdicts.items() if not acceptable(graph, found)}
    if ruined:
        simulated = next(iter(ruined.values())).simulated
        doubts.append(
            f"it gives {shortfall(ruined)}, and rounding on the CPU alone gives {simulated}, "
            "so the outputs cannot show a fault. Judge it by its task"
        )
    if answers.random:
        doubts.append(f"output {min(answers.random)!r} differs between two runs of the source")
    elif all(_is_empty(value) for feed in answers.outputs for value in feed.values()):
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
        answers.label,
        None if worst is None else round(worst, 1),
        checks,
    )


def _caveats(end: EndToEnd, actual: Sequence[Feed], verdicts: Mapping[str, Verdict]) -> list[str]:
    caveats = []
    low = [found for found in verdicts.values() if found.score.overall < MANY_NODES.enough.overall]
    if low:
        simulated = min(
            (found.simulated for found in low if found.simulated),
            key=lambda s: s.overall,
            default=None,
        )
        noise = f": the noise model gives {simulated.overall:.1f} dB" if simulated else ""
        caveats.append(
            f"rounding adds up in this model{noise}. Judge it by its task, or set --min-snr"
        )
    if end.answers.rounds_inputs and verdicts:
        how, outputs = end.answers.other_outputs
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
        mark = MANY_NODES.acceptable.share(score)
        return OutputCheck(name, score.metric, round(score.agreement, 4), passed, mark)
    usual = _LEAST_FOR_QUANTISED if _is_quantised(graph) else MANY_NODES.acceptable.overall
    part = None if score.overall == BROKEN else round(score.slice, 1)
    return OutputCheck(name, "snr", round(score.overall, 1), passed, demand or usual, part)


def _is_quantised(graph: Graph) -> bool:
    """Does it quantise activations, and not only weights?"""
    op_types = (graph.nodes[node].op_type for node in graph.live)
    return any("QuantizeLinear" in op_type or "QLinear" in op_type for op_type in op_types)


def _is_empty(value: object) -> bool:
    return isinstance(value, np.ndarray) and not value.size
