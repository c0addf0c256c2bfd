"""A plan as one self-contained HTML page."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import cycle

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from onnx_inlay.artifact.plan import Node, Plan
from onnx_inlay.report import (
    accuracy,
    advice,
    changes,
    chat,
    chips,
    interface,
    phrases,
    placement,
    precisions,
    timing,
    variants,
)
from onnx_inlay.report.answers import answers
from onnx_inlay.report.drawing import drawing
from onnx_inlay.report.plot import plot
from onnx_inlay.report.terminal import printable

_WORDING = (
    accuracy,
    advice,
    changes,
    chat,
    chips,
    interface,
    phrases,
    placement,
    precisions,
    timing,
    variants,
)
"""The templates call these by name."""
_FLAG_OR_COMMAND = re.compile(r"`(inlay [^`]+)`|(?<!\S)(--[a-z][a-z-]*)")


def page(plan: Plan, size_bytes: int | None = None) -> str:
    plan = variants.as_a_whole(plan)
    return _with_plan(plan, answers=answers(plan, size_bytes), is_written=True)


def failure_page(model: str, error: str, plan: Plan | None) -> str:
    """Show why a command gave no result, with the plan that fell short if there is one."""
    found = answers(plan, error=error)
    return (
        _with_plan(plan, answers=found, is_written=False)
        if plan
        else _rendered(model=model, plan=None, answers=found)
    )


class _Links:
    """The nodes behind each button, which the templates add as they write it."""

    def __init__(self, plan: Plan) -> None:
        self._position = {node.name: index for index, node in enumerate(plan.nodes)}
        self.groups: dict[str, dict[str, object]] = {}

    def add(self, group: str, title: str, names: Iterable[str]) -> int:
        """Register a group, and count its nodes."""
        rows = sorted({self._position[name] for name in names if name in self._position})
        self.groups[group] = {"title": printable(title), "rows": rows}
        return len(rows)


def _with_plan(plan: Plan, **more: object) -> str:
    drawn = drawing(plan)
    on_npu = ((row.title, row.copies) for row in drawn.rows if row.copies[0].device == "npu")
    outputs: dict[str, list[str]] = {}
    for output, names in plan.output_nodes.items():
        for name in names:
            outputs.setdefault(name, []).append(output)
    return _rendered(
        model=plan.model,
        plan=plan,
        drawing=drawn,
        spans=timing.spans(plan, on_npu),
        plot=plot(plan),
        links=_Links(plan),
        nodes=[_row(node, outputs.get(node.name, [])) for node in plan.nodes],
        op_types=sorted(Counter(node.op_type for node in plan.nodes).items()),
        **more,
    )


def _rendered(**context: object) -> str:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["with_flags"] = _with_flags
    templates.globals |= {each.__name__.rpartition(".")[2]: each for each in _WORDING}
    return templates.get_template("page.html").render(context)


def _with_flags(text: str) -> Markup:
    """Set commands as code, and keep flags from breaking at their hyphens."""
    forms = "{}", "<code>{}</code>", '<span class="flag">{}</span>'
    parts = zip(cycle(forms), _FLAG_OR_COMMAND.split(printable(text)))
    return Markup().join(Markup(form).format(part) for form, part in parts if part)


def _row(node: Node, outputs: list[str]) -> dict[str, object]:
    leads_to = f"leads to output {', '.join(outputs)}" if outputs else None
    return {
        "name": printable(node.name),
        "op": printable(node.op_type),
        "device": node.device,
        "where": f"{'+'.join(node.devices).upper()} {', '.join(map(str, node.partitions))}",
        "macs": node.macs,
        "work": phrases.work(node.macs) if node.macs else "",
        "folded": node.folded,
        "why": [printable(text) for text in (node.fusion, node.reason) if text],
        "aside": [printable(text) for text in (node.next_step, node.note, leads_to) if text],
    }
