"""The trade that `--quantize` made: in sentences, and as a table."""

from typing import NamedTuple

from onnx_inlay.artifact.plan import Plan
from onnx_inlay.artifact.tradeoffs import KeptWide, Precision, PrecisionTrial
from onnx_inlay.report.phrases import joined, plural, roughly, size

_FLOAT = "fp16"
_FEW_FEEDS = 16


class Row(NamedTuple):
    name: str
    accuracy: str
    time: str
    weights: str
    outcome: str


def is_quantised(plan: Plan) -> bool:
    return plan.precision is not None and plan.precision.chosen != _FLOAT


def choice(plan: Plan) -> str:
    """Say why this precision was taken, what it gains, and which flag would change it."""
    found = plan.precision
    assert found is not None
    flag = "--min-snr or --min-metric sets that demand." if found.asked == "auto" else None
    return joined(_reason(found), _gain(plan, found), flag)


def few_feeds(plan: Plan) -> str | None:
    found = plan.precision
    if plan.chat or not (found and is_quantised(plan)) or found.calibration_feeds >= _FEW_FEEDS:
        return None
    feeds = plural(found.calibration_feeds, "feed")
    return f"{feeds} to calibrate on may miss the range of later ones. Give --inputs several dozen."


def is_timed_on_the_chip(plan: Plan) -> bool:
    """Say whether the trials' times are for the user's chip, and not for the reference chip."""
    trials = plan.precision.trials if plan.precision else []
    return len(plan.target.socs) == 1 and any(each.device_ms for each in trials)


def time(trial: PrecisionTrial, plan: Plan) -> float | None:
    """Give milliseconds on the user's chip, or else microseconds on the reference chip."""
    if not is_timed_on_the_chip(plan):
        return trial.estimate_us
    is_chosen = plan.precision and trial.name == plan.precision.chosen
    if is_chosen and plan.speed and plan.speed.device_ms:
        return plan.speed.device_ms.typical
    return trial.device_ms


def time_axis(plan: Plan) -> str:
    if is_timed_on_the_chip(plan):
        return f"estimated ms on {plan.target.soc}"
    return "estimated us on the reference chip"


def rows(plan: Plan) -> list[Row]:
    found = plan.precision
    if found is None or len(found.trials) < 2:
        return []
    return [_row(trial, found, plan) for trial in found.trials]


def kept_wide(wide: KeptWide) -> str:
    return f"in {wide.precision}, as {wide.why}"


def _row(trial: PrecisionTrial, found: Precision, plan: Plan) -> Row:
    scores = f"{trial.snr_db:.1f} dB ({trial.worst_slice_db:.1f} in the worst slice)"
    if trial.kl is not None:
        scores = f"KL {trial.kl:.2g}"
    if trial.metric is not None:
        scores += f", metric {trial.metric:.6g}"
    taken = "no estimate"
    if amount := time(trial, plan):
        taken = f"{roughly(amount)} ms" if is_timed_on_the_chip(plan) else f"{amount:,} us"
    return Row(trial.name, scores, taken, size(trial.weight_bytes), _outcome(trial, found))


def _outcome(trial: PrecisionTrial, found: Precision) -> str:
    if trial.name == found.chosen:
        return "chosen"
    if trial.missed_when_built:
        return "fell short once built"
    return "" if trial.meets_demand else "falls short"


def _reason(found: Precision) -> str:
    if found.asked != "auto":
        return "As you asked."
    if found.chosen != _FLOAT:
        how = "fastest that meets" if found.meets_demand else "most accurate, but short of"
        return f"The {how} {found.demand}."
    if any(each.meets_demand and not each.missed_when_built for each in _quantised(found)):
        return f"Quantising would meet {found.demand}, but be no faster by the estimate."
    return f"Quantising would not meet {found.demand}."


def _quantised(found: Precision) -> list[PrecisionTrial]:
    return [trial for trial in found.trials if trial.name != _FLOAT]


def _gain(plan: Plan, found: Precision) -> str | None:
    trials = {trial.name: trial for trial in found.trials}
    plain, chosen = trials.get(_FLOAT), trials.get(found.chosen)
    if not (plain and chosen) or plain is chosen:
        return None
    smaller = f"{chosen.weight_bytes / (plain.weight_bytes or 1):.0%} of its weights' bytes"
    before, after = time(plain, plan), time(chosen, plan)
    if not (before and after):
        return f"Against {_FLOAT}, it has {smaller}."
    ratio = roughly(before / after)
    faster = "about the same speed" if ratio == "1" else f"an estimated {ratio} times the speed"
    return f"Against {_FLOAT}, it runs at {faster}, with {smaller}."
