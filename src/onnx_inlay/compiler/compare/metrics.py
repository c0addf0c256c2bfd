"""How close one array is to another. Nothing here knows about graphs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

EXACT = 200.0
"""Decibels that stand for no error at all. JSON has no infinity."""
BROKEN = -EXACT
"""NaN or infinity where the CPU has a number or the reverse, or another shape."""
_SMALLEST_SLICE = 8
"""Elements. Fewer may all be small by chance."""
_GAP_OCTAVES = 4
"""Data with one bell-shaped spread leave no such stretch of magnitudes empty."""
SAME_ROW_DB = 30.0
"""Boxes that agree to 3% of their size overlap by 0.9, and count as one."""
_MOST_ROWS = 512
"""Matching is quadratic, so more are sampled."""

Metric = Literal["snr", "labels", "rows"]


@dataclass(frozen=True, slots=True)
class Score:
    """Three ratios of signal to noise in decibels for numbers, or a share for anything else."""

    metric: Metric = "snr"
    overall: float = EXACT
    slice: float = EXACT
    """Of the worst row, column or channel, with each error set against the values around it."""
    element: float = EXACT
    """Of the worst element, against the values around it."""
    agreement: float = 1.0
    """The share of labels that are right, or of rows that both sides have."""

    @property
    def decibels(self) -> tuple[float, float, float]:
        return self.overall, self.slice, self.element

    @property
    def snr_db(self) -> float:
        """One figure to rank by. Labels that are wrong 3 times in 100 count as 30 dB."""
        of_labels = -20 * math.log10(1 - self.agreement) if self.agreement < 1 else EXACT
        return min(self.overall, of_labels)

    def __str__(self) -> str:
        if self.overall == BROKEN:
            return "NaN, a wrong infinity or a wrong shape"
        if self.metric != "snr":
            return f"{math.floor(1000 * self.agreement) / 10:g}% of the {self.metric} right"
        part = min(self.slice, self.element + 10)
        if self.overall >= 20 and part < min(self.overall - 15, 25):
            return f"{self.overall:.1f} dB, but {min(self.decibels):.1f} dB on part of the values"
        return f"{self.overall:.1f} dB"


class Scale(NamedTuple):
    """What the errors of a value are set against where it is nearly silent."""

    least: float = 0
    """Its root mean square counts as no smaller."""
    threshold: float = 0
    """The smallest value that means anything, against which the largest error may be set."""


MISMATCH = Score("snr", BROKEN, BROKEN, BROKEN, 0.0)
NO_SCALE = Scale()


def worst(scores: Iterable[Score]) -> Score:
    """Each figure at its lowest."""
    scores = [*scores] or [Score()]
    overall, slices, elements = zip(*(score.decibels for score in scores), strict=True)
    least = min(scores, key=lambda score: (score.agreement, score.metric == "snr"))
    return Score(least.metric, min(overall), min(slices), min(elements), least.agreement)


def numbers(
    expected: Any, actual: Any, floor: float, saturation: float, scale: Scale = NO_SCALE
) -> Score:
    """No element counts as smaller than `floor`. From `saturation` on, one stands for infinity."""
    infinite = np.isinf(expected)
    if not (actual[infinite] * np.sign(expected[infinite]) >= saturation).all():
        return MISMATCH
    known = np.isfinite(expected)  # where the CPU gives NaN, anything goes
    if not np.isfinite(actual[known]).all():
        return MISMATCH
    signal = np.where(known, expected, 0).astype(np.float64)
    error = np.where(known, actual, 0) - signal
    found = errors(signal, error, floor, scale.least)
    if not (scale.threshold and error.any()):
        return found
    against_threshold = _decibels(float(abs(error).max() / scale.threshold) ** 2)
    return Score("snr", *(max(each, against_threshold) for each in found.decibels))


def overall(expected: Any, actual: Any, scale: Scale) -> float:
    """Give only the first figure of `numbers`, by the elements that are expected to be finite."""
    if expected.shape != actual.shape:
        return BROKEN
    known = np.isfinite(expected)
    expected, actual = expected[known], actual[known]
    if not np.isfinite(actual).all():
        return BROKEN
    error = actual.astype(np.float64) - expected
    size = max(float(rms(expected)), scale.least) or 1.0
    share = float(rms(error)) / size
    if scale.threshold:
        share = min(share, float(abs(error).max(initial=0)) / scale.threshold)
    return _decibels(share * share)


def errors(signal: Any, error: Any, floor: float, least: float = 0) -> Score:
    if not error.any():
        return Score()
    power = max(float(np.square(signal).mean()), least**2) or 1.0  # zeros: on a scale of one
    overall = _decibels(float(np.square(error).mean()) / power)
    relative = np.square(error / _local_scale(abs(signal), floor))
    slices = [relative.mean(axis=others).max() for others in _slicings(signal.shape)]
    worst_slice = max(slices, default=relative.mean())
    return Score("snr", overall, _decibels(worst_slice), _decibels(relative.max()))


def labels(right: Any) -> Score:
    """`right` says of each label whether it is acceptable."""
    return Score("labels", agreement=float(np.mean(right)) if np.size(right) else 1.0)


def rows(expected: Any, actual: Any, axis: int) -> Score:
    """Compare the items along an axis as sets. Rounding may reorder them, and add or drop a few.

    The decibels are those of the items that both sides have.
    """
    if expected.ndim != actual.ndim or expected.shape[axis + 1 :] != actual.shape[axis + 1 :]:
        return MISMATCH
    if not (expected.size and actual.size):
        return Score("rows", agreement=float(expected.size == actual.size))
    width = math.prod(expected.shape[axis + 1 :])
    ours, theirs = (array.reshape(-1, width).astype(np.float64) for array in (expected, actual))
    tolerance = 10 ** (-SAME_ROW_DB / 20) * rms(ours, axis=0) if expected.dtype.kind == "f" else 0
    kept, misses = _matches(ours, theirs, tolerance)
    wanted, _ = _matches(theirs, ours, tolerance)
    counts = sorted((len(ours), len(theirs)))
    overall = _decibels(float(rms(misses) / (rms(ours) or 1)) ** 2)
    return Score("rows", overall, agreement=min(kept, wanted, counts[0] / counts[1]))


def rms(array: Any, axis: int | None = None) -> Any:
    finite = np.where(np.isfinite(array), array, 0).astype(np.float64)
    return np.sqrt(np.square(finite).mean(axis)) if finite.size else 0.0


def spread(array: Any) -> float:
    """Give the median deviation of the finite elements, or their size if most are equal."""
    finite = array[np.isfinite(array)].astype(np.float64)
    deviation = float(np.median(abs(finite - np.median(finite)))) if finite.size > 1 else 0.0
    return deviation or float(rms(finite))


def _matches(wanted: Any, among: Any, tolerance: Any) -> tuple[float, Any]:
    """The share of the wanted rows that have a match, and how far off each one's nearest is."""
    sample, misses = wanted[:: 1 + len(wanted) // _MOST_ROWS], []
    for row in sample:
        distances = abs(among - row)
        near = distances[(distances <= tolerance).all(axis=1)]
        if len(near):
            misses.append(near[near.sum(axis=1).argmin()])
    return len(misses) / len(sample), np.array(misses)


def _local_scale(size: Any, floor: float) -> Any:
    """What each error is set against: its own value, or the smallest slice that it is in.

    Values far above the rest, such as a mask's, do not count towards a slice's size.
    """
    ordinary = size < _gap(size, floor)
    power = np.where(ordinary, np.square(size), 0)
    typical = power.sum() / ordinary.sum()
    for others in _slicings(size.shape):
        count = ordinary.sum(axis=others, keepdims=True)
        mean = power.sum(axis=others, keepdims=True) / np.maximum(count, 1)
        typical = np.minimum(typical, np.where(count >= _SMALLEST_SLICE, mean, np.inf))
    return np.maximum(np.maximum(size, np.sqrt(typical)), floor)


def _gap(size: Any, floor: float) -> float:
    """The lowest wide stretch of magnitudes that no value has, with a fair share below it."""
    octaves = np.log2(np.maximum(size, floor) / floor).astype(np.int64)
    counts = np.bincount(octaves.ravel())
    used = np.flatnonzero(counts)
    below = np.cumsum(counts[used])[:-1]
    gaps = used[:-1][(np.diff(used) > _GAP_OCTAVES) & (below >= size.size / 50)]
    return floor * 2.0 ** int(gaps[0] + 1) if gaps.size else math.inf


def _slicings(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """For each axis worth slicing along, the other axes."""
    axes = range(len(shape))
    worthwhile = [a for a in axes if 1 < shape[a] <= math.prod(shape) / _SMALLEST_SLICE]
    return [tuple(other for other in axes if other != axis) for axis in worthwhile]


def _decibels(noise_over_signal: float) -> float:
    if not math.isfinite(noise_over_signal):
        return BROKEN
    return max(min(-10 * math.log10(noise_over_signal or 1e-300), EXACT), BROKEN + 1)
