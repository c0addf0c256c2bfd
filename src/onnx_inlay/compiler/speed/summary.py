"""Add the target's estimate of its own time to a plan."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from onnx_inlay.artifact.plan import Plan
from onnx_inlay.artifact.tradeoffs import DeviceMs, SlowPart, Speed
from onnx_inlay.compiler.execution.devices import Progress
from onnx_inlay.compiler.execution.npu import Npu
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import contracts, macs
from onnx_inlay.compiler.ir.patterns import by_kind
from onnx_inlay.compiler.ir.pieces import cut_out
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.speed.blocks import blocks
from onnx_inlay.isolation import ChildError
from onnx_inlay.targets.abilities import Estimate, Estimates, Workload

_MOST_LISTED = 5


def with_speed(
    plan: Plan, cut: Cut, estimates: Sequence[Estimate], untuned_us: int | None, target: Estimates
) -> Plan:
    times = iter(estimate.microseconds for estimate in estimates)
    partitions = [
        replace(part, estimate_us=next(times)) if part.device == "npu" else part
        for part in plan.partitions
    ]
    total = sum(estimate.microseconds for estimate in estimates)
    work = workload(cut, estimates)
    on_device = device_ms(target, work)
    speed = Speed(
        estimate_us=total,
        untuned_us=untuned_us or total,
        device_ms=on_device,
        uncosted=cut.prepared.user_nodes(n for each in estimates for n in each.uncosted_nodes),
        uncosted_ops=sum(estimate.uncosted_ops for estimate in estimates),
        spilt_bytes=sum(estimate.spilt_bytes for estimate in estimates),
        reference_chip=target.reference_chip,
        call_ms=call_ms(target) if on_device else None,
    )
    return replace(plan, partitions=partitions, speed=speed)


def device_ms(target: Estimates, work: Workload) -> DeviceMs | None:
    time = target.device_time(work)
    return DeviceMs(*(float(f"{ms:.3g}") for ms in time)) if time else None


def call_ms(target: Estimates) -> float | None:
    time = target.device_time(Workload(0, 0, 0, calls=1))
    return round(time.typical, 3) if time else None


def slowest_parts(cut: Cut, npu: Npu, progress: Progress) -> list[SlowPart]:
    """Each repeated block is estimated once, alone."""
    graph = cut.prepared.graph

    def estimated(copies: list[list[int]]) -> SlowPart | None:
        heaviest = sorted(copies[0], key=lambda node: -macs(graph, node))
        with contextlib.suppress(ChildError):
            found = npu.estimate(cut_out(graph, copies[0], cut.placement.exposed))
            names = cut.prepared.user_nodes(chain(heaviest, *copies[1:]))
            return SlowPart(names, len(copies), found.microseconds, found.spilt_bytes)
        return None

    every = [*chain(*(blocks(cut, partition) for partition in cut.npu_partitions))]
    kinds = by_kind(graph, every) if len(every) > len(cut.npu_partitions) else []
    with npu.expecting_failures():
        parts = npu.each(estimated, kinds, partial(progress, "finding where the time goes"))
    ranked = sorted(filter(None, parts), key=lambda part: -part.copies * part.estimate_us)
    return ranked[:_MOST_LISTED]


def workload(cut: Cut, estimates: Sequence[Estimate]) -> Workload:
    graph, by_type, elements = cut.prepared.graph, [0, 0], 0
    for nodes, estimate in zip(cut.npu_partitions, estimates, strict=True):
        is_quantised = graph.quantises_activations(nodes)
        by_type[is_quantised] += estimate.microseconds
        light = (n for n in nodes if is_quantised and not (graph.is_qdq(n) or contracts(graph, n)))
        written = (graph.writes[n][0] for n in light if graph.nodes[n].op_type not in ops.RESHAPES)
        elements += sum(graph.values[name].elements for name in written)
    return Workload(by_type[0], by_type[1], elements / 1e6, len(estimates))
