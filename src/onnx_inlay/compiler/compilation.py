"""One compile: run the driver for each variant, and put their artifacts together."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnx_inlay.artifact.plan import Plan, Variant
from onnx_inlay.compiler import driver
from onnx_inlay.compiler.assembly import Part, assemble, store_plan
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.job import Checks, Job, Packaging, Policy
from onnx_inlay.compiler.recipe import Recipe
from onnx_inlay.compiler.sharing import share_weights
from onnx_inlay.compiler.stages import Settled, Stages


def settle(
    jobs: Sequence[Job],
    policy: Policy,
    checks: Checks,
    devices: Devices,
    progress: Progress,
    path: Path | None = None,
) -> list[Settled]:
    """`path` is where each is built for its check. Without one they are only planned."""
    done: list[Settled] = []
    for job in jobs:
        if jobs[1:]:
            progress(f"variant {len(done) + 1} of {len(jobs)}", 0, 1)
        stages = Stages(job, policy, checks, devices, progress, path, done[-1] if done else None)
        done.append(driver.run(stages, Recipe(job.sizes)))
    return done


def package(
    done: Sequence[Settled], path: Path, packaging: Packaging, devices: Devices, progress: Progress
) -> list[Plan]:
    """Write every variant beside `path`, which is the first. Their plans are not stored yet."""
    paths = [path.with_name(name) for name in _file_names(done, path.name)]
    plans = listed(done, [each.name for each in paths])
    if len(done) == 1 and not (packaging.embed or packaging.share_weights):
        return plans  # what was checked is the artifact already
    parts = [Part(one.cut, one.built, each) for one, each in zip(done, paths, strict=True)]
    if not (packaging.share_weights and any(part.built for part in parts)):
        assemble(parts, devices, packaging)
        return plans
    progress("building the variants over one set of weights", 0, 1)
    with devices.store.scratch() as scratch:
        assemble(share_weights(parts, done, scratch, devices), devices, packaging)
    return [_not_reloaded(plan) for plan in plans]


def store_plans(plans: Sequence[Plan], path: Path) -> None:
    names = [variant.file for variant in plans[0].variants] or [path.name]
    for plan, name in zip(plans, names, strict=True):
        store_plan(path.with_name(str(name)), plan)


def listed(done: Sequence[Settled], files: Sequence[str | None]) -> list[Plan]:
    """Each plan, with the list of all the variants if there are several."""
    variants = [
        Variant(
            one.plan.dims,
            file,
            len(one.plan.npu_partitions),
            one.plan.npu_share,
            one.plan.verification.status if one.plan.verification else None,
            one.plan.verification.snr_db if one.plan.verification else None,
        )
        for one, file in zip(done, files, strict=True)
    ]
    return [replace(one.plan, variants=variants if done[1:] else []) for one in done]


def _file_names(done: Sequence[Settled], first: str) -> list[str]:
    """After the dimensions that tell them apart, or else by number."""
    named, name = [one.plan.dims for one in done], Path(first)
    telling = [dim for dim in named[0] if len({dims.get(dim) for dims in named}) > 1]
    labels = [".".join(f"{dim}-{dims.get(dim)}" for dim in telling) for dims in named]
    if len(set(labels)) < len(labels) or not all(re.fullmatch(r"[\w.-]{1,80}", x) for x in labels):
        labels = [f"variant-{number}" for number in range(1, len(done) + 1)]
    return [first, *(f"{name.stem}.{label}{name.suffix}" for label in labels[1:])]


def _not_reloaded(plan: Plan) -> Plan:
    found = plan.verification
    if found is None or found.status == "not verified":
        return plan
    caveat = "the shared weights ran where they were built, and reloading them was not checked"
    return replace(
        plan, verification=replace(found, reason="; ".join(filter(None, [caveat, found.reason])))
    )
