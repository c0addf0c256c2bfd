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


FITS: dict[str, Fit] = {}
