"""Look inside the partitions. Over a few nodes, rounding cannot add up and nothing hides a fault.

Groups run alone, and in short chains, since a target fuses more than it tells. In a large model
only the smallest of each kind runs.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

from onnx_inlay.compiler.analysis.facts import Facts
from onnx_inlay.compiler.compare.judge import Verdict
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.diagnose.edge_cases import EdgeCase, edge_cases
from onnx_inlay.compiler.diagnose.piece_runner import (
    Inputs,
    Parts,
    PieceError,
    PieceRunner,
    failure_in,
)
from onnx_inlay.compiler.execution.devices import Devices
from onnx_inlay.compiler.execution.emulation import Emulation, seconds
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.ir.patterns import by_kernel
from onnx_inlay.compiler.partition.batches import batches, weight_bytes
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.prepare.prepared import Prepared

_LONGEST_CHAIN = 8
"""Groups. The plugin's longest fusion has fewer."""
_MERGES = ops.family("Add Concat Max Min Sub Sum Where")
"""One input of these can drown out another."""
_MOST_SECONDS_ALONE = 0.25
"""For the parts that run besides one group of each kind."""
_MOST_BYTES_ALONE = 1 << 21
"""An emulator spends longer on the bytes that cross than on the arithmetic."""

Part = tuple[int, ...]
Passed = dict[tuple[tuple[str, ...], tuple[str, ...]], float]
"""The score of each part that was right, by its nodes and its exposed values."""


class Probe(NamedTuple):
    nodes: Part
    inputs: Inputs
    result: Verdict | PieceError


@dataclass(slots=True)
class Probed:
    wrong: list[Probe] = field(default_factory=list)
    ruined: list[Probe] = field(default_factory=list)
    """Groups whose result rounding ruins."""
    untried: list[Probe] = field(default_factory=list)
    """Groups that do not run without the rest of their partition."""
    scores: dict[Part, float] = field(default_factory=dict)
    """Of each group in decibels, or of the smallest of its kind if it did not run alone."""
    chain_scores: dict[Part, float] = field(default_factory=dict)
    conditions: list[str] = field(default_factory=list)
    """Of the edge cases that were tried."""

    def doubts(self, prepared: Prepared) -> list[str]:
        """A group that computes and could not be tried alone may hide a fault."""
        hidden = [probe for probe in self.untried if total_macs(prepared.graph, probe.nodes)]
        if not hidden:
            return []
        names = prepared.user_nodes(chain(*(probe.nodes for probe in hidden)))
        others = f" and {len(names) - 1} more" if names[1:] else ""
        return [f"{names[0]}{others} could not be checked alone, since {hidden[0].result}"]


