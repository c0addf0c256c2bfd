"""Compile one variant: search for its recipe, and describe what that gives."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from onnx_inlay.artifact.plan import Hazard, Plan, Verification
from onnx_inlay.compiler.analysis.magnitudes import Range, is_mask, strains, too_large
from onnx_inlay.compiler.compare.conclusion import conclude, lowest
from onnx_inlay.compiler.compare.judge import Verdict
from onnx_inlay.compiler.diagnose.quantisation_loss import with_quantisation_loss
from onnx_inlay.compiler.diagnose.scales import ruinous_scales
from onnx_inlay.compiler.emit.node_rows import RuleAdvice
from onnx_inlay.compiler.emit.plan_builder import Outcome, build_plan
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.recipe import Kind, Recipe
from onnx_inlay.compiler.rewrite import library
from onnx_inlay.compiler.search.evaluation import Evaluation, Evaluator
from onnx_inlay.compiler.search.finders import finders_for
from onnx_inlay.compiler.search.issue import Issue
from onnx_inlay.compiler.search.loop import Search
from onnx_inlay.compiler.search.repairs import Repairs
from onnx_inlay.compiler.search.standing import hazards, of_levels, standing, warning
from onnx_inlay.compiler.speed.summary import slowest_parts, with_speed
from onnx_inlay.errors import CompileError
from onnx_inlay.feeds.interface import inputs_of
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.targets.abilities import Estimates
from onnx_inlay.targets.protocol import Arithmetic


class Variant(NamedTuple):
    plan: Plan
    evaluation: Evaluation

    @property
    def was_compared(self) -> bool:
        return bool(self.plan.verification and self.plan.verification.status != "not verified")


def settle(evaluator: Evaluator, repairs: Repairs, recipe: Recipe, builds: bool) -> Variant:
    """Unless it `builds`, the variant is only planned."""
    if builds and evaluator.unverifiable:
        evaluator.checks.require(Verification("not verified", _why_unchecked(evaluator, recipe)))
    search = Search(evaluator, finders_for(evaluator, builds=builds), repairs)
    best = search.run(recipe)
    left = standing(best, search.left)
    listed = hazards(best, left)
    listed += of_levels(best, listed) if builds and not evaluator.unverifiable else ()
    plan = build_plan(
        evaluator.job,
        best.target,
        best.cut,
        repairs.of(best.recipe.decisions),
        [*map(warning, listed), *_warnings(best, left), *([] if builds else _of_scales(best))],
        _rule_advice(best, search),
        _outcome(best, listed) if builds else None,
    )
    evaluator.checks.require_share(plan)
    return Variant(_timed(plan, best), best)


def _timed(plan: Plan, best: Evaluation) -> Plan:
    """A target that cannot say how long it takes gets a note, and no figure."""
    evaluator = best.evaluator
    if evaluator.policy.speed == "off" or not isinstance(best.target, Estimates):
        return plan
    if isinstance(best.estimates, ChildError):
        untuned = ", so nothing was tuned" * evaluator.tunes
        note = f"The NPU's time could not be estimated{untuned}: {plain_message(best.estimates)}."
        return replace(plan, notes=[*plan.notes, note])
    plan = with_speed(plan, best.cut, best.estimates, best.untuned.time, best.target)
    if not (evaluator.tunes and plan.speed):
        return plan
    made = [rewrite for rewrite in best.recipe.rewrites if rewrite.cures != "refused"]
    saved: dict[tuple[str, str, bool], int] = {}
    for rewrite, found in zip(made, evaluator.times(made), strict=True):
        if found.saved is not None:
            row = rewrite.rule, rewrite.why, rewrite.exact
            saved[row] = saved.get(row, 0) + found.saved
    rows = [replace(r, saved_us=saved.get((r.rule, r.why, r.exact))) for r in plan.rewrites]
    slowest = slowest_parts(best.cut, best.devices.npu, evaluator.progress)
    return replace(plan, rewrites=rows, speed=replace(plan.speed, slowest=slowest))


def _outcome(best: Evaluation, listed: list[Hazard]) -> Outcome:
    evaluator, host = best.evaluator, best.devices.npu.host()
    fusions = [fusion for piece in best.built for fusion in piece.fusions]
    if evaluator.unverifiable:
        if best.recipe.as_written:  # otherwise optimising has shown that the CPU can
            _require_cpu_kernels(best)
        why = _why_unchecked(evaluator, best.recipe)
        unchecked = Verification("not verified", why, host, hazards=listed)
        return Outcome(fusions, [], unchecked)
    outputs, end, checks = best.outputs, best.end_to_end, evaluator.checks
    assert not isinstance(outputs, ChildError)
    reached = lowest(best.verdicts)
    checks.require_reached(reached, best.metric, "with most of the model on the NPU")
    doubts = [*ruinous_scales(best.plain), *best.probed.doubts(best.prepared)]
    found = conclude(end, outputs, best.verdicts, host, checks.min_snr, doubts)
    found = replace(found, edges=best.probed.conditions, hazards=listed, metric=best.metric)
    checks.require(found)
    if checks.original:
        compared = evaluator.job, checks.original, best.graph, end.source_run, outputs
        found = with_quantisation_loss(found, *compared, best.devices)
    if best.run_shows_the_partition:
        return Outcome(fusions, [reached], found)
    scores = [r.score.overall if isinstance(r, Verdict) else None for r in best.partition_results]
    return Outcome(fusions, scores, found)


def _why_unchecked(evaluator: Evaluator, recipe: Recipe) -> str:
    return "; ".join(
        [*ruinous_scales(evaluator.preparer.prepare(recipe)), str(evaluator.unverifiable)]
    )


def _warnings(best: Evaluation, left: list[Issue]) -> list[str]:
    graph, cut, evaluator = best.graph, best.cut, best.evaluator
    warnings = [*dict.fromkeys(issue.note for issue in left if issue.note)]
    cure = "pin them with --cpu" if evaluator.policy.rewrite else "drop --no-rewrite"
    warnings += _large_values(cut, evaluator.baseline.known_ranges, best.target.arithmetic, cure)
    warnings += reasons.frozen_caches(graph, inputs_of(evaluator.job.model.graph))
    return warnings


def _of_scales(best: Evaluation) -> list[str]:
    return [f"Warning: {text}." for text in ruinous_scales(best.plain)]


def _rule_advice(best: Evaluation, search: Search) -> RuleAdvice:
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
    return RuleAdvice(tried, left_off)


def _require_cpu_kernels(best: Evaluation) -> None:
    graph, on_cpu = best.graph, sorted(best.cut.on_cpu)
    tensors_only = [n for n in on_cpu if all(graph.values[v].element for v in graph.reads[n])]
    if refusal := best.devices.cpu.refusal(graph, tensors_only):
        raise CompileError(
            f"neither the NPU nor the CPU can run part of {best.evaluator.job.source.name}: "
            f"{refusal}. Export that op with another type or opset."
        )


def _large_values(
    cut: Cut, ranges: Mapping[str, Range], arithmetic: Arithmetic, cure: str
) -> list[str]:
    """For the large values that no rule cured. Masks are meant to be so."""
    graph = cut.prepared.graph
    found = {
        n: ranges.get(graph.writes[n][0]) for n in strains(graph, cut.on_npu, ranges, arithmetic)
    }
    large = {n: each for n, each in found.items() if each and too_large(each, arithmetic)}
    peaks = {n: each.peak for n, each in large.items() if not is_mask(each, arithmetic)}
    if not peaks:
        return []
    names = cut.prepared.user_nodes(sorted(peaks, key=peaks.__getitem__, reverse=True))
    others = f" and {len(names) - 1} more" if names[1:] else ""
    return [
        f"Values reach {max(peaks.values()):.3g} at {names[0]}{others}, and {arithmetic.name} "
        f"ends at {arithmetic.largest:g}. Verify with your largest inputs, or {cure}."
    ]
