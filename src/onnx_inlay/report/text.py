"""A plan for the terminal, as plain text."""

import textwrap
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from onnx_inlay.artifact.plan import Blocker, Node, Plan, Verification
from onnx_inlay.errors import InputError
from onnx_inlay.report import phrases
from onnx_inlay.report.terminal import printable

_WIDTH = 100


def overview(plan: Plan, *, short: bool = False, whole: bool = False) -> str:
    """One screen, however large the model is."""
    most = 2 if short else 4
    target = plan.target
    lines = [] if short else [_clip(f"{plan.model} on {target.soc} (SDK {target.sdk_version})")]
    lines += map(_wrap, [phrases.verdict(plan), phrases.verification(plan), *phrases.notes(plan)])
    variants = [[_clip(f"  {phrases.variant(variant)}")] for variant in plan.variants]
    lines += _section("Variants, of which the first is described here", variants, len(variants))
    lines += _section("Blockers", [_blocker(blocker) for blocker in plan.blockers], most)
    fusions = [
        [_clip(f"  {kind}: {counts}")] for kind, counts in phrases.fusion_counts(plan).items()
    ]
    lines += _section("Fusions", fusions, most)
    rewrites = [
        [
            _clip(f"  {phrases.rewrite(found)}: {phrases.some(found.nodes, 1)}"),
            _wrap(f"why: {found.why}", 4, 2),
        ]
        for found in plan.rewrites
    ]
    lines += _section("Rewrites", rewrites, most)
    repairs = [
        [_clip(f"  {phrases.some(found.nodes)}"), _wrap(phrases.repair(found), 4, 2)]
        for found in plan.repairs
    ]
    lines += _section("Repairs", repairs, 2)
    lines += _quantisation(plan.verification)
    return "\n".join(lines)


def verification(found: Verification) -> str:
    """The status, and every output's score."""
    lines = [_wrap(phrases.status(found))]
    for check in found.outputs:
        outcome = {True: "ok", False: "FAILED", None: "-"}[check.passed]
        lines.append(_clip(f"  {outcome:<8}{check.name}: {phrases.output_check(check)}"))
    if times := found.latency_seconds:
        npu, cpu = (1000 * times[device] for device in ("npu", "cpu"))
        lines.append(f"Latency: {npu:.2f} ms, and {cpu:.2f} ms for the source on the CPU.")
    return "\n".join(lines + _quantisation(found))


def _quantisation(found: Verification | None) -> list[str]:
    if not (found and (loss := found.quantisation)):
        return []
    outputs = [[_wrap(phrases.output_loss(output), 2)] for output in loss.outputs]
    growth = [[_clip(f"  {phrases.growth(place)}")] for place in loss.growth]
    lines = _section(f"Against {printable(loss.reference)}", outputs, len(outputs))
    return lines + _section("Where quantisation's error grows most", growth, len(growth))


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
        if node.name in found.nodes or node.name in found.moved:
            facts.append(("repair", phrases.repair(found)))
    for label, fact in facts:
        if fact:
            yield f"  {label:<9}" + _wrap(fact, 11).lstrip()


def _section(title: str, entries: Sequence[list[str]], most: int) -> list[str]:
    rest = len(entries) - most
    heading = f"{title} (the first {most} of {len(entries)})" if rest > 0 else title
    return ["", heading, *(line for entry in entries[:most] for line in entry)] if entries else []


def _blocker(blocker: Blocker) -> list[str]:
    saved = blocker.partitions_saved
    gain = f"costs {phrases.plural(saved, 'partition')}" if saved else "splits nothing by itself"
    count = phrases.plural(len(blocker.nodes), "node")
    return [
        _clip(f"  {blocker.op_type} holds back {count}: {gain} ({phrases.some(blocker.nodes, 1)})"),
        _wrap(f"why: {blocker.cause}", 4, 2),
        _wrap(f"next: {blocker.next_step}", 4, 2),
    ]


def _wrap(text: str, indent: int = 0, most_lines: int | None = None) -> str:
    margin = " " * indent
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=margin,
        subsequent_indent=margin,
        max_lines=most_lines,
        placeholder=" ...",
        break_on_hyphens=False,
    )


def _clip(text: str) -> str:
    shown = printable(text)
    return shown if len(shown) <= _WIDTH else shown[: _WIDTH - 3] + "..."
