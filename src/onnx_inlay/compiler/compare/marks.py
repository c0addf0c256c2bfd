"""Every pass mark, with its reason. A figure with no other unit is in decibels."""

import math
from typing import Literal, NamedTuple

from onnx_inlay.artifact.plan import Demands
from onnx_inlay.compiler.compare.metrics import BROKEN, Score


def decibels(error: float) -> float:
    """Give the score of an error that is this share of the signal."""
    return -20 * math.log10(error)


BIT = decibels(1 / 2)
"""Halving the error gains this."""
ROUNDING = decibels(2**-11)
"""Of fp16. No form of a node that gives floats scores more."""
ONE_STEP = ROUNDING - BIT
"""An error of one whole step of fp16, which no form can be blamed for."""
WORTHWHILE = BIT
"""A cure that gains less is not worth a node on the CPU."""
SPARE = BIT / 2
"""To aim above a mark, since other feeds score less than those that a cure was fitted to."""
FAR_WORSE = 2 * BIT
"""Feeds of one kind, and draws of the noise model, score within a factor of four of each other."""
SAME_SCORE = 1.0
"""Two right forms of a model round differently, and score this far apart."""
FUSING_LOSS = 2 * decibels(8**-0.5)
"""The errors of eight groups in a row add up to half of this."""
LEAST_THRESHOLD = 0.1
"""Of a gate's full scale, which is one for a probability. People act on nothing smaller."""
MOST_DOUBT = 0.1
"""Of the spread of the values that decide a label. Beyond it they are ruined, and not tied."""


class Marks(NamedTuple):
    """The least for each of a `Score`'s figures. The last two are shares."""

    overall: float
    slice: float = -math.inf
    element: float = -math.inf
    rows: float = 1.0
    labels: float = 1.0

    def met_by(self, score: Score) -> bool:
        return self.margin(score) >= 0

    def margin(self, score: Score) -> float:
        """Say how far a score is above these marks. A missing per cent of labels is a decibel."""
        above = min(have - mark for have, mark in zip(score.decibels, self, strict=False))
        missing = self.share(score) - score.agreement
        return min(above, -1 - 100 * missing) if missing > 0 else above

    def share(self, score: Score) -> float:
        return {"rows": self.rows, "labels": self.labels}.get(score.metric, 1.0)


USABLE = Marks(decibels(1 / 10), 10, rows=0.8)
"""The usual mark of an output: an error of a tenth, and of a third in any row or channel."""
USABLE_IF_QUANTISED = 10.0
"""Against a quantised source. Any two runtimes round one differently, layer after layer."""
GOOD = Marks(30, 18, rows=0.97, labels=0.97)
"""An error of 3%, and of an eighth in any slice. `--quantize auto` and free cures aim for it."""
CLEAN = Marks(35, 18, 14, 0.9)
"""Above this, no fault is looked for. Injected faults score below it: see performance.md."""
CLEAN_IF_QUANTISED = Marks(32, 5, rows=0.9)
"""Beside an outlier, a right product is far off in a few places. A wrong channel is under 5."""
UNHARMED = Marks(45, 30, 20, 0.9)
"""About what 8-bit outputs would keep. Such a result has lost nothing that is worth a cure."""
COARSE = Marks(25, 15, 10)
"""A coarse kernel scores this much. One whose constant is wrong by a tenth scores 20."""
SAME_FORM = Marks(60, 50, 40)
"""For an exact rule. Float32 gives about 120, and half of that leaves room for sums that cancel."""
FLOAT32_ROUNDING = decibels(16 * 2**-24)
"""A few of its steps. They show in a zero that large terms cancel to, as in a Fourier transform."""
CLOSE_FORM = Marks(30, 20, 10)
"""For a rule that approximates, and for a model that rounds on the CPU too."""
USABLE_DIVERGENCE = 0.5
"""Nats, of a quantised language model's next token from its source's. Decibels say little there.

The 4-bit models that people ship lose about 0.35, and those that they would not, 0.5 or more.
"""
GOOD_DIVERGENCE = 0.1
"""Perplexity then grows by about a tenth. `--quantize auto` aims for it."""

Quantised = Literal["no", "source", "artifact"]
"""Did the source arrive quantised, or is the artifact alone?"""


def output_marks(quantised: Quantised, demands: Demands, compiled_db: float | None = None) -> Marks:
    """Give the marks of a model's outputs. `compiled_db` is what an artifact scored at first."""
    usual = USABLE_IF_QUANTISED if quantised == "source" else USABLE.overall
    if demands.min_snr is not None:
        overall = demands.min_snr
    elif demands.min_metric is not None:
        return Marks(BROKEN + 1, rows=0, labels=0)
    elif quantised == "artifact" and compiled_db is not None:
        # Quantising explains no more of an error than the compile saw.
        overall = max(usual, min(compiled_db - FAR_WORSE, GOOD.overall))
    else:
        overall = usual
    is_lenient = quantised != "no" or overall < usual
    least = max(overall, USABLE.overall) if demands.min_snr is None else max(overall, 0)
    share = round(1 - 10 ** (-least / 20), 6)
    if is_lenient:
        return Marks(overall, rows=min(USABLE.rows, share), labels=share)
    return USABLE._replace(overall=overall)


def are_lowered(demands: Demands) -> bool:
    """Has the caller said that less than the usual mark will do?"""
    if demands.min_snr is None:
        return demands.min_metric is not None
    return demands.min_snr < USABLE.overall
