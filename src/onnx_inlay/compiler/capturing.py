"""`--save-feeds` and `--captured`: judge an artifact by what a program on a device made of it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

from onnx_inlay.artifact.interface import Conversion
from onnx_inlay.artifact.plan import Verification
from onnx_inlay.artifact.stored import Stored
from onnx_inlay.artifact.tradeoffs import Measured
from onnx_inlay.compiler.accept import accept
from onnx_inlay.compiler.compare.oracle import Oracle
from onnx_inlay.compiler.compare.samples import Samples
from onnx_inlay.compiler.compare.status import Evidence, status
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.prepare.fused_ops.expansion import runnable
from onnx_inlay.compiler.request import Checks, Job
from onnx_inlay.compiler.verifying import exam_for, samples_for, with_stored_scope
from onnx_inlay.errors import InputError
from onnx_inlay.feeds import raw
from onnx_inlay.feeds.conversions import decoded, encoded
from onnx_inlay.feeds.raw import Index, RawFeed, Run
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.storage.stamps import digest
from onnx_inlay.targets.abilities import GuidesApps


def save_raw_feeds(
    folder: Path, first: Stored, jobs: Sequence[tuple[Stored, Job]], devices: Devices
) -> Verification:
    """Write each variant's feeds as it takes them. Only the source runs, to choose them."""
    feeds = []
    for variant, job in jobs:
        job = runnable(job, devices.cpu)
        samples = samples_for(variant.path, variant.plan, job, Oracle(job, devices.cpu))
        order = [value.name for value in job.model.graph.input]
        for label, feed in zip(samples.labels, samples.feeds, strict=True):
            inputs = encoded(variant.manifest.conversion, {n: feed[n] for n in order if n in feed})
            feeds.append(RawFeed(variant.path.name, label, inputs))
    target = devices.npu.target
    options = target.load_options() if isinstance(target, GuidesApps) else {}
    loading = {
        "provider_options": options if first.manifest.contexts else {},
        "needs_a_device": first.manifest.needs_a_device is not None,
        "session_entries": {"ep.share_ep_contexts": "1"} if first.manifest.shared else {},
    }
    raw.save_feeds(folder, Index(_identity(first), feeds), loading)
    count = f"{len(feeds)} feed{'s' if len(feeds) > 1 else ''}"
    unchecked = Evidence(unchecked=f"{count} went to {folder}, for a device to run")
    return status(unchecked, (first.plan.verification or Verification("not verified")).demands)


def saved_feeds(
    folder: Path, variants: Sequence[Stored]
) -> list[tuple[Stored, dict[int, RawFeed]]]:
    """Give each variant that has any with its feeds, by their numbers."""
    index, names = raw.read_index(folder, variants[0].path.name), [v.path.name for v in variants]
    if index.artifact not in (None, _identity(variants[0])):
        raise InputError(
            f"the feeds in {folder} were saved for another artifact than "
            f"{variants[0].source.name}. Give that one, or save and run the feeds again."
        )
    found: dict[int, dict[int, RawFeed]] = {}
    for number, feed in enumerate(index.feeds):
        found.setdefault(names.index(feed.model) if feed.model in names else 0, {})[number] = feed
    return [(variants[position], feeds) for position, feeds in sorted(found.items())]


def verify_captured(
    folder: Path,
    variant: Stored,
    feeds: dict[int, RawFeed],
    job: Job,
    checks: Checks,
    devices: Devices,
    progress: Progress,
) -> Verification:
    """`job` has these `feeds`, as the source takes them."""
    progress("running the source on the CPU", 0, 1)
    job = runnable(job, devices.cpu)
    oracle, plan = Oracle(job, devices.cpu), variant.plan
    usable = samples_for(variant.path, plan, job, oracle).feeds[: len(feeds)]
    samples = Samples([feed.label for feed in feeds.values()], usable)
    runs = [raw.read_run(folder, number) for number in feeds]
    rows = zip(feeds, runs, oracle.answers(usable), strict=True)
    outputs = [_outputs(folder, *row, variant.manifest.conversion) for row in rows]
    hosts = {run.host for run in runs}
    host = (hosts.pop() if len(hosts) == 1 else None) or "device"
    exam = exam_for(plan, job, oracle, samples, checks, devices, host)
    found = accept(variant.path, replace(exam, captured=outputs), devices, progress)
    return replace(with_stored_scope(found, plan), measured=_measured(variant, runs, host))


def _identity(artifact: Stored) -> str:
    return digest(artifact.source.data)


def _outputs(folder: Path, number: int, run: Run, expected: Feed, conversion: Conversion) -> Feed:
    """A program that does not give the shapes is taken to have found the source's."""
    found = {}
    for position, (name, value) in enumerate(expected.items()):
        if not (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
            raise InputError(f"output {name!r} is not an array of numbers, so it has no raw form.")
        dtype = conversion.integers[name].dtype if name in conversion.integers else value.dtype.name
        shape = run.shapes[position] if run.shapes and position < len(run.shapes) else value.shape
        found[name] = raw.read_output(folder, number, position, dtype, shape)
    return decoded(conversion, found)


def _measured(variant: Stored, runs: Sequence[Run], host: str) -> list[Measured]:
    """The estimate is for the chip that the device names, if it is one of the artifact's."""
    if not (times := [run.latency_ms for run in runs if run.latency_ms is not None]):
        return []
    speed, socs = variant.plan.speed, variant.plan.target.socs
    chip = next((run.chip for run in runs if run.chip), None)
    soc = variant.manifest.soc_named(chip) if chip else socs[0] if len(socs) == 1 else None
    estimates = {each.soc: each.device_ms for each in speed.chips} if speed else {}
    estimates = estimates or {socs[0]: speed.device_ms if speed else None}
    figures = speed.estimate_us if speed else None, estimates.get(soc or "")
    return [Measured(variant.path.name, host, chip, round(median(times), 3), *figures)]
