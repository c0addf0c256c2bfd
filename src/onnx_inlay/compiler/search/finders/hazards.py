"""The issues that no sample shows, and a later feed would."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

from onnx_inlay.compiler.analysis import magnitudes
from onnx_inlay.compiler.analysis.hazards import ALL_MASKED, Hazard, hazards
from onnx_inlay.compiler.analysis.sensitivity import Use, own_use
from onnx_inlay.compiler.compare.end_to_end import EndToEnd
from onnx_inlay.compiler.compare.marks import CLEAN, SPARE, WORTHWHILE
from onnx_inlay.compiler.compare.metrics import BROKEN, Score
from onnx_inlay.compiler.diagnose import blame
from onnx_inlay.compiler.diagnose.piece_runner import Inputs
from onnx_inlay.compiler.diagnose.witness_trials import Trial, Tried
from onnx_inlay.compiler.diagnose.witnesses import Witness
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.rewrite import library
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.finders import faults
from onnx_inlay.compiler.search.finders.rounding import rounding_issues
from onnx_inlay.compiler.search.issue import Issue, Price, Severity, on_the_npu, unchanged
from onnx_inlay.isolation import ChildError


def strained_ranges(evaluation: Evaluation) -> Iterator[Issue]:
    """Values near either end of the target's floats, for which a rule may have a better form."""
    graph = evaluation.graph
    strains = _strains(evaluation, evaluation.cut.placement.accepted)
    places = [graph.names([node]) for node in strains]
    for why in dict.fromkeys(strains.values()):
        alike = [place for place, own in zip(places, strains.values(), strict=True) if own == why]
        yield Issue("hazardous", alike, why, unchanged(alike), worth=Price.NOTHING)


def near_overflows(evaluation: Evaluation) -> Iterator[Issue]:
    """Large values that no rule could scale. Masks are meant to be so."""
    graph, on_npu, facts = evaluation.graph, evaluation.cut.on_npu, evaluation.facts
    written = (graph.writes[node][0] for node in _strains(evaluation, on_npu))
    large = [
        name
        for name in written
        if name in facts.sampled
        and magnitudes.too_large(facts.sampled[name], facts.arithmetic)
        and not magnitudes.is_mask(facts.sampled[name], facts.arithmetic)
    ]
    holding = on_npu.intersection(node for name in large for node in graph.touching(name))
    for kind in blame.places_by_ops(graph, holding):
        places = [graph.names(place) for place in kind]
        why = f"its values overflow {facts.arithmetic.name} if they grow a little past the samples'"
        severity = on_the_npu(evaluation, places)
        yield Issue("hazardous", places, why, severity, reason=reasons.hazardous(why))


def lacking_floats(evaluation: Evaluation) -> Iterator[Issue]:
    """What the analyses say that the target's floats lack: a floor, an infinity or digits."""
    graph, alike = evaluation.graph, dict[tuple[str, str], list[Hazard]]()
    for hazard in _uncured(evaluation):
        alike.setdefault((graph.nodes[hazard.node].op_type, hazard.why), []).append(hazard)
    for (op_type, why), found in alike.items():
        places = [graph.names(each.nodes) for each in found]
        rule = library.FOR_HUGE_DIVISORS.name if op_type == "Div" else None
        severity = _still_there(graph.names(each.node for each in found))
        yield Issue("hazardous", places, why, severity, reason=reasons.hazardous(why), rule=rule)


def lost_infinities(evaluation: Evaluation) -> Iterator[Issue]:
    """Integers have none either, so this much holds for a graph that is to be quantised."""
    return (issue for issue in lacking_floats(evaluation) if issue.evidence == ALL_MASKED)


def ruinous_inputs(evaluation: Evaluation) -> Iterator[Issue]:
    """The witnesses on which the answer is lost, the worst first."""
    least, wanted = evaluation.witness_marks
    for tried in sorted(evaluation.witnessed, key=lambda each: each.snr_db):
        if tried.witness.admitted and tried.snr_db < wanted:
            yield from _on_a_witness(evaluation, tried, least, wanted)


def _strains(evaluation: Evaluation, nodes: Collection[int]) -> dict[int, str]:
    facts = evaluation.facts
    return magnitudes.strains(facts.graph, nodes, facts.sampled, facts.arithmetic)


