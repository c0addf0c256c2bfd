"""Rank the precisions of a model: by a simulation on the CPU, and the target's cut and estimate."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from statistics import fmean
from typing import NamedTuple

from onnx_inlay.compiler.accept import user_score
from onnx_inlay.compiler.compare import metrics
from onnx_inlay.compiler.compare.marks import FAR_WORSE, GOOD, SPARE, USABLE, Marks, output_marks
from onnx_inlay.compiler.compare.metrics import Score
from onnx_inlay.compiler.compare.noise_model import ROUNDING, NoiseModel
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.quantize.layers import layers, shares_of_time
from onnx_inlay.compiler.quantize.quantiser import Quantiser
from onnx_inlay.compiler.recipe import FLOAT, Precisions
from onnx_inlay.compiler.request import Checks
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.evaluator import Evaluator
from onnx_inlay.compiler.search.finders import SURVEYING
from onnx_inlay.compiler.search.loop import Search
from onnx_inlay.compiler.search.repairs import Repairs
from onnx_inlay.compiler.speed.summary import workload
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.targets.abilities import Estimates

_CLEARLY_FASTER = 0.97
_RANKING_FEEDS = 3
_USUAL_TIMES = {"w8a8": 1 / 2.2, "w8a16": 1 / 1.08}
"""Over that of floats, by Qualcomm's published medians."""
_WIDER = {"w4a16": "w8a16", "w8a8": "w8a16", "w8a16": FLOAT}
_MOST_WIDENED = 0.5
"""Of the compute. With more, the model would not have the precision that was asked for."""
_MOST_BUILDS = 4


class Fidelity(NamedTuple):
    """How well a model does the float model's job. Each figure is that of the worst feed."""

    score: Score
    metric: float | None


class Trial(NamedTuple):
    name: str
    precisions: Precisions
    planned: Evaluation
    """With all cured that takes no build."""
    fidelity: Fidelity


