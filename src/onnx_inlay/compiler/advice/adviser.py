"""Decide what a report tells the owner of each node that is on the CPU."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Self

from onnx_inlay.compiler.advice.proposals import Case, propose
from onnx_inlay.compiler.advice.replanning import replanned
from onnx_inlay.compiler.emit.node_rows import Advice
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.padding.draft import FOR_PADDING
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.recipe import Reason, Remedy
from onnx_inlay.compiler.request import Job, Policy
from onnx_inlay.compiler.search.evaluation import PARTITION_PRICE, Evaluation
from onnx_inlay.errors import InlayError
from onnx_inlay.feeds.interface import inputs_of

_MOST_PLANS = 8
"""For one report. Each takes about as long as `inlay explain`."""
_NOT_YET = "Cure the costlier blockers first. A flag for this one will then be tried."


class _Outcome(NamedTuple):
    """What a plan achieves."""

    share: float
    partitions: int
    loss: float
    """As the search counts it, but for the first partition and for the upkeep of padding."""
    held_nodes: int
    """The user's nodes that something keeps on the CPU."""

    @classmethod
    def of(cls, evaluation: Evaluation) -> Self:
        graph, cut = evaluation.graph, evaluation.cut
        on_npu, partitions = total_macs(graph, cut.on_npu), len(cut.npu_partitions)
        left = total_macs(graph, (n for n, reason in cut.on_cpu.items() if reason != FOR_PADDING))
        loss = left / (on_npu + left or 1) + PARTITION_PRICE * max(partitions - 1, 0)
        held = (node for node, reason in cut.on_cpu.items() if reason.blocks or reason.remedies)
        share = on_npu / (total_macs(graph, graph.live) or 1)
        return cls(share, partitions, round(loss, 3), len(evaluation.prepared.user_nodes(held)))

    def beats(self, other: "_Outcome") -> bool:
        return (self.loss, self.held_nodes) < (other.loss, other.held_nodes)

    def __str__(self) -> str:
        if not self.partitions:
            return "nothing"
        percent = 100 if self.share == 1 else min(round(100 * self.share, 1), 99.9)
        parts = "1 partition" if self.partitions == 1 else f"{self.partitions} partitions"
        return f"{percent:g}% of the compute in {parts}"


class _Verdict(NamedTuple):
    is_advised: bool
    words: str


def advise(job: Job, policy: Policy, best: Evaluation, rewritable: Collection[int]) -> Advice:
    """Try the remedies of the CPU's nodes. `rewritable` are those that `--no-rewrite` holds."""
    if not policy.advises:
        return Advice({reason: reason.next_step for reason in best.cut.on_cpu.values()}, None, [])
    return _Adviser(job, policy, best).advice(rewritable)


class _Adviser:
    def __init__(self, job: Job, policy: Policy, best: Evaluation) -> None:
        self._job, self._policy, self._best = job, policy, best
        self._now, self._plans_left = _Outcome.of(best), _MOST_PLANS

    def advice(self, rewritable: Collection[int]) -> Advice:
        graph, on_cpu = self._best.graph, self._best.cut.on_cpu
        rewriting = self._tried(Remedy("rewrite"), rewritable) if rewritable else None
        held: dict[Remedy, list[int]] = {}
        for node, reason in sorted(on_cpu.items()):
            for remedy in reason.remedies:
                held.setdefault(remedy, []).append(node)
        costliest_first = sorted(held, key=lambda remedy: -total_macs(graph, held[remedy]))
        verdicts = {remedy: self._tried(remedy, held[remedy]) for remedy in costliest_first}
        steps = {reason: _step(reason, verdicts) for reason in {*on_cpu.values()}}
        gain = rewriting.words if rewriting and rewriting.is_advised else None
        return Advice(steps, gain, self._of_a_frozen_cache())

    def _of_a_frozen_cache(self) -> list[str]:
        """A bound makes such a model useful, so it is worth a little of the share."""
        if not (found := reasons.frozen_cache(self._best.graph, inputs_of(self._job.model.graph))):
            return []
        remedy = Remedy("bound a cache", (found.dim, str(found.grown_to)))
        verdict = self._tried(remedy, (), may_lose=PARTITION_PRICE)
        warning = (
            f"The cache {found.name!r} grows with each token, but is compiled at one length, so "
            "this serves one position."
        )
        way = "Or compile its genai folder." if verdict.is_advised else "Compile its genai folder."
        return [f"{warning} {verdict.words} {way}"]

    def _tried(self, remedy: Remedy, nodes: Collection[int], may_lose: float = 0) -> _Verdict:
        case = Case(self._job, self._policy, self._best, nodes)
        if not (proposal := propose(remedy, case)):
            return _Verdict(False, "")
        if not (proposal.job or proposal.policy):
            return _Verdict(True, proposal.words)
        if not self._plans_left:
            return _Verdict(True, _NOT_YET)
        self._best.progress(
            "trying what it would advise", _MOST_PLANS - self._plans_left, _MOST_PLANS
        )
        self._plans_left -= 1
        try:
            then, now = _Outcome.of(replanned(proposal, case)), self._now
        except InlayError as error:
            cause = str(error).partition(". ")[0].rstrip(".")
            return _Verdict(False, f"{proposal.subject} was tried, but {cause}.")
        if not (then.beats(now) or then.loss < now.loss + may_lose):
            outcome = "gain nothing" if str(then) == str(now) else f"take {then}"
            return _Verdict(False, f"{proposal.subject} was tried, but the NPU would {outcome}.")
        gain = f"the NPU takes {then}, where it now takes {now}"
        if not then.beats(now):
            gain = f"the NPU takes {then}"
        elif then.loss == now.loss:
            more = now.held_nodes - then.held_nodes
            gain = f"the NPU takes {more:,} more of the nodes"
        return _Verdict(True, f"{proposal.words} Planned {proposal.tried_with}, {gain}.".lstrip())


def _step(reason: Reason, verdicts: Mapping[Remedy, _Verdict]) -> str:
    own = [verdicts[remedy] for remedy in reason.remedies]
    if advised := [verdict.words for verdict in own if verdict.is_advised]:
        return " ".join(dict.fromkeys(advised))
    return " ".join(filter(None, [*(verdict.words for verdict in own), reason.next_step]))
