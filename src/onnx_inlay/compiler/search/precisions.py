"""Rank the precisions of a model: by a simulation on the CPU, and the target's cut and estimate."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from statistics import fmean
from typing import NamedTuple

from onnx_inlay.compiler.compare.fidelity import Fidelity, Yardstick
from onnx_inlay.compiler.compare.noise_model import ROUNDING, NoiseModel
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.quantize.layers import layers, shares_of_time
from onnx_inlay.compiler.quantize.quantiser import Quantiser
from onnx_inlay.compiler.recipe import FLOAT, Precisions
from onnx_inlay.compiler.request import Checks
from onnx_inlay.compiler.search.evaluation import Evaluation, Evaluator
from onnx_inlay.compiler.search.finders import SURVEYING
from onnx_inlay.compiler.search.loop import Search
from onnx_inlay.compiler.search.repairs import Repairs
from onnx_inlay.ort.sessions import Feed

USUAL_DB, USUAL_SLICE_DB = 30.0, 18.0
"""The demand when none is given: an error of 3%, and of an eighth in any row or channel."""
_SPARE = 2.0
"""Decibels that a mix keeps in hand, as it is fitted to a few feeds and the NPU errs too."""
_CLEARLY_FASTER = 0.97
_RANKING_FEEDS = 3
_USUAL_TIMES = {"w8a8": 1 / 2.2, "w8a16": 1 / 1.08}
"""Over that of floats."""


class Trial(NamedTuple):
    name: str
    precisions: Precisions
    planned: Evaluation
    """With all cured that takes no build."""
    fidelity: Fidelity


def meets(found: Fidelity, checks: Checks, spare: float = 0) -> bool:
    if checks.min_snr is None and checks.min_metric is None:
        return found.snr_db >= USUAL_DB + spare and found.slice_db >= USUAL_SLICE_DB + spare
    is_scored = checks.min_metric is None or (found.metric or 0) >= checks.min_metric
    return is_scored and (checks.min_snr is None or found.snr_db >= checks.min_snr + spare)


class Chooser:
    """`fit` is the float graph that is quantised, and `floating` the one that floats would run."""

    def __init__(
        self,
        evaluator: Evaluator,
        fit: Evaluation,
        floating: Evaluation,
        quantiser: Quantiser,
        yardstick: Yardstick,
    ) -> None:
        self._evaluator, self._checks, self._yardstick = evaluator, evaluator.checks, yardstick
        self._fit, self._floating, self._quantiser = fit, floating, quantiser
        self._outputs = cache(self._simulate)

    def trials(self, asked: str) -> list[Trial]:
        """The first is the float model's."""
        uniform = ("w8a8", "w8a16") if asked == "auto" else (asked,)
        found = [self._in_float(), *(self._trial(name, Precisions(name)) for name in uniform)]
        wide, *others = self.ranked(found, asked)
        if asked == "auto" and meets(wide.fidelity, self._checks, _SPARE):
            for narrow in (each for each in others if each.name != FLOAT):
                if _time(narrow) < _CLEARLY_FASTER * _time(wide) and (
                    mix := self._mix(narrow, wide)
                ):
                    found.append(self._trial(f"{narrow.name} with {wide.name}", mix))
        return found

    def ranked(self, trials: Sequence[Trial], asked: str) -> list[Trial]:
        """Of those that the chip can run. Meeting the demand comes first, and time last."""

        def rank(trial: Trial) -> tuple[float, ...]:
            if not meets(trial.fidelity, self._checks):
                return 1, -(trial.fidelity.metric or 0), -trial.fidelity.snr_db
            is_plain = trial.name == FLOAT
            time = _time(trial) * (_CLEARLY_FASTER if is_plain else 1)
            return 0, round(trial.planned.cost.work, 2), time

        may_float = asked == "auto" and self._evaluator.devices.npu.computes_floats()
        return sorted((each for each in trials if may_float or each.name != FLOAT), key=rank)

    def _in_float(self) -> Trial:
        planned, yardstick = self._floating, self._yardstick
        reference = Reference(planned.graph, yardstick.feeds, planned.devices.cpu, eager=False)
        noise = NoiseModel(planned.graph, planned.target.arithmetic, planned.cut.inside_fusions())
        outputs = reference.simulate(noise, planned.cut.on_npu, yardstick.names, ROUNDING)
        return Trial(FLOAT, Precisions(FLOAT), planned, yardstick.of(outputs or yardstick.expected))

    def _trial(self, name: str, precisions: Precisions) -> Trial:
        self._evaluator.progress(f"trying {name}", 0, 1)
        evaluator = self._evaluator.of_quantised(self._quantiser.prepared(precisions))
        recipe = replace(self._fit.recipe, decisions=(), precisions=precisions)
        recipe = replace(recipe, fitting=self._fit.recipe.rewrites)
        search = Search(evaluator, SURVEYING, Repairs(Checks(), evaluator.devices.npu.target))
        return Trial(name, precisions, search.run(recipe), self._fidelity(precisions))

    def _mix(self, narrow: Trial, wide: Trial) -> Precisions | None:
        """Widen first the layers that add the most error for the time that they save."""
        graph, progress = self._fit.graph, self._evaluator.progress
        parts = layers(graph, self._quantiser.nodes)

        def mixed(usual: Trial, other: Trial, chosen: Sequence[Sequence[int]]) -> Precisions:
            names = graph.names(sorted(node for part in chosen for node in part))
            return Precisions(usual.name, other.name, frozenset(names))

        harm, base = list[float](), self._outputs(wide.precisions, _RANKING_FEEDS)
        for part, share in zip(parts, shares_of_time(graph, parts), strict=True):
            progress(f"trying each layer in {narrow.name}", len(harm), len(parts))
            outputs = self._simulate(mixed(wide, narrow, [part]), _RANKING_FEEDS)
            found = Fidelity(self._yardstick.against(base, outputs), None)
            harm.append(10 ** (-min(found.snr_db, found.slice_db + 12) / 10) / share)
        worst_first = [parts[n] for n in sorted(range(len(parts)), key=lambda n: -harm[n])]

        def will_do(count: int) -> bool:
            found = self._fidelity(mixed(narrow, wide, worst_first[:count]))
            return meets(found, self._checks, _SPARE)

        progress(f"mixing {narrow.name} with {wide.name}", 0, 1)
        count = bisect_left(range(len(parts)), True, lo=1, key=will_do)
        return mixed(narrow, wide, worst_first[:count]) if count < len(parts) else None

    def _fidelity(self, precisions: Precisions) -> Fidelity:
        return self._yardstick.of(self._outputs(precisions, len(self._yardstick.feeds)))

    def _simulate(self, precisions: Precisions, feeds: int) -> list[Feed]:
        skeleton = self._evaluator.of_quantised(self._quantiser.prepared(precisions)).job.skeleton
        return self._evaluator.devices.cpu.run(skeleton, self._yardstick.feeds[:feeds])


def _time(trial: Trial) -> float:
    """With no estimate, Qualcomm's published medians stand in."""
    names = trial.name.split(" with ")
    return trial.planned.time or fmean(_USUAL_TIMES.get(name, 1) for name in names)