class Chooser:
    """`fit` is the float graph that is quantised, and `in_float` the one that floats would run."""

    def __init__(
        self, evaluator: Evaluator, fit: Evaluation, in_float: Evaluation, quantiser: Quantiser
    ) -> None:
        self._evaluator, self.checks = evaluator, evaluator.checks
        self.fit, self.quantiser, self.asked = fit, quantiser, str(evaluator.policy.quantize)
        self._end = evaluator.on_all_samples(fit.graph)
        self._outputs, self._worst_first = cache(self._simulate), cache(self._layers_by_harm)
        self._layers = layers(fit.graph, quantiser.nodes)
        uniform = ("w8a8", "w8a16") if self.asked == "auto" else (self.asked,)
        self.trials = [self._in_float(in_float), *(self._trial(Precisions(n)) for n in uniform)]
        """The first is the float model's."""
        if self.asked == "auto":
            wide, *others = self._ranked()
            for narrow in (each for each in others if each.name != FLOAT):
                self._try_between(narrow, wide, SPARE)

    @property
    def marks(self) -> Marks:
        """A metric that a few feeds pass says little of others, so `auto` wants decibels too."""
        demands = self.checks.demands
        if self.asked != "auto" or demands.min_snr is not None:
            return output_marks("artifact", demands)
        if demands:
            return output_marks("artifact", replace(demands, min_snr=USABLE.overall))
        return GOOD

    def meets(self, found: Fidelity, spare: float = 0) -> bool:
        return self._passes_the_metric(found) and self.marks.margin(found.score) >= spare

    def rank(self, found: Fidelity) -> tuple[float, ...]:
        """Lower is more accurate. All that meet the marks rank alike."""
        if self.meets(found):
            return (0,)
        if self._passes_the_metric(found):
            return 1, -found.score.snr_db
        return 2, -(found.metric or 0), -found.score.snr_db

    def next_after(self, built: Sequence[tuple[Trial, Fidelity]]) -> Trial | None:
        """Give the best trial that is left, now that these have missed the marks when built."""
        if len(built) >= _MOST_BUILDS:
            return None
        done = [trial.name for trial, _ in built]
        for trial, found in built[-1:]:
            shortfall = max(trial.fidelity.score.snr_db - found.score.snr_db, 0)
            hopeful = [t for t in self._ranked() if t.name not in done and self.meets(t.fidelity)]
            if hopeful and trial.name != FLOAT:
                self._try_between(trial, hopeful[0], shortfall + SPARE * len(built))
        left = [trial for trial in self._ranked() if trial.name not in done]
        if left and self.meets(left[0].fidelity):
            return left[0]
        best, found = min(built or [(left[0], left[0].fidelity)], key=lambda b: self.rank(b[1]))
        return self._rescue(best, found) or (None if built else best)

    def scores_by_feed(self, trial: Trial) -> list[Score]:
        outputs = self._outputs(trial.precisions, len(self._end.feeds))
        return self._end.each_after_quantising(outputs)

    def device_ms(self, trial: Trial) -> float | None:
        """Give the typical estimate for the chip that was asked for."""
        target, planned = self._evaluator.devices.npu.target, trial.planned
        if not isinstance(target, Estimates) or isinstance(planned.estimates, ChildError):
            return None
        time = target.device_time(workload(planned.cut, planned.estimates))
        return time.typical if time else None

    def _time(self, trial: Trial) -> float:
        """On the caller's chip, or else on the one that the target can estimate."""
        mix = trial.precisions
        names = (mix.usual, mix.other) if mix.in_other else (mix.usual,)
        usual = fmean(_USUAL_TIMES.get(name, 1) for name in names)
        return self.device_ms(trial) or trial.planned.time or usual

    def _passes_the_metric(self, found: Fidelity) -> bool:
        return self.checks.min_metric is None or (found.metric or 0) >= self.checks.min_metric

    def _ranked(self) -> list[Trial]:
        """Of those that the chip can run. Meeting the marks comes first, and time last."""

        def rank(trial: Trial) -> tuple[float, ...]:
            time = self._time(trial) * (_CLEARLY_FASTER if trial.name == FLOAT else 1)
            return *self.rank(trial.fidelity), round(trial.planned.cost.work, 2), time

        may_float = self.asked == "auto" and self._evaluator.devices.npu.computes_floats()
        may_float &= not self._evaluator.policy.integer_io
        return sorted((each for each in self.trials if may_float or each.name != FLOAT), key=rank)

    def _try_between(self, narrow: Trial, wide: Trial, spare: float) -> None:
        """Add the mix with the fewest wide layers that meets the marks, if one could be faster."""
        usual, other = narrow.precisions.usual, wide.precisions.usual
        other = wide.precisions.other if wide.precisions.in_other else other
        is_faster = self._time(narrow) < _CLEARLY_FASTER * self._time(wide)
        if is_faster and usual != other and self.meets(wide.fidelity, spare):
            self._add(self._mix(narrow.precisions, other, lambda found: self.meets(found, spare)))

    def _rescue(self, trial: Trial, found: Fidelity) -> Trial | None:
        """Widen a few layers of one that is too poor to be written, where no demand was made."""
        least, usual = output_marks("artifact", self.checks.demands), trial.precisions.usual
        if self.checks.demands or usual == FLOAT or least.met_by(found.score):
            return None
        spare = SPARE + max(trial.fidelity.score.snr_db - found.score.snr_db, 0)
        mix = self._mix(trial.precisions, _WIDER[usual], lambda f: least.margin(f.score) >= spare)
        graph = self.fit.graph
        widened = total_macs(graph, graph.named(mix.in_other)) if mix else 0
        is_few = self.asked == "auto" or widened <= _MOST_WIDENED * total_macs(graph, graph.live)
        return self._add(mix) if is_few else None

    def _add(self, mix: Precisions | None) -> Trial | None:
        if mix is None or any(trial.precisions == mix for trial in self.trials):
            return None
        self.trials.append(self._trial(mix))
        return self.trials[-1]

    def _in_float(self, planned: Evaluation) -> Trial:
        end = self._end
        reference = Reference(planned.graph, end.feeds, planned.devices.cpu, eager=False)
        noise = NoiseModel(planned.graph, planned.target.arithmetic, planned.cut.inside_fusions())
        outputs = reference.simulate(noise, planned.cut.on_npu, planned.graph.outputs, ROUNDING)
        return Trial(FLOAT, Precisions(FLOAT), planned, self._fidelity(outputs or end.expected))

    def _trial(self, precisions: Precisions) -> Trial:
        name = precisions.usual
        if precisions.in_other:
            pair = precisions.usual, precisions.other
            mixes = (t.precisions for t in self.trials if t.precisions.in_other)
            earlier = sum((each.usual, each.other) == pair for each in mixes)
            more = ["", "more ", "still more "][min(earlier, 2)]
            name += f" with {more}{precisions.other}"
        self._evaluator.progress(f"trying {name}", 0, 1)
        evaluator = self._evaluator.of_quantised(self.quantiser.prepared(precisions))
        recipe = replace(self.fit.recipe, decisions=(), precisions=precisions)
        recipe = replace(recipe, fitting=self.fit.recipe.rewrites)
        search = Search(evaluator, SURVEYING, Repairs(Checks(), evaluator.devices.npu.target))
        return Trial(name, precisions, search.run(recipe), self._simulated(precisions))

    def _mix(
        self, narrow: Precisions, wide: str, will_do: Callable[[Fidelity], bool]
    ) -> Precisions | None:
        """Widen the fewest layers that will do, and more than `narrow` has, but not all."""
        worst_first = self._worst_first(narrow.usual, wide)
        self._evaluator.progress(f"mixing {narrow.usual} with {wide}", 0, 1)

        def mixed(count: int) -> Precisions:
            return self._with_layers(narrow.usual, wide, worst_first[:count])

        already = len(narrow.in_other) if narrow.other == wide else 0
        counts = [n for n in range(1, len(worst_first)) if len(mixed(n).in_other) > already]
        first = bisect_left(counts, True, key=lambda count: will_do(self._simulated(mixed(count))))
        return mixed(counts[first]) if first < len(counts) else None

    def _layers_by_harm(self, narrow: str, wide: str) -> list[list[int]]:
        """First come those that add the most error for the time that they save."""
        parts, harm = self._layers, list[float]()
        base = self._outputs(Precisions(wide), _RANKING_FEEDS)
        for part, share in zip(parts, shares_of_time(self.fit.graph, parts), strict=True):
            self._evaluator.progress(f"trying each layer in {narrow}", len(harm), len(parts))
            outputs = self._simulate(self._with_layers(wide, narrow, [part]), _RANKING_FEEDS)
            found = metrics.worst(self._end.after_quantising(outputs, base).values())
            harm.append(10 ** (-min(found.snr_db, found.slice + FAR_WORSE) / 10) / share)
        return [parts[n] for n in sorted(range(len(parts)), key=lambda n: -harm[n])]

    def _with_layers(self, usual: str, other: str, chosen: Sequence[Sequence[int]]) -> Precisions:
        return Precisions(usual, other, frozenset(self.fit.graph.names(chain(*chosen))))

    def _simulated(self, precisions: Precisions) -> Fidelity:
        return self._fidelity(self._outputs(precisions, len(self._end.feeds)))

    def _fidelity(self, outputs: Sequence[Feed]) -> Fidelity:
        metric = user_score(self.checks, self._end, outputs, self._evaluator.devices)
        return Fidelity(metrics.worst(self._end.after_quantising(outputs).values()), metric)

    def _simulate(self, precisions: Precisions, feeds: int) -> list[Feed]:
        skeleton = self._evaluator.of_quantised(self.quantiser.prepared(precisions)).job.skeleton
        return self._evaluator.devices.cpu.run(skeleton, self._end.feeds[:feeds])
