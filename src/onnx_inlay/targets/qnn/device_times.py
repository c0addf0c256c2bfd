"""From Qualcomm's estimate for its reference chip to milliseconds on another.

`benchmarks/device_times.py` fits this table to the latencies that Qualcomm has published in
qualcomm/ai-hub-models (BSD-3-Clause).
"""

from typing import NamedTuple

from onnx_inlay.targets.abilities import DeviceTime, Workload


class Fit(NamedTuple):
    microseconds: tuple[float | None, float, float, float]
    """For each unit of a `Workload`'s fields. None where no float model has been published."""
    low: float
    high: float
    """The ends of the range, over the typical time."""

    def time_for(self, work: Workload) -> DeviceTime | None:
        if work.float_us and self.microseconds[0] is None:
            return None
        terms = zip(self.microseconds, work, strict=True)
        typical = sum((factor or 0) * amount for factor, amount in terms) / 1000
        return DeviceTime(typical * self.low, typical, typical * self.high)


FITS = {
    "QCM6490": Fit((None, 3.42, 0.0, 686.0), 0.61, 1.8),
    "QCS8275": Fit((3.12, 1.72, 126.0, 618.0), 0.48, 1.41),
    "SM8450": Fit((1.36, 0.914, 73.5, 435.0), 0.57, 1.69),
    "QCS8550": Fit((0.651, 0.776, 51.3, 338.0), 0.58, 1.71),
    "QCS9075": Fit((0.962, 0.762, 51.0, 398.0), 0.6, 1.78),
    "SA8775": Fit((0.977, 0.719, 79.3, 456.0), 0.56, 1.64),
    "SM7750": Fit((None, 1.56, 0.0, 171.0), 0.55, 1.62),
    "SM8650": Fit((0.472, 0.61, 32.5, 207.0), 0.59, 1.73),
    "SM8750": Fit((0.379, 0.542, 17.5, 160.0), 0.59, 1.75),
    "SM8850": Fit((0.307, 0.466, 12.2, 149.0), 0.56, 1.66),
    "SC8380XP": Fit((0.652, 0.722, 62.4, 352.0), 0.65, 1.92),
    "SC8480XP": Fit((0.308, 0.357, 23.6, 159.0), 0.64, 1.88),
}


CHAT_FACTORS = {
    "SA8775": (1.08, 1.35),
    "SM8750": (0.63, 0.91),
    "SM8850": (0.54, 0.73),
    "SC8380XP": (1.62, 1.43),
    "SC8480XP": (0.42, 0.98),
}
"""Microseconds for each estimated one, in a language model's step and in a chunk of its prompt.

Memory binds those far more than it does a classifier. `benchmarks/chat.py` fits them.
"""
_CHAT_SPREAD = 1.4
"""The ends of the range are this factor above and below. Only two models have published rates."""


def chat_times(soc: str, step: Workload, chunk: Workload) -> tuple[DeviceTime, DeviceTime] | None:
    def time(work: Workload, factor: float) -> DeviceTime:
        calls = FITS[soc].microseconds[-1] * work.calls
        typical = (factor * (work.float_us + work.quantised_us) + calls) / 1000
        return DeviceTime(typical / _CHAT_SPREAD, typical, typical * _CHAT_SPREAD)

    if soc not in CHAT_FACTORS:
        return None
    return time(step, CHAT_FACTORS[soc][0]), time(chunk, CHAT_FACTORS[soc][1])
