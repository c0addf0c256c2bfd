"""Look inside the partitions. Over a few nodes, rounding cannot add up and nothing hides a fault.

Groups run alone, and in short chains, since a target fuses more than it tells. In a large model
only the first group of each kind runs alone, and every other runs in its chain.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain

from onnx_inlay.compiler.execution.devices import Devices
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.ir.patterns import by_kind
from onnx_inlay.compiler.ir.pieces import side_by_side
from onnx_inlay.compiler.numerics import ties
from onnx_inlay.compiler.numerics.judge import FEW_NODES, Verdict
from onnx_inlay.compiler.numerics.reference import Reference
from onnx_inlay.compiler.partition.batches import batches
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.recipe import Pardon
from onnx_inlay.compiler.verify.edges import Edge, edges
from onnx_inlay.compiler.verify.trials import (
    Fault,
    Inputs,
    Parts,
    Symptom,
    TrialError,
    Trials,
    at_edge,
    worst_verdict,
    wrong_values,
)
from onnx_inlay.isolation import ChildError

_log = logging.getLogger(__name__)
_LONGEST_CHAIN = 8
_MERGES = ("Add", "Concat", "Max", "Min", "Sub", "Sum", "Where")
"""One input of these can drown out another."""
_SLIGHT_MACS = 1 << 22
"""Running this much again costs less than a build of its own."""
_MOST_FAILED_BUILDS = 48
_MOST_BYTES_ALONE = 1 << 21
"""An emulator spends longer on the bytes that cross than on the arithmetic."""

Passed = dict[tuple[tuple[str, ...], tuple[str, ...]], float]
"""The score of each part that was right, by its nodes and its exposed values."""


@dataclass(slots=True)
class Probed:
    faults: list[Fault] = field(default_factory=list)
    losses: list[Sequence[int]] = field(default_factory=list)
    """Groups whose result rounding ruins."""
    far_losses: list[tuple[Sequence[int], str]] = field(default_factory=list)
    """Those that it ruins at an edge, and which."""
    unclear_chains: list[Sequence[int]] = field(default_factory=list)
    scores: dict[tuple[int, ...], float] = field(default_factory=dict)
    """Of each group in decibels, or of the first of its kind if it did not run alone."""
    chain_scores: dict[tuple[int, ...], float] = field(default_factory=dict)
    untried: list[tuple[Sequence[int], Symptom]] = field(default_factory=list)
    """Groups that do not run without the rest of their partition."""
    edges: list[str] = field(default_factory=list)


class Prober:
    def __init__(
        self,
        cut: Cut,
        reference: Reference,
        devices: Devices,
        passed: Passed,
        pardons: Sequence[Pardon],
    ) -> None:
        """`passed` lasts from round to round, so that only what changed is tried again."""
        self._graph, self._exposed = cut.prepared.graph, cut.placement.exposed
        self._reference, self._devices, self._passed = reference, devices, passed
        self._trials, self._own = Trials(cut, devices), Inputs(reference.feeds_for)
        self._pardoned = {(n, p.edge) for p in pardons for n in self._graph.named(p.nodes)}
        self._partition_of = {n: i for i, nodes in enumerate(cut.npu_partitions) for n in nodes}
        groups = cut.placement.groups(self._partition_of)
        self._groups = [self._graph.only_live(group.nodes) for group in groups]
        self._group_of = {node: group for group in self._groups for node in group}
        self._failed_builds = 0

    def probe(self, progress: Callable[[int, int], None]) -> Probed:
        graph, found = self._graph, Probed()
        every_edge = edges(
            self._reference, self._groups, self._trials.arithmetic, self._devices.cpu
        )
        found.edges = [edge.inputs.edge for edge in every_edge if edge.inputs.edge]
        at_an_edge = {group[0] for edge in every_edge for group in edge.groups}
        kinds = by_kind(graph, self._groups)
        alone = at_an_edge | {kind[0][0] for kind in kinds} | self._affordable()
        groups = self._new([group for group in self._groups if group[0] in alone])
        plain = [group for group in groups if group[0] not in at_an_edge]
        if total_macs(graph, chain(*plain)) < _SLIGHT_MACS:
            plain = []
        first = [group for group in groups if group not in plain]
        tilings = [(first, every_edge), (plain, []), (self._new(self._needed_chains(alone)), [])]
        self._run(tilings, found, progress)
        # Where a chain fails or rounding ruins it, its groups can tell more.
        closer = {node for nodes in found.unclear_chains for node in nodes} - alone
        self._run([([g for g in self._groups if g[0] in closer], [])], found, progress)
        found.faults.sort(key=lambda fault: (fault.inputs is not self._own, len(fault.nodes)))
        chains = (nodes for nodes in self._chains() if nodes != self._group_of[nodes[0]])
        found.scores = self._scores(kinds, found)
        found.chain_scores = self._scores(by_kind(graph, chains), found)
        return found

    def _scores(self, kinds: Iterable[Parts], found: Probed) -> dict[tuple[int, ...], float]:
        known_scores = {}
        for kind in kinds:
            scores = [found.scores.get(tuple(g), self._passed.get(self._key(g))) for g in kind]
            for group, score in zip(kind, scores, strict=True):
                if (known := scores[0] if score is None else score) is not None:
                    known_scores[tuple(group)] = known
        return known_scores

    def _affordable(self) -> set[int]:
        """The first node of each group that can run alone before too many bytes cross."""
        graph = self._graph
        sizes = (sum(graph.values[n].size for n in chain(*graph.boundary(g))) for g in self._groups)
        totals = zip(self._groups, accumulate(sizes), strict=True)
        return {group[0] for group, total in totals if total <= _MOST_BYTES_ALONE}

    def _needed_chains(self, alone: set[int]) -> list[Sequence[int]]:
        """Those with a group that does not run alone, and the first of each kind of the others."""
        needed, others = [], []
        for nodes in self._chains():
            heads = {self._group_of[node][0] for node in nodes}
            if not heads <= alone:
                needed.append(nodes)
            elif len(heads) > 1:
                others.append(nodes)
        return [*needed, *(kind[0] for kind in by_kind(self._graph, others))]

    def _run(
        self,
        tilings: Iterable[tuple[Parts, Sequence[Edge]]],
        found: Probed,
        progress: Callable[[int, int], None],
    ) -> None:
        work = [
            (batch, some_edges)
            for parts, some_edges in tilings
            for batch in batches(self._graph, parts, list, activations_too=True)
        ]
        for batch in self._devices.npu.each(lambda job: self._probe(*job), work, progress):
            found.faults += batch.faults
            found.losses += batch.losses
            found.far_losses += batch.far_losses
            found.unclear_chains += batch.unclear_chains
            found.scores |= batch.scores
            found.untried += batch.untried

    def _probe(self, parts: Parts, some_edges: Iterable[Edge]) -> Probed:
        found, clean = Probed(), {}
        _log.debug("trying %d parts with %d nodes", len(parts), sum(map(len, parts)))
        for part, result in zip(parts, self._results(parts, self._own), strict=True):
            is_group, tried = part == self._group_of[part[0]], part
            if isinstance(result, Symptom) and is_group:
                tried = self._with_neighbours(part)
                (result,) = self._results([tried], self._own)
            if isinstance(result, Symptom):
                found.untried += [(part, result)] if is_group else []
                found.unclear_chains += [] if is_group else [part]
            elif fault := self._fault(tried, result, self._own):
                found.faults.append(fault)
            elif result.outcome == "right":
                clean[tuple(part)] = result.score.overall
            elif is_group:
                _log.debug("%s: %s, %s", self._graph.names(part), result.score, result.outcome)
                found.scores[tuple(part)] = result.score.overall
                found.losses += [part] if result.outcome == "rounding" else []
            else:
                found.unclear_chains.append(part)
        for edge in some_edges:
            # One cause is enough for a group, and the likelier edges come first.
            candidates = clean.keys() | (map(tuple, found.losses) if edge.exact else ())
            concerned = {tuple(group) for group in edge.groups} & candidates
            results = self._results(parts, edge.inputs) if concerned else []
            for part, result in zip(parts, results, strict=False):
                if tuple(part) in concerned and self._fails_at(edge, part, result, found):
                    clean.pop(tuple(part), None)
        self._passed |= {self._key(part): score for part, score in clean.items()}
        return found

    def _fails_at(
        self, edge: Edge, part: Sequence[int], result: Verdict | Symptom, found: Probed
    ) -> bool:
        if fault := self._fault(part, result, edge.inputs):
            found.faults.append(fault)
            return True
        graph = self._graph
        fragile = any(
            ties.decides(graph, n) or graph.nodes[n].op_type in ops.PERIODIC for n in part
        )
        if edge.exact and fragile and isinstance(result, Verdict) and result.outcome == "rounding":
            found.far_losses.append((part, at_edge(edge.inputs.edge, f"it gives {result.score}")))
            return True
        return False

    def _fault(
        self, part: Sequence[int], result: Verdict | Symptom, inputs: Inputs
    ) -> Fault | None:
        symptom = wrong_values(result, inputs) if isinstance(result, Verdict) else result
        pardons = ((node, edge) for node in part for edge in (None, inputs.edge))
        if symptom is None or symptom.kind == "offering" or not self._pardoned.isdisjoint(pardons):
            return None

        def among(parts: Parts) -> list[bool]:
            results = (
                r for some in batches(self._graph, parts, list) for r in self._results(some, inputs)
            )
            return [isinstance(r, Verdict) and r.outcome == "wrong" for r in results]

        test = partial(self._trials.test, inputs, FEW_NODES, 0)
        return Fault(part, symptom, test, inputs, among if symptom.kind == "values" else None)

    def _results(self, parts: Parts, inputs: Inputs) -> list[Verdict | Symptom]:
        """One build for all the parts, which is halved if it fails. None if the CPU objects."""
        try:
            verdicts = self._trials.judge(parts, self._exposed, inputs, FEW_NODES)
            piece = side_by_side(self._graph, parts, self._exposed)
            declined = set(self._trials.build(piece).declined)
        except (TrialError, ChildError) as error:
            self._failed_builds += 1
            if len(parts) == 1 or self._failed_builds > _MOST_FAILED_BUILDS:
                if isinstance(error, ChildError):
                    error = TrialError("offering", f"the CPU cannot run it: {error}")
                return [error.symptom] * len(parts)
            middle = len(parts) // 2
            return self._results(parts[:middle], inputs) + self._results(parts[middle:], inputs)
        results: list[Verdict | Symptom] = []
        for part in parts:
            written = (name for node in part for name in self._graph.writes[node])
            if self._graph.centre(part) in declined or declined.issuperset(part):
                results.append(TrialError("offering", "the plugin does not take it alone").symptom)
            else:
                results.append(worst_verdict([verdicts[n] for n in written if n in verdicts]))
        return results

    def _with_neighbours(self, group: Sequence[int]) -> list[int]:
        graph, here = self._graph, self._partition_of[group[0]]
        makers = [maker for node in group for maker in graph.predecessors(node)]
        # A node that several fusions share is taken only with all of them.
        near = makers + [reader for node in (*makers, *group) for reader in graph.successors(node)]
        inside = (node for node in near if self._partition_of.get(node) == here)
        return sorted({*group, *chain(*(self._group_of[node] for node in inside))})

    def _chains(self) -> list[list[int]]:
        """Runs of groups, each the only reader of the one before. No merge is inside one."""
        graph = self._graph
        chain_of: dict[int, list[int]] = {}
        lengths: dict[int, int] = {}
        for group in self._groups:
            entering = graph.boundary(group)[0]
            merges = len(entering) > 1 and graph.nodes[graph.centre(group)].op_type in _MERGES
            members, length = list(group), 1
            for maker in (graph.producer.get(name, -1) for name in ([] if merges else entering)):
                alike = self._partition_of.get(maker) == self._partition_of[group[0]]
                if alike and set(graph.successors(maker)) <= set(group):
                    head = self._group_of[maker][0]
                    if head in chain_of and length + lengths[head] <= _LONGEST_CHAIN:
                        members += chain_of.pop(head)
                        length += lengths[head]
            chain_of[group[0]], lengths[group[0]] = members, length
        return [sorted(nodes) for nodes in chain_of.values()]

    def _new(self, parts: Parts) -> list[Sequence[int]]:
        return [part for part in parts if self._key(part) not in self._passed]

    def _key(self, part: Sequence[int]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        written = (name for node in part for name in self._graph.writes[node])
        return self._graph.names(part), tuple(name for name in written if name in self._exposed)
