"""Say where each of the user's nodes went. One may have become several, on both devices."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx_inlay.artifact import plan as record
from onnx_inlay.compiler.ir.costs import macs
from onnx_inlay.compiler.ir.graph import DEQUANTISE, QUANTISE
from onnx_inlay.compiler.padding.draft import FOR_PADDING
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.partition.reasons import describe
from onnx_inlay.compiler.prepare.fused_ops.writer import PLAIN
from onnx_inlay.compiler.recipe import Reason
from onnx_inlay.feeds.roles import scalar

_NOTHING_RUNS = "optimisation removed it, so nothing runs for it"


class Advice(NamedTuple):
    """What came of trying the remedies."""

    steps: Mapping[Reason, str]
    gain_by_rules: str | None
    """What dropping `--no-rewrite` gains, if anything."""
    notes: Sequence[str]


class RuleAdvice(NamedTuple):
    """For nodes on the CPU."""

    tried: Mapping[str, tuple[str, str]]
    """By a node's name, a rule and why it was given up."""
    left_off: Mapping[int, str]
    """Under `--no-rewrite`, the rule that would be tried."""
    flags: Advice

    def allowing(self, rules: Sequence[str]) -> str:
        advice = f"Drop --no-rewrite, so that the rule {' or '.join(rules)} is tried on it."
        return f"{advice} {self.flags.gain_by_rules}"


