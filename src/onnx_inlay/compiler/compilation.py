"""One compile: settle each variant, and put their artifacts together."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnx_inlay.artifact import plan as record
from onnx_inlay.artifact.plan import Plan
from onnx_inlay.compiler import quantised_variant, variant
from onnx_inlay.compiler.emit.assembly import Part, assemble, store_plan
from onnx_inlay.compiler.emit.saved_graph import save_graph
from onnx_inlay.compiler.emit.sharing import share_weights
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.padding.lengths import at_several_lengths, within_bounds
from onnx_inlay.compiler.prepare.prepared import Preparer
from onnx_inlay.compiler.recipe import Recipe
from onnx_inlay.compiler.request import Checks, Job, Packaging, Policy
from onnx_inlay.compiler.search.evaluation import Evaluator
from onnx_inlay.compiler.search.opening import inheriting, opening_recipe
from onnx_inlay.compiler.search.repairs import Repairs
from onnx_inlay.compiler.variant import Variant


def settle(
    jobs: Sequence[Job],
    policy: Policy,
    checks: Checks,
    devices: Devices,
    progress: Progress,
    *,
    builds: bool = True,
) -> list[Variant]:
    done: list[Variant] = []
    repairs = Repairs(checks, devices.npu.target)
    for job in jobs:
        if jobs[1:]:
            progress(f"variant {len(done) + 1} of {len(jobs)}", 0, 1)
        evaluator = _evaluator(job, policy, checks, devices, progress)
        if policy.quantize:
            done.append(quantised_variant.settle(evaluator, builds))
            continue
        recipe = opening_recipe(evaluator, builds=builds)
        if done:
            recipe = inheriting(recipe, evaluator.preparer.prepare(recipe), done[-1].evaluation)
        done.append(variant.settle(evaluator, repairs, recipe, builds))
    return done


def _evaluator(
    job: Job, policy: Policy, checks: Checks, devices: Devices, progress: Progress
) -> Evaluator:
    if not job.sizes.bounds:
        return Evaluator(job, policy, checks, devices, progress)
    progress("padding", 0, 1)
    job = at_several_lengths(job, devices.cpu)
    preparer = Preparer(job, devices.store, devices.cpu)
    padded = preparer.prepare(preparer.workable(Recipe(job.sizes))).graph
    evaluator = Evaluator(
        within_bounds(job, padded, devices.cpu), policy, checks, devices, progress
    )
    evaluator.preparer = preparer
    return evaluator


def package(
    done: Sequence[Variant], path: Path, packaging: Packaging, devices: Devices, progress: Progress
) -> list[Plan]:
    """Write every variant beside `path`, which is the first. Their plans are not stored yet."""
    paths = variant_paths(done, path)
    plans = listed(done, [each.name for each in paths])
    best = (one.evaluation for one in done)
    parts = [
        Part(one.cut, one.built, each, one.recipe.sizes.bounds)
        for one, each in zip(best, paths, strict=True)
    ]
    with devices.store.scratch() as scratch:
        if packaging.share_weights and any(part.built for part in parts):
            progress("building the variants over one set of weights", 0, 1)
            inputs = [one.evaluation.inputs if one.was_compared else None for one in done]
            parts = share_weights(parts, inputs, scratch, devices)
            plans = [_not_reloaded(plan) for plan in plans]
        notes = assemble(parts, devices, packaging)
    pairs = zip(plans, notes, strict=True)
    return [replace(plan, notes=[*plan.notes, note]) if note else plan for plan, note in pairs]


def save_graphs(done: Sequence[Variant], path: Path | None) -> None:
    for one, each in zip(done, variant_paths(done, path) if path else (), strict=False):
        save_graph(one.evaluation.prepared, one.evaluation.recipe, each)


def store_plans(plans: Sequence[Plan], path: Path) -> None:
    names = [variant.file for variant in plans[0].variants] or [path.name]
    for plan, name in zip(plans, names, strict=True):
        store_plan(path.with_name(str(name)), plan)


def listed(done: Sequence[Variant], files: Sequence[str | None]) -> list[Plan]:
    """Each plan, with the list of all the variants if there are several."""
    variants = [
        record.Variant(
            one.plan.dims | one.plan.bounds,
            file,
            len(one.plan.npu_partitions),
            one.plan.npu_share,
            one.plan.verification.status if one.plan.verification else None,
            one.plan.verification.snr_db if one.plan.verification else None,
        )
        for one, file in zip(done, files, strict=True)
    ]
    return [replace(one.plan, variants=variants if done[1:] else []) for one in done]


def variant_paths(done: Sequence[Variant], first: Path) -> list[Path]:
    """Named after the dimensions that tell them apart, or else by number."""
    named = [one.plan.dims | one.plan.bounds for one in done]
    telling = [dim for dim in named[0] if len({dims.get(dim) for dims in named}) > 1]
    labels = [".".join(f"{dim}-{dims.get(dim)}" for dim in telling) for dims in named]
    if len(set(labels)) < len(labels) or not all(re.fullmatch(r"[\w.-]{1,80}", x) for x in labels):
        labels = [f"variant-{number}" for number in range(1, len(done) + 1)]
    return [first, *(first.with_stem(f"{first.stem}.{label}") for label in labels[1:])]


def _not_reloaded(plan: Plan) -> Plan:
    found = plan.verification
    if found is None or found.status == "not verified":
        return plan
    caveat = "the shared weights ran where they were built, and reloading them was not checked"
    return replace(
        plan, verification=replace(found, reason="; ".join(filter(None, [caveat, found.reason])))
    )
