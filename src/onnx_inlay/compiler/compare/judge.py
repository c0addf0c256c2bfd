"""The one test of a result: its error is small, or within a factor of what the noise model gives.

It is applied to the whole of a value, to its worst slice and to its worst element.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from onnx_inlay.compiler.compare import metrics
from onnx_inlay.compiler.compare.comparer import Comparer
from onnx_inlay.compiler.compare.marks import (
    CLEAN,
    CLEAN_IF_QUANTISED,
    FAR_WORSE,
    MOST_DOUBT,
    USABLE,
)
from onnx_inlay.compiler.compare.metrics import Score
from onnx_inlay.compiler.compare.noise_model import KERNELS, PROVOKING, ROUNDING, Noise
from onnx_inlay.ort.sessions import Feed

Results = tuple[Sequence[Feed], Sequence[Feed]]
"""The expected and the actual values, for each feed."""
Simulate = Callable[[Collection[str], Noise], Sequence[Feed] | None]
"""These values for each feed under the noise model, or None if it does not run."""
Outcome = Literal["wrong", "rounding", "kernels", "clean"]
"""What accounts for the error: nothing, the floats alone, the known kernels, or its small size."""


class Verdict(NamedTuple):
    outcome: Outcome
    score: Score
    simulated: Score | None = None
    """The noise model's, where it was needed."""

    @property
    def is_right(self) -> bool:
        return self.outcome == "clean" or (self.outcome != "wrong" and USABLE.met_by(self.score))

    @property
    def is_ruined(self) -> bool:
        is_poor = self.score.overall < CLEAN.overall or not self.is_right
        return self.outcome == "rounding" and is_poor


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    def rank(verdict: Verdict) -> tuple[int, float, float]:
        score = verdict.score
        return get_args(Outcome).index(verdict.outcome), score.agreement, score.overall

    return min(verdicts, key=rank, default=Verdict("clean", Score()))


def judge(
    comparer: Comparer, names: Collection[str], results: Results, simulate: Simulate
) -> dict[str, Verdict]:
    """Each simulation is run only for the values that those before it left unexplained."""
    found = {name: Verdict("clean", score(comparer, name, *results)) for name in names}
    doubtful = [name for name in names if not CLEAN.met_by(found[name].score)]
    runs: list[Sequence[Feed]] = []
    for noise in (ROUNDING, KERNELS, *PROVOKING):
        if not doubtful:
            break
        runs += filter(None, [simulate([*doubtful, *comparer.deciding_values(doubtful)], noise)])
        outcome: Outcome = "kernels" if noise is KERNELS else "rounding"
        found |= {name: _held_against(runs, outcome, comparer, name, results) for name in doubtful}
        doubtful = [name for name in doubtful if found[name].outcome == "wrong"]
        if noise is KERNELS:
            doubtful = [name for name in doubtful if comparer.can_jump(name)]
    return found


def score(
    comparer: Comparer,
    name: str,
    expected: Sequence[Feed],
    actual: Sequence[Feed],
    doubt: float = 0,
) -> Score:
    """Give the worst over the feeds. Values within `doubt` of their spread count as tied."""
    scores, deciding = [], comparer.deciding_values([name]) if doubt else []
    for cpu, other in zip(expected, actual, strict=True):
        slack = {each: doubt * metrics.spread(cpu[each]) for each in deciding}
        scores.append(comparer.score(name, cpu, other[name], slack))
    return metrics.worst(scores)


def _held_against(
    runs: Sequence[Sequence[Feed]], cause: Outcome, comparer: Comparer, name: str, results: Results
) -> Verdict:
    largest, deciding = comparer.arithmetic.largest, comparer.deciding_values([name])
    plain, saturated, simulated = [], [], list[Score]()
    for index, (cpu, npu) in enumerate(zip(*results, strict=True)):
        noisy = [run[index] for run in runs]
        doubt = {w: _doubt(cpu[w], [run[w] for run in noisy]) for w in deciding}
        plain.append(comparer.score(name, cpu, npu[name], doubt))
        # An overflow must not excuse the other values, so it is left out of the explanation.
        within = cpu | {name: _saturated(cpu[name], largest)}
        saturated.append(comparer.score(name, within, _saturated(npu[name], largest), doubt))
        simulated += (comparer.score(name, within, _mended(run[name], npu[name])) for run in noisy)
    found, unexplained, predicted = map(metrics.worst, (plain, saturated, simulated))
    floor = CLEAN_IF_QUANTISED if comparer.is_quantised_product(name) else CLEAN
    least = [min(mark, db - FAR_WORSE) for mark, db in zip(floor, predicted.decibels, strict=False)]
    missing = max((1 - predicted.agreement) * 10 ** (FAR_WORSE / 20), 1 - USABLE.share(found))
    explained = 1 - unexplained.agreement <= missing and all(
        have >= mark for have, mark in zip(unexplained.decibels, least, strict=True)
    )
    outcome = "clean" if CLEAN.met_by(found) else cause if explained else "wrong"
    return Verdict(outcome, found, predicted)


def _doubt(exact: Any, noisy: Sequence[Any]) -> float:
    """How far a right NPU may have moved a deciding value: the margin, on three deviations."""
    alike = [run.astype(np.float64) for run in noisy if run.shape == exact.shape]
    with np.errstate(invalid="ignore"):
        deviation = max((float(metrics.rms(run - exact)) for run in alike), default=0.0)
    limit = MOST_DOUBT * metrics.spread(exact)
    return float(min(3 * deviation * 10 ** (FAR_WORSE / 20), limit))


def _saturated(value: Any, largest: float) -> Any:
    return np.clip(value, -largest, largest) if _is_float(value) else value


def _mended(simulated: Any, actual: Any) -> Any:
    """Where the noise model gives NaN it knows nothing, so it explains just those elements."""
    if _is_float(simulated) and _is_float(actual) and simulated.shape == actual.shape:
        return np.where(np.isnan(simulated), actual, simulated)
    return simulated


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"
