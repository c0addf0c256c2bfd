"""The stage that writes the variants' files, and at last their plans."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnx_inlay.artifact import plan as record
from onnx_inlay.artifact.plan import Plan
from onnx_inlay.compiler.emit.assembly import Part, assemble, store_plan
from onnx_inlay.compiler.emit.saved_graph import save_graph
from onnx_inlay.compiler.emit.sharing import share_weights
from onnx_inlay.compiler.execution.built import Built
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.placing import Variant
from onnx_inlay.compiler.request import Packaging
from onnx_inlay.errors import CompileError
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.targets.abilities import chips_of


def package(
    variants: Sequence[Variant],
    paths: Sequence[Path],
    packaging: Packaging,
    devices: Devices,
    progress: Progress,
) -> list[str | None]:
    """Write each variant but for its plan. Returns the target's note on each, if it has one."""
    parts = [
        _part(each, path, devices, progress) for each, path in zip(variants, paths, strict=True)
    ]
    with devices.store.scratch() as scratch:
        if packaging.share_weights and any(part.built for part in parts):
            progress("building the variants over one set of weights", 0, 1)
            inputs = [each.evaluation.inputs if each.exam.end else None for each in variants]
            parts = share_weights(parts, inputs, packaging.sharing, scratch, devices)
        return assemble(parts, devices, packaging)


def _part(variant: Variant, path: Path, devices: Devices, progress: Progress) -> Part:
    best = variant.evaluation
    built = best.built if best.devices.npu is devices.npu else _built(best.cut, devices, progress)
    return Part(best.cut, built, path, best.recipe.sizes.bounds, variant.exam.job.conversion)


def _built(cut: Cut, devices: Devices, progress: Progress) -> list[Built]:
    """Build the partitions for other chips than the one that they were found on."""
    npu, socs = devices.npu, ", ".join(chip.soc for chip in chips_of(devices.npu.target))
    cure = "Compile for each chip alone, which repairs what that one needs."
    try:
        built = npu.each(
            npu.build_partition, cut.pieces(), partial(progress, f"building for {socs}")
        )
    except ChildError as error:
        raise CompileError(f"building for {socs} failed: {plain_message(error)}. {cure}") from None
    if any(piece.declined or piece.added for piece in built):
        raise CompileError(f"building for {socs}, the plugin left nodes out. {cure}")
    return built


def save_graphs(variants: Sequence[Variant], paths: Sequence[Path]) -> None:
    for each, path in zip(variants, paths, strict=False):
        save_graph(each.evaluation.cut, each.evaluation.recipe, path)


def store_plans(plans: Sequence[Plan], paths: Sequence[Path]) -> list[Plan]:
    """Give each file its plan, with the list of all the variants."""
    plans = listed(plans, [path.name for path in paths])
    for plan, path in zip(plans, paths, strict=True):
        store_plan(path, plan)
    return plans


def listed(plans: Sequence[Plan], files: Sequence[str | None]) -> list[Plan]:
    """Give each plan the list of all the variants, if there are several."""
    variants = [
        record.Variant(
            plan.dims | plan.bounds,
            file,
            len(plan.npu_partitions),
            plan.npu_share,
            plan.verification.status if plan.verification else None,
            plan.verification.snr_db if plan.verification else None,
            plan.speed.device_ms if plan.speed else None,
            plan.verification,
        )
        for plan, file in zip(plans, files, strict=True)
    ]
    return [replace(plan, variants=variants if len(plans) > 1 else []) for plan in plans]


def variant_paths(variants: Sequence[Variant], first: Path) -> list[Path]:
    """Name them after the dimensions that tell them apart, or else by number."""
    named = [each.plan.dims | each.plan.bounds for each in variants]
    telling = [dim for dim in named[0] if len({dims.get(dim) for dims in named}) > 1]
    labels = [".".join(f"{dim}-{dims.get(dim)}" for dim in telling) for dims in named]
    if len(set(labels)) < len(labels) or not all(re.fullmatch(r"[\w.-]{1,80}", x) for x in labels):
        labels = [f"variant-{number}" for number in range(1, len(variants) + 1)]
    return [first, *(first.with_stem(f"{first.stem}.{label}") for label in labels[1:])]
