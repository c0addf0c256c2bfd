"""Round a decoder's matrices: to 8 bits by channel, or to 4 bits in blocks.

The blocks are LPBQ's: each one's scale is a whole number of sixteenths of its channel's largest.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

BLOCK = 32
_LEVELS = 16
_LOWEST, _HIGHEST = -8, 7
_CLIPPED = 0.9
"""Of a channel's largest weight. Cutting that one pays for finer steps in all of its blocks."""
_SMALLER_SCALES = 4
"""How many are tried for each block, from the one that cuts nothing."""
_HUGE_ROW = 30
"""Medians. A text's first token must be heard, but would drown all the others."""
_DAMPING = 0.01
"""Of the inputs' median power. It keeps their matrix invertible."""
_AT_ONCE = 128
"""Terms whose errors are passed on in one product."""
_SLAB = 4096
"""Channels of a head that are rounded at a time, to spare memory."""


class Rounded(NamedTuple):
    steps: Any
    """int8 as [terms, channels], or packed as MatMulNBits takes them."""
    scales: Any
    """For each channel, or as [channels, blocks]."""


class Inputs:
    """How the terms that a matrix multiplies vary together."""

    def __init__(self, width: int) -> None:
        self._products, self._rows = np.zeros((width, width), np.float32), 0

    def add(self, values: Any) -> None:
        rows = values.reshape(-1, values.shape[-1])
        sizes = np.linalg.norm(rows, axis=1, keepdims=True)
        most = _HUGE_ROW * np.median(sizes) or 1
        rows = rows * (most / np.maximum(sizes, most))
        self._products += rows.T @ rows
        self._rows += len(rows)

    def feedback(self) -> "Feedback":
        powers = self._products.diagonal().copy()
        rising = np.argsort(powers, kind="stable")
        products = self._products[np.ix_(rising, rising)]
        diagonal = np.einsum("ii->i", products)  # a view
        # With few rows, the inputs only seem to vary together.
        diagonal *= 1 + len(powers) / self._rows / 4
        diagonal += _DAMPING * np.median(powers) + 1e-6 * (powers.max() or 1)
        factor = np.linalg.cholesky(products)
        factor /= factor.diagonal().copy()
        return Feedback(powers, rising[::-1], np.ascontiguousarray(factor[::-1, ::-1].T))


class Feedback(NamedTuple):
    powers: Any
    order: Any
    """The terms, the strongest first."""
    shares: Any
    """In that order: how much of each earlier term's error a term should make up for."""


def by_channel(matrix: Any) -> Rounded:
    steps, scales = np.empty(matrix.shape, np.int8), np.empty(matrix.shape[1], np.float32)
    for start in range(0, len(scales), _SLAB):
        some = slice(start, start + _SLAB)
        scales[some] = _nonzero(abs(matrix[:, some]).max(axis=0)) / 127
        steps[:, some] = np.rint(matrix[:, some] / scales[some])
    return Rounded(steps, scales)


def by_block(matrix: Any, feedback: Feedback) -> Rounded:
    """Each term's error is made up for by the terms after it, as in GPTQ (Frantar et al., 2022)."""
    terms, channels = matrix.shape
    scales = _block_scales(matrix.reshape(-1, BLOCK, channels), feedback.powers)
    steps, errors = np.empty((terms, channels), np.int8), np.empty_like(matrix)
    for start in range(0, terms, _AT_ONCE):
        shares, order = (
            each[start : start + _AT_ONCE] for each in (feedback.shares, feedback.order)
        )
        wanted = matrix[order] + shares[:, :start] @ errors[:start]
        for row, term in enumerate(order):
            place, scale = start + row, scales[term // BLOCK]
            exact = wanted[row] + shares[row, start:place] @ errors[start:place]
            steps[term] = np.rint(exact / scale).clip(_LOWEST, _HIGHEST)
            errors[place] = matrix[term] - steps[term] * scale
    nibbles = (steps.T - _LOWEST).astype(np.uint8).reshape(channels, -1, BLOCK)
    return Rounded(nibbles[..., ::2] | nibbles[..., 1::2] << 4, scales.T)


def save(rounded: Rounded, stem: Path) -> None:
    for part, array in rounded._asdict().items():
        np.save(stem.with_suffix(f".{part}.npy"), np.ascontiguousarray(array))


def load(stem: Path) -> Rounded:
    return Rounded(*(np.load(stem.with_suffix(f".{part}.npy"), "r") for part in Rounded._fields))


def _block_scales(blocks: Any, powers: Any) -> Any:
    """Give each block the scale with the least error, weighted by the power of its terms."""
    whole = np.maximum(blocks.max(axis=1) / _HIGHEST, blocks.min(axis=1) / _LOWEST)
    unit = _CLIPPED * _nonzero(whole.max(axis=0)) / _LEVELS
    largest = np.ceil(whole / unit).clip(1, _LEVELS)
    tried = np.stack([np.maximum(largest - less, 1) for less in range(_SMALLER_SCALES)])
    errors = np.empty_like(tried)
    for index, (block, own) in enumerate(zip(blocks, powers.reshape(-1, BLOCK), strict=True)):
        scales = tried[:, index, None] * unit
        nearest = np.rint(block / scales).clip(_LOWEST, _HIGHEST) * scales
        errors[:, index] = own @ np.square(nearest - block)
    levels = np.take_along_axis(tried, errors.argmin(axis=0)[None], axis=0)[0]
    # The target finds the unit again by dividing the largest scale.
    np.put_along_axis(levels, whole.argmax(axis=0)[None], _LEVELS, axis=0)
    return (levels * unit).astype(np.float32)


def _nonzero(peaks: Any) -> Any:
    """A dead channel needs a scale too."""
    return np.maximum(peaks, peaks.max() * 2**-16 or 1)
