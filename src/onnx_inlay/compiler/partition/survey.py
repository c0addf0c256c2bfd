"""Ask the target what it runs, and ask again whenever a group is taken apart."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import chain

from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.patterns import copies_of, likeness, shrink
from onnx_inlay.compiler.ir.pieces import Piece, side_by_side
from onnx_inlay.compiler.ir.provenance import Origins
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.batches import batches, near_the_end
from onnx_inlay.compiler.partition.placement import Finding, Placement
from onnx_inlay.compiler.partition.reasons import Reason
from onnx_inlay.compiler.workshop import Workshop
from onnx_inlay.errors import InputError
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.targets.protocol import Group

_WORTH_BAKING = 1 << 18
"""Bytes. A larger quantised weight is not stored in float just for a second chance."""


class Surveyor:
    def __init__(self, graph: Graph, shop: Workshop) -> None:
        self.graph, self._shop = graph, shop
        self.refused_constants: set[str] = set()
        """Values that keep their accepted readers off the target, until they are baked."""

    def first_placement(self, ineligible: Mapping[int, Reason]) -> Placement:
        placement = Placement(on_cpu=dict(ineligible))
        graph, again = self.graph, set[int]()
        unseen = set(graph.live) - ineligible.keys()
        for batch in batches(graph, sorted(unseen), lambda node: [node]):
            self._ask(placement, [sorted(shown := again.union(batch))])
            unseen -= shown
            again = self._reopen(placement, shown - placement.blamed, unseen)
        refused = placement.on_cpu.keys() - ineligible.keys() - placement.blamed
        for units in batches(graph, (unit for unit in graph.units(refused) if unit[1:]), list):
            self._try_in_float(placement, units)
        return placement

    def _reopen(self, placement: Placement, shown: set[int], unseen: set[int]) -> set[int]:
        """Withdraw the verdicts that the next batch could change, and return their nodes."""
        graph = self.graph
        nodes = near_the_end(graph, shown, unseen)
        whole = nodes.union(*(graph.only_live(group.nodes) for group in placement.groups(nodes)))
        refused = graph.units(placement.on_cpu.keys() & shown)
        whole.update(*(unit for unit in refused if not nodes.isdisjoint(unit)))
        for node in whole:
            placement.accepted.pop(node, None)
            placement.on_cpu.pop(node, None)
        self.refused_constants.difference_update(
            *(graph.writes[n] for n in graph.with_constants(whole))
        )
        return whole

    def _try_in_float(self, placement: Placement, units: Sequence[list[int]]) -> None:
        """A refused unit may still run as a float op, with its Q and DQ nodes apart from it."""
        graph, trial = self.graph, Placement()
        (alone := Surveyor(graph, self._shop))._ask(trial, [[n] for unit in units for n in unit])
        small = (n for n in alone.refused_constants if graph.values[n].size <= _WORTH_BAKING)
        self.refused_constants.update(small)
        for unit in (unit for unit in units if trial.still_accepted(unit) == unit):
            centre = graph.centre(unit)
            placement.in_float[centre] = placement.on_cpu[centre].cause
            for node in unit:
                placement.accepted[node] = trial.accepted[node]
                del placement.on_cpu[node]
            # One exposed edge is enough to keep the target from forming the unit again.
            placement.exposed.update(graph.writes[centre if centre != unit[-1] else unit[0]][:1])

    def pin(self, placement: Placement, origins: Origins, patterns: Iterable[str]) -> None:
        graph = self.graph
        for pattern in patterns:
            named = {
                origin.name
                for origin in origins.all
                for text in (origin.name, origin.op_type)
                if text == pattern or fnmatchcase(text, pattern)
            }
            if not named:
                raise InputError(
                    f"--cpu {pattern} matches no node's name or op type. "
                    "`inlay explain --json` lists them."
                )
            hit = (n for n in range(len(graph.nodes)) if not named.isdisjoint(origins.names([n])))
            self.move_to_cpu(
                placement, {graph.owner.get(n, n) for n in hit}, reasons.pinned(pattern)
            )

    def move_to_cpu(self, placement: Placement, nodes: Collection[int], reason: Reason) -> None:
        """Their units go with them. The rest of their groups is asked about again."""
        units = self._dissolve(placement, placement.groups(nodes), f"a member is {reason.cause}")
        moving = set(nodes)
        for unit in (unit for unit in units if not moving.isdisjoint(unit)):
            placement.on_cpu |= dict.fromkeys(unit, reason)
        self._ask(placement, [unit for unit in units if moving.isdisjoint(unit)])

    def demote(self, placement: Placement, groups: Sequence[Group], why: str) -> None:
        self._ask(placement, self._dissolve(placement, groups, why))

    def _dissolve(self, placement: Placement, groups: Sequence[Group], why: str) -> list[list[int]]:
        units = []
        for group in groups:
            if group.fusion:
                placement.demoted[group] = why
            for node in (live := self.graph.only_live(group.nodes)):
                del placement.accepted[node]
            parts = self.graph.units(live)
            # A group that is one unit already can only come apart into single nodes.
            units += parts if len(parts) > 1 or not group.fusion else [[node] for node in live]
        return units

    def _ask(self, placement: Placement, parts: Sequence[Sequence[int]]) -> None:
        """Survey the parts, each cut off from the others, and record a verdict for every node."""
        groups: list[Group] = []
        while parts := [
            kept for p in parts if (kept := [n for n in p if n not in placement.on_cpu])
        ]:
            try:
                groups = self._shop.survey(side_by_side(self.graph, parts))
                break
            except ChildError as error:
                self._blame(placement, parts, error)
        for group in groups:
            self._record(placement, group)
        constants = (g for g in groups if g.refusal and not self.graph.only_live(g.nodes))
        for group in [g for g in constants if self.graph.owner[g.nodes[0]] in placement.accepted]:
            self._record_constants(placement, group)
        for node in chain(*parts):
            if node not in placement.accepted:
                placement.on_cpu.setdefault(node, reasons.UNMENTIONED)

    def _record(self, placement: Placement, group: Group) -> None:
        live = self.graph.only_live(group.nodes)
        if group.refusal is None:
            placement.accepted |= dict.fromkeys(live, group)
        elif live:
            reason = reasons.refused(self.graph, self.graph.centre(live), group.refusal)
            placement.on_cpu |= dict.fromkeys(live, reason)

    def _record_constants(self, placement: Placement, group: Group) -> None:
        graph = self.graph
        self.refused_constants.update(name for n in group.nodes for name in graph.writes[n])
        if (owner := graph.owner[group.nodes[0]]) in placement.accepted:
            reason = Reason(
                f"the plugin refuses the {graph.nodes[group.nodes[0]].op_type} that computes its "
                f"weight: {group.refusal}",
                "Store that weight in float, or quantise it for each tensor or channel.",
            )
            for node in graph.only_live(placement.accepted[owner].nodes):
                del placement.accepted[node]
                placement.on_cpu[node] = reason

    def _blame(
        self, placement: Placement, parts: Sequence[Sequence[int]], error: ChildError
    ) -> None:
        """The survey itself failed. Move the cheapest unit that it needs for that to the CPU."""
        graph = self.graph
        part_of = {node: index for index, part in enumerate(parts) for node in part}

        def piece(nodes: Iterable[int]) -> Piece:
            by_part: dict[int, list[int]] = {}
            for node in nodes:
                by_part.setdefault(part_of[node], []).append(node)
            return side_by_side(graph, list(by_part.values()))

        def fails(nodes: Iterable[int]) -> bool:
            try:
                self._shop.survey(piece(nodes))
            except ChildError:
                return True
            return False

        self._shop.progress("finding what the survey fails on", 0, 1)
        units = shrink(
            [u for part in parts for u in graph.units(part)], lambda us: fails(chain(*us))
        )
        culprit = sorted(chain(*units))
        victim = min(
            units, key=lambda unit: (graph.is_qdq(graph.centre(unit)), total_macs(graph, unit))
        )
        moved, verdicts = list(victim), {likeness(graph, culprit): True}
        for copy in copies_of(graph, culprit, part_of):
            if (alike := likeness(graph, nodes := [copy[n] for n in culprit])) not in verdicts:
                verdicts[alike] = fails(nodes)
            moved += [copy[node] for node in victim] if verdicts[alike] else []
        fault = f"surveying it failed: {plain_message(error)}"
        placement.on_cpu |= dict.fromkeys(moved, reasons.repaired(fault))
        cure = f"moved {graph.nodes[graph.centre(victim)].op_type} to the CPU"
        copies = len(moved) // len(victim)
        placement.findings.append(Finding(fault, cure, piece(culprit), moved, copies))
