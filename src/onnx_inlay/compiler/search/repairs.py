"""Keep an account of the faults that were cured, for the plan and for bug reports."""

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from onnx_inlay.artifact.plan import Repair
from onnx_inlay.compiler.emit.bug_reports import save_failure
from onnx_inlay.compiler.ir.pieces import Piece, cut_out
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.recipe import Decision, Demotion, Move, Rewrite
from onnx_inlay.compiler.request import Checks
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.issue import Issue
from onnx_inlay.errors import VerificationError
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.targets.protocol import Target

_log = logging.getLogger(__name__)


class _Case(NamedTuple):
    repair: Repair
    culprit: Piece
    feeds: Sequence[Feed]
    is_hazard: bool


class Repairs:
    """One serves all variants, since they inherit each other's cures."""

    def __init__(self, checks: Checks, target: Target) -> None:
        self._checks, self._target = checks, target
        self._cases: dict[Decision, _Case] = {}

    def of(self, decisions: Iterable[Decision]) -> list[Repair]:
        return [self._cases[each].repair for each in decisions if each in self._cases]

    def record(self, issue: Issue, before: Evaluation, after: Evaluation) -> None:
        """A rule counts as a repair only where the feeds showed a wrong result or a crash."""
        first = next(iter(after.recipe.since(before.recipe)), None)
        by_rule = isinstance(first, Rewrite)
        counts = issue.kind in ("crashed", "wrong") if by_rule else issue.kind != "refused"
        # A fault in what a rule wrote is none of the user's concern.
        is_ours = by_rule and not before.prepared.makers.keys().isdisjoint(issue.places[0])
        if first and counts and issue.reason and not is_ours:
            culprit = cut_out(before.graph, before.graph.named(issue.places[0]))
            wanted = issue.inputs if self._checks.save_failures else None
            feeds = wanted.feeds_for(culprit) if wanted else []
            repair = _described(issue, before, after, first)
            self._cases[first] = _Case(repair, culprit, feeds, issue.kind == "hazardous")

    def announce(self, before: Evaluation, after: Evaluation) -> None:
        """Log what was decided, and report or refuse each repair."""
        for decision in after.recipe.since(before.recipe):
            _log.info("%s", _said(decision, after.prepared.provenance.names(decision.nodes)))
            if decision not in self._cases:
                continue
            repair, culprit, feeds, is_hazard = self._cases[decision]
            _log.info("fault in %s: %s; %s", ", ".join(repair.nodes), repair.fault, repair.cure)
            if self._checks.save_failures:
                save_failure(self._checks.save_failures, repair, culprit, feeds, self._target)
            if self._checks.strict and not is_hazard:
                raise VerificationError(
                    f"the fault is in {', '.join(map(repr, repair.nodes))}: {repair.fault}. "
                    f"Without --strict, this is the repair: {repair.cure}."
                )


def _said(decision: Decision, user_nodes: Sequence[str]) -> str:
    if isinstance(decision, Rewrite):
        return f"rule {decision.rule} rewrites {', '.join(user_nodes)}: {decision.why}"
    if isinstance(decision, Demotion):
        return f"nodes lose their fusion ({len(user_nodes)}): {decision.why}"
    return f"nodes go to the CPU ({len(user_nodes)}): {decision.reason.cause}"


def _described(issue: Issue, before: Evaluation, after: Evaluation, first: Decision) -> Repair:
    graph, user_nodes = after.graph, after.prepared.provenance.names
    accepted = before.graph.names(before.cut.placement.accepted)
    accepted += first.nodes if isinstance(first, Move) else ()  # a rewrite may have been undone
    moved = sorted(set(graph.named(accepted)) - after.cut.placement.accepted.keys())
    guilty = [n for n in moved if after.cut.on_cpu[n] != reasons.FOLLOWS_A_REPAIR]
    ops, changed = reasons.op_types(graph, guilty), graph.names(moved)
    shown = before.graph.named(issue.places[0])
    repair = partial(Repair, issue.evidence, nodes=_nearest_user_nodes(before, shown))
    if isinstance(first, Rewrite):
        alike = [
            new for new in after.recipe.rewrites if (new.rule, new.why) == (first.rule, first.why)
        ]
        changed = tuple(name for rewrite in alike for name in rewrite.nodes)
        cure = f"rewrote it by the rule {first.rule}"
        return repair(cure, moved=[], copies=len(alike), changed=user_nodes(changed))
    if isinstance(first, Demotion):
        cure = "kept the nodes from fusing" + f"; {ops} cannot run on the NPU alone" * bool(ops)
        gone, changed = user_nodes(changed), (*changed, *issue.nodes)
        return repair(cure, moved=gone, copies=len(issue.places), changed=user_nodes(changed))
    # The moved nodes may have been a rewrite's, and have gone with it.
    meant = before.graph.named(first.nodes)
    gone = user_nodes(changed) or _nearest_user_nodes(before, meant)
    cure = f"moved {ops} to the CPU"
    if not ops:
        cure = f"took the form with {reasons.op_types(before.graph, meant)} off the NPU"
    return repair(cure, moved=gone, copies=len(issue.places), changed=gone)


def _nearest_user_nodes(evaluation: Evaluation, nodes: Sequence[int]) -> list[str]:
    """A node that only pads or quantises stands for none of the user's, so its neighbours do."""
    graph, near = evaluation.graph, set(nodes)
    while not (names := evaluation.prepared.user_nodes(sorted(near))):
        wider = near.union(*map(graph.predecessors, near), *map(graph.successors, near))
        if wider == near:
            return list(graph.names(nodes))
        near = wider
    return names
