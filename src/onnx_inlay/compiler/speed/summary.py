"""Add the target's estimate of its own time to a plan."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from onnx_inlay.artifact.plan import DeviceMs, Plan, Speed
from onnx_inlay.compiler.execution.devices import Progress
from onnx_inlay.compiler.execution.npu import Npu
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import contracts
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.targets.abilities import Estimates, Workload


def with_speed(plan: Plan, cut: Cut, npu: Npu, progress: Progress) -> Plan:
    """A target that cannot say gets a note, and no figure."""
    if not isinstance(target := npu.target, Estimates):
        return plan
    try:
        estimates = npu.each(npu.estimate, cut.pieces(), partial(progress, "estimating the time"))
    except ChildError as error:
        note = f"The NPU's time could not be estimated: {plain_message(error)}."
        return replace(plan, notes=[*plan.notes, note])
    times = iter(estimate.microseconds for estimate in estimates)
    partitions = [
        replace(part, estimate_us=next(times)) if part.device == "npu" else part
        for part in plan.partitions
    ]
    total = sum(estimate.microseconds for estimate in estimates)
    work = workload(cut, [estimate.microseconds for estimate in estimates])
    on_device, one_call = map(target.device_time, (work, Workload(0, 0, 0, calls=1)))
    speed = Speed(
        estimate_us=total,
        untuned_us=total,
        device_ms=DeviceMs(*(float(f"{ms:.3g}") for ms in on_device)) if on_device else None,
        call_ms=round(one_call.typical, 3) if on_device and one_call else None,
        uncosted=cut.prepared.user_nodes(n for each in estimates for n in each.uncosted_nodes),
        uncosted_ops=sum(estimate.uncosted_ops for estimate in estimates),
        spilt_bytes=sum(estimate.spilt_bytes for estimate in estimates),
        reference_chip=target.reference_chip,
    )
    return replace(plan, partitions=partitions, speed=speed)


def workload(cut: Cut, times: Sequence[int]) -> Workload:
    graph, by_type, elements = cut.prepared.graph, [0, 0], 0
    for nodes, time in zip(cut.npu_partitions, times, strict=True):
        is_quantised = graph.quantises_activations(nodes)
        by_type[is_quantised] += time
        light = (n for n in nodes if is_quantised and not (graph.is_qdq(n) or contracts(graph, n)))
        written = (graph.writes[n][0] for n in light if graph.nodes[n].op_type not in ops.RESHAPES)
        elements += sum(graph.values[name].elements for name in written)
    return Workload(by_type[0], by_type[1], elements / 1e6, len(times))
