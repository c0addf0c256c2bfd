"""Ask the target what it runs, and ask again whenever a decision takes a group apart."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

from onnx_inlay.compiler.execution.npu import Npu
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.patterns import by_kind
from onnx_inlay.compiler.ir.pieces import side_by_side
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.batches import batches, near_the_end
from onnx_inlay.compiler.partition.near_variants import explained
from onnx_inlay.compiler.partition.placement import Placement, groups_of
from onnx_inlay.compiler.partition.scheduling import cycles
from onnx_inlay.compiler.recipe import Demotion, Move, Reason
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.targets.protocol import Group

_CYCLE = "keeping it whole would form a cycle through nodes outside it"
_WORTH_BAKING = 1 << 18
"""Bytes. A larger quantised weight is not stored in float just for a second chance."""


class SurveyError(Exception):
    """The target failed when it was shown these parts, each cut off from the others."""

    def __init__(self, parts: Sequence[Sequence[int]], cause: ChildError) -> None:
        super().__init__(plain_message(cause))
        self.parts = parts

    def presumed(self, graph: Graph) -> Placement:
        """As if it had accepted each unit that it was shown, so that the cause can be sought."""
        groups = [Group(tuple(unit)) for part in self.parts for unit in graph.units(part)]
        accepted = {node: group for group in groups for node in group.nodes}
        others = (node for node in graph.live if node not in accepted)
        return Placement(accepted, dict.fromkeys(others, reasons.UNMENTIONED))


def survey(
    graph: Graph, ineligible: Mapping[int, Reason], decisions: Sequence[Move | Demotion], npu: Npu
) -> Placement:
    unasked = dict(ineligible)
    for move in decisions:
        if isinstance(move, Move) and move.unasked:
            unasked |= dict.fromkeys(graph.named(move.nodes), move.reason)
    draft = _Draft(graph, npu, unasked)
    draft.ask_about_everything()
    refused_constants = set(draft.placement().refused_constants)
    for decision in decisions:
        nodes = graph.named(decision.nodes)
        if isinstance(decision, Move):
            draft.move_to_cpu(nodes, decision.reason)
        else:
            draft.demote(nodes, decision.why)
            if decision.keep_apart:
                draft.keep_apart(nodes)
    while in_cycles := cycles(graph, draft.placement()):
        draft.demote(in_cycles, _CYCLE)
    # A weight is not stored in float just because a decision took its fusion apart.
    return replace(draft.placement(), refused_constants=refused_constants)


def is_float_op(graph: Graph, nodes: Sequence[int]) -> bool:
    names = (name for node in nodes for name in (*graph.reads[node], *graph.writes[node]))
    return not any(map(graph.is_qdq, nodes)) and any(graph.values[name].is_float for name in names)


def _casts_at_the_edge(graph: Graph, node: int) -> bool:
    ends = (*graph.reads[node], *graph.writes[node])
    if graph.nodes[node].op_type != "Cast" or not all(graph.values[n].is_float for n in ends):
        return False
    return ends[0] in graph.inputs or ends[1] in graph.outputs


class _Draft:
    """A placement while it is being worked out."""

    def __init__(self, graph: Graph, npu: Npu, unasked: Mapping[int, Reason]) -> None:
        self._graph, self._npu, self._on_cpu = graph, npu, dict(unasked)
        self._accepted: dict[int, Group] = {}
        self._exposed: set[str] = set()
        self._demoted: dict[Group, str] = {}
        self._in_float: dict[int, str] = {}
        self._refused_constants: set[str] = set()

    @cached_property
    def _is_quantised(self) -> bool:
        return self._graph.quantises_activations(self._graph.live)

    def placement(self) -> Placement:
        fusing = self._exposed, self._demoted, self._in_float
        return Placement(self._accepted, self._on_cpu, *fusing, self._refused_constants)

    def ask_about_everything(self) -> None:
        graph, unasked = self._graph, set(self._on_cpu)
        unseen = set(graph.live) - unasked
        again: set[int] = set()
        for batch in batches(graph, sorted(unseen), lambda node: [node]):
            shown = again.union(batch)
            self._ask([sorted(shown)])
            unseen -= shown
            again = self._reopen(shown, unseen)
        refused = graph.units(self._on_cpu.keys() - unasked)
        quantised = (unit for unit in refused if len(unit) > 1)
        for units in batches(graph, quantised, list):
            self._try_in_float(units)
        self._explain([unit for unit in refused if unit[1:] and unit[0] in self._on_cpu])

    def move_to_cpu(self, nodes: Sequence[int], reason: Reason) -> None:
        """Their units go with them. The rest of their groups is asked about again."""
        units = self._dissolve(groups_of(self._accepted, nodes), f"a member is {reason.cause}")
        moving, staying = set(nodes), []
        for unit in units:
            if moving.isdisjoint(unit):
                staying.append(unit)
            else:
                self._on_cpu |= dict.fromkeys(unit, reason)
        self._ask(staying)

    def demote(self, nodes: Sequence[int], why: str) -> None:
        fusions = [group for group in groups_of(self._accepted, nodes) if group.fusion]
        self._ask(self._dissolve(fusions, why))

    def keep_apart(self, nodes: Sequence[int]) -> None:
        graph, members = self._graph, set(nodes)
        for group in groups_of(self._accepted, nodes):
            for name in graph.boundary(group.nodes)[1]:
                if not members.isdisjoint(graph.consumers.get(name, ())):
                    self._exposed.add(name)

    def _reopen(self, shown: set[int], unseen: set[int]) -> set[int]:
        """Withdraw the verdicts that the next batch could change, and return their nodes."""
        graph = self._graph
        near = near_the_end(graph, shown, unseen)
        groups = groups_of(self._accepted, near)
        whole = near.union(*(graph.only_live(group.nodes) for group in groups))
        refused = graph.units(self._on_cpu.keys() & shown)
        whole.update(*(unit for unit in refused if not near.isdisjoint(unit)))
        for node in graph.with_constants(whole):
            self._accepted.pop(node, None)
            self._on_cpu.pop(node, None)
            self._refused_constants.difference_update(graph.writes[node])
        return whole

    def _try_in_float(self, units: Sequence[list[int]]) -> None:
        """A refused unit may still run as a float op, with its Q and DQ nodes apart from it."""
        graph = self._graph
        alone = _Draft(graph, self._npu, {})
        alone._ask([[node] for unit in units for node in unit])
        for name in alone._refused_constants:
            if graph.values[name].size <= _WORTH_BAKING:
                self._refused_constants.add(name)
        for unit in units:
            if any(node not in alone._accepted for node in unit):
                continue
            centre = graph.centre(unit)
            self._in_float[centre] = self._on_cpu[centre].cause
            for node in unit:
                self._accepted[node] = alone._accepted[node]
                del self._on_cpu[node]
            # One exposed edge is enough to keep the target from forming the unit again.
            writer = unit[0] if centre == unit[-1] else centre
            self._exposed.update(graph.writes[writer][:1])

    def _explain(self, units: Sequence[list[int]]) -> None:
        for alike in by_kind(self._graph, units):
            if (reason := self._on_cpu[self._graph.centre(alike[0])]).refused:
                better = explained(self._graph, alike[0], reason, self._npu)
                self._on_cpu |= {
                    node: better for unit in alike for node in unit if better != reason
                }

    def _dissolve(self, groups: Sequence[Group], why: str) -> list[list[int]]:
        units = []
        for group in groups:
            if group.fusion:
                self._demoted[group] = why
            live = self._graph.only_live(group.nodes)
            for node in live:
                del self._accepted[node]
            parts = self._graph.units(live)
            # A group that is one unit already can only come apart into single nodes.
            units += parts if len(parts) > 1 or not group.fusion else [[node] for node in live]
        return units

    def _ask(self, parts: Sequence[Sequence[int]]) -> None:
        """Survey the parts, each cut off from the others, and record a verdict for every node."""
        if not parts:
            return
        try:
            groups = self._npu.survey(side_by_side(self._graph, parts))
        except ChildError as error:
            raise SurveyError(parts, error) from None
        for group in groups:
            self._record(group)
        constants = (g for g in groups if g.refusal and not self._graph.only_live(g.nodes))
        for group in [g for g in constants if self._graph.owner[g.nodes[0]] in self._accepted]:
            self._record_constants(group)
        for node in chain(*parts):
            if node not in self._accepted:
                self._on_cpu.setdefault(node, reasons.UNMENTIONED)

    def _record(self, group: Group) -> None:
        graph = self._graph
        live = graph.only_live(group.nodes)
        if group.refusal is None:
            self._accepted |= dict.fromkeys(live, group)
        elif live:
            reason = reasons.refused(graph, graph.centre(live), group.refusal, self._npu.target)
            if is_float_op(graph, live) and not self._npu.computes_floats():
                reason = reasons.must_be_quantised(self._npu.target.soc, self._is_quantised)
                if all(_casts_at_the_edge(graph, node) for node in live):
                    reason = reasons.CASTS_AT_THE_EDGE
            self._on_cpu |= dict.fromkeys(live, reason)

    def _record_constants(self, group: Group) -> None:
        graph, first = self._graph, group.nodes[0]
        self._refused_constants.update(name for n in group.nodes for name in graph.writes[n])
        if reader := self._accepted.get(graph.owner[first]):
            reason = reasons.refused_weight(graph.nodes[first].op_type, str(group.refusal))
            for node in graph.only_live(reader.nodes):
                del self._accepted[node]
                self._on_cpu[node] = reason
