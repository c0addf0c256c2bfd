"""Compile one variant with `--quantize`: fit its graph, calibrate, choose precisions, and build."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from onnx_inlay.artifact.plan import Plan
from onnx_inlay.compiler import variant
from onnx_inlay.compiler.compare.conclusion import against_the_float_model
from onnx_inlay.compiler.compare.fidelity import Fidelity, Yardstick
from onnx_inlay.compiler.emit.plan_builder import rewrite_rows
from onnx_inlay.compiler.quantize import operands
from onnx_inlay.compiler.quantize.calibration import calibrate
from onnx_inlay.compiler.quantize.quantiser import Quantiser
from onnx_inlay.compiler.recipe import FLOAT
from onnx_inlay.compiler.request import Checks, Job
from onnx_inlay.compiler.rewrite import library
from onnx_inlay.compiler.search import finders
from onnx_inlay.compiler.search.evaluation import Evaluation, Evaluator
from onnx_inlay.compiler.search.loop import Search
from onnx_inlay.compiler.search.opening import opening_recipe
from onnx_inlay.compiler.search.precisions import Chooser, Trial, meets
from onnx_inlay.compiler.search.repairs import Repairs
from onnx_inlay.compiler.search.trade import trade_of, with_misses
from onnx_inlay.compiler.variant import Variant
from onnx_inlay.errors import InputError, ModelError, VerificationError
from onnx_inlay.feeds.given import Given
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed

_HELD_OUT, _MOST_HELD_OUT = 5, 8
"""One feed in this many is not calibrated on. Each takes a run of the emulator."""


def settle(evaluator: Evaluator, builds: bool) -> Variant:
    job, devices, checks = evaluator.job, evaluator.devices, evaluator.checks
    asked = str(evaluator.policy.quantize)
    calibrating, held_out = _divided(job.samples)
    with devices.with_floats() as floats:
        fit, floating = _float_forms(evaluator.on(floats, Checks()))
        graph, feeds = fit.graph, [each.read() for each in held_out]
        arithmetic = devices.npu.target.arithmetic
        yardstick = Yardstick(job, graph, feeds, devices.cpu, arithmetic, checks.metric)
        quantiser = _calibrated(fit, [each.read for each in calibrating], evaluator)
        chooser = Chooser(evaluator, fit, floating, quantiser, yardstick)
        trials = chooser.trials(asked)
        ranked = chooser.ranked(trials, asked)
        chosen, built, found = _first_to_hold(ranked, evaluator, yardstick, builds)
        counts = len(calibrating), len(held_out)
        trade = trade_of(asked, trials, chosen, found, quantiser, fit.prepared, checks, counts)
        plan = replace(built.plan, precision=with_misses(trade, ranked))
        if chosen.name != FLOAT:
            plan = _with_the_fit(plan, fit)
    if plan.verification and built.was_compared:
        labels = f"{len(held_out)} held-out feeds" if held_out[1:] else held_out[0].label
        judged = against_the_float_model(plan.verification, found, labels, checks)
        checks.require(judged)
        plan = replace(plan, verification=judged)
    return built._replace(plan=plan)


def _divided(samples: Sequence[Given]) -> tuple[list[Given], list[Given]]:
    """A lone feed must serve for both."""
    step = max(_HELD_OUT, len(samples) // _MOST_HELD_OUT)
    held = range(len(samples) - 1, -1, -step)[:_MOST_HELD_OUT]
    calibrating = [each for position, each in enumerate(samples) if position not in held]
    return calibrating or list(samples), [samples[position] for position in reversed(held)]


def _float_forms(evaluator: Evaluator) -> tuple[Evaluation, Evaluation]:
    """The graph to quantise, and the one that would run in float."""
    recipe = opening_recipe(evaluator, builds=True)
    _refuse_all_but_float32(evaluator(recipe), evaluator.job)
    unrecorded = Repairs(Checks(), evaluator.devices.npu.target)
    fitter = evaluator.on(evaluator.devices, Checks(), library.BEFORE_QUANTISING)
    fit = Search(fitter, finders.for_fitting(fitter), unrecorded).run(recipe)
    steps = finders.finders_for(evaluator, builds=False)
    return fit, Search(evaluator, steps, unrecorded).run(recipe)


def _refuse_all_but_float32(plain: Evaluation, job: Job) -> None:
    graph = plain.graph
    has_qdq = any(map(graph.is_qdq, range(len(graph.nodes))))
    if has_qdq or graph.quantises_activations(graph.live):
        raise ModelError(
            f"{job.source.name} is quantised already. Drop --quantize, or give its float model."
        )
    if not any(operands.roles(graph, node) for node in graph.live):
        raise ModelError(
            f"{job.source.name} computes nothing in float32. Drop --quantize, or give its "
            "float32 export."
        )


def _calibrated(
    fit: Evaluation, samples: list[Callable[[], Feed]], evaluator: Evaluator
) -> Quantiser:
    graph, devices = fit.graph, evaluator.devices
    pinned = {node for pin in fit.pins for node in graph.named(pin.nodes)}
    nodes = [node for node in operands.quantisable(graph) if node in fit.cut.on_npu - pinned]
    progress = partial(evaluator.progress, "calibrating")
    job = evaluator.job
    extremes = job.feeds[-3:] if job.sizes.bounded_dims else ()  # the shortest to the longest
    samples = [*samples, *(partial(dict, feed) for feed in extremes)]
    try:
        found = calibrate(graph, nodes, samples, devices.cpu, progress)
    except ChildError as error:
        raise InputError(
            f"{evaluator.job.source.name} fails on the CPU with one of the feeds: "
            f"{plain_message(error)}. Give inputs that it accepts."
        ) from None
    evaluator.progress("rounding the weights", 0, 1)
    return Quantiser(fit.prepared, nodes, found, devices)


def _first_to_hold(
    ranked: Sequence[Trial], evaluator: Evaluator, yardstick: Yardstick, builds: bool
) -> tuple[Trial, Variant, Fidelity]:
    """The NPU may miss a demand that the simulation met. If all miss it, the most accurate."""
    checks, tried = evaluator.checks, list[tuple[Trial, Variant, Fidelity]]()
    for trial in ranked:
        if tried and not meets(trial.fidelity, checks):
            break
        built = _built(trial, evaluator, builds)
        found = _on_the_npu(built.evaluation, yardstick) if built.was_compared else trial.fidelity
        if meets(found, checks):
            return trial, built, found
        tried.append((trial, built, found))
    trial, built, found = max(tried, key=lambda each: (each[2].metric or 0, each[2].snr_db))
    how = f"with --quantize {evaluator.policy.quantize}"
    checks.require_reached(found.snr_db, found.metric, how)
    return trial, built, found


def _built(trial: Trial, evaluator: Evaluator, builds: bool) -> Variant:
    """A quantised artifact is first checked against its QDQ graph, as any other would be."""
    own = evaluator if trial.name == FLOAT else trial.planned.evaluator
    repairs = Repairs(own.checks, own.devices.npu.target)
    recipe = opening_recipe(own, builds=builds) if trial.name == FLOAT else trial.planned.recipe
    return variant.settle(own, repairs, recipe, builds)


def _on_the_npu(built: Evaluation, yardstick: Yardstick) -> Fidelity:
    built.progress("running the artifact on the held-out feeds", 0, 1)
    if isinstance(outputs := built.run(yardstick.feeds), ChildError):
        raise VerificationError(
            f"the artifact fails on a held-out feed: {plain_message(outputs)}. "
            "Compile it with that feed first, and without --quantize, to find the cause."
        )
    return yardstick.of(outputs)


def _with_the_fit(plan: Plan, fit: Evaluation) -> Plan:
    speed = plan.speed and replace(plan.speed, untuned_us=fit.untuned.time or plan.speed.untuned_us)
    return replace(plan, rewrites=[*rewrite_rows(fit.prepared), *plan.rewrites], speed=speed)
