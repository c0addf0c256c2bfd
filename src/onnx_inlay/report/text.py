"""A plan for the terminal, as plain text."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from onnx_inlay.artifact.plan import Node, Plan, Verification
from onnx_inlay.artifact.tradeoffs import Precision
from onnx_inlay.errors import InputError
from onnx_inlay.report import chat, chips, interface, phrases, precisions
from onnx_inlay.report.profile import NodeTime
from onnx_inlay.report.terminal import printable
from onnx_inlay.shell import FLAGS

_T = TypeVar("_T")
_WIDTH = 100
_STAND_IN, _WIDEST_STAND_IN = "\0", 94
_MOST_EDGES = 6
_HOW_TO_SEE_ALL = "Some of this is cut short. --all shows the rest, and so do --html and --json."


class _Sheet:
    """Lines for the terminal. It cuts long lists and texts short, and knows whether it has."""

    def __init__(self, most: int | None) -> None:
        """`most` is the entries to a list. None cuts nothing."""
        self.lines: list[str] = []
        self.is_cut, self._most = False, most

    def section(self, title: str, entries: Sequence[_T], most: int | None = None) -> Sequence[_T]:
        """Write its heading, and return the entries that are to follow."""
        shown = entries[: self._most and (most or self._most)]
        self.is_cut |= len(shown) < len(entries)
        part = f" (the first {len(shown)} of {len(entries)})" * (len(shown) < len(entries))
        self.lines += ["", printable(title + part)] if entries else []
        return shown

    def names(self, names: list[str], most: int = 1) -> str:
        most = most if self._most else len(names)
        self.is_cut |= len(names) > most
        return phrases.some(names, most)

    def add(self, text: str, indent: int = 0, most_lines: int | None = None) -> None:
        shown = _wrap(text, indent, self._most and most_lines)
        self.is_cut |= shown != _wrap(text, indent)
        self.lines.append(shown)

    def __str__(self) -> str:
        return "\n".join(self.lines)


def overview(plan: Plan, *, short: bool = False, whole: bool = False) -> str:
    """One screen, however large the model is, unless it is to be whole."""
    sheet, target = _Sheet(None if whole else 2 if short else 3), plan.target
    if not short:
        sheet.add(f"{plan.model} on {', '.join(target.socs)} (SDK {target.sdk_version})", 0, 1)
    opening = phrases.verdict(plan), *precisions.sentences(plan), phrases.verification(plan)
    for sentence in (*opening, *chat.sentences(plan), *phrases.speed(plan), *phrases.notes(plan)):
        sheet.add(sentence)
    for soc, facts in sheet.section("Chips", chips.rows(plan), len(target.socs)):
        sheet.add(f"{soc:<9} {facts}", 2)
    _add_interface(sheet, plan, whole=whole)
    _add_precisions(sheet, None if plan.chat else plan.precision)
    timed = [part for part in plan.partitions if part.estimate_us is not None]
    timed.sort(key=lambda part: -(part.estimate_us or 0))
    for part in sheet.section("Estimated time by partition", timed if timed[1:] else []):
        sheet.add(f"{part.estimate_us:,} us: partition {part.index} ({sheet.names(part.nodes)})", 2)
    for slow in sheet.section(
        "Slowest parts, each estimated alone", plan.speed.slowest if plan.speed else []
    ):
        sheet.add(f"{phrases.slow_part(slow)}: {sheet.names(slow.nodes)}", 2, 2)
    title = f"Variants; this report is for {phrases.dims(plan.dims) or 'one of them'}"
    for variant in sheet.section(title, plan.variants, len(plan.variants)):
        sheet.add(phrases.variant(variant), 2)
    for blocker in sheet.section(f"Blockers hold {phrases.cpu_total(plan)}", plan.blockers):
        sheet.add(f"{phrases.holding(blocker, plan)} ({sheet.names(blocker.nodes)})", 2, 2)
        sheet.add(f"why: {blocker.cause}", 4, 2)
        sheet.add(f"next: {blocker.next_step}", 4, 3)
    for other in sheet.section("On the CPU by choice", plan.left_on_cpu, 1):
        count = phrases.plural(len(other.nodes), "node")
        sheet.add(f"{count} ({sheet.names(other.nodes)}): {other.cause}. {other.next_step}", 2, 3)
    for kind, counts in sheet.section("Fusions", [*phrases.fusion_counts(plan).items()]):
        sheet.add(f"{kind}: {counts}", 2, 1)
    for rewrite in sheet.section("Rewrites", plan.rewrites):
        sheet.add(f"{phrases.rewrite(rewrite)}: {sheet.names(rewrite.nodes)}", 2, 2)
        sheet.add(f"why: {rewrite.why}", 4, 2)
    for repair in sheet.section("Repairs", plan.repairs, 2):
        sheet.add(sheet.names(repair.changed, 2), 2, 1)
        sheet.add(phrases.repair(repair), 4, 2)
    _add_quantisation(sheet, plan.verification)
    if sheet.is_cut and not short:
        sheet.lines += ["", _HOW_TO_SEE_ALL]
    return str(sheet)


def verification(found: Verification) -> str:
    """The status, and every output's score."""
    sheet = _Sheet(None)
    sheet.add(phrases.status(found))
    for check in found.outputs:
        outcome = {True: "ok", False: "FAILED", None: "-"}[check.passed]
        sheet.add(f"{outcome:<8}{check.name}: {phrases.output_check(check)}", 2)
    if found.ranges or found.demands:
        sheet.add(phrases.scope(found))
    for hazard in found.hazards:
        sheet.add(f"Hazard in {sheet.names(hazard.nodes)}: {hazard.condition}. {hazard.next_step}")
    if times := found.latency_seconds:
        npu, cpu = (1000 * times[device] for device in ("npu", "cpu"))
        sheet.add(f"Latency: {npu:.2f} ms, and {cpu:.2f} ms for the source on the CPU.")
    for sentence in chips.measured(found):
        sheet.add(sentence)
    _add_quantisation(sheet, found)
    return str(sheet)


