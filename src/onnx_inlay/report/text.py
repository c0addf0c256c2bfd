"""A plan for the terminal, as plain text."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from onnx_inlay.artifact.plan import Node, Plan, Verification
from onnx_inlay.errors import InputError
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
from onnx_inlay.report.answers import Answers, answers
from onnx_inlay.report.profile import NodeTime
from onnx_inlay.report.sheet import Sheet, labelled
from onnx_inlay.report.terminal import printable

_MOST_EDGES = 6
_ANSWER_COLUMN, _STORY_COLUMN = 14, 11
_HOW_TO_SEE_ALL = "Some of this is cut short. --all shows the rest, and so do --html and --json."


def overview(
    plan: Plan, size_bytes: int | None = None, *, short: bool = False, whole: bool = False
) -> str:
    """Give the answers, and then about a screen of detail. A short one has less of that."""
    plan = variants.as_a_whole(plan)
    sheet, target = Sheet(None if whole else 2 if short else 3), plan.target
    if not short:
        sheet.add(f"{plan.model} on {', '.join(target.socs)} (SDK {target.sdk_version})", 0, 1)
    _add_answers(sheet, answers(plan, size_bytes))
    for note in sheet.section("Notes", notes := advice.notes(plan), len(notes)):
        sheet.add(note, 2)
    sheet.table("Chips", chips.rows(plan))
    sheet.table("Variants", variants.rows(plan))
    _add_interface(sheet, plan, whole=whole)
    _add_placement(sheet, plan)
    _add_changes(sheet, plan)
    if not short:
        _add_precisions(sheet, plan)
        _add_reference_chip(sheet, plan)
    _add_quantisation(sheet, plan.verification)
    if sheet.is_cut and not short:
        sheet.lines += ["", _HOW_TO_SEE_ALL]
    return str(sheet)


def verification(found: Verification, next_step: str | None = None) -> str:
    """Give the status, and every output's score."""
    sheet = Sheet(None)
    sheet.add(accuracy.status(found))
    for check in found.outputs:
        outcome = {True: "ok", False: "FAILED", None: "-"}[check.passed]
        sheet.add(f"{outcome:<8}{check.name}: {accuracy.output_check(check)}", 2)
    if found.ranges or found.demands:
        ranges = ", ".join(accuracy.ranges(found)) or "its feeds"
        sheet.add(f"Checked for {ranges}; {accuracy.marks(found)}.")
    for hazard in found.hazards:
        sheet.add(f"Hazard in {sheet.names(hazard.nodes)}: {hazard.condition}. {hazard.next_step}")
    if times := found.latency_seconds:
        npu, cpu = (phrases.milliseconds(1000 * times[device]) for device in ("npu", "cpu"))
        sheet.add(f"Latency: {npu}, and {cpu} for the source on the CPU.")
    for sentence in chips.measured(found):
        sheet.add(sentence)
    if next_step:
        sheet.add(f"Next: {next_step}")
    _add_quantisation(sheet, found)
    return str(sheet)


def profile(times: Sequence[NodeTime], *, whole: bool = False) -> str:
    sheet, total = Sheet(None if whole else 20), sum(row.time for row in times) or 1
    for row in sheet.section("Time in one run, by node", times):
        place = f" ({row.op_type}, partition {row.partition})" if row.op_type else ""
        figures = f"{row.time / total:7.1%} {row.time:14,.0f} {row.unit}"
        sheet.lines.append(printable(f"{figures}  {row.node}{place}"))
    if sheet.is_cut:
        sheet.lines += ["", _HOW_TO_SEE_ALL]
    return str(sheet).lstrip("\n")


def _add_interface(sheet: Sheet, plan: Plan, *, whole: bool) -> None:
    rows = interface.rows(plan) if whole or interface.is_changed(plan) else []
    rows = list(sheet.section("Interface", rows, _MOST_EDGES))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, meaning in rows:
        sheet.add("  ".join(map(str.ljust, cells, widths)), 2)
        if meaning:
            sheet.add(meaning, widths[0] + 4)


def _add_answers(sheet: Sheet, found: Answers) -> None:
    sheet.add(f"{found.verdict.word}: {found.verdict.meaning}")
    rows = [("For", found.scope), *((each.question, str(each)) for each in found.figures)]
    for label, text in [*rows, (found.next_label, found.next_step)]:
        if text:
            sheet.lines.append(labelled(label, text, _ANSWER_COLUMN))


