"""A target's profile of an artifact, by the user's own nodes."""

from dataclasses import dataclass
from pathlib import Path

from onnx_inlay.artifact.plan import Plan
from onnx_inlay.errors import InputError

_THE_REST = "(inputs, outputs and the plugin's own nodes)"


@dataclass(frozen=True, slots=True)
class NodeTime:
    node: str
    op_type: str | None
    partition: int | None
    time: float
    """The mean of one run."""
    unit: str


def node_times(plan: Plan, path: Path) -> list[NodeTime]:
    """Slowest first."""
    from onnx_inlay.targets import target_named
    from onnx_inlay.targets.protocol import user_node_in

    nodes = {node.name: node for node in plan.nodes}
    totals: dict[tuple[str, str], float] = {}
    for timing in target_named(plan.target.name, plan.target.soc).read_profile(path):
        name = user_node_in(timing.node)
        row = str(name) if name in nodes else _THE_REST, timing.unit
        totals[row] = totals.get(row, 0) + timing.time
    if all(name == _THE_REST for name, _ in totals):
        raise InputError(
            f"{path} names no node of {plan.model}. Give a profile of this artifact, "
            "and compile it again if an earlier release made it."
        )
    times = [
        NodeTime(name, node.op_type if node else None, node.partition if node else None, time, unit)
        for (name, unit), time in totals.items()
        for node in [nodes.get(name)]
    ]
    return sorted(times, key=lambda row: -row.time)
