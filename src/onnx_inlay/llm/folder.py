"""Compile a genai folder: one variant for a chunk of the prompt, and one for a step."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnx_inlay.artifact.overwriting import check_variants
from onnx_inlay.artifact.plan import Decoding, Plan
from onnx_inlay.compiler import compilation
from onnx_inlay.compiler.compare import metrics
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.jobs import read_jobs
from onnx_inlay.compiler.request import Checks, Job, Packaging, Policy
from onnx_inlay.errors import ModelError, TargetError, VerificationError
from onnx_inlay.isolation import ChildError
from onnx_inlay.llm import config, decoding, tokens
from onnx_inlay.llm.config import Decoder
from onnx_inlay.llm.static_model import TOKENS, write_static
from onnx_inlay.llm.true_length import count_tokens
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.targets.abilities import ServesChat

MODEL = "model.onnx"
_LEAST_DB = 10.0
"""Rounding adds up through a cache. Below this, the steps cannot be called right."""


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
    decoder: Decoder,
    path: Path,
    output: Path,
    graph: Path | None,
    choices: tuple[Policy, Checks, Packaging],
    devices: Devices,
    progress: Progress,
) -> Plan:
    """Write both models and the config. `path` stands in for `output`, the prompt's model."""
    policy, checks, packaging = choices
    if not isinstance(target := devices.npu.target, ServesChat):
        raise TargetError(f"the {target.name} target takes no genai folder. Give its model.")
    padding = tokens.padding_id(decoder)
    with devices.store.scratch() as scratch:
        jobs = static_jobs(decoder, scratch, devices, progress)
        done = compilation.settle(jobs, policy, checks, devices, progress)
        graphs = compilation.variant_paths(done, graph) if graph else []
        check_variants(compilation.variant_paths(done, output), graphs)
        compilation.save_graphs(done, graph)
        # Shared weights do not load on an emulator, so decoding is checked without them.
        plans = compilation.package(
            done, path, replace(packaging, share_weights=False), devices, progress
        )
        files = [str(variant.file) for variant in plans[0].variants]
        found = None
        if all(one.was_compared for one in done):
            progress("decoding with the compiled models", 0, 1)
            paths = [path.with_name(name) for name in files]
            found = _decode(decoder, scratch / MODEL, paths, bool(plans[0].npu_partitions), devices)
        if packaging.share_weights:
            plans = compilation.package(done, path, packaging, devices, progress)
    plans = [_with_decoding(plan, found) for plan in plans]
    compilation.store_plans(plans, path)
    provider = target.genai_provider() if plans[0].npu_partitions else {}
    for name, length in zip(files, (decoder.chunk, 1), strict=True):
        count_tokens(decoder, path.with_name(name), length, padding)
    written = config.compiled_config(decoder, files, provider, padding)
    path.with_name(config.FILE).write_text(json.dumps(written, indent=4) + "\n", encoding="utf-8")
    return plans[0]


def _decode(
    decoder: Decoder, static: Path, files: Sequence[Path], on_npu: bool, devices: Devices
) -> Decoding:
    ids, target = tokens.sample_ids(decoder), devices.npu.target if on_npu else None
    try:
        expected = devices.cpu.call(decoding.source_logits, decoder, ids)
        actual = devices.npu.call_afresh(
            decoding.compiled_logits, decoder, static, files, target, ids
        )
    except ChildError as error:
        raise VerificationError(
            f"each model works, but decoding does not: {plain_message(error)}. Try --attention cpu."
        ) from None
    pairs = [(a, b[-len(a) :]) for a, b in zip(expected, actual, strict=True)]
    worst = min(metrics.numbers(a, b, 1, np.inf).overall for a, b in pairs)
    if worst < _LEAST_DB:
        raise VerificationError(
            f"decoding scores {worst:.1f} dB against the source folder. Try --attention cpu."
        )
    same = np.concatenate([a.argmax(-1) == b.argmax(-1) for a, b in pairs])
    return Decoding(len(same), int(same.sum()), round(worst, 1))


def _with_decoding(plan: Plan, found: Decoding | None) -> Plan:
    verification = plan.verification and replace(plan.verification, decoding=found)
    return replace(plan, verification=verification)
