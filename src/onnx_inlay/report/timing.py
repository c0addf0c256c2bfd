"""Where the estimated time goes: on the user's chip, and apart from that on the reference chip."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from onnx_inlay.artifact.plan import Partition, Plan
from onnx_inlay.artifact.tradeoffs import SlowPart, Speed
from onnx_inlay.report.phrases import plural, roughly, size, some
from onnx_inlay.report.placement import between_calls
from onnx_inlay.report.precisions import is_quantised


class Span(NamedTuple):
    """A part of one run's time."""

    title: str
    amount: float
    """Milliseconds on the user's chip if that has a figure, or else reference microseconds."""
    nodes: Sequence[str]
    is_work: bool = True


class Entry(NamedTuple):
    """One line of the account of the reference chip's time."""

    title: str
    figure: str
    nodes: Sequence[str] = ()


def calls_ms(plan: Plan) -> float:
    return len(plan.npu_partitions) * (plan.speed.call_ms or 0) if plan.speed else 0


def calls(plan: Plan) -> str:
    return f"{plural(len(plan.npu_partitions), 'call')} to the NPU"


def work(plan: Plan, partitions: Iterable[Partition]) -> float:
    """Give the time of these partitions without their calls, in the unit of a `Span`."""
    found, own = plan.speed, sum(part.estimate_us or 0 for part in partitions)
    if not (found and found.device_ms and own):
        return own
    return max(found.device_ms.typical - calls_ms(plan), 0) * own / found.estimate_us


def amount(plan: Plan, time: float) -> str:
    return f"{roughly(time)} ms" if plan.speed and plan.speed.device_ms else f"{time:,.0f} us"


def chip(plan: Plan) -> str:
    """Name the one that a `Span` is for."""
    assert plan.speed is not None
    if plan.speed.device_ms:
        return plan.target.soc
    return f"the reference chip, {plan.speed.reference_chip}"


def spans(plan: Plan, groups: Iterable[tuple[str, Sequence[Partition]]]) -> list[Span]:
    """Divide the time between these titled groups of NPU partitions, and the calls."""
    found = [
        Span(title, work(plan, parts), [name for part in parts for name in part.nodes])
        for title, parts in groups
    ]
    if calls_ms(plan):
        found.append(Span(calls(plan), calls_ms(plan), between_calls(plan), is_work=False))
    return found if any(span.amount for span in found) else []


def account(plan: Plan) -> list[Entry]:
    """Lead from the untuned time to the final one, by savings that add up."""
    found = plan.speed
    assert found is not None
    if plan.chat and plan.chat.step_us:
        passes = {"a step": plan.chat.step_us, "a prompt's last chunk": plan.chat.prompt_us}
        return [Entry(title, f"{us:,} us") for title, us in passes.items()]
    savings = _savings(plan, found.untuned_us - found.estimate_us)
    before = [Entry("at first", f"{found.untuned_us:,} us")] if savings else []
    cures = [
        Entry(f"of which {each.rule}, a cure", f"{-each.saved_us:,} us", each.nodes)
        for each in plan.rewrites
        if each.saved_us and each.saved_us < 0
    ]
    return [*before, *savings, Entry("in all", f"{found.estimate_us:,} us"), *cures]


def _savings(plan: Plan, total_us: int) -> list[Entry]:
    saved, nodes = Counter[str](), dict[str, list[str]]()
    for rewrite in plan.rewrites:
        if rewrite.saved_us and rewrite.saved_us > 0:
            saved[rewrite.rule] += rewrite.saved_us
            nodes.setdefault(rewrite.rule, []).extend(rewrite.nodes)
    entries = [Entry(rule, _change(us), nodes[rule]) for rule, us in saved.most_common()]
    if not (rest := total_us - saved.total()):
        return entries
    if is_quantised(plan):
        return [Entry("quantising", _change(rest)), *entries]
    has_free_ops = plan.speed and plan.speed.uncosted_ops
    title = "taking ops with no cost for free" if has_free_ops else "their effect on each other"
    return [*entries, Entry(title, _change(rest))]


def _change(saved_us: int) -> str:
    return f"{'saves' if saved_us > 0 else 'adds'} {abs(saved_us):,} us"


def slow_part(part: SlowPart) -> str:
    each = f" in each of {part.copies} copies" if part.copies > 1 else ""
    spill = f", and spills {size(part.spilt_bytes)}" if part.spilt_bytes else ""
    return f"{part.estimate_us:,} us{each}{spill}"


def uncosted(found: Speed) -> str | None:
    if not found.uncosted_ops:
        return None
    where = f", which come of {some(found.uncosted, 2)}" if found.uncosted else ""
    return f"It is less sure, with no cost for {found.uncosted_ops:,} of the NPU's ops{where}."
