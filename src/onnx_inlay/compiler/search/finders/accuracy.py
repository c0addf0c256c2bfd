"""The issues in which the kernels are right, and their rounding or their fits cost too much."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

from onnx_inlay.compiler.compare import marks
from onnx_inlay.compiler.compare.end_to_end import EndToEnd, lowest, shortfall
from onnx_inlay.compiler.compare.marks import Marks
from onnx_inlay.compiler.compare.noise_model import KERNELS, ROUNDING, Noise
from onnx_inlay.compiler.diagnose import blame
from onnx_inlay.compiler.diagnose.piece_runner import Parts
from onnx_inlay.compiler.diagnose.probes import Part
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.finders.rounding import rounding_issues
from onnx_inlay.compiler.search.issue import Issue, Price, on_the_npu

_MOST_SIMULATED = 64
"""Copies. Each takes a run of the model on the CPU."""
_MOST_MOVED = 0.5
"""Of the model's compute. A demand that needs more on the CPU is out of the NPU's reach."""


def lost_precision(evaluation: Evaluation) -> Iterator[Issue]:
    """Light nodes that rounding ruins, if the answer is harmed and would gain much without them."""
    graph, cut, end = evaluation.graph, evaluation.cut, evaluation.end_to_end
    is_harmed = not all(marks.UNHARMED.met_by(v.score) for v in evaluation.verdicts.values())
    if not is_harmed or evaluation.meets_the_demand:
        return
    sampled, largest = evaluation.facts.sampled, evaluation.target.arithmetic.largest
    ruined = {node for probe in evaluation.probed.ruined for node in probe.nodes}
    # Not every copy of a loss ran alone, and an answer stays ruined until the last is cured.
    overflowing = {name for name, found in sampled.items() if found.high > largest}
    ruined.update(node for node in cut.on_npu if not overflowing.isdisjoint(graph.writes[node]))
    if not ruined:
        return
    evaluation.progress("finding where precision is lost", 0, 1)
    suspects = blame.around(cut, ruined) & blame.light_nodes(cut)
    before = end.simulated(cut.on_npu)
    least = max(marks.USABLE.margin(before) + marks.WORTHWHILE, 0)
    wanted = marks.UNHARMED.overall - marks.USABLE.overall
    quality, loss = (
        partial(_margin, marks.USABLE, ROUNDING),
        f"the model's answer fell to {before}",
    )
    for issue in rounding_issues(evaluation, quality, [suspects], least, wanted, loss):
        yield replace(issue, inputs=evaluation.inputs)


def ruined_outputs(evaluation: Evaluation) -> Iterator[Issue]:
    """Whatever it takes to bring each output up to its least mark."""
    cut, end, least_marks = evaluation.cut, evaluation.end_to_end, evaluation.least_marks
    if not (evaluation.ruined and cut.on_npu):
        return
    evaluation.progress("finding where precision is lost", 0, 1)
    name, worst = min(evaluation.ruined.items(), key=lambda it: least_marks.margin(it[1].score))
    noise, simulated = ROUNDING, least_marks.margin(end.simulated(cut.on_npu))
    if simulated >= 0:
        noise, simulated = KERNELS, least_marks.margin(end.simulated(cut.on_npu, KERNELS))
    # Where the simulation is kinder than the emulator, it must gain what the emulator lacks.
    least = max(simulated - least_marks.margin(worst.score), 0) if simulated >= 0 else 0
    wanted = marks.CLEAN.overall - marks.USABLE.overall if noise is ROUNDING else 0
    suspects, quality = [blame.light_nodes(cut), cut.on_npu], partial(_margin, least_marks, noise)
    loss = f"output {name!r} fell to {worst.score}"
    issues = rounding_issues(evaluation, quality, suspects, least + marks.SPARE, wanted, loss)
    for issue in issues:
        yield replace(issue, inputs=evaluation.inputs)


def still_ruined(evaluation: Evaluation) -> Iterator[Issue]:
    """The last resort, where the simulation blames nothing."""
    if evaluation.cut.on_npu and (short := shortfall(evaluation.ruined)):
        why = f"the model gives {short}, and no part alone is to blame"
        yield _leaving_the_npu(evaluation, [evaluation.cut.on_npu], why)


def _margin(least: Marks, noise: Noise, end: EndToEnd) -> blame.Quality:
    return lambda on_npu: least.margin(end.simulated(on_npu, noise))


def coarse_fusions(evaluation: Evaluation) -> Iterator[Issue]:
    """Chains of groups that are far worse together than alone."""
    probed = evaluation.probed
    alone = {node: score for group, score in probed.scores.items() for node in group}
    chains = [
        nodes
        for nodes, score in probed.chain_scores.items()
        if score
        < min(marks.ROUNDING, *(alone.get(node, marks.ROUNDING) for node in nodes))
        - marks.FUSING_LOSS
    ]
    yield from _falling_short(evaluation, chains)


def coarse_groups(evaluation: Evaluation) -> Iterator[Issue]:
    """One kind of group at a time, the worst first."""
    scores, kinds = evaluation.probed.scores, dict[str, list[Sequence[int]]]()
    for group in sorted(scores, key=scores.__getitem__):
        kinds.setdefault(reasons.op_types(evaluation.graph, group), []).append(group)
    for groups in (
        groups for groups in kinds.values() if scores[tuple(groups[0])] < marks.ROUNDING
    ):
        yield from _falling_short(evaluation, groups, only_the_worst=evaluation.evaluator.tunes)


def unmet_demand(evaluation: Evaluation) -> Iterator[Issue]:
    graph, cut, scores = evaluation.graph, evaluation.cut, evaluation.probed.scores
    demand, reached = evaluation.demand, lowest(evaluation.verdicts)
    if demand is None or reached is None or reached >= demand or not scores:
        return
    groups = _holding_the_excess(scores, reached, demand)
    moved = [node for node, reason in cut.on_cpu.items() if reason == reasons.FOR_ACCURACY]
    staying = total_macs(graph, cut.on_npu.difference(*groups))
    if staying and staying >= (1 - _MOST_MOVED) * total_macs(graph, [*cut.on_npu, *moved]):
        why = f"the model scores {reached:.1f} dB, short of {evaluation.evaluator.checks.demands}"
        yield replace(_leaving_the_npu(evaluation, groups, why), reason=reasons.FOR_ACCURACY)


def _holding_the_excess(scores: Mapping[Part, float], reached: float, demand: float) -> list[Part]:
    """The worst parts, as many as hold the share of the error that has to go."""
    ranked = sorted(scores, key=scores.__getitem__)
    errors = list(accumulate(10 ** (-scores[part] / 10) for part in ranked))
    excess = errors[-1] * (1 - 10 ** ((reached - demand - marks.SPARE) / 10))
    return ranked[: 1 + sum(error < excess for error in errors)]


def _leaving_the_npu(evaluation: Evaluation, sets: Iterable[Iterable[int]], why: str) -> Issue:
    """Any form of these nodes would round alike, so they must leave the NPU."""
    places = [evaluation.graph.names(sorted(nodes)) for nodes in sets]
    severity, reason = on_the_npu(evaluation, places), reasons.imprecise(why)
    return Issue("imprecise", places, why, severity, reason=reason)


def _falling_short(
    evaluation: Evaluation, parts: Parts, *, only_the_worst: bool = False
) -> Iterator[Issue]:
    """If the outputs are wrong or short of the demand, these parts may be why."""
    demand, reached = evaluation.demand, lowest(evaluation.verdicts)
    if not parts or reached is None:
        return
    is_off = any(v.outcome != "rounding" and not v.is_right for v in evaluation.verdicts.values())
    if is_off and evaluation.hunts:
        demand, only_the_worst = max(demand or 0, reached + marks.WORTHWHILE), False
    if demand is None or reached >= demand:
        return
    if only_the_worst and 1 < len(parts) <= _MOST_SIMULATED:  # a more accurate form is slower
        end = evaluation.end_to_end
        alone = {tuple(part): end.simulated(part, KERNELS).overall for part in parts}
        parts = _holding_the_excess(
            alone, reached, demand + marks.SPARE
        )  # no form is without error
    yield Issue(
        "imprecise",
        [evaluation.graph.names(part) for part in parts],
        f"it is among the largest sources of error, and the model scored {reached:.1f} dB",
        lambda other: demand - (lowest(other.verdicts) or 0),
        least_gain=marks.SAME_SCORE / 2,
        shows_in_outputs=True,
        worth=Price.NOTHING,
    )
