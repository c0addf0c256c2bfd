"""`plan` and `compile`: prepare, survey, cut, build, verify, repair, publish."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnx_inlay.artifact.plan import Plan
from onnx_inlay.artifact.publishing import refuse_overwriting, staged_model
from onnx_inlay.compiler.compilation import Checks, Compilation
from onnx_inlay.compiler.job import Inputs, Job, Policy, read_job
from onnx_inlay.compiler.partition.cut import cut
from onnx_inlay.compiler.partition.placement import Placement
from onnx_inlay.compiler.partition.reasons import ineligible
from onnx_inlay.compiler.partition.survey import Surveyor
from onnx_inlay.compiler.plan_builder import account
from onnx_inlay.compiler.prepare.observed_sizes import observe_sizes
from onnx_inlay.compiler.prepare.prepared import Prepared, prepare
from onnx_inlay.compiler.verify.end_to_end import preparation_fault
from onnx_inlay.compiler.verify.reference import Answers, Reference, UnverifiableError
from onnx_inlay.compiler.workshop import Progress, Workshop, open_workshop
from onnx_inlay.errors import InputError, VerificationError
from onnx_inlay.formats.source import StrPath
from onnx_inlay.targets.protocol import Target


def plan(
    model: StrPath,
    target: Target,
    *,
    dims: Mapping[str, int | str] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    inputs: Inputs | None = None,
    cpu: str | Sequence[str] = (),
    max_partitions: int | None = None,
    keep_idle: bool = False,
    timeout: float = 600,
    cache: bool | StrPath = True,
    progress: Progress | None = None,
) -> Plan:
    """Say where each node of an `.onnx` or `.ort` model would run, without building anything.

    The arguments are those of `compile`.
    """
    policy = Policy([cpu] if isinstance(cpu, str) else cpu, max_partitions, keep_idle)
    job = read_job(model, dims, shapes, inputs)
    with open_workshop(target, cache, timeout, 1, progress) as shop:
        prepared, surveyor, placement = _survey(job, policy, shop)
        return account(job, target, prepared, placement, cut(surveyor, placement, policy, shop))


def compile(
    model: StrPath,
    output: StrPath,
    target: Target,
    *,
    dims: Mapping[str, int | str] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    inputs: Inputs | None = None,
    cpu: str | Sequence[str] = (),
    max_partitions: int | None = None,
    keep_idle: bool = False,
    verify: bool = True,
    min_snr: float | None = None,
    strict: bool = False,
    save_failures: StrPath | None = None,
    timeout: float = 600,
    jobs: int | None = None,
    cache: bool | StrPath = True,
    progress: Progress | None = None,
) -> Plan:
    """Divide a model between the target and the CPU, verify it, and save it for stock ONNX Runtime.

    Args:
        model: An `.onnx` or `.ort` file.
        output: Where the artifact goes. Its side files go beside it.
        target: Such as `Qnn(soc="SM8750")`.
        dims: A size for each named free dimension, or "dynamic" to keep it free.
        shapes: Whole shapes by input, for dimensions that have no name.
        inputs: Feeds or `.npz` files to verify with. They also supply dimensions.
        cpu: Globs of node names or op types to keep on the CPU.
        max_partitions: Keep only this many NPU partitions: those with the most compute.
        keep_idle: Keep NPU partitions that only move, cast or quantise data.
        verify: Compare each partition and the finished artifact with the CPU.
        min_snr: Demand this many decibels of each, in place of the automatic judgement.
        strict: Raise `VerificationError` instead of repairing.
        save_failures: A folder for each fault's minimal model and inputs.
        timeout: Seconds that the target may take over one survey, build or run.
        jobs: How many pieces to build at once. By default one for each CPU, up to four.
        cache: Keep built pieces for later compiles. True, False or a folder.
        progress: Called with a step's name, and how many of how many parts of it are done.
    """
    policy = Policy([cpu] if isinstance(cpu, str) else cpu, max_partitions, keep_idle)
    job, output = read_job(model, dims, shapes, inputs), Path(output)
    refuse_overwriting(output, job.files)
    if min_snr is not None and not (verify and math.isfinite(min_snr)):
        raise InputError("--min-snr needs a number of decibels, and cannot go with --no-verify.")
    jobs = min(os.cpu_count() or 1, 4) if jobs is None else jobs
    with open_workshop(target, cache, timeout, jobs, progress) as shop:
        prepared, surveyor, placement = _survey(job, policy, shop)
        answers, why_not = _answers(job, shop) if verify else (None, "--no-verify")
        _refuse_frozen_inputs(job, prepared)
        reference = Reference(prepared.graph, answers, shop) if answers else None
        if answers and reference and (fault := preparation_fault(prepared.graph, reference)):
            prepared, surveyor, placement = _survey(job, policy, shop, as_written=fault)
            reference = Reference(prepared.graph, answers, shop)
            if fault := preparation_fault(prepared.graph, reference):
                raise VerificationError(
                    f"{job.source.name} cannot be prepared: {fault}. Check the dimensions given."
                )
        failures = Path(save_failures) if save_failures else None
        checks = Checks(reference, why_not, shop.host(), min_snr, strict, failures)
        with staged_model(output) as path:
            return Compilation(job, prepared, surveyor, placement, checks, shop).write(path, policy)


def _survey(
    job: Job, policy: Policy, shop: Workshop, as_written: str | None = None
) -> tuple[Prepared, Surveyor, Placement]:
    bake: list[str] = []
    while True:
        shop.progress("preparing", 0, 1)
        prepared = prepare(job, shop, bake, as_written)
        shop.host()  # a plugin that cannot start must not pass for one that refuses everything
        shop.progress("surveying", 0, 1)
        surveyor = Surveyor(prepared.graph, shop)
        placement = surveyor.first_placement(
            ineligible(prepared.graph, prepared.origins, job.sizes)
        )
        if bake or not (bake := sorted(surveyor.refused_constants)):
            prepared.notes.extend(observe_sizes(job, prepared.graph, shop))
            surveyor.pin(placement, prepared.origins, policy.pins)
            return prepared, surveyor, placement


def _answers(job: Job, shop: Workshop) -> tuple[Answers | None, str | None]:
    if shop.host() == "compile-only":
        return None, "this host can compile for the NPU, but not run the result"
    shop.progress("running the source on the CPU", 0, 1)
    try:
        return Answers(job, shop), None
    except UnverifiableError as error:
        return None, str(error)


def _refuse_frozen_inputs(job: Job, prepared: Prepared) -> None:
    taken = {value.name for value in prepared.graph.model.graph.input}
    if frozen := sorted({name for feed in job.feeds for name in feed} - taken):
        raise InputError(
            f"a feed overrides the initializer {frozen[0]!r}, which the artifact holds as a "
            "constant. Leave it out, or export the model with it as a plain input."
        )
