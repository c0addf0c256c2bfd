"""Round a weight so that its product changes least, which is not to the nearest step."""

from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.quantize.moments import Moments

_SHARES = np.linspace(1, 0.5, 11, dtype=np.float32)
"""Of a channel's largest weight, at which four bits may cut it."""
_DAMPING = 0.01
"""Of the inputs' mean power. It keeps their matrix invertible."""


class Rounded(NamedTuple):
    steps: Any
    scales: Any
    shift: Any
    """The mean error of each output channel, which its bias can take out."""


def rounded(
    weight: Any, bits: int, least_scales: Any, moments: Moments | None, *, by_channel: bool
) -> Rounded:
    """`weight` is [groups, terms, channels], and the result is symmetric."""
    largest = 2 ** (bits - 1) - 1
    scales = np.maximum(_scales(weight, largest), least_scales).astype(np.float32)
    if not by_channel:
        scales[:] = scales.max()
    exact = weight / scales
    if moments is None or not moments.rows:
        return Rounded(np.rint(exact).clip(-largest, largest), scales.ravel(), np.float32(0))
    blocks = exact.reshape(*moments.first.shape, -1)
    steps = _passing_errors_on(blocks, moments, largest).reshape(weight.shape)
    means = moments.first.reshape(len(weight), 1, -1) / moments.rows
    return Rounded(steps, scales.ravel(), (means @ (steps - exact) * scales).ravel())


def _scales(weight: Any, largest: int) -> Any:
    peaks = abs(weight).max(axis=1, keepdims=True)
    full = np.maximum(peaks, peaks.max() * 2**-16 or 1) / largest  # a dead channel needs one too
    if largest > 7:
        return full

    def error(scales: Any) -> Any:
        nearest = np.rint(weight / scales).clip(-largest, largest) * scales
        return np.square(nearest - weight).sum(axis=1, keepdims=True)

    return full * _SHARES[np.argmin([error(full * share) for share in _SHARES], axis=0)]


def _passing_errors_on(exact: Any, moments: Moments, largest: int) -> Any:
    """Each term's error is made up for by the terms after it, as in GPTQ (Frantar et al., 2022)."""
    width = exact.shape[1]
    second = moments.second.astype(np.float64)
    powers = np.einsum("bii->bi", second)  # a view
    # With few rows, the inputs only seem to vary together.
    powers *= 1 + width / moments.rows / 4
    powers += _DAMPING * np.median(powers, axis=1, keepdims=True) + 1e-6 * (powers.max() or 1)
    factor = np.linalg.cholesky(np.linalg.inv(second))
    factor = (factor / np.einsum("bii->bi", factor)[:, None, :]).astype(np.float32)
    steps, errors = np.empty_like(exact), np.empty_like(exact)
    for term in range(width):
        wanted = exact[:, term] - (factor[:, term, None, :term] @ errors[:, :term])[:, 0]
        steps[:, term] = np.rint(wanted).clip(-largest, largest)
        errors[:, term] = wanted - steps[:, term]
    return steps
