"""How close a decoder's scores for a text are to its source's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.artifact.chat import Quality
from onnx_inlay.compiler.compare import metrics
from onnx_inlay.compiler.compare.metrics import BROKEN, EXACT

_WORST = 1e3
"""In place of a divergence that is no number. JSON has no infinity."""


class Scores(NamedTuple):
    """Logits for some of a text's tokens."""

    places: list[int]
    logits: Any
    """[places, vocabulary]"""


def snr_db(expected: Any, actual: Scores) -> float:
    """`expected` has a row for each token of the text."""
    signal = noise = 0.0
    for place, row in zip(*actual, strict=True):
        signal += float(np.square(expected[place], dtype=np.float64).sum())
        noise += float(np.square(row - expected[place], dtype=np.float64).sum())
    if not np.isfinite(noise):
        return BROKEN
    return float(np.clip(10 * np.log10((signal or 1) / noise), BROKEN, EXACT)) if noise else EXACT


def worst_row_db(expected: Any, actual: Scores) -> float:
    rows = zip(*actual, strict=True)
    return min(metrics.overall(expected[place], row, metrics.NO_SCALE) for place, row in rows)


def quality(ids: Sequence[int], expected: Any, actual: Scores) -> Quality:
    divergences, agreeing, surprises = [], 0, list[list[float]]()
    for place, row in zip(*actual, strict=True):
        theirs, ours = _log_shares(expected[place]), _log_shares(row)
        divergences.append(np.exp(theirs) @ (theirs - ours))
        agreeing += int(theirs.argmax() == ours.argmax())
        surprises += ([-ours[each], -theirs[each]] for each in ids[place + 1 : place + 2])
    kl, own, source = np.nan_to_num(
        [np.mean(divergences), *np.exp(np.mean(surprises or [[0, 0]], axis=0))],
        nan=_WORST,
        posinf=_WORST,
    )
    count = len(actual.places)
    figures = max(kl, 0), agreeing / count, own, source
    return Quality(count, *(float(f"{figure:.4g}") for figure in figures))


def _log_shares(logits: Any) -> Any:
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float64) - logits.max()
        return shifted - np.log(np.exp(shifted).sum())
