"""`--range`: the values that the caller says an input really takes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_inlay.errors import InputError
from onnx_inlay.feeds.interface import Input
from onnx_inlay.formats.elements import ELEMENTS
from onnx_inlay.ort.sessions import Feed

Ranges = Mapping[str, tuple[float, float]]
"""The least and the most, by input."""


def read_ranges(given: Mapping[str, Any], inputs: Sequence[Input]) -> Ranges:
    """Check each range against the model's inputs, and give it as two floats."""
    dtypes = {each.name: ELEMENTS[each.element].numpy for each in inputs if each.element}
    numeric = [name for name, dtype in dtypes.items() if np.dtype(dtype or "O").kind in "fiu"]
    found = {}
    for name, ends in given.items():
        if name not in numeric:
            raise InputError(
                f"--range names {name!r}, and the model has no such input of numbers. "
                f"It has {', '.join(map(repr, numeric)) or 'none'}."
            )
        try:
            low, high = (float(end) for end in ([] if isinstance(ends, str) else ends))
        except (TypeError, ValueError, OverflowError):
            low = high = math.nan
        if not -math.inf < low <= high < math.inf:
            raise InputError(
                f"--range gives {ends!r} for {name!r}. Give two finite numbers, the lower first."
            )
        found[name] = low, high
    return found


def check_within(ranges: Ranges, feed: Feed, label: str) -> None:
    """Refuse a feed that belies a range."""
    for name, (low, high) in ranges.items():
        if (outside := _outside(feed.get(name, ()), low, high)).size:
            raise InputError(
                f"{label} has {outside.flat[0]:.8g} in {name!r}, outside its --range of "
                f"{low:g}:{high:g}. Widen the range, or leave out that feed."
            )


def brought_within(ranges: Ranges, feed: Feed) -> Feed:
    """Spread each made-up input that passes its range over that range."""
    changed = {}
    for name, (low, high) in ranges.items():
        if _outside(array := feed.get(name, ()), low, high).size:
            shares = (array - array.min()) / float(np.ptp(array) or 1)
            spread = low + (high - low) * (shares if np.ptp(array) else shares + 0.5)
            changed[name] = clipped(spread, array.dtype, low, high)
    return feed | changed


def clipped(array: Any, dtype: Any, low: float, high: float) -> Any:
    """Give the values of this type that are nearest, within the range."""
    if np.dtype(dtype).kind != "f":
        array, low, high = np.rint(array), math.ceil(low), math.floor(high)
    return np.asarray(np.clip(array, low, high)).astype(dtype)


def _outside(values: Any, low: float, high: float) -> Any:
    array = np.asarray(values)
    if array.dtype.kind == "f":  # as in float32, whose 0.1 is above the 0.1 that was typed
        with np.errstate(over="ignore"):
            low, high = array.dtype.type(low), array.dtype.type(high)
    return array[np.isfinite(array) & ((array < low) | (array > high))]
