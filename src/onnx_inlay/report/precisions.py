"""The trade that `--quantize` made: in sentences, as a table, and as the points of a plot."""

from typing import NamedTuple

from onnx_inlay.artifact.plan import Plan
from onnx_inlay.artifact.tradeoffs import KeptWide, Precision, PrecisionTrial
from onnx_inlay.report.phrases import plural, size

_FEW_FEEDS = 16
_HIGHEST_PLOTTED = 80.0
"""Decibels. An exact match would squeeze the other points together."""


class Point(NamedTuple):
    """Its place is in shares of the plot's width and height, from the origin."""

    trial: PrecisionTrial
    x: float
    y: float


def sentences(plan: Plan) -> list[str]:
    if (found := plan.precision) is None or plan.chat:
        return []
    said = [_choice(found)]
    said += (
        f"{each.name} passed in simulation, but not once it was built."
        for each in found.trials
        if each.missed_when_built
    )
    plain, chosen = found.trials[0], next(t for t in found.trials if t.name == found.chosen)
    if plain.device_ms and chosen.device_ms and plain.device_ms < chosen.device_ms:
        said.append(
            f"On {plan.target.soc} itself {plain.name} may be as fast, at about "
            f"{plain.device_ms:.2g} ms, so time both on a device."
        )
    if found.asked == "auto" and not found.meets_demand:
        said.append("Judge it by its task, with --metric FILE.py:FUNCTION and --min-metric.")
    if found.calibration_feeds < _FEW_FEEDS:
        said.append(
            f"Warning: {plural(found.calibration_feeds, 'feed')} to calibrate on may miss the "
            "range of later ones. Give --inputs several dozen."
        )
    return said


def row(trial: PrecisionTrial) -> str:
    metric = "" if trial.metric is None else f", metric {trial.metric:.6g}"
    time = "no estimate" if trial.estimate_us is None else f"{trial.estimate_us:,} us"
    pieces = f" in {trial.npu_partitions} partitions" * (trial.npu_partitions != 1)
    scores = f"{trial.snr_db:.1f} dB ({trial.worst_slice_db:.1f} in the worst slice){metric}"
    return f"{scores}, {time}{pieces}, {size(trial.weight_bytes)}"


def kept_wide(wide: KeptWide) -> str:
    return f"in {wide.precision}, as {wide.why}"


def points(found: Precision) -> list[Point]:
    timed = [(trial, trial.estimate_us) for trial in found.trials if trial.estimate_us]
    scores = [min(max(trial.snr_db, 0), _HIGHEST_PLOTTED) for trial, _ in timed]
    slowest, best = max((time for _, time in timed), default=1), max(scores, default=0) or 1
    return [
        Point(trial, time / slowest, score / best)
        for (trial, time), score in zip(timed, scores, strict=True)
    ]


def _choice(found: Precision) -> str:
    calibrated = f"calibrated on {plural(found.calibration_feeds, 'feed')}"
    if found.asked != "auto":
        return f"Quantised to {found.chosen}, {calibrated}."
    if found.chosen == found.trials[0].name:
        is_slower = any(trial.meets_demand for trial in found.trials[1:])
        why = (
            "would be no faster by the estimate" if is_slower else f"would not meet {found.demand}"
        )
        return f"Kept in {found.chosen}, as quantising {why}."
    if found.meets_demand:
        return f"Quantised to {found.chosen}, {calibrated}: the fastest that meets {found.demand}."
    return f"Quantised to {found.chosen}, {calibrated}: the most accurate, short of {found.demand}."
