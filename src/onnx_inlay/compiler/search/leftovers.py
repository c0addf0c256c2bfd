"""What the report says of the inputs for which a result holds, and of the hazards beyond them."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from onnx_inlay.artifact.plan import Hazard, InputRange
from onnx_inlay.compiler.analysis.domains import FARTHEST, Domain
from onnx_inlay.compiler.analysis.hazards import hazards
from onnx_inlay.compiler.analysis.intervals import MARGIN, Interval
from onnx_inlay.compiler.analysis.sensitivity import Use
from onnx_inlay.compiler.compare.metrics import Score
from onnx_inlay.compiler.ir.graph import QUANTISE, Graph
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.issue import Issue
from onnx_inlay.feeds.roles import scalar

_NEXT_STEP = "Your --range rules that out. If it can happen, widen the range."


def still_on_the_npu(best: Evaluation, left: Iterable[Issue]) -> list[Issue]:
    """Give the issues that no cure was worth, and that no later cure saw to."""
    return [issue for issue in left if best.cut.on_npu & {*best.graph.named(issue.nodes)}]


def ruled_out(best: Evaluation, left: Iterable[Issue], *, was_compared: bool) -> list[Hazard]:
    """Give one for each condition that the caller's ranges exclude, and so left uncured."""
    graph, found = best.graph, dict[str, list[int]]()
    if not best.facts.has_given_ranges:
        return []
    for issue in (issue for issue in left if issue.is_listed):
        found.setdefault(issue.evidence, []).extend(graph.named(issue.nodes))
    admitted = {hazard.node for hazard in hazards(best.facts, best.cut.on_npu)}
    for hazard in hazards(best.facts.without_ranges, best.cut.on_npu):
        if hazard.node not in admitted:
            found.setdefault(hazard.why, []).extend(hazard.nodes)
    for tried in best.witnessed if was_compared else ():
        witness, score = tried.witness, tried.snr_db
        if not witness.admitted and score < best.witness_marks[0]:
            why = f"with {witness.condition}, the answer falls to {Score(overall=score)}"
            found[why] = [node for name in witness.changes for node in graph.touching(name)]
    return [
        Hazard(best.prepared.user_nodes(nodes), why, _NEXT_STEP) for why, nodes in found.items()
    ]


def uncured(best: Evaluation) -> list[str]:
    """Say which admitted witnesses still lose the answer."""
    ruined = (tried for tried in best.witnessed if tried.snr_db < best.witness_marks[0])
    return [
        f"with {witness.condition}, it gives {Score(overall=score)} and no cure was found. "
        "If your inputs never come to that, say what they take with --range NAME=LOW:HIGH"
        for witness, score in ((tried.witness, tried.snr_db) for tried in ruined)
        if witness.admitted
    ]


def witnessed_conditions(best: Evaluation) -> list[str]:
    return [tried.witness.condition for tried in best.witnessed if tried.witness.admitted]


def checked_ranges(best: Evaluation) -> Iterator[InputRange]:
    for name, domain in best.facts.domains.items():
        if domain.given:
            yield InputRange(name, *domain.given, "given")
            continue
        interval = _checked(best, name, domain)
        is_of_samples = domain.kind == "state" or interval.peak < FARTHEST
        is_structural = domain.kind in ("mask", "index") or not is_of_samples
        is_structural |= name in best.graph.pixels
        if math.isfinite(interval.peak):
            low, high = (float(f"{end:.4g}") if end % 1 else end for end in interval)
            yield InputRange(name, low, high, "structure" if is_structural else "samples")


def warning(hazard: Hazard) -> str:
    others = f" and {len(hazard.nodes) - 1} more" if len(hazard.nodes) > 1 else ""
    return f"Hazard in {hazard.nodes[0]}{others}: {hazard.condition}. {hazard.next_step}"


def _checked(best: Evaluation, name: str, domain: Domain) -> Interval:
    is_a_quantity = domain.kind in ("signal", "count") and Use.SIGNAL in domain.uses.direct
    if best.quantised != "no" and is_a_quantity:
        return _quantised_range(best.graph, name) or domain.sampled
    if domain.kind != "signal":
        return domain.usual
    own = (t.witness for t in best.witnessed if t.witness.admitted and name in t.witness.changes)
    margin = min((witness.margin for witness in own), default=MARGIN)
    peak = margin * domain.sampled.peak
    return domain.usual.within((-peak, peak)) if margin < MARGIN else domain.usual


def _quantised_range(graph: Graph, name: str) -> Interval | None:
    """Give the values that the integers of an input can stand for."""
    for node in (graph.nodes[reader] for reader in graph.consumers.get(name, ())):
        settings = [scalar(graph.initializers.get(each)) for each in node.input[1:]]
        if node.op_type == QUANTISE and len(settings) == 2 and None not in settings:
            scale, zero_point = map(float, settings)
            limits = np.iinfo(graph.values[node.output[0]].dtype)
            return Interval((limits.min - zero_point) * scale, (limits.max - zero_point) * scale)
    return None
