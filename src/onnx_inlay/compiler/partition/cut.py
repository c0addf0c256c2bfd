"""Turn a placement into partitions, and give back to the CPU those that do not pay."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.execution.devices import Devices
from onnx_inlay.compiler.interface.integers import IntegerEdge, integer_edges, with_new_names
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.ir.graph import DEQUANTISE, QUANTISE, Graph
from onnx_inlay.compiler.ir.pieces import Piece, cut_out, labelled
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.placement import Placement
from onnx_inlay.compiler.partition.scheduling import solve, whole_groups
from onnx_inlay.compiler.partition.size_limit import split
from onnx_inlay.compiler.partition.survey import is_float_op
from onnx_inlay.compiler.prepare.prepared import Prepared
from onnx_inlay.compiler.recipe import Reason
from onnx_inlay.compiler.request import Policy
from onnx_inlay.errors import CompileError
from onnx_inlay.solver import Turn


@dataclass(frozen=True)
class Cut:
    prepared: Prepared
    placement: Placement
    partitions: list[Turn]
    """The live nodes of each, for both devices."""
    on_cpu: Mapping[int, Reason]
    """The placement's, and those that the cut gave back."""
    integer_io: bool = False
    integer_edges: Mapping[str, IntegerEdge] = field(default_factory=dict)

    @property
    def npu_partitions(self) -> list[list[int]]:
        return [turn.nodes for turn in self.partitions if turn.accelerated]

    @cached_property
    def on_npu(self) -> set[int]:
        return {node for nodes in self.npu_partitions for node in nodes}

    @property
    def uses_floats(self) -> bool:
        """Does the NPU compute in them?"""
        graph, groups = self.prepared.graph, self.placement.groups(self.on_npu)
        working = (group.nodes for group in groups if total_macs(graph, group.nodes))
        return any(is_float_op(graph, nodes) for nodes in working)

    def inside_fusions(self) -> set[str]:
        graph = self.prepared.graph
        fusions = [group.nodes for group in self.placement.groups() if group.fusion]
        written = {name for nodes in fusions for node in nodes for name in graph.writes[node]}
        return written.difference(*(graph.boundary(nodes)[1] for nodes in fusions))

    def pieces(self) -> list[Piece]:
        graph, exposed = self.prepared.graph, self.placement.exposed
        pieces = (cut_out(graph, nodes, exposed) for nodes in self.npu_partitions)
        renamed = (with_new_names(piece, self.integer_edges) for piece in pieces)
        return [labelled(piece, [*map(self.prepared.label, piece.nodes)]) for piece in renamed]


def cut(prepared: Prepared, placement: Placement, policy: Policy, devices: Devices) -> Cut:
    graph, on_cpu = prepared.graph, dict(placement.on_cpu)
    groups, live = whole_groups(graph, placement), set(graph.live)
    while True:  # giving a partition back can leave a Q or DQ node at a new cut
        on_cpu |= dict.fromkeys(_converters(graph, placement, on_cpu), reasons.AT_THE_CUT)
        solved = solve(graph, live - on_cpu.keys(), groups)
        turns = (Turn(on_npu, sorted(live.intersection(nodes))) for on_npu, nodes in solved.turns)
        result = Cut(prepared, placement, [turn for turn in turns if turn.nodes], on_cpu)
        given_back = _not_worth_it(graph, result.npu_partitions, policy, devices.cpu)
        if not given_back:
            break
        on_cpu |= given_back
    within = partial(split, graph, groups=groups, limit=devices.npu.target.largest_context)
    parts = ((npu, within(nodes) if npu else [nodes]) for npu, nodes in result.partitions)
    partitions = [Turn(npu, part) for npu, some in parts for part in some]
    edges = integer_edges(graph, on_cpu) if policy.integer_io else {}
    return Cut(prepared, placement, partitions, on_cpu, policy.integer_io, edges)


def _converters(graph: Graph, placement: Placement, on_cpu: Collection[int]) -> list[int]:
    """Lone Q nodes after the CPU and lone DQ nodes before it."""

    def on_npu(node: int | None) -> bool:
        return node in placement.accepted and node not in on_cpu

    found = []
    for node, group in placement.accepted.items():
        op_type = graph.nodes[node].op_type
        if graph.is_qdq(node) and on_npu(node) and len(graph.only_live(group.nodes)) == 1:
            fed = any(on_npu(graph.producer.get(name)) for name in graph.reads[node])
            feeds = any(map(on_npu, graph.successors(node)))
            if (op_type == QUANTISE and not fed) or (op_type == DEQUANTISE and not feeds):
                found.append(node)
    return found


def _not_worth_it(
    graph: Graph, partitions: Sequence[list[int]], policy: Policy, cpu: Cpu
) -> Mapping[int, Reason]:
    idle = [nodes for nodes in partitions if not policy.keep_idle and not total_macs(graph, nodes)]
    if cpu.refusal(graph, [node for nodes in idle for node in nodes]):
        idle = [nodes for nodes in idle if not cpu.refusal(graph, nodes)]
    if idle or policy.max_partitions is None:
        return {node: reasons.IDLE for nodes in idle for node in nodes}
    ranked = sorted(partitions, key=lambda nodes: -total_macs(graph, nodes))
    excess = [node for nodes in ranked[policy.max_partitions :] for node in nodes]
    if refusal := cpu.refusal(graph, excess):
        raise CompileError(
            f"--max-partitions {policy.max_partitions} would strand nodes that only the NPU can "
            f"run: {refusal}. Allow {len(partitions)} partitions, or remove a blocker first."
        )
    return dict.fromkeys(excess, reasons.OVER_LIMIT)
