"""What calibration keeps of one value."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis.intervals import Interval

SHARES = np.geomspace(1, 1 / 32, 61)
"""Of an end of the range, at which it may be cut."""
EMPTY = Interval(math.inf, -math.inf)
_AS_INFINITY = np.finfo(np.float32).max
"""It is what a maximum of nothing but minus infinity gives, and a common fill."""
_DROPPED_BITS = 19
"""Of a float32, to give its bin. Sixteen bins to the octave are left."""
_BINS = 1 << 32 - _DROPPED_BITS
_FAR_BELOW = 1000
"""A row of scores whose best is this far below the usual best is masked throughout."""
_STEPS_TO_AN_END = 2**7
"""From zero, at the 8 bits where a range is cut."""


@dataclass(slots=True)
class Spread:
    """Of one value's finite elements outside the padding, over samples and corners."""

    counts: Any = field(default_factory=lambda: np.zeros(_BINS, np.float32))
    """Of the samples alone, as only they say how common each size is."""
    low: float = math.inf
    high: float = -math.inf
    is_whole: bool = True
    with_fills: Interval = EMPTY
    """The ends when infinities and masked positions count too."""
    uncut: Interval = EMPTY
    """What the range must keep for the corners."""
    lowest_peak: float = math.inf
    """Of the rows that a Softmax takes."""
    peaks: Interval = EMPTY
    """The least and the most that its peak is, other than zero, as the length changes."""

    @property
    def peak(self) -> float:
        return max(self.high, -self.low)

    @property
    def swing(self) -> float:
        return 1 if self.peaks.is_empty else self.peaks.high / self.peaks.low

    @property
    def histogram(self) -> tuple[Any, Any]:
        """The middle of each bin that has elements, and their number."""
        return _histogram(self.counts, self.low, self.high)

    @property
    def size(self) -> float:
        """The samples' root mean square, or the corners' peak if the samples are all zero."""
        values, counts = self.histogram
        return math.sqrt(np.average(values**2, weights=counts)) if values.any() else self.peak

    def add_sample(self, elements: Any) -> None:
        if (finite := self._extend(elements)).size:
            self.counts += _counted(finite)

    def add_corner(self, elements: Any, *, is_of_a_length: bool) -> None:
        """However rare such a feed is, cutting must cost it no more than rounding does."""
        if not (finite := self._extend(elements)).size:
            return
        ends = Interval(float(finite.min()), float(finite.max()))
        if is_of_a_length and ends.peak:
            self.peaks = self.peaks.hull(Interval(ends.peak, ends.peak))
        if not self.uncut.holds(ends):
            values, counts = _histogram(_counted(finite), *ends)
            low, high = -_cut(-values, counts, -ends.low), _cut(values, counts, ends.high)
            self.uncut = self.uncut.hull(Interval(low, high))

    def add_fills(self, elements: Any) -> None:
        if elements.size:
            low, high = float(np.fmin.reduce(elements)), float(np.fmax.reduce(elements))
            self.with_fills = self.with_fills.hull(Interval(low, high))

    def add_rows(self, scores: Any, axis: int) -> None:
        peaks = np.ravel(scores.max(axis))
        if (peaks := peaks[np.isfinite(peaks)]).size:
            # The samples come first, so a corner that masks every row is measured against them.
            usual = max(peaks.max(), self.lowest_peak if self.lowest_peak < math.inf else -math.inf)
            unmasked = peaks[peaks >= usual - _FAR_BELOW]
            self.lowest_peak = min(self.lowest_peak, float(unmasked.min(initial=np.inf)))

    def _extend(self, elements: Any) -> Any:
        """Widen the ends, and give the finite elements."""
        if (finite := elements[abs(elements) < _AS_INFINITY]).size:
            self.low = min(self.low, float(finite.min()))
            self.high = max(self.high, float(finite.max()))
            self.is_whole = self.is_whole and bool((finite == finite.round()).all())
        return finite


def _counted(finite: Any) -> Any:
    return np.bincount(finite.view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)


def _histogram(counts: Any, low: float, high: float) -> tuple[Any, Any]:
    bins = np.flatnonzero(counts)
    bits = (bins << _DROPPED_BITS | 1 << _DROPPED_BITS - 1).astype(np.uint32)
    middles = np.where(bins % (_BINS // 2), bits.view(np.float32), 0).astype(np.float64)
    return middles.clip(low, high), counts[bins].astype(np.float64)


def _cut(values: Any, counts: Any, highest: float) -> float:
    """Give the lowest upper end at which cutting adds no more error than rounding."""
    ends = max(highest, 0) * SHARES
    cutting = np.square(np.maximum(values - ends[:, None], 0)) @ counts
    rounding = np.square(ends / _STEPS_TO_AN_END) / 12 * counts.sum()
    return float(ends[cutting <= rounding].min())
