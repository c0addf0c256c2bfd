"""Run an artifact's own files as its user will, and hold what they give against the marks."""

import contextlib
import shutil
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from onnx_inlay.artifact.interface import Conversion
from onnx_inlay.artifact.manifest import manifest_of
from onnx_inlay.artifact.plan import Plan, Verification
from onnx_inlay.compiler.compare import silence
from onnx_inlay.compiler.compare.end_to_end import EndToEnd
from onnx_inlay.compiler.compare.judge import Verdict
from onnx_inlay.compiler.compare.marks import CLEAN, USABLE
from onnx_inlay.compiler.compare.metrics import BROKEN
from onnx_inlay.compiler.compare.status import Evidence, status
from onnx_inlay.compiler.diagnose.quantisation_loss import original_outputs, with_quantisation_loss
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.execution.emulation import Emulation
from onnx_inlay.compiler.ir.graph import is_random
from onnx_inlay.compiler.ir.randomness import seeded
from onnx_inlay.compiler.request import Checks, Job, Request
from onnx_inlay.compiler.user_metric import worst_feed
from onnx_inlay.errors import CompileError, VerificationError
from onnx_inlay.feeds.conversions import decoded, encoded
from onnx_inlay.formats import schema
from onnx_inlay.formats.source import Source
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed

LOWER_THE_MARK = (
    f"If that is good enough for your task, pass a --min-snr under {USABLE.overall:g}, "
    "or judge it with --metric and --min-metric."
)
_MOSTLY_CLIPPED = 0.5


@dataclass(frozen=True, slots=True)
class Exam:
    """What one variant's files are held to."""

    job: Job
    checks: Checks
    findings: Evidence
    """What was known before they ran."""
    emulation: Emulation
    on_npu: Collection[int]
    end: EndToEnd | None = None
    """None if nothing can be compared. The files must still load, if this host can run them."""
    stand_in: Sequence[Feed] | None = None
    """Outputs that are judged in place of theirs, in which case they are only loaded."""
    captured: Sequence[Feed] | None = None
    """What they gave on a device, in which case nothing runs here."""
    runs_afresh: bool = False
    """Even if the same bytes have run on the same feeds before."""


def accept(path: Path, exam: Exam, devices: Devices, progress: Progress) -> Verification:
    """Give the status of the files at `path`. A compile must then call `require`."""
    outputs: Sequence[Feed] | ChildError = exam.captured or []
    if exam.checks.verify and exam.captured is None and exam.findings.host != "compile-only":
        feeds = exam.end.feeds if exam.end and exam.stand_in is None else []
        outputs = run_artifact(path, feeds, exam, devices, progress)
    if not isinstance(outputs, ChildError):
        outputs = exam.stand_in or outputs
    found = status(evidence(exam, outputs, devices), exam.checks.demands)
    if exam.checks.original and exam.end and not isinstance(outputs, ChildError):
        compared = exam.job, exam.checks.original, exam.end, outputs
        return with_quantisation_loss(found, *compared, devices.cpu)
    return found


def with_verification(plan: Plan, found: Verification, note: str | None) -> Plan:
    """Complete a plan with its status, and with the target's note on its files."""
    scope = plan.verification or found
    found = replace(
        found, edges=scope.edges, hazards=scope.hazards, ranges=scope.ranges, effort=scope.effort
    )
    return replace(plan, verification=found, notes=[*plan.notes, *filter(None, [note])])


@contextlib.contextmanager
def blaming(plan: Plan) -> Iterator[None]:
    """Have a compile that fails within the block carry this plan, for its report."""
    try:
        yield
    except CompileError as error:
        error.plan = plan
        raise


def require(found: Verification, request: Request, model: str) -> None:
    """Raise unless a compile may publish an artifact with this status."""
    checks, quantize = request.checks, request.policy.quantize
    if found.status != "failed":
        checks.require(found)
        return
    if not found.outputs:
        raise VerificationError(f"{model} is not compiled, as {found.reason}.")
    if checks.demands:
        is_short = found.snr_db is not None and found.snr_db < (checks.min_snr or BROKEN)
        best = f" The best was {found.snr_db} dB." if is_short else ""
        how = f"--quantize {quantize}" if quantize else "most of the model on the NPU"
        raise VerificationError(
            f"{checks.demands} is out of reach with {how}: {found.reason}.{best} Ask for less."
        )
    wider = "Try a wider precision or --quantize auto. " if quantize not in (None, "auto") else ""
    raise VerificationError(f"{model} is not compiled, as {found.reason}. {wider}{LOWER_THE_MARK}")


def run_artifact(
    path: Path, feeds: Sequence[Feed], exam: Exam, devices: Devices, progress: Progress
) -> list[Feed] | ChildError:
    """Give each feed's outputs, or why the artifact does not run.

    Integer edges are converted here as an app would, with the scales that the files store.
    """
    manifest = manifest_of(Source.from_file(path))
    conversion = manifest.conversion if manifest else Conversion()
    outputs = _run(path, [encoded(conversion, feed) for feed in feeds], exam, devices, progress)
    if isinstance(outputs, ChildError):
        return outputs
    return [decoded(conversion, each) for each in outputs]


