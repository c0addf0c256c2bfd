"""The stage that offers a model at each precision worth building, the best first."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from onnx_inlay.compiler.accept import evidence
from onnx_inlay.compiler.compare import metrics
from onnx_inlay.compiler.compare.end_to_end import EndToEnd
from onnx_inlay.compiler.compare.noise_model import NoiseModel
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.compare.samples import Samples
from onnx_inlay.compiler.emit.plan_builder import rewrite_rows
from onnx_inlay.compiler.placing import Candidate, Variant
from onnx_inlay.compiler.quantize import operands
from onnx_inlay.compiler.quantize.calibration import calibrate
from onnx_inlay.compiler.quantize.quantiser import Quantiser
from onnx_inlay.compiler.quantize.scored_feeds import scored_feeds
from onnx_inlay.compiler.recipe import FLOAT, Recipe
from onnx_inlay.compiler.request import Checks, Job
from onnx_inlay.compiler.rewrite import library
from onnx_inlay.compiler.search import finders
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.evaluator import Evaluator
from onnx_inlay.compiler.search.first_recipe import inheriting
from onnx_inlay.compiler.search.loop import Search
from onnx_inlay.compiler.search.precision_report import precision_report
from onnx_inlay.compiler.search.precisions import Chooser, Fidelity, Trial
from onnx_inlay.compiler.search.repairs import Repairs
from onnx_inlay.errors import CompileError, InlayError, InputError, ModelError
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message


class AsItIs:
    """The choice when nothing is to be quantised: one candidate."""

    def __init__(self, source: Candidate) -> None:
        self._source = source

    def best_first(self) -> Iterator[Candidate]:
        yield self._source

    def will_do(self, variant: Variant) -> bool:
        """Take note of what the last candidate gave, and say whether to look no further."""
        self._placed = variant
        return True

    def best(self) -> Variant:
        return self._placed


@contextlib.contextmanager
def precisions(source: Candidate) -> Iterator[AsItIs]:
    if not source.evaluator.policy.quantize:
        yield AsItIs(source)
        return
    with source.evaluator.devices.with_floats() as floats:
        fit, in_float = _float_forms(source.evaluator.on(floats, Checks()), source.recipe)
        yield _Quantised(source, fit, in_float)


class _Built(NamedTuple):
    trial: Trial
    variant: Variant
    fidelity: Fidelity


class _Quantised(AsItIs):
    """The NPU may miss a mark that the simulation met. If all miss it, the most accurate wins."""

    def __init__(self, source: Candidate, fit: Evaluation, in_float: Evaluation) -> None:
        super().__init__(source)
        self._evaluator, self._fit = source.evaluator, fit
        if not isinstance(samples := self._evaluator.baseline.samples, Samples):
            raise samples if isinstance(samples, InputError) else InputError(f"{samples}.")
        self._quantiser = _calibrated(fit, self._evaluator)
        self._chooser = Chooser(self._evaluator, fit, in_float, self._quantiser)
        self._built: list[_Built] = []

    def best_first(self) -> Iterator[Candidate]:
        while trial := self._chooser.next_after([(b.trial, b.fidelity) for b in self._built]):
            self._trial = trial
            yield self._source if trial.name == FLOAT else self._candidate(trial)

    def will_do(self, variant: Variant) -> bool:
        fidelity = self._trial.fidelity
        if self._trial.name != FLOAT:
            variant = self._against_the_float_model(variant)
        if variant.exam.end:
            shown = evidence(variant.exam, variant.evaluation.outputs, self._evaluator.devices)
            scores = (verdict.score for verdict in shown.verdicts.values() if verdict)
            fidelity = Fidelity(metrics.worst(scores), shown.metric)
        self._built.append(_Built(self._trial, variant, fidelity))
        return self._chooser.meets(fidelity)

    def best(self) -> Variant:
        trial, variant, fidelity = min(self._built, key=lambda b: self._chooser.rank(b.fidelity))
        missed = [each.trial.name for each in self._built if each.trial is not trial]
        report = precision_report(self._chooser, trial, fidelity, missed, self._evaluator.job)
        plan = replace(variant.plan, precision=report)
        if trial.name != FLOAT:
            untuned = self._fit.untuned.time if plan.speed else None
            speed = plan.speed and replace(plan.speed, untuned_us=untuned or plan.speed.untuned_us)
            rewrites = [*rewrite_rows(self._fit.prepared), *plan.rewrites]
            plan = replace(plan, rewrites=rewrites, speed=speed)
        return variant._replace(plan=plan)

    def _candidate(self, trial: Trial) -> Candidate:
        """A cure that one precision needed is not searched for again."""
        recipe, evaluator = trial.planned.recipe, trial.planned.evaluator
        if evaluator.request.builds:
            evaluator.emulated(trial.planned.plain.graph, self._chooser.scores_by_feed(trial))
        for built in (each for each in self._built[-1:] if each.trial.name != FLOAT):
            recipe = inheriting(recipe, trial.planned.plain, built.variant.evaluation)
        return Candidate(evaluator, recipe)

    def _against_the_float_model(self, variant: Variant) -> Variant:
        """Its search compared it with its QDQ graph, which shows faults but not the loss."""
        evaluator, graph, end = self._evaluator, self._fit.graph, None
        if variant.exam.end:
            noise_model = NoiseModel(graph, self._fit.target.arithmetic)
            reference = Reference(graph, variant.exam.end.feeds, evaluator.devices.cpu, eager=False)
            end = EndToEnd(evaluator.baseline.oracle, reference, noise_model)
        findings = replace(variant.exam.findings, quantised="artifact")
        exam = replace(variant.exam, checks=evaluator.checks, findings=findings, end=end)
        return variant._replace(exam=exam)


def _float_forms(evaluator: Evaluator, recipe: Recipe) -> tuple[Evaluation, Evaluation]:
    """Give the graph to quantise, and the one that would run in float."""
    _refuse_all_but_float32(Evaluation(recipe, evaluator), evaluator.job)
    unrecorded = Repairs(Checks(), evaluator.devices.npu.target)
    fitter = evaluator.on(evaluator.devices, Checks(), library.BEFORE_QUANTISING)
    fit = Search(fitter, finders.for_fitting(fitter), unrecorded).run(recipe)
    steps = finders.finders_for(evaluator, builds=False)
    return fit, Search(evaluator, steps, unrecorded).run(recipe)


def _refuse_all_but_float32(plain: Evaluation, job: Job) -> None:
    graph = plain.graph
    has_qdq = any(graph.is_qdq(n) and not graph.converts_pixels(n) for n in range(len(graph.nodes)))
    if has_qdq or graph.quantises_activations(graph.live):
        raise ModelError(
            f"{job.source.name} is quantised already. Drop --quantize, or give its float model."
        )
    if not any(operands.roles(graph, node) for node in graph.live):
        raise ModelError(
            f"{job.source.name} computes nothing in float32 or fp16, so there is nothing to "
            "quantise. If it works on doubles, export it in float32."
        )


def _calibration_error(evaluator: Evaluator, error: ChildError) -> InlayError:
    """The feeds get the blame only if the source itself fails on one."""
    name = evaluator.job.source.name
    for sample in evaluator.job.samples:
        try:
            evaluator.baseline.oracle.answers([sample.read()])
        except ChildError as own:
            return InputError(
                f"{name} fails on the CPU with {sample.label}: {plain_message(own)}. "
                "Give inputs that it accepts."
            )
    way_out = "Free memory, or give smaller sizes" if error.is_of_the_machine else "Report this"
    return CompileError(
        f"{name} runs on every feed, but calibrating it failed: {plain_message(error)}. {way_out}."
    )


def _calibrated(fit: Evaluation, evaluator: Evaluator) -> Quantiser:
    graph, devices = fit.graph, evaluator.devices
    pinned = {node for pin in fit.pins for node in graph.named(pin.nodes)}
    nodes = [node for node in operands.quantisable(graph) if node in fit.cut.on_npu - pinned]
    progress = partial(evaluator.progress, "calibrating")
    try:
        found = calibrate(fit.facts, evaluator.job, nodes, devices.cpu, progress)
    except ChildError as error:
        raise _calibration_error(evaluator, error) from None
    baseline = evaluator.baseline
    assert isinstance(baseline.samples, Samples)
    if (scored := scored_feeds(baseline.samples, evaluator.job, found)) is not baseline.samples:
        with contextlib.suppress(ChildError):  # the source may refuse such a feed
            baseline.oracle.answers(scored.feeds)
            baseline.samples = scored
            baseline.reference.cache_clear()
    evaluator.progress("rounding the weights", 0, 1)
    return Quantiser(fit.prepared, nodes, found, devices)