def profile(times: Sequence[NodeTime], *, whole: bool = False) -> str:
    sheet, total = _Sheet(None if whole else 20), sum(row.time for row in times) or 1
    for row in sheet.section("Time in one run, by node", times):
        place = f" ({row.op_type}, partition {row.partition})" if row.op_type else ""
        figures = f"{row.time / total:7.1%} {row.time:14,.0f} {row.unit}"
        sheet.lines.append(printable(f"{figures}  {row.node}{place}"))
    if sheet.is_cut:
        sheet.lines += ["", _HOW_TO_SEE_ALL]
    return str(sheet).lstrip("\n")


def _add_interface(sheet: _Sheet, plan: Plan, *, whole: bool) -> None:
    rows = interface.rows(plan) if whole or interface.is_changed(plan) else []
    rows = list(sheet.section("Interface", rows, _MOST_EDGES))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, meaning in rows:
        sheet.add("  ".join(map(str.ljust, cells, widths)), 2)
        if meaning:
            sheet.add(meaning, widths[0] + 4)


def _add_precisions(sheet: _Sheet, found: Precision | None) -> None:
    if found is None:
        return
    title = "Precisions, simulated on the CPU: accuracy, estimated time and weights"
    width = max(len(trial.name) for trial in found.trials)
    for trial in sheet.section(title, found.trials, len(found.trials)):
        mark = ">" if trial.name == found.chosen else " "
        sheet.add(f"{mark} {trial.name:<{width}}  {precisions.row(trial)}")
    for wide in sheet.section("Kept wide", found.kept_wide):
        count = phrases.plural(len(wide.nodes), "node")
        sheet.add(f"{count} ({sheet.names(wide.nodes)}) {precisions.kept_wide(wide)}", 2, 2)


def _add_quantisation(sheet: _Sheet, found: Verification | None) -> None:
    if found and (loss := found.quantisation):
        for output in sheet.section(f"Against {loss.reference}", loss.outputs, len(loss.outputs)):
            sheet.add(phrases.output_loss(output), 2)
        title = "Where quantisation's error grows most"
        for place in sheet.section(title, loss.growth, len(loss.growth)):
            sheet.add(phrases.growth(place), 2, 1)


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
        facts.append(("rewrite", f"{phrases.rewrite(rewrite)}, because {rewrite.why}"))
    for found in plan.repairs:
        if node.name in found.nodes or node.name in found.changed:
            facts.append(("repair", phrases.repair(found)))
    for label, fact in facts:
        if fact:
            yield f"  {label:<9}" + _wrap(fact, 11).lstrip()


def _wrap(text: str, indent: int = 0, most_lines: int | None = None) -> str:
    """A flag stays on one line with its value, however long that is, and is never cut off."""
    margin, flags = " " * indent, FLAGS.findall(text := printable(text))
    # Each run of flags is wrapped as a stand-in that fits a line. Printable text has no NUL.
    text = FLAGS.sub(lambda found: _STAND_IN * min(len(found[0]), _WIDEST_STAND_IN), text)
    lines = textwrap.fill(
        text,
        _WIDTH,
        initial_indent=margin,
        subsequent_indent=margin,
        max_lines=None if flags else most_lines,
        placeholder=" ...",
        break_on_hyphens=False,
        break_long_words=not flags,
    )
    originals = iter(flags)
    return re.sub(f"{_STAND_IN}+", lambda _: next(originals), lines)
