"""The issues in which the kernels are right, and their rounding or their fits cost too much."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from onnx_inlay.compiler.compare.conclusion import lowest
from onnx_inlay.compiler.compare.judge import UNHARMED, Verdict
from onnx_inlay.compiler.compare.noise_model import KERNELS
from onnx_inlay.compiler.diagnose import precision_loss
from onnx_inlay.compiler.diagnose.piece_runner import Inputs, Parts
from onnx_inlay.compiler.diagnose.probes import Part
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.issue import Issue, Price, on_the_npu

_FINE = 66.0
"""Decibels that a right fp16 group scores, less one rounding. No other form would do better."""
_FUSING_LOSS = 18.0
"""Decibels. Eight groups in a row may lose 9, and this is as much again."""
_LEAST_GAIN = 0.5
"""Decibels. A score moves by less when the same sums are only taken in another order."""
_SPARE = 3.0
"""Decibels to aim above a demand, since the other parts err too, and other feeds score less."""
_MOST_SIMULATED = 64
"""Copies. Each takes a run of the model on the CPU."""
_MOST_MOVED = 0.5
"""Of the model's compute. A demand that needs more on the CPU is out of the NPU's reach."""


def ruined_edge_cases(evaluation: Evaluation) -> Iterator[Issue]:
    """These follow from an input's size alone."""
    graph, on_npu, name = evaluation.graph, evaluation.cut.on_npu, evaluation.target.arithmetic.name
    ruined = [probe for probe in evaluation.probed.ruined if probe.inputs.condition]
    for nodes in precision_loss.merged(precision_loss.sources(graph, on_npu, p[0]) for p in ruined):
        _, inputs, result = next(probe for probe in ruined if probe.nodes[0] in nodes)
        assert isinstance(result, Verdict)
        why = inputs.causing(f"it gives {result.score}, as {name} loses its values")
        yield _rounding(evaluation, [nodes], why, inputs)


def lost_precision(evaluation: Evaluation) -> Iterator[Issue]:
    graph, verdicts = evaluation.graph, evaluation.verdicts.values()
    ruined = [probe.nodes for probe in evaluation.probed.ruined if not probe.inputs.condition]
    harmed = not all(UNHARMED.met_by(verdict.score) for verdict in verdicts)
    if harmed and (ruined or not all(verdict.is_right for verdict in verdicts)):
        evaluation.progress("finding where precision is lost", 0, 1)
        floats = evaluation.cut.placement.held_as_floats(graph)
        found = evaluation.evaluator.baseline.ranges(graph, floats)
        end, on_npu = evaluation.end_to_end, evaluation.cut.on_npu
        for sets, why in precision_loss.losses(end, on_npu, ruined, found):
            yield _rounding(evaluation, sets, why, evaluation.inputs)


def coarse_fusions(evaluation: Evaluation) -> Iterator[Issue]:
    """Chains of groups that are far worse together than alone."""
    probed = evaluation.probed
    alone = {node: score for group, score in probed.scores.items() for node in group}
    chains = [
        nodes
        for nodes, score in probed.chain_scores.items()
        if score < min(_FINE, *(alone.get(node, _FINE) for node in nodes)) - _FUSING_LOSS
    ]
    yield from _falling_short(evaluation, chains)


def coarse_groups(evaluation: Evaluation) -> Iterator[Issue]:
    """One kind of group at a time, the worst first."""
    scores, kinds = evaluation.probed.scores, dict[str, list[Sequence[int]]]()
    for group in sorted(scores, key=scores.__getitem__):
        kinds.setdefault(reasons.op_types(evaluation.graph, group), []).append(group)
    for groups in (groups for groups in kinds.values() if scores[tuple(groups[0])] < _FINE):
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
        yield replace(_rounding(evaluation, groups, why, None), reason=reasons.FOR_ACCURACY)


def _holding_the_excess(scores: Mapping[Part, float], reached: float, demand: float) -> list[Part]:
    """The worst parts, as many as hold the share of the error that has to go."""
    ranked = sorted(scores, key=scores.__getitem__)
    errors = list(accumulate(10 ** (-scores[part] / 10) for part in ranked))
    excess = errors[-1] * (1 - 10 ** ((reached - demand - _SPARE) / 10))
    return ranked[: 1 + sum(error < excess for error in errors)]


def _rounding(
    evaluation: Evaluation, sets: Iterable[Iterable[int]], why: str, inputs: Inputs | None
) -> Issue:
    """Any form of these nodes would round alike, so they must leave the NPU."""
    places = [evaluation.graph.names(sorted(nodes)) for nodes in sets]
    severity, reason = on_the_npu(evaluation, places), reasons.imprecise(why)
    return Issue("imprecise", places, why, severity, reason=reason, inputs=inputs)


def _falling_short(
    evaluation: Evaluation, parts: Parts, *, only_the_worst: bool = False
) -> Iterator[Issue]:
    """If the outputs are wrong or short of the demand, these parts may be why."""
    demand, reached = evaluation.demand, lowest(evaluation.verdicts)
    if not parts or reached is None:
        return
    if any(v.outcome != "rounding" and not v.is_right for v in evaluation.verdicts.values()):
        demand, only_the_worst = max(demand or 0, reached + precision_loss.WORTHWHILE), False
    if demand is None or reached >= demand:
        return
    if only_the_worst and 1 < len(parts) <= _MOST_SIMULATED:  # a more accurate form is slower
        end = evaluation.end_to_end
        alone = {tuple(part): end.simulated(part, KERNELS).overall for part in parts}
        parts = _holding_the_excess(alone, reached, demand + _SPARE)  # no form is without error
    yield Issue(
        "imprecise",
        [evaluation.graph.names(part) for part in parts],
        f"it is among the largest sources of error, and the model scored {reached:.1f} dB",
        lambda other: demand - (lowest(other.verdicts) or 0),
        least_gain=_LEAST_GAIN,
        shows_in_outputs=True,
        worth=Price.NOTHING,
    )
