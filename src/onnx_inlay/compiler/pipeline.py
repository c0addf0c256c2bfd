"""A compile, from jobs to files that are ready to publish.

    pad -> prepare -> for each precision, best first: quantise -> place -> package -> accept

Each stage has a file of its own, which the imports below name.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from onnx_inlay.artifact.overwriting import check_variants
from onnx_inlay.artifact.plan import Plan, Verification
from onnx_inlay.compiler.accept import accept, blaming, require, with_verification
from onnx_inlay.compiler.advice.adviser import advise
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.packaging import listed, package, save_graphs, store_plans, variant_paths
from onnx_inlay.compiler.placing import Variant, place
from onnx_inlay.compiler.prepare.fused_ops.expansion import runnable
from onnx_inlay.compiler.preparing import prepare
from onnx_inlay.compiler.quantising import precisions
from onnx_inlay.compiler.request import Job, Request
from onnx_inlay.compiler.search.repairs import Repairs
from onnx_inlay.compiler.spanning import accept_on_each_chip, for_each_chip


class Destination(NamedTuple):
    staged: Path
    """Where the first variant is written. The caller publishes its folder."""
    output: Path
    """What it will then be called."""
    graph: Path | None = None


def plan(jobs: Sequence[Job], request: Request, devices: Devices, progress: Progress) -> Plan:
    """Give the first variant's plan. Nothing is built."""
    variants = find_variants(jobs, request, devices, progress)
    return listed([each.plan for each in variants], [None] * len(variants))[0]


def compile(
    jobs: Sequence[Job],
    request: Request,
    to: Destination,
    devices: Devices,
    progress: Progress,
) -> list[Plan]:
    """Write every variant with its plan, or raise if one misses its marks."""
    assert request.packaging is not None
    variants = find_variants(jobs, request, devices, progress)
    paths = variant_paths(variants, to.staged)
    graphs = variant_paths(variants, to.graph) if to.graph else []
    check_variants(variant_paths(variants, to.output), graphs)

    if devices.spans_chips:
        found = accept_on_each_chip(variants, paths, request, devices, progress)
        notes = package(variants, paths, request.packaging, devices, progress)
        return _finished(variants, found, notes, paths, graphs)

    # The emulator cannot load shared weights, so files without them stand in.
    unshared = replace(request.packaging, share_weights=False)
    notes = package(variants, paths, unshared, devices, progress)
    exams = [each.exam for each in variants]
    found = [accept(*each, devices, progress) for each in zip(paths, exams, strict=True)]
    for variant, verification in zip(variants, found, strict=True):
        with blaming(with_verification(variant.plan, verification, None)):
            require(verification, request, jobs[0].source.name)
    if request.packaging != unshared:
        notes = package(variants, paths, request.packaging, devices, progress)

    return _finished(variants, found, notes, paths, graphs)


def _finished(
    variants: Sequence[Variant],
    found: Sequence[Verification],
    notes: Sequence[str | None],
    paths: Sequence[Path],
    graphs: Sequence[Path],
) -> list[Plan]:
    save_graphs(variants, graphs)
    rows = zip((each.plan for each in variants), found, notes, strict=True)
    return store_plans([with_verification(*row) for row in rows], paths)


def find_variants(
    jobs: Sequence[Job], request: Request, devices: Devices, progress: Progress
) -> list[Variant]:
    """Give each job its best precision and recipe. Each inherits the cures of the one before."""
    if devices.spans_chips:
        with devices.standing_in() as least_able:
            found = find_variants(jobs, request, least_able, progress)
        return [for_each_chip(each, devices.npu.target) for each in found]
    variants: list[Variant] = []
    repairs = Repairs(request.checks, devices.npu.target)
    for job in (runnable(job, devices.cpu) for job in jobs):
        source = prepare(job, request, variants, len(jobs), devices, progress)
        with precisions(source) as choice:
            for candidate in choice.best_first():
                if choice.will_do(place(candidate, repairs, partial(advise, job, request.policy))):
                    break
            variants.append(choice.best())
    return variants
