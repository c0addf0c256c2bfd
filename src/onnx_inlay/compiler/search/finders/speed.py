"""The issues in which the NPU's estimated time could be less."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain

from onnx_inlay.compiler.compare.end_to_end import lowest
from onnx_inlay.compiler.compare.marks import ONE_STEP, SAME_SCORE, UNHARMED
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.recipe import Names, Rewrite
from onnx_inlay.compiler.rewrite import library
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.issue import Issue, Price, Severity
from onnx_inlay.isolation import ChildError
from onnx_inlay.targets.abilities import Estimates, Workload

_CPU_BYTES_PER_US = 250
"""Of its inputs and outputs. ONNX Runtime's scatters and GridSample do about this on one core."""
_CPU_MACS_PER_US = 15_000
"""A hundred times the emulator's rate."""


def unprofitable_forms(evaluation: Evaluation) -> Iterator[Issue]:
    """A form whose cost grows badly must beat the CPU, with the call that leaving there adds."""
    evaluator, prepared, target = evaluation.evaluator, evaluation.prepared, evaluation.target
    growing = [each for each in prepared.edits if library.named(each.rule).grows]
    if not (growing and isinstance(target, Estimates)):
        return
    reference = target.on_the_reference_chip()
    call = isinstance(reference, Estimates) and reference.device_time(Workload(0, 0, 0, calls=1))
    graph, on_npu = evaluation.graph, sorted(evaluation.cut.on_npu)
    for rewrite in growing:
        made = [node for node in on_npu if rewrite in prepared.lineage(graph.nodes[node].name)]
        before = evaluator.rewriter.changes[rewrite].graph
        ends = chain(*before.boundary(before.named(rewrite.nodes)))
        on_cpu = sum(before.values[name].size for name in ends) / _CPU_BYTES_PER_US
        on_cpu += total_macs(before, before.named(rewrite.nodes)) / _CPU_MACS_PER_US
        on_cpu += 1000 * call.typical if call else 0
        if made and (time := evaluator.pricer.alone(graph, made) or 0) > on_cpu:
            why = f"it is estimated at {time:,} us, where the CPU should take about {on_cpu:,.0f}"
            yield _futile([rewrite], evaluation, why)


def slow_forms(evaluation: Evaluation) -> Iterator[Issue]:
    """The places where some rule has a form that the estimate finds clearly faster."""
    evaluator, on_npu = evaluation.evaluator, evaluation.cut.on_npu
    rules = (rule for rule in evaluator.rewriter.rules if rule.for_speed)
    matches = evaluator.rewriter.matches(rules, evaluation.prepared, on_npu)
    times = evaluator.pricer.times([change for _, change in matches])
    kinds: dict[Hashable, tuple[int, list[Names]]] = {}
    for (anchor, change), found in zip(matches, times, strict=True):
        if found.is_faster:
            kinds.setdefault(change.kind, (found.saved or 0, []))[1].append((anchor,))
    for _, places in sorted(kinds.values(), key=lambda kind: -kind[0] * len(kind[1])):
        why = "another form is faster by the estimate"
        yield Issue("slow", places, why, _still_slow(places), worth=Price.NOTHING)


def _still_slow(places: Sequence[Names]) -> Severity:
    def severity(other: Evaluation) -> float:
        anchors = {name for place in places for name in place}
        made = [each for each in other.recipe.rewrites if not anchors.isdisjoint(each.nodes)]
        times = zip(made, other.evaluator.times(made), strict=True)
        return len(anchors.difference(*(each.nodes for each, found in times if found.is_faster)))

    return severity


def costly_tuning(evaluation: Evaluation) -> Iterator[Issue]:
    """Forms that compute other bits stay only if the model is as accurate as it is untuned."""
    doubtful = [each for each in evaluation.tunings if not each.same_bits]
    reached = lowest(evaluation.verdicts)
    enough = ONE_STEP if evaluation.emulation.checks_all else UNHARMED.overall
    if not doubtful or reached is None or reached >= enough or evaluation.meets_the_demand:
        return
    if evaluation.emulation.effort == "quick" and not evaluation.ruined:
        return
    untuned, end = evaluation.untuned, evaluation.end_to_end
    if not untuned.is_built or isinstance(untuned.outputs, ChildError):
        return
    before = end.worst_against(end.expected, untuned.outputs).overall
    if reached >= before - SAME_SCORE:
        return
    why = f"it took the model's score from {before:.1f} to {reached:.1f} dB"
    saved: Counter[str] = Counter()
    for rewrite, found in zip(doubtful, evaluation.evaluator.times(doubtful), strict=True):
        saved[rewrite.rule] += found.saved or 0
    least = min(saved, key=saved.__getitem__)
    yield _futile([each for each in doubtful if each.rule == least], evaluation, why)


def vain_tuning(evaluation: Evaluation) -> Iterator[Issue]:
    """Each form was priced among its neighbours. The whole model has the last word."""
    by_rule: dict[str, list[Rewrite]] = {}
    for rewrite in evaluation.tunings:
        by_rule.setdefault(rewrite.rule, []).append(rewrite)

    def time_without(rewrites: Sequence[Rewrite]) -> float:
        return evaluation.without(rewrites).time or math.inf

    if by_rule and (evaluation.time or 0) > (evaluation.untuned.time or math.inf):
        worst = min(by_rule.values(), key=time_without)
        yield _futile(worst, evaluation, "the whole model was no faster")


def _futile(rewrites: Sequence[Rewrite], evaluation: Evaluation, why: str) -> Issue:
    """One rule's go at a time, and the finder then looks again."""
    places = [tuple(evaluation.prepared.edits[each].stands_for) for each in rewrites]

    def severity(other: Evaluation) -> float:
        return sum(each in other.prepared.edits for each in rewrites)

    return Issue("slow", places, why, severity, futile=True)
