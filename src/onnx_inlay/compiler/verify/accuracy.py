"""Buy accuracy where the most error is added. Nodes move only if nothing else helps."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, chain

from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.ir.pieces import cut_out
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.recipe import Demotion, Finding, Move, Recipe
from onnx_inlay.compiler.rewrites.rewriter import Rewriter
from onnx_inlay.compiler.rewrites.triggers import Trouble
from onnx_inlay.compiler.verify.cheapest_move import cheapest_move

Scores = Mapping[tuple[int, ...], float]
"""Of each group alone, in decibels."""

FINE = 66.0
"""A group that scores this much adds about as much error as the noise model gives it."""
_LEAST_GAIN = 0.5
_FUSING_LOSS = 18
_MARGIN = 1.0
_MOST_MOVED = 0.5
"""Of the model's compute. A demand that needs more on the CPU is out of the NPU's reach."""


def settle_trials(recipe: Recipe, reached: float) -> Recipe | None:
    """Undo the latest rewrites for accuracy if they bought none."""
    trials = [rewrite for rewrite in recipe.rewrites if rewrite.to_beat is not None]
    to_beat = trials[-1].to_beat if trials else None
    if to_beat is None or reached >= to_beat + _LEAST_GAIN:
        return None
    for rewrite in (rewrite for rewrite in trials if rewrite.to_beat == to_beat):
        recipe = recipe.undoing(
            rewrite, f"it took the score from {to_beat:.1f} to {reached:.1f} dB"
        )
    return recipe


def by_separating(recipe: Recipe, cut: Cut, scores: Scores, chains: Scores) -> Recipe | None:
    """Keep apart the groups that are far worse together than alone."""
    graph, exposed = cut.prepared.graph, cut.placement.exposed
    alone = {node: score for group, score in scores.items() for node in group}
    done = {name for old in recipe.decisions if isinstance(old, Demotion) for name in old.nodes}
    nodes = [
        node
        for members, score in chains.items()
        if score < min(FINE, *(alone.get(node, FINE) for node in members)) - _FUSING_LOSS
        for node in members
        if graph.nodes[node].name not in done and graph.writes[node][0] not in exposed
    ]
    why = "its nodes are more accurate apart"
    return recipe.deciding(Demotion(graph.names(nodes), why, keep_apart=True)) if nodes else None


def by_rewriting(
    recipe: Recipe, cut: Cut, scores: Scores, reached: float, rewriter: Rewriter
) -> Recipe | None:
    """Try one kind of group at a time, the worst first."""
    graph, kinds = cut.prepared.graph, dict[str, list[tuple[int, ...]]]()
    for group in sorted(scores, key=scores.__getitem__):
        kinds.setdefault(reasons.op_types(graph, group), []).append(group)
    for groups in (groups for groups in kinds.values() if scores[groups[0]] < FINE):
        why = f"it is among the largest sources of error, and the model scored {reached:.1f} dB"
        troubles = [Trouble("accuracy", group, why) for group in groups]
        if revised := rewriter.rewrite(recipe, cut.prepared, troubles, list(chain(*groups))):
            old = len(recipe.rewrites)
            new = (replace(rewrite, to_beat=reached) for rewrite in revised.rewrites[old:])
            return replace(revised, rewrites=(*recipe.rewrites, *new))
    return None


def by_moving(
    recipe: Recipe, cut: Cut, scores: Scores, reached: float, demand: float
) -> Recipe | None:
    """Move the worst groups, as many as hold the share of the error that has to go."""
    prepared, graph = cut.prepared, cut.prepared.graph
    ranked = sorted(scores, key=scores.__getitem__)
    errors = list(accumulate(10 ** (-scores[group] / 10) for group in ranked))
    if not errors:
        return None
    excess = errors[-1] * (1 - 10 ** ((reached - demand - _MARGIN) / 10))
    groups = ranked[: 1 + sum(error < excess for error in errors)]
    guilty = sorted(chain(*groups))
    staying = total_macs(graph, set(chain(*cut.npu_partitions)).difference(guilty))
    before = total_macs(graph, [*chain(*cut.npu_partitions), *_moved_already(cut)])
    if not staying or staying < (1 - _MOST_MOVED) * before:
        return None
    moved = cheapest_move(graph, cut.placement, guilty)
    fault = f"the model scores {reached:.1f} dB, short of --min-snr {demand:g}"
    cure = f"moved {reasons.op_types(graph, guilty)} to the CPU"
    names = prepared.user_nodes(groups[0]), prepared.user_nodes(moved)
    finding = Finding(fault, cure, *names, len(groups), cut_out(graph, groups[0]))
    return recipe.deciding(Move(graph.names(moved), reasons.FOR_ACCURACY), finding)


def _moved_already(cut: Cut) -> list[int]:
    return [node for node, reason in cut.on_cpu.items() if reason is reasons.FOR_ACCURACY]