class Prober:
    def __init__(self, cut: Cut, reference: Reference, devices: Devices, passed: Passed) -> None:
        """`passed` is a cache that outlasts the cut, so that only what changed is run again."""
        self._graph, self._exposed = cut.prepared.graph, cut.placement.exposed
        self._reference, self._devices, self._passed = reference, devices, passed
        self._runner, self._own = PieceRunner(cut, devices), Inputs(reference.feeds_for)
        self._partition_of = {n: i for i, nodes in enumerate(cut.npu_partitions) for n in nodes}
        groups = cut.placement.groups(self._partition_of)
        self._groups = [tuple(self._graph.only_live(group.nodes)) for group in groups]
        self._group_of = {node: group for group in self._groups for node in group}

    def probe(
        self, facts: Facts, emulation: Emulation, progress: Callable[[int, int], None]
    ) -> Probed:
        graph = self._graph
        cases = edge_cases(facts, self._reference, self._groups, self._devices.cpu)
        kinds = by_kernel(graph, self._groups)
        chains = [nodes for nodes in self._chains() if nodes != self._group_of[nodes[0]]]
        chain_kinds = by_kernel(graph, chains)
        if emulation.effort == "quick":  # the run of the whole stands for ordinary values
            cases, parts = [case for case in cases if not case.is_routine], []
        elif emulation.effort == "thorough":
            parts = [*self._groups, *chains]
        else:
            parts = self._chosen(kinds, chain_kinds, emulation)
        at_an_edge = {tuple(group) for case in cases for group in case.groups}
        alone = {*parts, *at_an_edge}.intersection(self._groups)
        tilings = [sorted(alone), sorted(set(parts) - alone)]
        probes = self._run(tilings, cases, progress)
        # Where a part fails or rounding ruins it, its groups can tell more.
        unclear = {node for probe in probes if _is_unclear(probe) for node in probe.nodes}
        closer = {group for group in self._groups if group[0] in unclear} - alone
        probes += self._run([sorted(closer)], [], progress)
        found = self._sorted(probes)
        tried = (case.inputs for case in cases if case.inputs.admitted)
        found.conditions = [*dict.fromkeys(str(inputs.condition) for inputs in tried)]
        found.scores = self._scores(kinds, probes)
        found.chain_scores = self._scores(chain_kinds, probes)
        return found

    def _chosen(
        self,
        kinds: Sequence[Sequence[Part]],
        chain_kinds: Sequence[Sequence[Part]],
        emulation: Emulation,
    ) -> list[Part]:
        """Give one group of each kind, and the other parts that cost little."""
        if not emulation.is_cheap:
            working = (kind[0] for kind in kinds if not self._only_reshapes(kind[0]))
            return [*working, *self._affordable([kind[0] for kind in chain_kinds])]
        chosen = [*(kind[0] for kind in kinds), *self._affordable(self._groups)]
        heads = {group[0] for group in chosen}
        for first, *others in chain_kinds:
            chosen.append(first)
            chosen += (c for c in others if not heads >= {self._group_of[n][0] for n in c})
        return chosen

    def _only_reshapes(self, part: Part) -> bool:
        return all(self._graph.nodes[node].op_type in ops.RESHAPES for node in part)

    def _sorted(self, probes: Sequence[Probe]) -> Probed:
        found = Probed()
        for probe in sorted(probes, key=lambda p: (p.inputs is not self._own, len(p.nodes))):
            is_group, result = probe.nodes == self._group_of[probe.nodes[0]], probe.result
            if isinstance(result, PieceError) and probe.inputs is self._own:
                found.untried += [probe] * is_group
            elif isinstance(result, PieceError) or result.outcome == "wrong":
                found.wrong.append(probe)
            elif result.is_ruined:
                found.ruined += [probe] * is_group
        unsure = {probe.nodes for probe in (*found.wrong, *found.ruined, *found.untried)}
        for nodes, _, result in probes:
            if isinstance(result, Verdict) and not (result.is_ruined or nodes in unsure):
                self._passed[self._key(nodes)] = result.score.overall
        return found

    def _scores(
        self, kinds: Iterable[Sequence[Part]], probes: Iterable[Probe]
    ) -> dict[Part, float]:
        fresh = {
            nodes: result.score.overall
            for nodes, inputs, result in probes
            if inputs is self._own and isinstance(result, Verdict)
        }
        scores = {}
        for kind in kinds:
            known = {part: fresh.get(part, self._passed.get(self._key(part))) for part in kind}
            for part, own in known.items():
                if (score := known[kind[0]] if own is None else own) is not None:
                    scores[part] = score
        return scores

    def _affordable(self, parts: Sequence[Part]) -> list[Part]:
        """Give the smallest parts, until they have too many bytes or take too long."""
        graph = self._graph
        sizes = {p: sum(graph.values[n].size for n in chain(*graph.boundary(p))) for p in parts}
        sizes = {part: size + weight_bytes(graph, part) for part, size in sizes.items()}
        ranked = sorted(parts, key=sizes.__getitem__)
        crossing = accumulate(sizes[part] for part in ranked)
        times = accumulate(seconds(graph, part) for part in ranked)
        return [
            part
            for part, size, time in zip(ranked, crossing, times, strict=True)
            if size <= _MOST_BYTES_ALONE and time <= _MOST_SECONDS_ALONE
        ]

    def _run(
        self,
        tilings: Iterable[Sequence[Part]],
        cases: Sequence[EdgeCase],
        progress: Callable[[int, int], None],
    ) -> list[Probe]:
        """The parts of one tiling do not overlap, so they can be built side by side."""
        work = [
            batch
            for parts in tilings
            for some in self._by_work(self._new(parts), cases)
            for batch in batches(self._graph, some, list, activations_too=True)
        ]
        return [*chain(*self._devices.npu.each(partial(self._probe, cases), work, progress))]

    def _by_work(self, parts: Sequence[Part], cases: Sequence[EdgeCase]) -> list[Sequence[Part]]:
        """Each case runs its whole batch again, so heavy parts are kept apart from it."""
        if seconds(self._graph, [*chain(*parts)]) * len(cases) <= _MOST_SECONDS_ALONE:
            return [parts]
        concerned = [{*map(tuple, case.groups)} for case in cases]
        alike: dict[tuple[bool, ...], list[Part]] = {}
        for part in parts:
            alike.setdefault(tuple(part in groups for groups in concerned), []).append(part)
        return [*alike.values()]

    def _probe(self, cases: Iterable[EdgeCase], parts: Sequence[Part]) -> list[Probe]:
        probes, right = [], set()
        for part, result in zip(parts, self._runner.results(parts, self._own), strict=True):
            tried = part
            if isinstance(result, PieceError) and part == self._group_of[part[0]]:
                tried = self._with_neighbours(part)
                (result,) = self._runner.results([tried], self._own)
            is_wrong = isinstance(result, Verdict) and result.outcome == "wrong"
            probes.append(Probe(tried if is_wrong else part, self._own, result))
            if isinstance(result, Verdict) and not is_wrong:
                right.add(part)
        for case in cases:
            # The admitted cases come first, and one of those is cause enough for a group.
            concerned = right.intersection(map(tuple, case.groups))
            results = self._runner.results(parts, case.inputs) if concerned else []
            for part, result in zip(parts, results, strict=False):
                failure = failure_in(result)
                if part in concerned and failure and failure.step != "offering":
                    probes.append(Probe(part, case.inputs, result))
                    right -= {part} if case.inputs.admitted else set()
        return probes

    def _with_neighbours(self, group: Part) -> Part:
        graph, here = self._graph, self._partition_of[group[0]]
        makers = [maker for node in group for maker in graph.predecessors(node)]
        # A node that several fusions share is taken only with all of them.
        near = makers + [reader for node in (*makers, *group) for reader in graph.successors(node)]
        inside = (node for node in near if self._partition_of.get(node) == here)
        return tuple(sorted({*group, *chain(*(self._group_of[node] for node in inside))}))

    def _chains(self) -> list[Part]:
        """Runs of groups, each the only reader of the one before. No merge is inside one."""
        graph = self._graph
        chain_of: dict[int, Parts] = {}
        for group in self._groups:
            entering = graph.boundary(group)[0]
            merges = len(entering) > 1 and graph.nodes[graph.centre(group)].op_type in _MERGES
            members: Parts = [group]
            for maker in (graph.producer.get(name, -1) for name in ([] if merges else entering)):
                alike = self._partition_of.get(maker) == self._partition_of[group[0]]
                if alike and set(graph.successors(maker)) <= set(group):
                    head = self._group_of[maker][0]
                    if head in chain_of and len(members) + len(chain_of[head]) <= _LONGEST_CHAIN:
                        members = [*members, *chain_of.pop(head)]
            chain_of[group[0]] = members
        return [tuple(sorted(chain(*members))) for members in chain_of.values()]

    def _new(self, parts: Iterable[Part]) -> list[Part]:
        return [part for part in parts if self._key(part) not in self._passed]

    def _key(self, part: Part) -> tuple[tuple[str, ...], tuple[str, ...]]:
        written = (name for node in part for name in self._graph.writes[node])
        return self._graph.names(part), tuple(name for name in written if name in self._exposed)


def _is_unclear(probe: Probe) -> bool:
    return isinstance(probe.result, PieceError) or probe.result.is_ruined