def _uncured(evaluation: Evaluation) -> list[Hazard]:
    found, nodes = hazards(evaluation.facts, evaluation.cut.on_npu), evaluation.graph.nodes
    return [hazard for hazard in found if not _is_guarded(evaluation, nodes[hazard.node].name)]


def _is_guarded(evaluation: Evaluation, name: str) -> bool:
    """Is it part of a Log that has been given its floor?"""
    maker = evaluation.prepared.makers.get(name)
    return maker is not None and maker.rule == "log_with_its_floor"


def _still_there(names: Collection[str]) -> Severity:
    def severity(other: Evaluation) -> float:
        return sum(other.graph.nodes[hazard.node].name in names for hazard in _uncured(other))

    return severity


def _on_a_witness(
    evaluation: Evaluation, tried: Tried, least: float, wanted: float
) -> Iterator[Issue]:
    witness, cut, graph = tried.witness, evaluation.cut, evaluation.graph
    trial = Trial(evaluation.end_to_end, [witness], evaluation.devices.cpu)
    inputs = Inputs(trial.reference.feeds_for, witness.condition)
    is_ruined = tried.snr_db < least
    is_unexplained = tried.snr_db < tried.simulated_db - WORTHWHILE
    if is_unexplained and (issues := [*faults.in_partitions(evaluation, inputs)]):
        yield from issues if is_ruined else (_for_free(issue) for issue in issues)
        return
    evaluation.progress(f"finding what is lost with {witness.condition}", 0, 1)
    evaluation.evaluator.baseline.widen(trial.reference, cut.placement.held_as_floats(graph))
    why = inputs.causing(f"the model's answer fell to {Score(overall=tried.snr_db)}")
    # Where the simulation is kinder than the emulator, it must gain what the emulator lacks.
    mark = (least if is_ruined else wanted) + max(tried.simulated_db - max(tried.snr_db, 0), 0)
    suspects = [blame.light_nodes(cut), cut.on_npu]
    quality = partial(_quality, evaluation, witness)
    issues = rounding_issues(evaluation, quality, suspects, mark + SPARE, CLEAN.overall, why)
    for issue in issues:
        reason = reasons.hazardous(issue.evidence)
        issue = replace(issue, kind="hazardous", reason=reason, inputs=inputs, any_rule=True)
        yield issue if is_ruined or _amplifies(evaluation, issue) else _for_free(issue)
    if not issues:
        yield from _of_rewrites(evaluation, witness, tried.simulated_db, why)


def _quality(evaluation: Evaluation, witness: Witness, end: EndToEnd) -> blame.Quality:
    graph = end.graph
    try:
        if all(name in graph.inputs or name in graph.producer for name in witness.changes):
            trial = Trial(end, [witness], evaluation.devices.cpu)
            return lambda on_npu: trial.simulated(on_npu)[0]
    except ChildError:
        pass
    return lambda _: BROKEN


def _amplifies(evaluation: Evaluation, issue: Issue) -> bool:
    """Is one of its nodes infinite at zero? A feed that is a little harsher would then ruin it."""
    graph, own = evaluation.graph, (n for n in issue.nodes if n not in evaluation.prepared.makers)
    guarded = (n for n in issue.nodes if _is_guarded(evaluation, n))
    return any(
        graph.nodes[node].op_type == "Log" or Use.DIVISOR in own_use(graph, node, slot)
        for node in graph.named([*own, *guarded])
        for slot in range(len(graph.nodes[node].input))
    )


def _for_free(issue: Issue) -> Issue:
    if issue.narrowed:
        narrowed = issue.narrowed
        issue = replace(issue, narrowed=lambda: _for_free(narrowed()))
    return replace(issue, worth=Price.NOTHING, reason=None)


def _of_rewrites(
    evaluation: Evaluation, witness: Witness, reached: float, why: str
) -> Iterator[Issue]:
    """The answer is lost on the CPU too, so some rule holds only near the samples."""

    def severity(other: Evaluation) -> float:
        return reached + WORTHWHILE - _quality(other, witness, other.with_errors({}))(())

    by_rule: dict[str, list[tuple[str, ...]]] = {}
    for rewrite, edit in evaluation.prepared.edits.items():
        by_rule.setdefault(rewrite.rule, []).append(tuple(edit.stands_for))
    for places in by_rule.values():
        yield Issue("hazardous", places, why, severity, least_gain=WORTHWHILE, futile=True)
