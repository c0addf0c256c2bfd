"""What the samples show of each input."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from onnx_inlay.compiler.analysis.intervals import Interval
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.quantize.spreads import EMPTY
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.storage.stamps import digest

_FEEDS_AT_ONCE = 64
"""For each child's call, so that the time limit holds."""


class Sampled(NamedTuple):
    ends: Interval = EMPTY
    """Infinities count."""
    contents: frozenset[str] = frozenset()
    """A digest of each different array."""


def sampled_inputs(samples: Sequence[Callable[[], Feed]], cpu: Cpu) -> dict[str, Sampled]:
    """Read every sample, in a child, and sum up each input of numbers."""
    found: dict[str, Sampled] = {}
    for start in range(0, len(samples), _FEEDS_AT_ONCE):
        found = cpu.call(_with_samples, found, samples[start : start + _FEEDS_AT_ONCE])
    return found


def unvarying(sampled: dict[str, Sampled]) -> dict[str, str]:
    """Give the inputs that show no range, each with what it holds instead.

    Where all the samples are one feed, an array of different numbers is taken to show its range.
    """
    has_several = any(len(each.contents) > 1 for each in sampled.values())
    found = {}
    for name, (ends, contents) in sampled.items():
        if ends.is_empty:
            found[name] = "empty"
        elif ends.low == ends.high:
            found[name] = f"{ends.low:g} throughout"
        elif has_several and len(contents) == 1:
            found[name] = "the same"
    return found


def _with_samples(
    found: dict[str, Sampled], samples: Iterable[Callable[[], Feed]]
) -> dict[str, Sampled]:
    for read in samples:
        for name, value in read().items():
            if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
                ends, contents = found.get(name, Sampled())
                if (numbers := np.asarray(value)[~np.isnan(value)]).size:
                    ends = ends.hull(Interval(float(numbers.min()), float(numbers.max())))
                found[name] = Sampled(ends, contents | {digest(value.tobytes())})
    return found
