"""Give the nodes another form: one candidate for each rule that fits."""

from collections.abc import Iterator

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.recipe import Move, Recipe
from onnx_inlay.compiler.rewrite import library
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.issue import Issue


def propose(issue: Issue, current: Evaluation) -> Iterator[Recipe]:
    if issue.futile or not current.evaluator.policy.rewrite:
        return
    graph, placement = current.graph, current.cut.placement
    moves = (each for each in current.recipe.placings if isinstance(each, Move))
    staying = (*current.pins, *(move for move in moves if not move.reason.refused))
    pinned = {node for each in staying for node in graph.named(each.nodes)}
    refused = (node for node, reason in placement.on_cpu.items() if reason.refused)
    changeable = {*placement.accepted, *refused} - pinned

    def suspects(place: tuple[str, ...]) -> list[int]:
        """A reshape may be refused or crash, but seldom gives a wrong value."""
        nodes = [node for node in graph.named(place) if node in changeable]
        computing = [node for node in nodes if graph.nodes[node].op_type not in ops.RESHAPES]
        return nodes if issue.kind in ("refused", "crashed") else computing or nodes

    places, cause = [*map(suspects, issue.places)], (issue.kind, issue.evidence)
    only_ranges = issue.kind == "hazardous" and not (issue.failure or issue.any_rule)
    for rule in [library.named(issue.rule)] if issue.rule else current.evaluator.rewriter.rules:
        if (only_ranges and not rule.for_range) or (issue.kind == "slow" and not rule.for_speed):
            continue
        offers = current.evaluator.rewriter.offers(
            current.prepared, rule, places, changeable, cause
        )
        if offers:
            yield current.recipe.deciding(*offers)
