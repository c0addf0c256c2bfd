"""What a report says of where the nodes went, and of what the cuts cost."""

from collections import Counter
from itertools import takewhile

from onnx_inlay.artifact.plan import Blocker, Plan
from onnx_inlay.report.phrases import plural, roughly, share, size, some

_SLIGHT_SHARE = 0.001
_LEAST_SHARE, _SHARE_PER_ROUND_TRIP = 0.2, 0.02
"""A rule of thumb for what the NPU must take to be worth using. The CPU has no estimate."""


def npu_share(plan: Plan) -> str:
    return share(sum(part.macs for part in plan.npu_partitions), total_macs(plan))


def total_macs(plan: Plan) -> int:
    return sum(part.macs for part in plan.partitions)


def boundary_bytes(plan: Plan) -> int:
    return sum(part.input_bytes + part.output_bytes for part in plan.npu_partitions)


def division(plan: Plan) -> str:
    """Say what the CPU is left with, and what crosses."""
    nodes = sum(node.device == "cpu" for node in plan.nodes)
    partitions = len(plan.partitions) - len(plan.npu_partitions)
    crossing = f"{size(boundary_bytes(plan))} enter and leave the NPU in each run."
    if nodes:
        of_all = f"{nodes:,} of {plural(len(plan.nodes), 'node')}"
        return f"The CPU runs {of_all} in {plural(partitions, 'partition')}. {crossing}"
    if partitions:
        return f"The CPU only {upkeep(plan)}. {crossing}"
    return crossing


def upkeep(plan: Plan) -> str:
    """Say what a CPU partition does that has none of the user's nodes."""
    return "pads and crops" if plan.bounds else "converts what crosses"


def why_nothing(plan: Plan) -> str:
    """Say why the NPU has no partition."""
    if any("--quantize" in blocker.next_step for blocker in plan.blockers[:1]):
        return f"this is no use on {plan.target.soc}, whose NPU takes nothing without --quantize"
    return f"nothing {'can run' if plan.blockers else 'runs'} on the NPU"


def is_costly(blocker: Blocker, plan: Plan) -> bool:
    return bool(_costs(blocker, plan))


def between_calls(plan: Plan) -> list[str]:
    """List the CPU's nodes that run between two of the NPU's partitions."""
    on_npu = [part.index for part in plan.npu_partitions]
    inner = plan.partitions[min(on_npu, default=0) : max(on_npu, default=0)]
    return [name for part in inner if part.device == "cpu" for name in part.nodes]


def holding(blocker: Blocker, plan: Plan) -> str:
    """Say what a blocker costs."""
    verb = "hold" if len(blocker.op_types) > 1 else "holds"
    cost = " and ".join(_costs(blocker, plan)) or "next to nothing"
    return (
        f"{some(blocker.op_types)} {verb} back {plural(len(blocker.nodes), 'node')}: costs {cost}"
    )


def _costs(blocker: Blocker, plan: Plan) -> list[str]:
    costs = []
    if blocker.partitions_saved:
        costs.append(_cuts(blocker.partitions_saved, plan))
    elif not {*blocker.nodes}.isdisjoint(between_calls(plan)):
        costs.append("a cut that others share")
    if blocker.macs > _SLIGHT_SHARE * total_macs(plan):
        costs.append(f"{share(blocker.macs, total_macs(plan))} of the compute")
    return costs


def _cuts(count: int, plan: Plan) -> str:
    partitions = plural(count, "partition")
    if not (plan.speed and plan.speed.call_ms and plan.speed.device_ms):
        return partitions
    calls, whole = roughly(count * plan.speed.call_ms), roughly(plan.speed.device_ms.typical)
    return f"{partitions} (calls of an estimated {calls} ms, out of {whole})"


def cpu_total(plan: Plan) -> str:
    """Say how many of the CPU's nodes the blockers hold."""
    held = sum(len(blocker.nodes) for blocker in plan.blockers)
    on_cpu = sum(node.device == "cpu" for node in plan.nodes)
    if on_cpu == 1:
        return "the CPU's one node"
    return f"{'all' if held == on_cpu else f'{held:,}'} of the CPU's {on_cpu:,} nodes"


def better_on_the_cpu(plan: Plan) -> str | None:
    count = len(plan.npu_partitions)
    if not count or plan.npu_share >= min(_LEAST_SHARE + _SHARE_PER_ROUND_TRIP * count, 0.5):
        return None
    return (
        "The CPU alone is probably the better choice, as the NPU gets little work for its "
        "round trips. Ship the source, or pass --max-partitions 0."
    )


def slight_partitions(plan: Plan) -> str | None:
    """Name the limit that drops the partitions which are not worth a call, if there are any."""
    count, (slight, what) = len(plan.npu_partitions), _slight(plan)
    if slight in (0, count) or plan.chat:
        return None
    return f"--max-partitions {count - slight} would drop {plural(slight, 'partition')} {what}."


def _slight(plan: Plan) -> tuple[int, str]:
    """Count those that `--max-partitions` drops first, for as long as each is slight."""
    parts, found = sorted(plan.npu_partitions, key=lambda part: part.macs), plan.speed
    if found and found.device_ms and found.call_ms and found.estimate_us:
        working = found.device_ms.typical - len(parts) * found.call_ms
        times = (working * (part.estimate_us or 0) / found.estimate_us for part in parts)
        call = f"the {roughly(found.call_ms)} ms of a call to the NPU"
        count = len([*takewhile(bool, (time < found.call_ms for time in times))])
        return count, f"whose work is estimated at less than {call}"
    count = sum(part.macs < _SLIGHT_SHARE * total_macs(plan) for part in parts)
    return count, f"with under {_SLIGHT_SHARE:.1%} of the compute{' each' if count > 1 else ''}"


def fusion_counts(plan: Plan) -> dict[str, str]:
    """Say for each kind how many have each status, and how many the stock plugin splits."""
    counts: dict[str, Counter[str]] = {}
    for fusion in plan.fusions:
        counts.setdefault(fusion.kind, Counter())[fusion.status] += 1
    split = Counter(fusion.kind for fusion in plan.fusions if fusion.split_by_units)
    return {
        kind: ", ".join(f"{count} {status}" for status, count in found.most_common())
        + (f"; the stock plugin would have split {split[kind]}" if split[kind] else "")
        for kind, found in sorted(counts.items(), key=lambda item: -item[1].total())
    }


def fused_nodes(plan: Plan, kind: str) -> list[str]:
    return [name for fusion in plan.fusions if fusion.kind == kind for name in fusion.nodes]
