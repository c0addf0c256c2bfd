"""Check a finished artifact against its source, on this machine. Nothing is compiled."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from onnx_inlay.artifact.plan import Plan, Verification
from onnx_inlay.compiler.compare.conclusion import acceptable, against_the_float_model, conclude
from onnx_inlay.compiler.compare.end_to_end import EndToEnd, run_artifact, shortfall
from onnx_inlay.compiler.compare.fidelity import Yardstick
from onnx_inlay.compiler.compare.judge import USABLE
from onnx_inlay.compiler.compare.noise_model import NoiseModel
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.compare.source_run import SourceRun, UnverifiableError
from onnx_inlay.compiler.diagnose.quantisation_loss import original_outputs, with_quantisation_loss
from onnx_inlay.compiler.diagnose.scales import ruinous_scales
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.prepare.prepared import Prepared, Preparer
from onnx_inlay.compiler.recipe import FLOAT, Recipe
from onnx_inlay.compiler.request import Checks, Job
from onnx_inlay.compiler.search.precisions import USUAL_DB
from onnx_inlay.compiler.user_metric import worst_feed
from onnx_inlay.errors import VerificationError
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed, open_stock
from onnx_inlay.targets.abilities import Loads

_TIMED_RUNS = 20
_FAR_WORSE = 10.0
"""Decibels. Feeds of one kind score a few apart."""


def check_artifact(
    path: Path, plan: Plan, job: Job, checks: Checks, devices: Devices, progress: Progress
) -> Verification:
    store, cpu, npu = devices
    host = npu.host()
    if host == "compile-only" and plan.npu_partitions:
        raise VerificationError("this host can compile for the NPU, but not run. Use a device.")
    progress("running the source on the CPU", 0, 1)
    try:
        run = SourceRun(job, cpu)
    except UnverifiableError as error:
        raise VerificationError(f"{path} cannot be checked: {error}.") from None
    preparer = Preparer(job, store, cpu)
    prepared = preparer.prepare(preparer.workable(Recipe(job.sizes)))
    graph = prepared.graph
    progress("running the artifact", 0, 1)
    try:
        outputs = run_artifact(path, run.feeds, devices, bool(plan.npu_partitions))
    except ChildError as error:
        return Verification("failed", f"it does not run: {plain_message(error)}", host, run.label)
    if plan.precision and plan.precision.chosen != FLOAT:
        yardstick = Yardstick(job, graph, run.feeds, cpu, npu.target.arithmetic)
        blank = Verification("verified", host=host)
        found = _as_when_compiled(
            against_the_float_model(blank, yardstick.of(outputs), run.label, Checks()), plan
        )
    else:
        progress("comparing the outputs", 0, 1)
        found = _compared(plan, prepared, run, outputs, devices)
    if checks.original:
        found = with_quantisation_loss(found, job, checks.original, graph, run, outputs, devices)
    found = _with_the_metric(found, checks, run, outputs, cpu)
    found = replace(found, hazards=plan.verification.hazards if plan.verification else [])
    if host == "npu" and plan.npu_partitions:
        progress("timing", 0, 1)
        sides = {"npu": (path, npu.target), "cpu": (Path(job.source.given), None)}
        times = {name: cpu.call(_latency, *side, run.feeds[0]) for name, side in sides.items()}
        found = replace(found, latency_seconds=times)
    notes = (note[0].lower() + note[1:].rstrip(".") for note in job.notes)
    return replace(found, reason="; ".join(filter(None, [found.reason, *notes])) or None)


def _compared(
    plan: Plan, prepared: Prepared, run: SourceRun, outputs: Sequence[Feed], devices: Devices
) -> Verification:
    graph = prepared.graph
    fused = {name for fusion in plan.fusions if fusion.status == "built" for name in fusion.nodes}
    inner = (
        n for n in graph.live if fused.issuperset(prepared.user_nodes([n, *graph.successors(n)]))
    )
    noise_model = NoiseModel(
        graph, devices.npu.target.arithmetic, {v for n in inner for v in graph.writes[n]}
    )
    end = EndToEnd(run, Reference(graph, run.feeds, devices.cpu), noise_model)
    placed = {node.name for node in plan.nodes if "npu" in node.devices}
    on_npu = [node for node in graph.live if not placed.isdisjoint(prepared.user_nodes([node]))]
    verdicts = {  # no group has been measured here, so any usable score will do
        name: found._replace(outcome="clean") if USABLE.met_by(found.score) else found
        for name, found in end.judge(outputs, on_npu).items()
    }
    found = conclude(end, outputs, verdicts, devices.npu.host(), None, ruinous_scales(prepared))
    # Rounding excuses a ruined answer only if the compile found that nothing would cure it.
    excused = plan.verification is not None and plan.verification.status == "inconclusive"
    poor = {name: verdict for name, verdict in verdicts.items() if not acceptable(graph, verdict)}
    if wrong := shortfall(poor, "wrong"):
        return replace(found, status="failed", reason=f"it gives {wrong}")
    if poor and not excused:
        cure = "Rounding would do that. Compile it again with these inputs"
        return replace(found, status="failed", reason=f"it gives {shortfall(poor)}. {cure}")
    return found


def _as_when_compiled(found: Verification, plan: Plan) -> Verification:
    """Quantising explains no more of an error than the compile saw."""
    before = plan.verification.snr_db if plan.verification else None
    if before is None or (found.snr_db or 0) >= min(before - _FAR_WORSE, USUAL_DB):
        return found
    reason = (
        f"it gives {found.snr_db} dB, and gave {before} dB when it was compiled. If these inputs "
        "are unlike those that it was calibrated on, compile it again with some of them"
    )
    return replace(found, status="failed", reason=reason)


def _with_the_metric(
    found: Verification, checks: Checks, run: SourceRun, outputs: Sequence[Feed], cpu: Cpu
) -> Verification:
    if checks.metric is None:
        return found
    expected = original_outputs(checks.original, run, cpu) if checks.original else run.outputs
    found = replace(
        found, metric=(metric := worst_feed(checks.metric, run.feeds, expected, outputs))
    )
    if checks.min_metric is None or metric >= checks.min_metric:
        return found
    reason = f"the metric is {metric:.6g} on the worst feed, short of {checks.demands}"
    return replace(found, status="failed", reason=reason)


def combined(by_file: Mapping[str, Verification]) -> Verification:
    """The worst of several variants' results, with the outputs of them all."""
    order = "failed", "inconclusive", "verified"
    worst = min(by_file.values(), key=lambda one: (order.index(one.status), one.snr_db or math.inf))
    if len(by_file) == 1:
        return worst
    outputs = [
        replace(check, name=f"{file}: {check.name}")
        for file, found in by_file.items()
        for check in found.outputs
    ]
    inputs = ", ".join(dict.fromkeys(str(found.inputs) for found in by_file.values()))
    return replace(worst, inputs=inputs, outputs=outputs)


def _latency(model: Path, target: Loads | None, feed: Feed) -> float:
    """The median of several runs, in a session as a user would make it."""
    session, times = target.open(model) if target else open_stock(model), []
    taken: Mapping[str, object] = {v.name: feed[v.name] for v in session.get_inputs()}
    for _ in range(_TIMED_RUNS):
        start = time.perf_counter()
        session.run(None, taken)
        times.append(time.perf_counter() - start)
    return sorted(times)[len(times) // 2]
