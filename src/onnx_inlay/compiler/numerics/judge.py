"""Tell a right result from a wrong kernel, and both from a result that rounding ruined."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from onnx_inlay.compiler.numerics import metrics
from onnx_inlay.compiler.numerics.comparer import Comparer
from onnx_inlay.compiler.numerics.metrics import Score
from onnx_inlay.compiler.numerics.noise_model import ROUNDING, Noise
from onnx_inlay.ort.sessions import Feed

Simulate = Callable[[Collection[str], Noise], Sequence[Feed] | None]
"""These values for each feed under the noise model, or None if it does not run."""

_USUAL_NOISE = (ROUNDING, Noise(1))
_PROVOKING_NOISE = tuple(Noise(4, seed) for seed in range(1, 5))
"""Whether a decision flips is chance, so it gets several strong tries."""
_COARSENESS_OF_FITS = 40
"""Decibels. The noise model knows rounding, but not a table or a fit."""
_MOST_DOUBT = 0.1
"""Of the spread of the values that decide a label. Beyond it they are ruined, and not tied."""


class Marks(NamedTuple):
    """The least for each of a `Score`'s figures."""

    overall: float
    slice: float
    element: float
    rows: float = 1.0

    def met_by(self, score: Score) -> bool:
        pairs = zip(score.decibels, self, strict=False)
        return score.agreement >= self.share(score) and all(have >= mark for have, mark in pairs)

    def share(self, score: Score) -> float:
        return self.rows if score.metric == "rows" else 1.0


@dataclass(frozen=True, slots=True)
class Standard:
    """docs/verifying.md gives the measurements behind the two below."""

    enough: Marks
    """No further question is asked."""
    acceptable: Marks
    """Right too, if the noise model accounts for the error."""
    margin: float


FEW_NODES = Standard(Marks(32, 18, 14), Marks(32, 10, 3), margin=10)
_FOR_QUANTISED_PRODUCTS = Marks(32, 5, -math.inf)
"""Beside an outlier, a right kernel is far off in a few elements. A wrong channel is under 5."""
MANY_NODES = Standard(Marks(35, 25, 20, 0.9), Marks(20, 10, -math.inf, 0.8), margin=12)


class Verdict(NamedTuple):
    outcome: Literal["right", "rounding", "wrong"]
    """"rounding" is a poor result that a right NPU would give too."""
    score: Score
    simulated: Score | None = None
    """The noise model's, where it was needed."""


def judge(
    comparer: Comparer,
    names: Collection[str],
    results: tuple[Sequence[Feed], Sequence[Feed]],
    simulate: Simulate,
    standard: Standard,
    coarseness: float = 0,
) -> dict[str, Verdict]:
    """Judge these values of the (expected, actual) results of some feeds.

    `coarseness` is how many decibels the kernels are known to be below the noise model.
    """
    expected, actual = results
    found = {name: Verdict("right", score(comparer, name, expected, actual)) for name in names}
    doubtful = [name for name in names if not standard.enough.met_by(found[name].score)]
    runs: list[Sequence[Feed]] = []
    for noises in (_USUAL_NOISE, _PROVOKING_NOISE):
        if not doubtful:
            break
        wanted = [*doubtful, *comparer.witnesses(doubtful)]
        runs += filter(None, (simulate(wanted, noise) for noise in noises))
        for name in doubtful:
            found[name] = _second_look(comparer, name, results, runs, standard, coarseness)
        unexplained = (name for name in doubtful if found[name].outcome == "wrong")
        doubtful = [n for n in unexplained if standard is MANY_NODES and comparer.can_jump(n)]
    return found


def score(comparer: Comparer, name: str, expected: Sequence[Feed], actual: Sequence[Feed]) -> Score:
    """The worst over the feeds."""
    pairs = zip(expected, actual, strict=True)
    return metrics.worst(comparer.score(name, cpu, other[name]) for cpu, other in pairs)


def _second_look(
    comparer: Comparer,
    name: str,
    results: tuple[Sequence[Feed], Sequence[Feed]],
    runs: Sequence[Sequence[Feed]],
    standard: Standard,
    coarseness: float,
) -> Verdict:
    largest = comparer.arithmetic.largest
    plain, saturated, simulated = [], [], list[Score]()
    for index, (cpu, npu) in enumerate(zip(*results, strict=True)):
        noisy = [run[index] for run in runs]
        witnesses = comparer.witnesses([name])
        noise = {w: _doubt(cpu[w], [run[w] for run in noisy], coarseness) for w in witnesses}
        plain.append(comparer.score(name, cpu, npu[name], noise))
        # An overflow must not excuse the other values, so it is left out of the explanation.
        within = cpu | {name: _saturated(cpu[name], largest)}
        saturated.append(comparer.score(name, within, _saturated(npu[name], largest), noise))
        simulated += (comparer.score(name, within, _mended(run[name], npu[name])) for run in noisy)
    if standard is FEW_NODES and comparer.is_approximated(name):
        coarseness = max(coarseness, _COARSENESS_OF_FITS)
    if standard is FEW_NODES and comparer.is_quantised_product(name):
        standard = replace(standard, enough=_FOR_QUANTISED_PRODUCTS)
    found, unexplained, bound = map(metrics.worst, (plain, saturated, simulated))
    if standard.acceptable.met_by(found) and _explains(bound, unexplained, standard, coarseness):
        return Verdict("right", found, bound)
    explained = _explains(bound, unexplained, standard, 0)
    return Verdict("rounding" if explained else "wrong", found, bound)


def _explains(simulated: Score, found: Score, standard: Standard, coarseness: float) -> bool:
    margin = standard.margin + coarseness
    figures = zip(found.decibels, simulated.decibels, standard.enough, strict=False)
    if any(have < min(mark, bound - margin) for have, bound, mark in figures):
        return False
    allowed = max(3 * (1 - simulated.agreement), 1 - standard.acceptable.share(found))
    return 1 - found.agreement <= allowed


def _doubt(exact: Any, noisy: Sequence[Any], coarseness: float) -> float:
    """Four standard deviations of the error that a right NPU has at a deciding value."""
    alike = [run.astype(np.float64) for run in noisy if run.shape == exact.shape]
    with np.errstate(invalid="ignore"):
        deviation = max((float(metrics.rms(run - exact)) for run in alike), default=0.0)
    finite = exact[np.isfinite(exact)].astype(np.float64)
    spread = float(np.median(abs(finite - np.median(finite)))) if finite.size > 1 else 0.0
    limit = _MOST_DOUBT * (spread or float(metrics.rms(finite)))
    return float(min(4 * deviation * 10 ** (min(coarseness, 20) / 20), limit))


def _saturated(value: Any, largest: float) -> Any:
    return np.clip(value, -largest, largest) if _is_float(value) else value


def _mended(simulated: Any, actual: Any) -> Any:
    """Where the noise model gives NaN it knows nothing, so it explains just those elements."""
    if _is_float(simulated) and _is_float(actual) and simulated.shape == actual.shape:
        return np.where(np.isnan(simulated), actual, simulated)
    return simulated


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"
