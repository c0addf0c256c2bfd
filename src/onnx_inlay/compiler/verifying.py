"""`inlay verify`: hold a finished artifact to its compile's marks, on this machine."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from onnx_inlay.artifact.plan import Plan, Verification
from onnx_inlay.artifact.stored import Stored
from onnx_inlay.compiler.accept import Exam, accept
from onnx_inlay.compiler.compare.end_to_end import EndToEnd
from onnx_inlay.compiler.compare.marks import Quantised
from onnx_inlay.compiler.compare.noise_model import NoiseModel
from onnx_inlay.compiler.compare.oracle import Oracle
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.compare.samples import Samples, UnverifiableError, choose_samples
from onnx_inlay.compiler.compare.status import Evidence
from onnx_inlay.compiler.diagnose.ruinous_scales import ruinous_scales
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.execution.emulation import Emulation, seconds
from onnx_inlay.compiler.prepare.fused_ops.expansion import runnable
from onnx_inlay.compiler.prepare.prepared import Prepared, Preparer
from onnx_inlay.compiler.recipe import FLOAT, Recipe
from onnx_inlay.compiler.request import Checks, Job
from onnx_inlay.errors import ArtifactError, VerificationError
from onnx_inlay.feeds.conversions import encoded, feed_for_source
from onnx_inlay.ort.sessions import Feed, open_stock
from onnx_inlay.targets.abilities import Loads
from onnx_inlay.targets.protocol import Arithmetic

_TIMED_RUNS = 20


def refuse_this_host(artifact: Stored, target: Loads, devices: Devices) -> None:
    """Raise if this machine's NPU, or its emulator, cannot load the artifact."""
    name, manifest, is_a_device = (
        artifact.source.name,
        artifact.manifest,
        devices.npu.host() == "npu",
    )
    if manifest.needs_a_device and not is_a_device:
        raise ArtifactError(f"{name} {manifest.needs_a_device}")
    misfit = devices.cpu.call(target.misfit, {}, manifest.uses_floats) if is_a_device else None
    if misfit and not misfit.is_usable:
        raise ArtifactError(f"{name} {misfit.why}")


def verify_variant(
    path: Path, plan: Plan, job: Job, checks: Checks, devices: Devices, progress: Progress
) -> Verification:
    """A demand among the `checks` replaces the stored one of its kind."""
    host = devices.npu.host()
    if host == "compile-only" and plan.npu_partitions:
        raise VerificationError("this host can compile for the NPU, but not run. Use a device.")
    progress("running the source on the CPU", 0, 1)
    job = runnable(job, devices.cpu)
    oracle = Oracle(job, devices.cpu)
    samples = samples_for(path, plan, job, oracle)
    exam = exam_for(plan, job, oracle, samples, checks, devices, host)
    found = with_stored_scope(accept(path, exam, devices, progress), plan)
    if host == "npu" and plan.npu_partitions and found.outputs and exam.end:
        progress("timing", 0, 1)
        feed = exam.end.feeds[0]
        own = plan.interface.conversion if plan.interface else job.conversion
        sides = {
            "npu": (path, devices.npu.target, encoded(own, feed)),
            "cpu": (Path(job.source.given), None, feed_for_source(own, feed)),
        }
        times = {name: devices.cpu.call(_latency, *side) for name, side in sides.items()}
        found = replace(found, latency_seconds=times)
    notes = (note[0].lower() + note[1:].rstrip(".") for note in job.notes)
    return replace(found, reason="; ".join(filter(None, [found.reason, *notes])) or None)


def samples_for(path: Path, plan: Plan, job: Job, oracle: Oracle) -> Samples:
    """Made-up feeds keep to the compile's ranges, and the caller's are judged as they are."""
    if not job.feeds:
        given = (each for each in _stored(plan).ranges if each.source == "given")
        job = replace(job, ranges={each.name: (each.low, each.high) for each in given})
    try:
        return choose_samples(job, oracle)
    except UnverifiableError as error:
        raise VerificationError(f"{path} cannot be checked: {error}.") from None


def with_stored_scope(found: Verification, plan: Plan) -> Verification:
    return replace(found, hazards=_stored(plan).hazards, ranges=_stored(plan).ranges)


def _stored(plan: Plan) -> Verification:
    return plan.verification or Verification("not verified")


def exam_for(
    plan: Plan,
    job: Job,
    oracle: Oracle,
    samples: Samples,
    checks: Checks,
    devices: Devices,
    host: str,
) -> Exam:
    checks = checks.after(_stored(plan).demands)
    preparer = Preparer(job, devices.store, devices.cpu)
    prepared = preparer.prepare(preparer.workable(Recipe(job.sizes)))
    graph = prepared.graph
    quantised: Quantised = "source" if graph.quantises_activations(graph.live) else "no"
    findings = Evidence(
        host if plan.npu_partitions or host != "compile-only" else "cpu",
        samples.label,
        quantised="artifact" if plan.precision and plan.precision.chosen != FLOAT else quantised,
        compiled_db=plan.verification.snr_db if plan.verification else None,
        ruinous_scales=ruinous_scales(prepared),
    )
    placed = {node.name for node in plan.nodes if "npu" in node.devices}
    on_npu = [node for node in graph.live if not placed.isdisjoint(prepared.user_nodes([node]))]
    noise_model = _noise_model(plan, prepared, devices.npu.target.arithmetic)
    end = EndToEnd(oracle, Reference(graph, samples.feeds, devices.cpu), noise_model)
    emulation = Emulation("thorough", 0 if host == "npu" else seconds(graph, on_npu))
    on_npu = on_npu or (graph.live if plan.npu_partitions else [])
    return Exam(job, checks, findings, emulation, on_npu, end, runs_afresh=True)


def _noise_model(plan: Plan, prepared: Prepared, arithmetic: Arithmetic) -> NoiseModel:
    graph = prepared.graph
    fused = {name for fusion in plan.fusions if fusion.status == "built" for name in fusion.nodes}
    inner = (
        n for n in graph.live if fused.issuperset(prepared.user_nodes([n, *graph.successors(n)]))
    )
    return NoiseModel(graph, arithmetic, {name for node in inner for name in graph.writes[node]})


def _latency(model: Path, target: Loads | None, feed: Feed) -> float:
    """The median of several runs, in a session as a user would make it."""
    session, times = target.open(model) if target else open_stock(model), []
    taken: Mapping[str, object] = {v.name: feed[v.name] for v in session.get_inputs()}
    for _ in range(_TIMED_RUNS):
        start = time.perf_counter()
        session.run(None, taken)
        times.append(time.perf_counter() - start)
    return sorted(times)[len(times) // 2]
