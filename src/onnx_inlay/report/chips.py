"""Phrases for an artifact that serves several chips, and for the times that a device measured."""

from onnx_inlay.artifact.plan import Plan, Verification
from onnx_inlay.artifact.tradeoffs import Measured
from onnx_inlay.report.phrases import estimate, milliseconds


def rows(plan: Plan) -> list[tuple[str, str]]:
    """Give each chip with its result and its time, if there are several."""
    if len(plan.target.socs) < 2:
        return []
    facts: dict[str, list[str]] = {soc: [] for soc in plan.target.socs}
    for check in plan.verification.chips if plan.verification else ():
        score = "" if check.snr_db is None else f" at {check.snr_db:.1f} dB"
        facts[check.soc].append(f"{check.status}{score}")
    for time in plan.speed.chips if plan.speed else ():
        unknown = "no published latencies to estimate from"
        facts[time.soc].append(
            f"estimated at {estimate(time.device_ms)}" if time.device_ms else unknown
        )
    return [(soc, "; ".join(known)) for soc, known in facts.items()]


def measured(found: Verification | None) -> list[str]:
    times = found.measured if found else []
    return [(f"{each.file}: " if len(times) > 1 else "") + _beside(each) for each in times]


def _beside(time: Measured) -> str:
    where = time.chip or "the device"
    said = f"Measured {milliseconds(time.milliseconds)} on {where}, copies and CPU nodes included."
    if time.host == "emulator":
        said = (
            f"Measured {milliseconds(time.milliseconds)} on the emulator, whose times mean nothing."
        )
    if time.device_ms:
        return f"{said} The NPU's part was estimated at {estimate(time.device_ms)}."
    if time.estimate_us is None:
        return f"{said} It was compiled with no estimate."
    return f"{said} The NPU's part was estimated at {time.estimate_us:,} us on the reference chip."