def _add_placement(sheet: Sheet, plan: Plan) -> None:
    if plan.chat:
        sheet.lines.append("")
        sheet.add(chat.layout(plan.chat))
    for blocker in sheet.section(f"Blockers hold {placement.cpu_total(plan)}", plan.blockers):
        sheet.add(f"{placement.holding(blocker, plan)} ({sheet.names(blocker.nodes)})", 2, 2)
        sheet.add(f"why: {blocker.cause}", 4, 2)
        sheet.add(f"next: {blocker.next_step}", 4, 3)
    for other in sheet.section("On the CPU by choice", plan.left_on_cpu, 1):
        count = phrases.plural(len(other.nodes), "node")
        sheet.add(f"{count} ({sheet.names(other.nodes)}): {other.cause}. {other.next_step}", 2, 3)
    for kind, counts in sheet.section("Fusions", [*placement.fusion_counts(plan).items()]):
        sheet.add(f"{kind}: {counts}", 2, 1)


def _add_changes(sheet: Sheet, plan: Plan) -> None:
    for repair in sheet.section("Repairs", plan.repairs, 2):
        sheet.add(sheet.names(repair.changed, 2), 2, 1)
        sheet.add(changes.repair(repair), 4, 2)
    for rewrite in sheet.section("Rewrites", changes.rewrites(plan)):
        sheet.add(f"{changes.rewrite(rewrite)}: {sheet.names(rewrite.nodes)}", 2, 2)
        sheet.add(f"why: {rewrite.why}", 4, 2)


def _add_precisions(sheet: Sheet, plan: Plan) -> None:
    title = f"Precisions, simulated on the CPU to choose one ({precisions.time_axis(plan)})"
    sheet.table(title, precisions.rows(plan))
    for wide in sheet.section("Kept wide", plan.precision.kept_wide if plan.precision else []):
        count = phrases.plural(len(wide.nodes), "node")
        sheet.add(f"{count} ({sheet.names(wide.nodes)}) {precisions.kept_wide(wide)}", 2, 2)


def _add_reference_chip(sheet: Sheet, plan: Plan) -> None:
    if not (plan.npu_partitions and (found := plan.speed)):
        return
    title = f"On the reference chip, {found.reference_chip}, by Qualcomm's estimate"
    sheet.table(title, [(entry.title, entry.figure) for entry in timing.account(plan)])
    timed = sorted(plan.npu_partitions, key=lambda part: -(part.estimate_us or 0))
    for part in sheet.section("Its time by partition", timed if len(timed) > 1 else []):
        sheet.add(f"{part.estimate_us:,} us: partition {part.index} ({sheet.names(part.nodes)})", 2)
    for slow in sheet.section("Its slowest parts, each estimated alone", found.slowest):
        sheet.add(f"{timing.slow_part(slow)}: {sheet.names(slow.nodes)}", 2, 2)


def _add_quantisation(sheet: Sheet, found: Verification | None) -> None:
    if found and (loss := found.quantisation):
        for output in sheet.section(f"Against {loss.reference}", loss.outputs, len(loss.outputs)):
            sheet.add(accuracy.output_loss(output), 2)
        title = "Where quantisation's error grows most"
        for place in sheet.section(title, loss.growth, len(loss.growth)):
            sheet.add(accuracy.growth(place), 2, 1)


def stories(plan: Plan, patterns: Sequence[str]) -> str:
    """All that the plan says about the nodes whose name or op type matches."""
    nodes = [
        node
        for node in plan.nodes
        for texts in [(node.name, node.op_type)]
        if any(text == glob or fnmatchcase(text, glob) for glob in patterns for text in texts)
    ]
    if not nodes:
        raise InputError(
            f"--node {' '.join(patterns)} matches no node's name or op type. "
            "`inlay explain --json` lists them."
        )
    return "\n\n".join("\n".join(_story(plan, node)) for node in nodes)


def _story(plan: Plan, node: Node) -> Iterator[str]:
    yield printable(f"{node.name} ({node.op_type})")
    devices = " and the ".join(device.upper() for device in node.devices)
    facts = [
        ("runs on", f"the {devices}, in partition {', '.join(map(str, node.partitions))}"),
        ("inside", node.parent),
        ("compute", f"{phrases.work(node.macs)}, estimated"),
        ("note", node.note),
        ("why", node.reason),
        ("next", node.next_step),
    ]
    for fusion in (fusion for fusion in plan.fusions if node.name in fusion.nodes):
        why = f": {fusion.reason}" if fusion.reason else ""
        facts.append(
            ("fusion", f"{fusion.kind} of {phrases.some(fusion.nodes, 8)}, {fusion.status}{why}")
        )
    for rewrite in (rewrite for rewrite in plan.rewrites if node.name in rewrite.nodes):
        facts.append(("rewrite", f"{changes.rewrite(rewrite)}, because {rewrite.why}"))
    for found in plan.repairs:
        if node.name in found.nodes or node.name in found.changed:
            facts.append(("repair", changes.repair(found)))
    for label, fact in facts:
        if fact:
            yield labelled(label, fact, _STORY_COLUMN)