class NodeRows:
    def __init__(self, cut: Cut, rules: RuleAdvice) -> None:
        self._cut, self.rules = cut, rules
        self.held_by: dict[str, int] = {}
        """For each row that is on the CPU, the node whose reason it has."""
        self._graph = graph = cut.prepared.graph
        self._provenance = provenance = cut.prepared.provenance
        self._makers = cut.prepared.makers
        self.partition_of = {
            node: index
            for index, turn in enumerate(cut.partitions)
            for node in graph.with_constants(turn.nodes)
        }
        self._centre = {n: graph.centre(unit) for unit in graph.units(cut.on_cpu) for n in unit}
        self._parts: dict[int, list[int]] = {}
        for node, proto in enumerate(graph.nodes):
            for origin in provenance.origins[proto.name]:
                for index in provenance.lineage(origin):
                    self._parts.setdefault(index, []).append(node)

    def rows(self, fusion_of: Mapping[int, str | None]) -> list[record.Node]:
        """The main graph's nodes, and those that came out of a call or a branch."""
        return [
            self._row(index, fusion_of)
            for index, node in enumerate(self._provenance.source)
            if node.parent is None or index in self._parts
        ]

    def blamed_for(self, node: int) -> int:
        """A Q or DQ node is on the CPU for the same reason as its unit's centre."""
        on_cpu, centre = self._cut.on_cpu, self._centre[node]
        return centre if on_cpu[centre] == on_cpu[node] else node

    def next_step(self, node: int) -> str:
        step = self.rules.flags.steps[self._cut.on_cpu[node]]
        if node in self.rules.left_off:
            return self.rules.allowing([self.rules.left_off[node]])
        if tried := self.rules.tried.get(self._graph.nodes[node].name):
            return f"The rule {tried[0]} was tried, but {tried[1]}. {step}"
        return step

    def _row(self, index: int, fusion_of: Mapping[int, str | None]) -> record.Node:
        graph, provenance = self._graph, self._provenance
        name, op_type, parent = provenance.source[index]
        inside = None if parent is None else provenance.source[parent].name
        parts = self._telling(self._parts.get(index) or self._companions(index))
        if not parts:
            return record.Node(
                name, op_type, "cpu", 0, None, _NOTHING_RUNS, None, 0, None, folded=True
            )
        # A prepared node's work is counted once, on the first of the nodes that it stands for.
        own = (n for n in self._parts.get(index, ()) if self._origins(n)[0] == index)
        work = sum(macs(graph, node) for node in own)
        on_cpu = [node for node in parts if self._reason(node)]
        host = max(
            on_cpu or parts, key=lambda node: (macs(graph, node), not graph.is_qdq(node), node)
        )
        places = sorted({self.partition_of[node] for node in parts})
        devices: list[record.Device] = ["npu"] * (len(on_cpu) < len(parts))
        devices += ["cpu"] * bool(on_cpu)
        fusion = fusion_of.get(host) if index in self._parts else None
        why, step = self._why(index, host) if on_cpu else (None, None)
        facts = fusion, why, step, work, self._note(index, host), devices, places, inside
        place, folded = self.partition_of[host], index not in self._parts
        return record.Node(name, op_type, devices[-1], place, *facts, folded=folded)

    def _companions(self, index: int) -> list[int]:
        """The nodes that one which left nothing behind is listed with."""
        last = [len(self._graph.nodes) - 1] if self._graph.nodes else []
        parts = self._parts.get(self._provenance.folded.get(index, -1)) or last
        return sorted(parts, key=lambda node: -macs(self._graph, node))[:1]

    def _telling(self, parts: Sequence[int]) -> list[int]:
        """A part that only reshapes beside a cut, or works out sizes, puts no node on the CPU."""

        def tells(node: int) -> bool:
            reason = self._reason(node)
            if reason is None or reason.blocks:
                return True
            return reason != FOR_PADDING and macs(self._graph, node) > 0

        return [*filter(tells, parts)] or list(parts)

    def _reason(self, node: int) -> Reason | None:
        return self._cut.on_cpu.get(self._graph.owner.get(node, node))

    def _origins(self, node: int) -> Sequence[int]:
        return self._provenance.origins[self._graph.nodes[node].name] or [-1]

    def _why(self, index: int, host: int) -> tuple[str, str]:
        blamed = self.blamed_for(self._graph.owner.get(host, host))
        self.held_by[self._provenance.source[index].name] = blamed
        why = f"{self._cut.on_cpu[blamed].cause} [{describe(self._graph, blamed)}]"
        if blamed not in self._parts.get(index, ()):
            others = self._cut.prepared.user_nodes([blamed]) or [self._graph.nodes[blamed].op_type]
            why = f"it goes with {others[0]}: {why}"
        return why, self.next_step(blamed)

    def _note(self, index: int, host: int) -> str | None:
        graph, source = self._graph, self._provenance.source
        origins, op_type = self._origins(host), graph.nodes[host].op_type
        if index not in self._parts:
            return f"folded away, and listed with {source[origins[0]].name}"
        if index not in origins:
            return "the nodes inside it are listed on their own"
        names = graph.names(self._parts[index])
        if rules := {self._makers[name].rule: None for name in names if name in self._makers}:
            return f"rewritten by {', '.join(rules)}"
        if any(PLAIN in name for name in names):
            return "spelt out as plain ops"
        if host in self._cut.placement.in_float and not self._reason(host):
            return f"runs in float. In its quantised form, {self._cut.placement.in_float[host]}"
        others = [source[other].name for other in origins if other != index]
        if others or op_type != source[index].op_type:
            return f"merged into one {op_type}" + (
                f", with {', '.join(others[:3])}" if others else ""
            )
        return self._quantised(host)

    def _quantised(self, node: int) -> str | None:
        graph = self._graph
        sources = [n for n in graph.predecessors(node) if graph.nodes[n].op_type == DEQUANTISE]
        results = [n for n in graph.successors(node) if graph.nodes[n].op_type == QUANTISE]
        if graph.is_qdq(node) or not (sources and results):
            return None
        names = [graph.reads[source][0] for source in sources]
        inputs = ", ".join("constant " * graph.is_constant(n) + str(graph.values[n]) for n in names)
        scale = scalar(graph.initializers.get(graph.reads[results[0]][1]))
        steps = "" if scale is None else f" in steps of {scale:.3g}"
        return f"works on {inputs}, and gives {graph.values[graph.writes[results[0]][0]]}{steps}"
