"""Compile a genai folder: one variant for a chunk of the prompt, and one for a step."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from onnx_inlay.artifact.plan import Decoding, Plan
from onnx_inlay.compiler import pipeline
from onnx_inlay.compiler.accept import Exam, Finishing
from onnx_inlay.compiler.compare import metrics
from onnx_inlay.compiler.compare.judge import Verdict
from onnx_inlay.compiler.compare.marks import USABLE
from onnx_inlay.compiler.compare.metrics import Score
from onnx_inlay.compiler.execution import runs
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.jobs import read_jobs
from onnx_inlay.compiler.pipeline import Destination
from onnx_inlay.compiler.request import Job, Request
from onnx_inlay.errors import ModelError, TargetError, VerificationError
from onnx_inlay.isolation import ChildError
from onnx_inlay.llm import config, decoding, tokens
from onnx_inlay.llm.config import Decoder
from onnx_inlay.llm.static_model import TOKENS, write_static
from onnx_inlay.llm.true_length import count_tokens
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.targets.abilities import ServesChat

MODEL = "model.onnx"
_DECODING = "logits while decoding"


def static_jobs(decoder: Decoder, scratch: Path, devices: Devices, progress: Progress) -> list[Job]:
    progress("running a real prompt on the CPU", 0, 1)
    write_static(decoder, static := scratch / MODEL)
    try:
        feeds = devices.cpu.call(decoding.sample_feeds, decoder, static, tokens.sample_ids(decoder))
    except ChildError as error:
        raise ModelError(
            f"{decoder.model} does not run with a cache of {decoder.context} tokens: "
            f"{plain_message(error)}. Build it with genai's model builder, with `-e cpu`."
        ) from None
    jobs = read_jobs(static, {TOKENS: [decoder.chunk, 1]}, None, feeds)
    return [
        replace(job, feed_labels=["a real text at an early and a late position"]) for job in jobs
    ]


def compile_folder(
    decoder: Decoder, request: Request, to: Destination, devices: Devices, progress: Progress
) -> Plan:
    """Write both models and the config."""
    if not isinstance(target := devices.npu.target, ServesChat):
        raise TargetError(f"the {target.name} target takes no genai folder. Give its model.")
    padding = tokens.padding_id(decoder)
    with devices.store.scratch() as scratch:
        jobs = static_jobs(decoder, scratch, devices, progress)
        finishing = _Chat(decoder, scratch / MODEL, padding, devices, progress)
        plan, *_ = pipeline.compile(jobs, request, to, devices, progress, finishing)
    files = [str(variant.file) for variant in plan.variants]
    provider = target.genai_provider() if plan.npu_partitions else {}
    written = json.dumps(config.compiled_config(decoder, files, provider, padding), indent=4)
    to.staged.with_name(config.FILE).write_text(written + "\n", encoding="utf-8")
    return plan


class _Chat(Finishing):
    """Both models come to count their tokens, and must then decode a text as the source does."""

    def __init__(
        self, decoder: Decoder, static: Path, padding: int, devices: Devices, progress: Progress
    ) -> None:
        self._decoder, self._static, self._padding = decoder, static, padding
        self._devices, self._progress = devices, progress

    def edit(self, paths: Sequence[Path]) -> None:
        for path, length in zip(paths, (self._decoder.chunk, 1), strict=True):
            count_tokens(self._decoder, path, length, self._padding)

    def exams(self, exams: Sequence[Exam], paths: Sequence[Path]) -> Sequence[Exam]:
        """The search's own runs stand for the single passes, since decoding repeats them."""
        if not all(exam.end for exam in exams):
            return exams
        verdict, summary = self._decoded(paths, exams)
        return [
            replace(
                exam,
                findings=replace(exam.findings, verdicts={_DECODING: verdict}),
                stand_in=exam.searched,
                decoding=summary,
            )
            for exam in exams
        ]

    def _decoded(self, paths: Sequence[Path], exams: Sequence[Exam]) -> tuple[Verdict, Decoding]:
        decoder, (store, cpu, npu) = self._decoder, self._devices
        ids, target = tokens.sample_ids(decoder), npu.target if exams[0].on_npu else None
        arguments = decoder, self._static, paths, target, ids
        decode = partial(npu.call_afresh, decoding.compiled_logits, *arguments)
        content = [*(runs.artifact_digest(path, store) for path in paths), repr(ids)]
        seconds = sum(2 * exam.emulation.seconds for exam in exams)
        try:
            progress = partial(self._progress, "decoding with the compiled models")
            actual = npu.waiting(partial(npu.once, decode, *content), seconds, progress)
            expected = cpu.call(decoding.source_logits, decoder, ids, True)
            score = _worst(expected, actual)
            is_fair = USABLE.met_by(score) or USABLE.met_by(
                _worst(cpu.call(decoding.source_logits, decoder, ids, False), actual)
            )
        except ChildError as error:
            raise VerificationError(
                f"each model works, but decoding does not: {plain_message(error)}. "
                "Try --attention cpu."
            ) from None
        pairs = ((a["logits"], b["logits"]) for a, b in zip(expected, actual, strict=True))
        same = np.concatenate([a.argmax(-1) == b.argmax(-1) for a, b in pairs])
        summary = Decoding(len(same), int(same.sum()), round(score.overall, 1))
        return Verdict("clean" if is_fair else "rounding", score), summary


def _worst(expected: Sequence[Feed], actual: Sequence[Feed]) -> Score:
    pairs = ((a["logits"], b["logits"]) for a, b in zip(expected, actual, strict=True))
    return Score(overall=min(metrics.numbers(a, b, 1, np.inf).overall for a, b in pairs))
