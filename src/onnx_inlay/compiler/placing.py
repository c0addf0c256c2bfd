"""The stage that searches for one candidate's recipe, and describes what that gives."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from onnx_inlay.artifact.interface import InterfaceAdvice
from onnx_inlay.artifact.plan import Plan, Verification
from onnx_inlay.compiler.accept import Exam, blaming
from onnx_inlay.compiler.compare.end_to_end import EndToEnd
from onnx_inlay.compiler.compare.status import Evidence
from onnx_inlay.compiler.diagnose.ruinous_scales import ruinous_scales
from onnx_inlay.compiler.emit.node_rows import Advice, RuleAdvice
from onnx_inlay.compiler.emit.plan_builder import Outcome, build_plan
from onnx_inlay.compiler.ir.edits import edited
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.recipe import Kind, Recipe
from onnx_inlay.compiler.rewrite import library
from onnx_inlay.compiler.rewrite.rules.colours import fourth_channel
from onnx_inlay.compiler.search import leftovers
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.evaluator import Evaluator
from onnx_inlay.compiler.search.finders import finders_for
from onnx_inlay.compiler.search.issue import Issue
from onnx_inlay.compiler.search.loop import Search
from onnx_inlay.compiler.search.repairs import Repairs
from onnx_inlay.compiler.speed.picture_advice import picture_advice
from onnx_inlay.compiler.speed.summary import slowest_parts, with_speed
from onnx_inlay.errors import VerificationError
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.targets.abilities import Estimates

_NOT_RELOADED = "the shared weights ran where they were built, and reloading them was not checked"
_BY_BLOCKS = "one block of each kind ran, and the score is of a simulation of the whole"


class Candidate(NamedTuple):
    """A model at one precision, and the recipe that its search starts from."""

    evaluator: Evaluator
    recipe: Recipe


class Variant(NamedTuple):
    plan: Plan
    """Its `verification` says only for which inputs a result would hold, until it is accepted."""
    evaluation: Evaluation
    exam: Exam


Advise = Callable[[Evaluation, Collection[int]], Advice]
"""Tries the flags that might help. It is also given the nodes that only `--no-rewrite` holds."""


def place(candidate: Candidate, repairs: Repairs, advise: Advise) -> Variant:
    """Find the best recipe, and give its plan and what its files will be held to."""
    evaluator, builds = candidate.evaluator, candidate.evaluator.request.builds
    search = Search(evaluator, finders_for(evaluator, builds=builds), repairs)
    best = search.run(candidate.recipe)
    left = leftovers.still_on_the_npu(best, search.left)
    is_compared = builds and not evaluator.unverifiable
    scope = _scope(best, left, is_compared) if builds else None
    rules = _rule_advice(best, search, advise)
    plan = build_plan(
        evaluator.job,
        best.target,
        best.cut,
        repairs.of(best.recipe.decisions),
        [
            *map(leftovers.warning, scope.hazards if scope else ()),
            *_warnings(best, left),
            *rules.flags.notes,
        ],
        rules,
        _outcome(best, is_compared) if builds else None,
    )
    exam = _exam(best, best.end_to_end if is_compared else None)
    plan = replace(_timed(plan, best), interface_advice=_interface_advice(best))
    with blaming(plan):
        evaluator.checks.require_share(plan)
    return Variant(replace(plan, verification=scope), best, exam)


def _scope(best: Evaluation, left: Sequence[Issue], is_compared: bool) -> Verification:
    hazards = leftovers.ruled_out(best, left, was_compared=is_compared)
    if not is_compared:
        return Verification("not verified", hazards=hazards)
    if uncured := leftovers.uncured(best):
        raise VerificationError(f"{best.evaluator.job.source.name} is not compiled: {uncured[0]}.")
    return Verification(
        "not verified",
        edges=[*best.probed.conditions, *leftovers.witnessed_conditions(best)],
        hazards=hazards,
        ranges=[*leftovers.checked_ranges(best)],
        effort=best.emulation.effort,
    )


def _exam(best: Evaluation, end: EndToEnd | None) -> Exam:
    evaluator, builds = best.evaluator, best.evaluator.request.builds
    findings = Evidence(
        host=best.devices.npu.host(),
        quantised=best.quantised,
        ruinous_scales=[] if evaluator.policy.quantize else ruinous_scales(best.plain),
    )
    exam = Exam(evaluator.job, evaluator.checks, findings, best.emulation, best.cut.on_npu, end)
    if end is None:
        unchecked = evaluator.unverifiable if builds else "it was only planned"
        return replace(exam, findings=replace(findings, unchecked=unchecked))
    findings = replace(
        findings, inputs=evaluator.label(best.graph), doubts=best.probed.doubts(best.prepared)
    )
    if (packaging := evaluator.request.packaging) and packaging.share_weights and best.built:
        findings = replace(findings, caveats=[_NOT_RELOADED])
    if not best.emulation.skips_the_whole:
        return replace(exam, findings=findings)
    findings = replace(findings, caveats=[*findings.caveats, _BY_BLOCKS])
    simulated = None if isinstance(best.outputs, ChildError) else best.outputs
    return replace(exam, findings=findings, stand_in=simulated)


def _outcome(best: Evaluation, is_compared: bool) -> Outcome:
    fusions = [fusion for piece in best.built for fusion in piece.fusions]
    return Outcome(fusions, best.partition_scores if is_compared else [])


def _timed(plan: Plan, best: Evaluation) -> Plan:
    """A target that cannot say how long it takes gets a note, and no figure."""
    evaluator = best.evaluator
    if evaluator.policy.speed == "off" or not isinstance(best.target, Estimates):
        return plan
    if isinstance(best.estimates, ChildError):
        untuned = ", so nothing was tuned" if evaluator.tunes else ""
        note = f"The NPU's time could not be estimated{untuned}: {plain_message(best.estimates)}."
        return replace(plan, notes=[*plan.notes, note])
    plan = with_speed(plan, best.cut, best.estimates, best.untuned.time, best.target)
    if not (evaluator.tunes and plan.speed):
        return plan
    saved = _savings(best, plan.speed.untuned_us - plan.speed.estimate_us)
    rows = [replace(r, saved_us=saved.get((r.rule, r.why, r.exact))) for r in plan.rewrites]
    # Where a call takes longer than the work does, no part is worth making faster.
    is_slight = plan.speed.estimate_us < 1000 * (plan.speed.call_ms or 0)
    if is_slight or evaluator.checks.effort == "quick":
        return replace(plan, rewrites=rows)
    slowest = slowest_parts(best.cut, best.devices.npu, evaluator.progress)
    return replace(plan, rewrites=rows, speed=replace(plan.speed, slowest=slowest))


def _savings(best: Evaluation, total_us: int) -> dict[tuple[str, str, bool], int]:
    """Give what each rule saved nearby, scaled down to what the whole saved. A cure only costs."""
    made = [rewrite for rewrite in best.recipe.rewrites if rewrite.cures != "refused"]
    gains, prices = Counter[tuple[str, str, bool]](), Counter[tuple[str, str, bool]]()
    for rewrite, found in zip(made, best.evaluator.times(made), strict=True):
        account = gains if rewrite.cures == "slow" else prices
        account[rewrite.rule, rewrite.why, rewrite.exact] += found.saved or 0
    gains = +gains
    total_us = min(total_us, gains.total())
    ends = (round(total_us * so_far / gains.total()) for so_far in accumulate(gains.values()))
    shares = (end - start for start, end in pairwise([0, *ends]))
    return {row: us for row, us in prices.items() if us < 0} | dict(zip(gains, shares, strict=True))


def _interface_advice(best: Evaluation) -> list[InterfaceAdvice]:
    evaluator = best.evaluator
    if evaluator.job.conversion.changes_the_source:
        return []

    def tune(graph: Graph) -> Graph:
        piece = replace(best.plain, graph=graph)
        changes = evaluator.rewriter.matches([fourth_channel], piece, graph.live)
        return edited(graph, (change.edit for _, change in changes))

    estimates = evaluator.policy.speed != "off" and best.time and evaluator.checks.effort != "quick"
    return [*picture_advice(best.cut, best.devices, tune if estimates else None)]


def _warnings(best: Evaluation, left: Sequence[Issue]) -> list[str]:
    evaluator = best.evaluator
    warnings = [*dict.fromkeys(issue.note for issue in left if issue.note)]
    if not (evaluator.request.builds or evaluator.policy.quantize):
        warnings += (f"Warning: {text}." for text in ruinous_scales(best.plain))
    return warnings


def _rule_advice(best: Evaluation, search: Search, advise: Advise) -> RuleAdvice:
    rewriter, graph = best.evaluator.rewriter, best.graph
    refusals = {(rule, node): why for (rule, node, _), why in search.rejections.items()}
    tried = {node: (rule, why) for (rule, node), why in (rewriter.objections | refusals).items()}
    alike: dict[object, list[int]] = {}
    for node, reason in sorted(best.cut.on_cpu.items()):
        if not best.evaluator.policy.rewrite and (
            reason.refused or reason.family == reasons.REPAIRED
        ):
            alike.setdefault((graph.nodes[node].op_type, reason), []).append(node)
    left_off: dict[int, str] = {}
    for nodes in alike.values():
        kind: Kind = "refused" if best.cut.on_cpu[nodes[0]].refused else "wrong"
        offers = partial(rewriter.offers, best.prepared, on_npu=graph.live, cause=(kind, ""))
        if rule := next((rule for rule in library.RULES if offers(rule, [nodes[:1]])), None):
            left_off |= dict.fromkeys(nodes, rule.name)
    flags = advise(best, left_off.keys())
    return RuleAdvice(tried, left_off if flags.gain_by_rules else {}, flags)
