"""A plan as one self-contained HTML page."""

from collections import Counter

from jinja2 import Environment, PackageLoader, StrictUndefined

from onnx_inlay.artifact.plan import Node, Plan
from onnx_inlay.report import chat, chips, interface, phrases, precisions
from onnx_inlay.report.terminal import printable


def page(plan: Plan) -> str:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    macs = [partition.macs for partition in plan.partitions]
    return templates.get_template("page.html").render(
        plan=plan,
        chat=chat,
        chips=chips,
        interface=interface,
        phrases=phrases,
        precisions=precisions,
        data={"nodes": [*map(_row, plan.nodes)], "groups": _groups(plan)},
        op_types=sorted(Counter(node.op_type for node in plan.nodes).items()),
        most_macs=max(macs) or 1,
        total_macs=sum(macs),
    )


def _row(node: Node) -> dict[str, object]:
    places = f"{'+'.join(node.devices).upper()} {', '.join(map(str, node.partitions))}"
    facts = {
        "name": printable(node.name),
        "op": printable(node.op_type),
        "device": node.device,
        "where": places,
    }
    work = {"macs": node.macs, "work": phrases.work(node.macs) if node.macs else ""}
    lines = {"why": [node.fusion, node.reason], "aside": [node.next_step, node.note]}
    shown = {key: [printable(text) for text in texts if text] for key, texts in lines.items()}
    return {**facts, **work, "folded": node.folded, **shown}


def _groups(plan: Plan) -> dict[str, list[int]]:
    """The rows behind each button, by their positions."""
    fused: dict[str, list[str]] = {kind: [] for kind in phrases.fusion_counts(plan)}
    for fusion in plan.fusions:
        fused[fusion.kind] += fusion.nodes
    lists = {
        "partition": [partition.nodes for partition in plan.partitions],
        "blocker": [blocker.nodes for blocker in plan.blockers],
        "choice": [other.nodes for other in plan.left_on_cpu],
        "repair": [repair.changed for repair in plan.repairs],
        "rewrite": [rewrite.nodes for rewrite in plan.rewrites],
        "slow": [part.nodes for part in plan.speed.slowest] if plan.speed else [],
        "wide": [wide.nodes for wide in plan.precision.kept_wide] if plan.precision else [],
        "hazard": [each.nodes for each in plan.verification.hazards] if plan.verification else [],
        "fusion": list(fused.values()),
    }
    position = {node.name: index for index, node in enumerate(plan.nodes)}
    return {
        f"{kind}-{index}": [position[name] for name in names if name in position]
        for kind, groups in lists.items()
        for index, names in enumerate(groups)
    }