def _run(
    path: Path, feeds: Sequence[Feed], exam: Exam, devices: Devices, progress: Progress
) -> list[Feed] | ChildError:
    draws = exam.job.is_seeded and any(map(is_random, exam.job.model.graph.node))
    with devices.store.scratch() as scratch:
        path = _seeded_copy(path, scratch) if draws else path
        try:
            if not exam.on_npu:
                skeleton = Source.from_file(path).skeleton()
                return devices.cpu.run(skeleton, feeds, optimise=True, prepack=True)
            # Random nodes must draw for the feeds in one session, as the oracle's do.
            count = len(feeds) if draws else exam.emulation.feeds_in_one_call(len(feeds))
            calls = [feeds[at : at + count] for at in range(0, len(feeds), count or 1)] or [[]]

            on_npu = partial(devices.npu.run_artifact, afresh=exam.runs_afresh)

            def run() -> list[Feed]:
                return [*chain(*(on_npu(path, some) for some in calls))]

            seconds = len(feeds) * exam.emulation.seconds
            return devices.npu.waiting(run, seconds, partial(progress, "running the artifact"))
        except ChildError as error:
            return error


def evidence(exam: Exam, outputs: Sequence[Feed] | ChildError, devices: Devices) -> Evidence:
    """Add to what was known what these outputs show."""
    known, end = exam.findings, exam.end
    if isinstance(outputs, ChildError):
        return replace(known, failure=plain_message(outputs))
    if end is None:
        return known
    if known.quantised == "artifact":
        scores = end.after_quantising(outputs)
        verdicts = {name: Verdict("rounding", score) for name, score in scores.items()}
        caveats = _of_slices(verdicts.values())
    else:
        verdicts = end.judge(outputs, exam.on_npu)
        caveats = [*_of_low_scores(verdicts.values()), *_of_accuracy_levels(end, outputs)]
    in_order = {value.name: verdicts.get(value.name) for value in end.graph.model.graph.output}
    return replace(
        known,
        verdicts=in_order | dict(known.verdicts),
        metric=user_score(exam.checks, end, outputs, devices),
        doubts=[*known.doubts, *_doubts(end)],
        caveats=[*known.caveats, *caveats, *_of_silence(end), *_of_clipping(exam.job, end)],
    )


def user_score(
    checks: Checks, end: EndToEnd, outputs: Sequence[Feed], devices: Devices
) -> float | None:
    """Give the caller's own metric on the worst feed, against the float model."""
    if checks.metric is None:
        return None
    expected = end.expected
    if checks.original:
        expected = original_outputs(checks.original, end.feeds, devices.cpu)
    return worst_feed(checks.metric, end.feeds, expected, outputs)


def _seeded_copy(path: Path, folder: Path) -> Path:
    for file in path.parent.iterdir():
        shutil.copyfile(file, folder / file.name)
    copy = folder / path.name
    copy.write_bytes(seeded(schema.parse(path.read_bytes())).SerializeToString())
    return copy


def _doubts(end: EndToEnd) -> list[str]:
    if end.random:
        return [f"output {min(end.random)!r} differs between two runs of the source"]
    values = (value for feed in end.expected for value in feed.values())
    if all(isinstance(value, np.ndarray) and not value.size for value in values):
        return ["every output is empty for these inputs, so nothing was compared"]
    return []


def _of_low_scores(verdicts: Collection[Verdict]) -> list[str]:
    low = [found for found in verdicts if found.score.overall < CLEAN.overall]
    if not low:
        return []
    simulated = [found.simulated.overall for found in low if found.simulated]
    noise = f": the noise model gives {min(simulated):.1f} dB" if simulated else ""
    if any(found.outcome == "wrong" for found in low):
        return [f"the error is more than rounding explains{noise}"]
    return [f"rounding adds up in this model{noise}"]


def _of_accuracy_levels(end: EndToEnd, outputs: Sequence[Feed]) -> list[str]:
    if not (end.oracle.rounds_inputs and end.names):
        return []
    score = end.worst_against(end.oracle.other_answers(end.feeds), outputs).overall
    return [
        "the source's accuracy_level makes the CPU round where the NPU does not. "
        f"Against the source without its accuracy_level, the score is {score:.1f} dB"
    ]


def _of_slices(verdicts: Collection[Verdict]) -> list[str]:
    worst = min((found.score.slice for found in verdicts), default=USABLE.slice)
    if worst >= USABLE.slice:
        return []
    return [f"one row, column or channel keeps only {worst:.1f} dB"]


def _of_silence(end: EndToEnd) -> list[str]:
    for name, scale in end.scales.items():
        if silence.is_silent(scale, (feed[name] for feed in end.expected)):
            return [f"output {name!r} is nearly silent in every feed, so add one that sets it off"]
    return []


def _of_clipping(job: Job, end: EndToEnd) -> list[str]:
    """Clipped pixels agree whatever the NPU computes, and mostly mean a wrong flag."""
    for name, picture in job.conversion.pictures.items():
        if name in end.names and picture.channels > 1:
            share = np.mean([np.isin(each[name], (0, 255)).mean() for each in end.expected])
            if share > _MOSTLY_CLIPPED:
                return [
                    f"{share:.0%} of the values of the picture {name!r} are 0 or 255, so check "
                    "that --mean and --std hold for it too"
                ]
    return []
