"""Cure each fault and its copies: by a rewrite, else by keeping nodes apart, else on the CPU."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from onnx_inlay.compiler.execution.npu import Npu
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.ir.patterns import Copy
from onnx_inlay.compiler.ir.pieces import cut_out
from onnx_inlay.compiler.numerics.judge import Marks
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.partition.survey import SurveyError, amend
from onnx_inlay.compiler.recipe import Decision, Demotion, Finding, Move, Pardon, Recipe
from onnx_inlay.compiler.rewrites.rewriter import Rewriter
from onnx_inlay.compiler.rewrites.triggers import Trouble
from onnx_inlay.compiler.verify.bisection import culprit_of, guilty_copies
from onnx_inlay.compiler.verify.cheapest_move import added_partitions, cheapest_move
from onnx_inlay.compiler.verify.trials import Fault, Parts

_MOST_CURES_TRIED = 12
_GENTLE_ROUNDS = 24
"""Every round changes the recipe, so the loop ends. After this many, all that is suspect moves."""
_COARSE = Marks(25, 15, 10)
"""A kernel that scores this much is coarse rather than wrong, and may do no harm."""


class _Cure(NamedTuple):
    nodes: Sequence[int]
    action: Literal["demote", "keep apart", "move"]


class Curer:
    def __init__(
        self, cut: Cut, npu: Npu, rewriter: Rewriter, harmless: Callable[[Parts], bool]
    ) -> None:
        """`harmless` says whether these parts' errors leave the model's outputs as they are."""
        self._prepared, self._graph = cut.prepared, cut.prepared.graph
        self._placement = cut.placement
        self._npu, self._rewriter, self._harmless = npu, rewriter, harmless

    def cure(self, recipe: Recipe, faults: Iterable[Fault]) -> Recipe:
        """Cure the first fault at least."""
        graph, placement = self._graph, self._placement
        drastic = recipe.repair_rounds >= _GENTLE_ROUNDS
        changed: set[int] = set()
        for fault in faults:
            if not changed.isdisjoint(fault.nodes):  # the next round shows whether it is cured
                continue
            culprit = list(fault.nodes) if drastic else culprit_of(graph, placement, fault)
            if culprit != list(fault.nodes):
                fault = fault._replace(
                    symptom=fault.test(culprit, placement.exposed) or fault.symptom
                )
            copies = guilty_copies(graph, placement, fault, culprit)
            copies = [copy for copy in copies if changed.isdisjoint(copy.values())]
            changed.update(node for copy in copies for node in copy.values())
            rewritten = None if drastic else self._by_rewriting(recipe, fault, copies)
            if rewritten:
                recipe = rewritten
            else:
                cure = _Cure(culprit, "move") if drastic else self._mildest(fault, culprit)
                recipe = self._by_placing(recipe, fault, cure, copies)
        return replace(recipe, repair_rounds=recipe.repair_rounds + 1)

    def _by_rewriting(self, recipe: Recipe, fault: Fault, copies: list[Copy]) -> Recipe | None:
        detail = fault.symptom.detail
        suspects = list(copies[0])
        computing = [n for n in suspects if self._graph.nodes[n].op_type not in ops.RESHAPES]
        # Each rule tried costs a round, and a reshape seldom gives a wrong value.
        if fault.symptom.kind == "values" and computing:
            suspects = computing
        troubles = [Trouble("fault", sorted(copy[n] for n in suspects), detail) for copy in copies]
        at_an_edge, score = fault.inputs and fault.inputs.edge, fault.symptom.score
        # It counts as a repair only where the feeds showed a wrong result.
        finding = (
            None
            if at_an_edge or (score and _COARSE.met_by(score))
            else self._finding(fault, copies, "", [])
        )
        accepted = list(self._placement.accepted)
        return self._rewriter.cure(recipe, self._prepared, troubles, accepted, finding)

    def _by_placing(self, recipe: Recipe, fault: Fault, cure: _Cure, copies: list[Copy]) -> Recipe:
        graph, placement, detail = self._graph, self._placement, fault.symptom.detail
        nodes = [copy[node] for copy in copies for node in cure.nodes]
        decisions = [self._decision(cure.action, nodes, detail)]
        moved = self._moved_by(decisions) or (nodes if cure.action == "move" else [])
        wider = cheapest_move(graph, placement, moved) if moved else []
        if moved and (excuse := self._excuse(fault, copies, wider)):
            parts = [node for copy in copies for node in copy.values()]
            names = ", ".join(self._prepared.user_nodes(copies[0].values()))
            edge = fault.inputs.edge if fault.inputs else None
            pardon = Pardon(graph.names(parts), f"In {names}, {detail}. {excuse}", edge)
            return replace(recipe, pardons=(*recipe.pardons, pardon))
        if followers := [node for node in wider if node not in moved]:
            recipe = recipe.deciding(Move(graph.names(followers), reasons.FOLLOWS_A_REPAIR))
        finding = self._finding(fault, copies, self._describe(cure, moved), wider)
        if cure.action != "move":
            finding = replace(finding, changed=self._prepared.user_nodes([*nodes, *wider]))
        return recipe.deciding(decisions[0], finding)

    def _excuse(self, fault: Fault, copies: list[Copy], moved: list[int]) -> str | None:
        """Why the fault is not worth what moving these nodes costs."""
        graph, inputs, score = self._graph, fault.inputs, fault.symptom.score
        splits = added_partitions(graph, self._placement, moved) > 0
        if inputs and not inputs.likely:
            only_integers = not any(
                graph.values[n].is_float for n in graph.boundary(list(copies[0]))[0]
            )
            if splits or only_integers:
                return "That is unlikely, so it stays on the NPU. If it can happen, pass --cpu."
        is_coarse = inputs and not inputs.edge and score and _COARSE.met_by(score)
        if splits and is_coarse and self._harmless([sorted(copy.values()) for copy in copies]):
            return "That barely shows in the outputs and would cost a partition, so it stays."
        return None

    def _mildest(self, fault: Fault, culprit: list[int]) -> _Cure:
        """Try each cure on the culprit alone, starting with the one that moves least."""
        graph, placement = self._graph, self._placement
        units = sorted(graph.units(culprit), key=lambda unit: total_macs(graph, unit))
        cures = [_Cure(culprit, "demote"), _Cure(culprit, "keep apart")]
        cures += (_Cure(unit, "move") for unit in units[:_MOST_CURES_TRIED])
        outcomes = []
        for cure in cures:
            with contextlib.suppress(SurveyError):
                trial = amend(
                    graph, placement, [self._decision(cure.action, cure.nodes, "")], self._npu
                )
                moved = [node for node in culprit if node not in trial.accepted]
                if (
                    moved
                    or trial.exposed != placement.exposed
                    or trial.demoted != placement.demoted
                ):
                    real_ops = sum(not graph.is_qdq(node) for node in moved)
                    outcomes.append(((real_ops, total_macs(graph, moved), len(moved)), cure, trial))
        for _, cure, trial in sorted(outcomes, key=lambda outcome: outcome[0]):
            left = trial.still_accepted(culprit)
            if not left or not fault.test(left, trial.exposed):
                return cure
        return _Cure(culprit, "move")

    def _moved_by(self, decisions: Sequence[Decision]) -> list[int]:
        with contextlib.suppress(SurveyError):  # the next round's survey looks into that
            after = amend(self._graph, self._placement, decisions, self._npu)
            return sorted(self._placement.accepted.keys() - after.accepted.keys())
        return []

    def _decision(self, action: str, nodes: Sequence[int], why: str) -> Decision:
        names = self._graph.names(nodes)
        if action == "move":
            return Move(names, reasons.repaired(why))
        return Demotion(names, f"taken apart by a repair: {why}", action == "keep apart")

    def _finding(self, fault: Fault, copies: list[Copy], cure: str, moved: list[int]) -> Finding:
        piece = cut_out(self._graph, list(copies[0].values()), self._placement.exposed)
        feeds = fault.inputs.feeds_for(piece) if fault.inputs else []
        guilty, gone = (self._prepared.user_nodes(nodes) for nodes in (piece.nodes, moved))
        return Finding(fault.symptom.detail, cure, guilty, gone, len(copies), piece, feeds)

    def _describe(self, cure: _Cure, moved: Sequence[int]) -> str:
        ops = reasons.op_types(self._graph, moved)
        if cure.action == "move":
            return f"moved {ops} to the CPU"
        return "kept the nodes from fusing" + (
            f"; {ops} cannot run on the NPU alone" if ops else ""
        )
