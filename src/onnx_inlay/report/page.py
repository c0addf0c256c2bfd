"""A plan as one self-contained HTML page."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from onnx_inlay.artifact.plan import Plan
from onnx_inlay.report import phrases


def page(plan: Plan) -> str:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    rows = [
        [n.name, n.op_type, n.device, n.partition, n.fusion, n.reason, n.next_step, n.note]
        for n in plan.nodes
    ]
    macs = [partition.macs for partition in plan.partitions]
    return templates.get_template("page.html").render(
        plan=plan, phrases=phrases, rows=rows, most_macs=max(macs) or 1, total_macs=sum(macs)
    )
