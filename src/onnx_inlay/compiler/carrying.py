"""Try on a variant the cures that the one before it needed, so that no fault is searched twice."""

from dataclasses import replace

from onnx_inlay.compiler.prepare.prepared import Prepared
from onnx_inlay.compiler.recipe import Move, Recipe
from onnx_inlay.compiler.rewrites.rewriter import Rewriter
from onnx_inlay.compiler.rewrites.triggers import Trouble


def carried(
    recipe: Recipe, prepared: Prepared, earlier: Recipe, before: Prepared, rewriter: Rewriter
) -> Recipe:
    """`before` is the earlier variant without rewrites. Rules run again, as the sizes differ."""
    graph = prepared.graph

    def is_same(name: str) -> bool:
        old, new = before.graph.named([name]), graph.named([name])
        same_op = old and new and before.graph.nodes[old[0]].op_type == graph.nodes[new[0]].op_type
        return bool(same_op) and before.user_nodes(old) == prepared.user_nodes(new)

    # Refusals and ranges cost little to find again, and may differ with the size.
    cures = [old for old in earlier.rewrites if old.cures and all(map(is_same, old.edit.removed))]
    troubles = [
        Trouble("fault", graph.only_live(graph.named(old.edit.removed)), old.why, old.rule)
        for old in cures
    ]
    recipe = rewriter.rewrite(recipe, prepared, troubles, []) or recipe
    findings = {(old.rule, *old.edit.removed): old.finding for old in cures}
    rewrites = (
        replace(new, finding=findings.get((new.rule, *new.edit.removed))) for new in recipe.rewrites
    )
    decisions = [
        decision
        for decision in earlier.decisions
        if all(map(is_same, decision.nodes))
        and not (isinstance(decision, Move) and decision.reason.refused)
    ]
    moved = {name for decision in decisions for name in prepared.provenance.names(decision.nodes)}
    found = (old for old in earlier.placement_findings if not moved.isdisjoint(old.user_nodes))
    return replace(
        recipe, rewrites=(*rewrites,), decisions=(*decisions,), placement_findings=(*found,)
    )
