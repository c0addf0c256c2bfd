"""`plan`, `compile` and `verify`: read the caller's arguments, and start the work."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx_inlay.artifact.manifest import MANIFEST_KEY, Manifest, stored_plan
from onnx_inlay.artifact.plan import Plan, Verification
from onnx_inlay.artifact.publishing import refuse_overwriting, staged_model
from onnx_inlay.compiler import driver
from onnx_inlay.compiler.assembly import store_plan
from onnx_inlay.compiler.execution.devices import Progress, open_devices
from onnx_inlay.compiler.job import Checks, Inputs, Policy, read_job, read_job_of, read_original
from onnx_inlay.compiler.recipe import Recipe
from onnx_inlay.compiler.stages import Stages
from onnx_inlay.compiler.verify.finished import check_artifact
from onnx_inlay.errors import ArtifactError
from onnx_inlay.formats.source import Source, StrPath
from onnx_inlay.targets import target_named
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
    rewrite: bool = True,
    const: Mapping[str, Any] | None = None,
    timeout: float = 600,
    cache: bool | StrPath = True,
    progress: Progress | None = None,
) -> Plan:
    """Say where each node of an `.onnx` or `.ort` model would run, without building anything.

    The arguments are those of `compile`.
    """
    policy = Policy([cpu] if isinstance(cpu, str) else cpu, max_partitions, keep_idle, rewrite)
    job = read_job(model, dims, shapes, inputs, const)
    with open_devices(target, cache, timeout, 1) as devices:
        stages = Stages(job, policy, Checks(), devices, progress, None)
        return driver.run(stages, Recipe(job.sizes))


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
    rewrite: bool = True,
    const: Mapping[str, Any] | None = None,
    verify: bool = True,
    min_snr: float | None = None,
    strict: bool = False,
    save_failures: StrPath | None = None,
    reference: StrPath | None = None,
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
        rewrite: Give nodes an equivalent form where that keeps them on the NPU.
        const: Values for inputs that become constants. The artifact no longer takes them.
        verify: Compare each partition and the finished artifact with the CPU.
        min_snr: Demand this many decibels of each output.
        strict: Raise `VerificationError` instead of repairing.
        save_failures: A folder for each fault's minimal model and inputs.
        reference: The float model that this one was quantised from, to compare with too.
        timeout: Seconds that the target may take over one survey, build or run.
        jobs: How many pieces to build at once. By default one for each CPU, up to four.
        cache: Keep built pieces for later compiles. True, False or a folder.
        progress: Called with a step's name, and how many of how many parts of it are done.
    """
    policy = Policy([cpu] if isinstance(cpu, str) else cpu, max_partitions, keep_idle, rewrite)
    job, output = read_job(model, dims, shapes, inputs, const), Path(output)
    original = read_original(reference, job)
    refuse_overwriting(output, [*job.files, *(original.files if original else ())])
    failures = Path(save_failures) if save_failures else None
    checks = Checks(verify, min_snr, strict, failures, original)
    jobs = min(os.cpu_count() or 1, 4) if jobs is None else jobs
    with open_devices(target, cache, timeout, jobs) as devices, staged_model(output) as path:
        stages = Stages(job, policy, checks, devices, progress, path)
        result = driver.run(stages, Recipe(job.sizes))
        store_plan(path, result)
    return result


def verify(
    artifact: StrPath,
    source: StrPath,
    *,
    inputs: Inputs | None = None,
    reference: StrPath | None = None,
    timeout: float = 600,
    cache: bool | StrPath = True,
    progress: Progress | None = None,
) -> Verification:
    """Check an artifact against the model that it was compiled from, on this machine.

    The result's `status` is "verified", "inconclusive" or "failed". The keywords are `compile`'s.
    """
    compiled = Source.from_file(artifact)
    stored = stored_plan(compiled)
    if stored is None:
        raise ArtifactError(f"{compiled.name} is not an artifact. Give what `inlay compile` wrote.")
    placed = Plan.from_json(stored, compiled.name)
    manifest = Manifest.loads(compiled.outline.metadata[MANIFEST_KEY], compiled.name)
    job = read_job_of(compiled, source, inputs, placed.constants)
    original = read_original(reference, job)
    target = target_named(manifest.target, manifest.soc)
    with open_devices(target, cache, timeout, 1) as devices:
        manifest.check_side_files(compiled, devices.store.fingerprint)
        report = progress or (lambda *_: None)
        return check_artifact(Path(compiled.given), placed, job, original, devices, report)
