"""A report's first screen: whether to ship, what it costs, and what to do next.

The terminal and the page both show exactly these.
"""

from typing import NamedTuple

from onnx_inlay.artifact.plan import Plan, Verification
from onnx_inlay.artifact.tradeoffs import Speed
from onnx_inlay.report import accuracy, advice, chat, placement, precisions, timing, variants
from onnx_inlay.report.phrases import joined, milliseconds, plural, roughly, size


class Verdict(NamedTuple):
    word: str
    meaning: str


class Answer(NamedTuple):
    question: str
    figure: str
    detail: str
    """It goes on from the figure, with its own space or stop."""

    def __str__(self) -> str:
        return self.figure + self.detail


class Answers(NamedTuple):
    verdict: Verdict
    scope: str | None
    """The inputs for which the verdict holds."""
    figures: list[Answer]
    next_step: str
    next_label: str = "Next"


def answers(plan: Plan | None, size_bytes: int | None = None, error: str | None = None) -> Answers:
    """`size_bytes` are those of the artifact's files. An `error` is why there are none."""
    if plan is None:
        failed = Verdict("Failed", "there is no result. Any earlier artifact is as it was.")
        return Answers(failed, None, [], str(error), "Why")
    figures = [
        _accuracy(plan),
        time(plan),
        _size(size_bytes, plan),
        _placement(plan),
        _precision(plan),
    ]
    known = [each for each in figures if each]
    if error:
        return answers(None, error=error)._replace(figures=known)
    return Answers(verdict(plan), _scope(plan), known, advice.next_step(plan))


def verdict(plan: Plan) -> Verdict:
    found = plan.verification
    if found and found.status == "failed":
        return Verdict("Failed", f"do not ship it, as {found.reason}.")
    if not plan.npu_partitions:
        return Verdict("CPU only", f"{placement.why_nothing(plan)}.")
    if found is None:
        return Verdict("Not built", "this is a plan, and nothing is verified.")
    if found.status == "not verified":
        risk = "Its answers may be wrong with no sign, as the NPU's faults raise no error."
        return Verdict("Not verified", f"it is built, but unchecked ({found.reason}). {risk}")
    if found.status == "inconclusive":
        return Verdict("Inconclusive", f"no fault shows, but {found.reason}.")
    limit = ", as far as the emulator shows" if found.host == "emulator" else ""
    return Verdict("Verified", joined(f"fit to ship{limit}.", _repaired(plan), _doubted(found)))


def time(plan: Plan) -> Answer | None:
    """Give the one time that counts: a device's if there is one, or the estimate for its chip."""
    if not plan.npu_partitions:
        return None
    if measured := plan.verification and _measured(plan.verification):
        return measured
    if plan.speed is None:
        flag = "Compile it with" if plan.verification else "Pass"
        return Answer("Time", "not estimated", f". {flag} --speed estimate to get a figure.")
    if plan.chat:
        return Answer("Time", *chat.speed(plan, plan.chat))
    return _estimated(plan, plan.speed)


def _repaired(plan: Plan) -> str | None:
    if not plan.repairs:
        return None
    verb = "was" if len(plan.repairs) == 1 else "were"
    return f"{plural(len(plan.repairs), 'fault')} {verb} found and repaired first."


def _doubted(found: Verification) -> str | None:
    count = len(accuracy.in_doubt(found))
    return f"{plural(count, 'output')} passed with little to spare." if count else None


def _scope(plan: Plan) -> str | None:
    found = plan.verification
    if found is None or found.status in ("not verified", "failed"):
        return ", ".join(variants.sizes(plan)) or None
    return ", ".join([*variants.sizes(plan), *accuracy.ranges(found)]) or "its feeds"


def _accuracy(plan: Plan) -> Answer | None:
    found = plan.verification
    if plan.chat and plan.chat.quality:
        turns = accuracy.decoding(found) if found else None
        figure, detail = chat.quality(plan.chat.quality)
        return Answer("Accuracy", figure, joined(detail, turns))
    if found is None:
        return None
    if (score := accuracy.worst_score(found)) is None:
        return Answer("Accuracy", "unknown", ". Nothing was compared.")
    files = len(found.files) or 1
    counts = {"output": len(found.outputs) // files, "variant": files, "chip": len(found.chips)}
    several = " and ".join(noun for noun, count in counts.items() if count > 1)
    worst = f" for the worst {several}," if several else ""
    ran = accuracy.where(found, on_npu=bool(plan.npu_partitions))
    detail = f" {accuracy.against(score)},{worst} {ran}; {accuracy.marks(found)}."
    return Answer("Accuracy", score, joined(detail, accuracy.metric(found)))


def _measured(found: Verification) -> Answer | None:
    if found.latency_seconds:
        npu, cpu = (milliseconds(1000 * found.latency_seconds[device]) for device in ("npu", "cpu"))
        detail = f", measured here. The source takes {cpu} on the CPU."
        return Answer("Time", npu, detail)
    for each in (each for each in found.measured if each.host != "emulator"):
        detail = f", measured on {each.chip or 'the device'}, with copies and the CPU's nodes."
        return Answer("Time", milliseconds(each.milliseconds), detail)
    return None


def _estimated(plan: Plan, found: Speed) -> Answer:
    has_cpu = len(plan.partitions) > len(plan.npu_partitions)
    left_out = "the CPU's nodes and the crossings" if has_cpu else "copying inputs and outputs"
    limits = joined(
        f"Nothing was measured, and this leaves out {left_out}.", timing.uncosted(found)
    )
    timed = ((each.soc, each.device_ms) for each in found.chips if each.device_ms)
    soc, ms = next(timed, (plan.target.soc, found.device_ms))
    if ms is None:
        reference = f" on the reference chip, {found.reference_chip}, by Qualcomm's estimate."
        detail = f"{reference} {soc} has no published latencies to scale that by. {limits}"
        return Answer("Time", f"{found.estimate_us:,} us", detail)
    sizes = f" for {own}" if (own := variants.own_sizes(plan)) else ""
    spread = f"{roughly(ms.low)} to {roughly(ms.high)}"
    opening = f" on {soc}{sizes}, by Qualcomm's estimate ({spread})."
    calls = None
    if len(plan.npu_partitions) > 1 and found.call_ms:
        calls = f"{timing.calls(plan)} are {roughly(timing.calls_ms(plan))} ms of that."
    padded = "Shorter inputs are padded, and take as long." if plan.bounds else None
    return Answer("Time", f"about {roughly(ms.typical)} ms", joined(opening, calls, padded, limits))


def _size(size_bytes: int | None, plan: Plan) -> Answer | None:
    if size_bytes is None:
        return None
    counts = {"variant": len(variants.rows(plan)), "chip": len(plan.target.socs)}
    several = [plural(count, noun) for noun, count in counts.items() if count > 1]
    serving = f", for {' and '.join(several)}" if several else ""
    return Answer("Size", size(size_bytes), f" in all its files{serving}.")


def _placement(plan: Plan) -> Answer | None:
    if not plan.npu_partitions:
        return None
    partitions = plural(len(plan.npu_partitions), "partition")
    detail = f" of the compute, in {partitions}. {placement.division(plan)}"
    return Answer("On the NPU", placement.npu_share(plan), detail)


def _precision(plan: Plan) -> Answer | None:
    if plan.precision is None:
        return None
    return Answer("Precision", plan.precision.chosen, f". {precisions.choice(plan)}")
