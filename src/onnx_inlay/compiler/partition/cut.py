"""Turn a placement into partitions, and give back to the CPU those that do not pay."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.ir.graph import DEQUANTISE, QUANTISE, Graph
from onnx_inlay.compiler.ir.pieces import cut_out
from onnx_inlay.compiler.job import Policy
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.placement import Placement
from onnx_inlay.compiler.partition.reasons import Reason
from onnx_inlay.compiler.partition.survey import Surveyor
from onnx_inlay.compiler.workshop import Workshop
from onnx_inlay.errors import CompileError
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.solver import Schedule, Tensor, schedule

_CYCLE = "keeping it whole would form a cycle through nodes outside it"


class Cut(NamedTuple):
    stages: list[list[int]]
    """The live nodes of each stage. Even stages are the CPU's, and may be empty."""
    on_cpu: dict[int, Reason]

    @property
    def npu_partitions(self) -> list[list[int]]:
        return self.stages[1::2]


def cut(surveyor: Surveyor, placement: Placement, policy: Policy, shop: Workshop) -> Cut:
    """Demotes, in `placement`, any group that cannot stay whole."""
    graph = surveyor.graph
    while True:
        groups = [g for g in placement.groups() if len(graph.only_live(g.nodes)) > 1]
        whole = [graph.only_live(group.nodes) for group in groups]
        if not (demoted := solve(graph, placement.accepted, whole, few_bytes=False).demoted):
            break
        surveyor.demote(placement, [groups[index] for index in demoted], _CYCLE)
    on_cpu = dict(placement.on_cpu)
    while True:
        on_cpu |= dict.fromkeys(_converters(graph, placement, on_cpu), reasons.AT_THE_CUT)
        solved = solve(graph, set(graph.live) - on_cpu.keys(), whole)
        stages: list[list[int]] = [[] for _ in range(1 + max(solved.stages, default=0))]
        for node in graph.live:
            stages[solved.stages[node]].append(node)
        if not (given_back := _unpaid(graph, stages[1::2], policy, shop)):
            return Cut(stages, on_cpu)
        on_cpu |= given_back


def solve(
    graph: Graph,
    on_npu: Collection[int],
    groups: Iterable[Sequence[int]],
    *,
    few_bytes: bool = True,
    constants_too: bool = False,
) -> Schedule:
    """Constants are no edges, unless asked for: each follows its owner."""
    count = len(graph.nodes)
    makers = range(count) if constants_too else graph.live
    tensors: list[Tensor] = []
    # One more CPU node feeds the inputs and another takes the outputs, as those cross too.
    for value in graph.model.graph.input:
        tensors.append((count, graph.consumers.get(value.name, []), graph.values[value.name].size))
    for node, name in ((n, name) for n in makers for name in graph.writes[n]):
        readers = [*graph.consumers.get(name, ()), *[count + 1] * (name in graph.outputs)]
        tensors.append((node, readers, graph.values[name].size))
    supported = [node in on_npu for node in range(count + 2)]
    whole = (group for group in groups if all(supported[node] for node in group))
    solved = schedule(supported, tensors, whole, few_bytes=few_bytes)
    return Schedule(solved.stages[:count], solved.order, solved.demoted)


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


def _unpaid(
    graph: Graph, partitions: Sequence[list[int]], policy: Policy, shop: Workshop
) -> Mapping[int, Reason]:
    idle = [nodes for nodes in partitions if not policy.keep_idle and not total_macs(graph, nodes)]
    if cpu_refusal(graph, [node for nodes in idle for node in nodes], shop):
        idle = [nodes for nodes in idle if not cpu_refusal(graph, nodes, shop)]
    if idle or policy.max_partitions is None:
        return {node: reasons.IDLE for nodes in idle for node in nodes}
    ranked = sorted(partitions, key=lambda nodes: -total_macs(graph, nodes))
    excess = [node for nodes in ranked[policy.max_partitions :] for node in nodes]
    if refusal := cpu_refusal(graph, excess, shop):
        raise CompileError(
            f"--max-partitions {policy.max_partitions} would strand nodes that only the NPU can "
            f"run: {refusal}. Allow {len(partitions)} partitions, or remove a blocker first."
        )
    return dict.fromkeys(excess, reasons.OVER_LIMIT)


def cpu_refusal(graph: Graph, nodes: list[int], shop: Workshop) -> str | None:
    try:
        if nodes:
            shop.run_on_cpu(cut_out(graph, nodes).skeleton, [])
    except ChildError as error:
        return plain_message(error).partition(" node with name")[0]
    return None
