"""The stage that pads a job's model and prepares it, and refuses what could never be accepted."""

from collections.abc import Sequence
from dataclasses import replace

from onnx_inlay.compiler import forecast
from onnx_inlay.compiler.compare.status import Evidence, status
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.interface.integers import integer_edges
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.padding.lengths import at_several_lengths, within_bounds
from onnx_inlay.compiler.placing import Candidate, Variant
from onnx_inlay.compiler.prepare.prepared import Preparer
from onnx_inlay.compiler.recipe import Recipe
from onnx_inlay.compiler.request import Job, Packaging, Request
from onnx_inlay.compiler.search.evaluator import Evaluator
from onnx_inlay.compiler.search.first_recipe import first_recipe, inheriting
from onnx_inlay.errors import InputError
from onnx_inlay.targets.abilities import SpansChips


def prepare(
    job: Job,
    request: Request,
    earlier: Sequence[Variant],
    count: int,
    devices: Devices,
    progress: Progress,
) -> Candidate:
    """Give the model as it is, with the cures of the `earlier` ones of `count` variants."""
    if count > 1:
        progress(f"variant {len(earlier) + 1} of {count}", 0, 1)
        packaging = request.packaging or Packaging()
        job = replace(job, shares_tables=not (packaging.embed or packaging.share_weights))
    evaluator = _padded(job, request, devices, progress)
    recipe = first_recipe(evaluator, builds=request.builds)
    prepared = evaluator.preparer.prepare(recipe)
    _refuse_integer_edges_without_integers(prepared.graph, job, request)
    _refuse_floats_that_a_chip_lacks(prepared.graph, job, request, devices)
    if request.builds and evaluator.unverifiable:
        unchecked = Evidence(unchecked=evaluator.unverifiable)
        request.checks.require(status(unchecked, request.checks.demands))
    elif request.builds:
        feeds = max(len(evaluator.job.feeds), 1)
        forecast.announce(evaluator.emulation(prepared.graph), feeds, count - len(earlier))
    if earlier and not request.policy.quantize:
        recipe = inheriting(recipe, prepared, earlier[-1].evaluation)
    return Candidate(evaluator, recipe)


def _refuse_integer_edges_without_integers(graph: Graph, job: Job, request: Request) -> None:
    if request.policy.integer_io and not (request.policy.quantize or integer_edges(graph, ())):
        raise InputError(
            f"--integer-io is for a quantised artifact, and {job.source.name} quantises no input "
            "or output. Pass --quantize too, or drop the flag."
        )


def _refuse_floats_that_a_chip_lacks(
    graph: Graph, job: Job, request: Request, devices: Devices
) -> None:
    """One such chip among several would keep the model off all their NPUs."""
    target = devices.npu.target
    lacking = target.lacking_floats if isinstance(target, SpansChips) else ()
    if lacking and not (request.policy.quantize or graph.quantises_activations(graph.live)):
        raise InputError(
            f"{' and '.join(lacking)} cannot run {job.source.name} in float, for want of fp16. "
            "Pass --quantize auto with --inputs, or leave such chips out of --soc."
        )


def _padded(job: Job, request: Request, devices: Devices, progress: Progress) -> Evaluator:
    if not job.sizes.bounds:
        return Evaluator(job, request, devices, progress)
    progress("padding", 0, 1)
    job = at_several_lengths(job, devices.cpu)
    preparer = Preparer(job, devices.store, devices.cpu)
    padded = preparer.prepare(preparer.workable(Recipe(job.sizes))).graph
    if request.checks.effort == "thorough" and job.sizes.bounded_dims:
        feeds = [*job.feeds[:-1], *job.size_feeds[2:], job.feeds[-1]]
        labels = ["other sizes"] * len(job.size_feeds[2:])
        labels = [*job.feed_labels[:-1], *labels, job.feed_labels[-1]]
        job = replace(job, feeds=feeds, feed_labels=labels)
    evaluator = Evaluator(within_bounds(job, padded, devices.cpu), request, devices, progress)
    evaluator.preparer = preparer
    return evaluator
