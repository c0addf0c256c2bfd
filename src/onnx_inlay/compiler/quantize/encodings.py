"""Choose the scale and the zero point with which integers stand for a value."""

import math
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.analysis.intervals import Interval
from onnx_inlay.compiler.quantize.spreads import SHARES, Spread

_HEADROOM = 2
"""For feeds that pass the samples' range. It costs one bit, which 16 can spare."""
_NARROWEST = 1e-6
"""Targets multiply scales in fixed point, which fails for a range of next to nothing."""


class Encoding(NamedTuple):
    """With one scale for the whole value."""

    bits: int
    scale: float
    zero_point: int
    is_signed: bool = False

    @property
    def dtype(self) -> str:
        return f"{'int' if self.is_signed else 'uint'}{self.bits}"

    @property
    def signed(self) -> "Encoding":
        """One that covers as much, and is symmetric."""
        steps = max(self.zero_point, 2**self.bits - 1 - self.zero_point)
        scale = float(np.float32(self.scale * steps / (2 ** (self.bits - 1) - 1)))
        return self if self.is_signed else Encoding(self.bits, scale, 0, True)

    def quantised(self, array: Any) -> Any:
        with np.errstate(over="ignore", invalid="ignore"):
            steps = np.rint(np.nan_to_num(array) / np.float32(self.scale)) + self.zero_point
        limits = np.iinfo(self.dtype)
        return steps.clip(limits.min, limits.max).astype(self.dtype)


PIXELS = Encoding(8, float(np.float32(1 / 255)), 0)
"""Of a picture's bytes."""


def covering(interval: Interval, bits: int) -> Encoding:
    """Zero is always one of its values."""
    low, high = min(interval.low, 0), max(interval.high, 0)
    scale = float(np.float32(max(high / 2 - low / 2, _NARROWEST) / (2**bits - 1) * 2))
    return Encoding(bits, scale, round(-low / scale))


def for_constant(array: Any, needed: Interval, bits: int) -> Encoding:
    finite = np.isfinite(array)
    low, high = (float(end(array, where=finite, initial=0)) for end in (np.min, np.max))
    if math.isfinite(needed.low) and np.isneginf(array).any():
        low = needed.low
    if math.isfinite(needed.high) and np.isposinf(array).any():
        high = needed.high
    ends = Interval(*np.clip([low, high], *needed))
    is_small_whole = array.size == 1 and float(array.flat[0]).is_integer()
    return (is_small_whole and _for_integers(*ends, bits)) or covering(ends, bits)


def for_activation(
    spread: Spread, needed: Interval, possible: Interval, bits: int, *, may_cut: bool
) -> Encoding:
    """Eight bits cut off the tails where that lessens the error. Sixteen leave room beyond them."""
    if spread.low > spread.high:
        return covering(Interval(-1, 1), bits)
    low, high = np.clip([spread.low, spread.high], *needed)
    if spread.with_fills.low < needed.low:
        low = needed.low
    if spread.with_fills.high > needed.high:
        high = needed.high
    is_masked = low < 0 and low == needed.low and math.isinf(needed.high)
    room = Interval(min(low, 0) * _HEADROOM, max(high, 0) * _HEADROOM)
    room = room.within(needed).within(possible)
    if spread.is_whole and not is_masked and (exact := _for_integers(*room, bits)):
        return exact
    if bits > 8:
        return covering(room, bits)
    if not may_cut:
        return covering(Interval(low, high), bits)
    values, counts = spread.histogram
    lows = np.array([low]) if is_masked else min(low, 0) * SHARES
    best = _least_error(values.clip(low, high), counts, lows, high * SHARES, bits)
    return covering(best.hull(spread.uncut.within((low, high))), bits)


def _for_integers(low: float, high: float, bits: int) -> Encoding | None:
    """One that holds each whole number exactly, if they fit."""
    lowest, highest = math.floor(min(low, 0)), math.ceil(max(high, 0))
    steps = (2**bits - 1) // max(highest - lowest, 1)
    per_unit = 1 << steps.bit_length() >> 1
    return Encoding(bits, 1 / per_unit, -lowest * per_unit) if steps else None


def _least_error(values: Any, counts: Any, lows: Any, highs: Any, bits: int) -> Interval:
    highs = np.maximum(highs, 0)
    below = np.square(np.minimum(values - lows[:, None], 0)) @ counts
    above = np.square(np.maximum(values - highs[:, None], 0)) @ counts
    steps = (highs - lows[:, None]) / (2**bits - 1)
    # A value smaller than a step's error loses only itself.
    rounding = np.minimum(np.square(steps)[..., None] / 12, np.square(values)) @ counts
    errors = below[:, None] + above + rounding
    row, column = np.unravel_index(errors.argmin(), errors.shape)
    return Interval(float(lows[row]), float(highs[column]))
