"""What the report says of the issues that no cure was worth."""

import shlex
from collections.abc import Iterable

from onnx_inlay.artifact.plan import Hazard
from onnx_inlay.compiler.compare.conclusion import lowest
from onnx_inlay.compiler.diagnose.hazards import overflows
from onnx_inlay.compiler.diagnose.levels import ruinous_levels
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.issue import Issue


def standing(best: Evaluation, left: Iterable[Issue]) -> list[Issue]:
    """Later cures may have seen to some."""
    return [issue for issue in left if best.cut.on_npu & {*best.graph.named(issue.nodes)}]


def hazards(best: Evaluation, issues: Iterable[Issue]) -> list[Hazard]:
    """One for each condition, however many nodes it concerns."""
    found: dict[str, tuple[str, list[int]]] = {}
    for issue in (issue for issue in issues if issue.is_listed):
        _, nodes = found.setdefault(issue.condition or issue.evidence, (issue.evidence, []))
        nodes += best.graph.named(issue.nodes)
    facts = best.intervals, best.evaluator.baseline.known_ranges, best.target.arithmetic
    for nodes, why in overflows(best.graph, best.cut.on_npu, *facts):
        found[why] = why, nodes
    return [_hazard(best.prepared.user_nodes(nodes), why) for why, nodes in found.values()]


def of_levels(best: Evaluation, listed: Iterable[Hazard]) -> list[Hazard]:
    """Given such a feed, the search would find the nodes to move."""
    if (reached := lowest(best.verdicts)) is None:
        return []
    found = [*ruinous_levels(best.end_to_end, best.cut.on_npu, reached, best.devices.cpu)]
    overflowing = " ".join(each.condition for each in listed if "overflow" in each.condition)
    found = [
        (name, why) for name, why in found if not ("louder" in why and repr(name) in overflowing)
    ]
    readers = (node for name, _ in found for node in best.graph.touching(name))
    if not (names := best.prepared.user_nodes(readers)):
        return []
    conditions = ", or ".join(condition for _, condition in found)
    why = f"if {conditions}, {best.target.arithmetic.name} may lose the answer"
    return [Hazard(names, why, "If that can happen, add such a feed to --inputs")]


def warning(hazard: Hazard) -> str:
    others = f" and {len(hazard.nodes) - 1} more" if hazard.nodes[1:] else ""
    return f"Hazard in {hazard.nodes[0]}{others}: {hazard.condition}. {hazard.next_step}"


def _hazard(names: list[str], condition: str) -> Hazard:
    flags = " ".join(f"--cpu {shlex.quote(name)}" for name in names)
    return Hazard(names, condition, f"If that can happen, pass {flags}")
