"""Find the smallest guilty set of groups, and apply the mildest cure to it and its copies."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Literal, NamedTuple

from onnx_inlay.compiler.execution.npu import Npu
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.ir.patterns import Copy, copies_of, likeness, shrink
from onnx_inlay.compiler.ir.pieces import Piece, cut_out
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.batches import batches
from onnx_inlay.compiler.partition.placement import Placement
from onnx_inlay.compiler.partition.survey import amend
from onnx_inlay.compiler.prepare.prepared import Prepared
from onnx_inlay.compiler.recipe import Decision, Demotion, Finding, Move, Recipe
from onnx_inlay.compiler.verify.examiner import Examiner, Fault
from onnx_inlay.targets.protocol import Group

_MOST_CURES_TRIED = 12
_GENTLE_ROUNDS = 24
"""Every round moves or separates a node, so the loop ends. After this many it ends sooner."""


class _Cure(NamedTuple):
    nodes: Sequence[int]
    action: Literal["demote", "keep apart", "move"]


class Repairer:
    def __init__(self, prepared: Prepared, examiner: Examiner, npu: Npu) -> None:
        self._graph, self._origins = prepared.graph, prepared.origins
        self._examiner, self._npu = examiner, npu

    def repair(self, recipe: Recipe, placement: Placement, faults: Iterable[Fault]) -> Recipe:
        """Cure the first fault at least."""
        drastic = recipe.repair_rounds >= _GENTLE_ROUNDS
        changed: set[int] = set()
        for fault in faults:
            if not changed.isdisjoint(fault.nodes):  # the next round shows whether it is cured
                continue
            if reference := self._examiner.reference:
                graph = self._graph
                names = (name for n in fault.nodes for name in (*graph.reads[n], *graph.writes[n]))
                reference.learn(name for name in names if not graph.is_constant(name))
            culprit = list(fault.nodes) if drastic else self._culprit(placement, fault)
            piece = self._piece(placement, culprit)
            detail = (fault.test(piece) or fault.symptom).detail
            if fault.symptom.kind == "values" and self._examiner.overflows(culprit):
                detail += ", as its values overflow fp16"
            cure = _Cure(culprit, "move") if drastic else self._mildest(placement, fault, culprit)
            copies = [{n: n for n in culprit}, *self._guilty_copies(placement, fault, culprit)]
            before = set(placement.accepted)
            decision = self._decision(cure, copies, detail)
            placement = amend(self._graph, placement, [decision], self._npu)
            moved = sorted(before - placement.accepted.keys())
            changed.update(node for copy in copies for node in copy.values())
            named = self._origins.names(piece.nodes), self._origins.names(moved)
            feeds = reference.feeds_for(piece) if reference else []
            done = self._describe(cure, moved)
            finding = Finding(detail, done, *named, len(copies), piece, feeds)
            recipe = recipe.deciding(decision).finding(finding)
        return replace(recipe, repair_rounds=recipe.repair_rounds + 1)

    def _piece(self, placement: Placement, nodes: Iterable[int]) -> Piece:
        return cut_out(self._graph, nodes, placement.exposed)

    def _live(self, groups: Iterable[Group]) -> list[int]:
        return sorted(self._graph.only_live(chain(*(group.nodes for group in groups))))

    def _culprit(self, placement: Placement, fault: Fault) -> list[int]:
        def fails(groups: Sequence[Group]) -> bool:
            symptom = fault.test(self._piece(placement, self._live(groups)))
            return symptom is not None and symptom.kind == fault.symptom.kind

        return self._live(shrink(placement.groups(fault.nodes), fails))

    def _mildest(self, placement: Placement, fault: Fault, culprit: list[int]) -> _Cure:
        """Try each cure on the culprit alone, starting with the one that moves least."""
        graph = self._graph
        units = sorted(graph.units(culprit), key=lambda unit: total_macs(graph, unit))
        cures = [_Cure(culprit, "demote"), _Cure(culprit, "keep apart")]
        cures += (_Cure(unit, "move") for unit in units[:_MOST_CURES_TRIED])
        outcomes = []
        for cure in cures:
            decision = self._decision(cure, [{n: n for n in culprit}], "")
            trial = amend(graph, placement, [decision], self._npu)
            moved = [node for node in culprit if node not in trial.accepted]
            if moved or trial.exposed != placement.exposed or trial.demoted != placement.demoted:
                real_ops = sum(not graph.is_qdq(node) for node in moved)
                outcomes.append(((real_ops, total_macs(graph, moved), len(moved)), cure, trial))
        for _, cure, trial in sorted(outcomes, key=lambda outcome: outcome[0]):
            left = trial.still_accepted(culprit)
            if not left or not fault.test(self._piece(trial, left)):
                return cure
        return _Cure(culprit, "move")

    def _guilty_copies(self, placement: Placement, fault: Fault, culprit: list[int]) -> list[Copy]:
        copies = [
            copy
            for copy in copies_of(self._graph, culprit, placement.accepted)
            if self._live(placement.groups(copy.values())) == sorted(copy.values())
        ]
        parts = [[copy[node] for node in culprit] for copy in copies]
        if fault.standard:  # values decide, so each is run, but all in one build
            wrong = {
                found.nodes[0]
                for batch in batches(self._graph, parts, list)
                for found in self._examiner.wrong_among(batch, placement, fault.standard)
            }
            return [copy for copy in copies if copy[culprit[0]] in wrong]
        if fault.symptom.kind == "values":
            return []
        verdicts: dict[Hashable, bool] = {likeness(self._graph, culprit): True}
        guilty = []
        for copy, part in zip(copies, parts, strict=True):
            if (alike := likeness(self._graph, part)) not in verdicts:
                verdicts[alike] = fault.test(self._piece(placement, part)) is not None
            guilty += [copy] if verdicts[alike] else []
        return guilty

    def _decision(self, cure: _Cure, copies: Sequence[Copy], why: str) -> Decision:
        names = self._graph.names(copy[node] for copy in copies for node in cure.nodes)
        if cure.action == "move":
            return Move(names, reasons.repaired(why))
        return Demotion(names, f"taken apart by a repair: {why}", cure.action == "keep apart")

    def _describe(self, cure: _Cure, moved: Sequence[int]) -> str:
        graph = self._graph
        named = [node for node in moved if not graph.is_qdq(node)] or moved
        ops = ", ".join(sorted({graph.nodes[node].op_type for node in named}))
        if cure.action == "move":
            return f"moved {ops} to the CPU"
        return "kept the nodes from fusing" + (
            f"; {ops} cannot run on the NPU alone" if ops else ""
        )
