"""`plan`, `compile` and `verify`: read the caller's arguments, and start the work."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from onnx_inlay.artifact.combining import combined
from onnx_inlay.artifact.overwriting import check_outputs, output_file, protecting
from onnx_inlay.artifact.plan import Plan, Verification
from onnx_inlay.artifact.publishing import staged_model
from onnx_inlay.artifact.stored import Stored, stored_variants
from onnx_inlay.compiler import pipeline
from onnx_inlay.compiler.capturing import save_raw_feeds, saved_feeds, verify_captured
from onnx_inlay.compiler.execution.devices import Progress, open_devices
from onnx_inlay.compiler.interface.flags import FrameSize, Names, PerChannel, read_flags
from onnx_inlay.compiler.jobs import read_jobs, read_jobs_of, read_original
from onnx_inlay.compiler.pipeline import Destination
from onnx_inlay.compiler.prepare.value_sizes import refuse_large_values
from onnx_inlay.compiler.request import (
    Checks,
    Job,
    Packaging,
    Policy,
    Request,
)
from onnx_inlay.compiler.user_metric import Metric, metric_files, read_metric
from onnx_inlay.compiler.verifying import refuse_this_host, verify_variant
from onnx_inlay.errors import InputError, ModelError
from onnx_inlay.feeds.bounds import UpTo
from onnx_inlay.feeds.given import Inputs, paths_in
from onnx_inlay.feeds.raw import RawFeed
from onnx_inlay.feeds.variants import Dims
from onnx_inlay.formats.source import StrPath
from onnx_inlay.llm.companions import files_in, staged_folder
from onnx_inlay.llm.config import MODEL, Decoder, first_model, is_genai_folder, read_decoder
from onnx_inlay.llm.folder import Folder, compile_folder, plan_folder
from onnx_inlay.llm.precisions import IN_BLOCKS
from onnx_inlay.llm.texts import text_files
from onnx_inlay.llm.verifying import verify_folder
from onnx_inlay.targets import target_named
from onnx_inlay.targets.abilities import Loads, ServesChat, chips_of
from onnx_inlay.targets.protocol import Target

Quantize = Literal["auto", "w8a8", "w8a16", "w4a16"]


def plan(
    model: StrPath,
    target: Target,
    *,
    dims: Dims | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    inputs: Inputs | None = None,
    cpu: str | Sequence[str] = (),
    max_partitions: int | None = None,
    keep_idle: bool = False,
    rewrite: bool = True,
    const: Mapping[str, Any] | None = None,
    attention: Literal["cpu", "npu"] | None = None,
    speed: Literal["tune", "estimate", "off"] = "off",
    quantize: Quantize | None = None,
    up_to: UpTo | None = None,
    keep_output: str | Sequence[str] = (),
    image: Names = (),
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    bgr: bool = False,
    frame: FrameSize | None = None,
    letterbox: bool = False,
    channels_last: Names = (),
    integer_io: bool = False,
    min_snr: float | None = None,
    metric: Metric | str | None = None,
    min_metric: float | None = None,
    context: int | None = None,
    prompt_chunk: int | None = None,
    timeout: float = 600,
    cache: bool | StrPath = True,
    progress: Progress | None = None,
) -> Plan:
    """Say where each node of an `.onnx` or `.ort` model would run, without building anything.

    The arguments are those of `compile`. A demand changes only what `quantize` chooses.
    """
    policy = Policy(_listed(cpu), max_partitions, keep_idle, rewrite, speed, quantize, integer_io)
    interface = read_flags(image, mean, std, bgr, frame, letterbox, channels_last)
    report, target = progress or _silent, _placing_attention(target, attention)
    _refuse_sharing_among_chips(target, False, model)
    demands = Checks(True, min_snr, metric=read_metric(metric), min_metric=min_metric)
    checks = demands if quantize else Checks()
    for_a_file = dims or shapes or const or up_to or keep_output
    decoder = _decoder(model, context, prompt_chunk, for_a_file or interface.names or integer_io)
    request = Request(policy, checks)
    if decoder:
        folder = Folder(decoder, attention, text_files(inputs))
        with open_devices(_for_weights(target, quantize), cache, timeout, 1) as devices:
            return plan_folder(folder, request, devices, report)
    variants = read_jobs(
        model,
        dims,
        shapes,
        inputs,
        const,
        calibrates=bool(quantize),
        up_to=up_to,
        outputs=_listed(keep_output),
        interface=interface,
    )
    with open_devices(target, cache, timeout, 1) as devices:
        refuse_large_values(variants, devices.cpu)
        return pipeline.plan(variants, request, devices, report)


def compile(
    model: StrPath,
    output: StrPath,
    target: Target,
    *,
    dims: Dims | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    inputs: Inputs | None = None,
    cpu: str | Sequence[str] = (),
    max_partitions: int | None = None,
    keep_idle: bool = False,
    rewrite: bool = True,
    const: Mapping[str, Any] | None = None,
    attention: Literal["cpu", "npu"] | None = None,
    speed: Literal["tune", "estimate", "off"] = "tune",
    quantize: Quantize | None = None,
    up_to: UpTo | None = None,
    keep_output: str | Sequence[str] = (),
    image: Names = (),
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    bgr: bool = False,
    frame: FrameSize | None = None,
    letterbox: bool = False,
    channels_last: Names = (),
    integer_io: bool = False,
    range: Mapping[str, tuple[float, float]] | None = None,
    verify: bool = True,
    effort: Literal["quick", "normal", "thorough"] = "normal",
    min_snr: float | None = None,
    metric: Metric | str | None = None,
    min_metric: float | None = None,
    strict: bool = False,
    save_failures: StrPath | None = None,
    reference: StrPath | None = None,
    min_share: float | None = None,
    require_verified: bool = False,
    share_weights: bool = False,
    embed: bool = False,
    save_graph: StrPath | None = None,
    context: int | None = None,
    prompt_chunk: int | None = None,
    timeout: float = 600,
    jobs: int | None = None,
    cache: bool | StrPath = True,
    progress: Progress | None = None,
) -> Plan:
    """Divide a model between the target and the CPU, verify it, and save it for stock ONNX Runtime.

    Args:
        model: An `.onnx` or `.ort` file, or an onnxruntime-genai folder.
        output: Where the artifact goes. Its side files and variants go beside it.
        target: Such as `Qnn(soc="SM8750")`, or `Qnn(soc="SM8650,SM8750")` for both chips.
        dims: A size for each named free dimension, "dynamic" to keep it free, or a list of
            sizes for one variant each.
        shapes: Whole shapes by input, for dimensions that have no name.
        inputs: Feeds, or files or folders of them, to verify with. They also supply dimensions.
            A genai folder takes text files.
        cpu: Globs of node names or op types to keep on the CPU.
        max_partitions: Keep only this many NPU partitions: those with the most compute.
        keep_idle: Keep NPU partitions that only move, cast or quantise data.
        rewrite: Give nodes an equivalent form where that keeps them on the NPU.
        const: Values for inputs that become constants. The artifact no longer takes them.
        attention: Where GroupQueryAttention with a cache runs. By default that is the NPU for a
            genai folder, and the CPU for a file.
        speed: "estimate" gives the NPU's estimated time, and "tune" also rewrites what is slow.
        quantize: Calibrate on `inputs`. "auto" is the fastest precision that is accurate enough.
        up_to: The most for a free dimension, or for the size that arises at a node. The artifact
            takes any size up to that. A list makes one variant each.
        keep_output: The outputs to keep, if not all.
        image: Inputs and outputs that become bytes: batch, height, width, red-green-blue.
        mean: What the source subtracts from pixels scaled to 0..1, in its own channels' order.
        std: What it then divides by.
        bgr: The source has blue first.
        frame: The height and width of the frames, which the NPU resizes, and 4 if they have alpha.
        letterbox: Keep the frame's shape, and pad it with black below and to the right.
        channels_last: Inputs and outputs whose second axis is moved last.
        integer_io: A quantised artifact takes and gives its integers.
        range: The least and the most that an input really takes. Hazards beyond are not cured.
        effort: How much the emulator may do.
        verify: Compare each partition and the finished artifact with the CPU.
        min_snr: Demand this many decibels of each output, in place of the usual 20.
        metric: A function of a feed, the float outputs and the artifact's, or "FILE.py:FUNCTION".
        min_metric: Demand this of the metric, on the worst feed.
        strict: Raise `VerificationError` instead of repairing.
        save_failures: A folder for each fault's minimal model and inputs.
        reference: The float model that this one was quantised from, to compare with too.
        min_share: Fail if less of the compute than this, from 0 to 1, is on the NPU.
        require_verified: Fail unless the status is "verified".
        share_weights: Have the variants' NPU partitions use one set of weights.
        embed: Write each variant as one file, with no side files.
        save_graph: Also write the model as it was built, with no contexts. It runs on the CPU.
        context: For a genai folder, the cache's length in tokens.
        prompt_chunk: For a genai folder, the tokens in one pass over the prompt.
        timeout: Seconds that one survey, build or run may take, on the target or the CPU.
        jobs: How many pieces to build at once. By default one for each CPU, up to four.
        cache: Keep built pieces for later compiles. True, False or a folder.
        progress: Called with a step's name, and how many of how many parts of it are done.
    """
    policy = Policy(_listed(cpu), max_partitions, keep_idle, rewrite, speed, quantize, integer_io)
    interface = read_flags(image, mean, std, bgr, frame, letterbox, channels_last)
    report, target = progress or _silent, _placing_attention(target, attention)
    packaging = Packaging(share_weights, embed)
    _refuse_sharing_among_chips(target, share_weights, model)
    graph = output_file(save_graph) if save_graph else None
    failures = Path(save_failures) if save_failures else None
    checks = Checks(
        verify,
        min_snr,
        strict,
        failures,
        min_share=min_share,
        require_verified=require_verified,
        metric=read_metric(metric),
        min_metric=min_metric,
        effort=effort,
    )
    if quantize and reference:
        raise InputError("with --quantize the model is its own reference. Drop --reference.")
    jobs = min(os.cpu_count() or 1, 4) if jobs is None else jobs
    for_a_file = dims or shapes or const or up_to or keep_output or reference
    for_its_edges = range or interface.names or integer_io
    if decoder := _decoder(model, context, prompt_chunk, for_a_file or for_its_edges):
        first, folder = Path(output, MODEL), Folder(decoder, attention, text_files(inputs))
        with protecting([*files_in(decoder), *folder.texts, *metric_files(metric)]):
            check_outputs(first, graph)
            with (
                open_devices(_for_weights(target, quantize), cache, timeout, jobs) as devices,
                staged_folder(decoder, first) as path,
            ):
                request, to = Request(policy, checks, packaging), Destination(path, first, graph)
                return compile_folder(folder, request, to, devices, report)

    output = output_file(output)
    variants = read_jobs(
        model,
        dims,
        shapes,
        inputs,
        const,
        calibrates=bool(quantize),
        up_to=up_to,
        outputs=_listed(keep_output),
        ranges=range,
        interface=interface,
    )
    original = read_original(reference, variants[0])
    read = [*variants[0].files, *(original.files if original else ()), *metric_files(metric)]
    checks = replace(checks, original=original)
    with protecting(read):
        check_outputs(output, graph)
        with open_devices(target, cache, timeout, jobs) as devices, staged_model(output) as path:
            refuse_large_values(variants, devices.cpu)
            request = Request(policy, checks, replace(packaging, name=output.name))
            to = Destination(path, output, graph)
            return pipeline.compile(variants, request, to, devices, report)[0]


def verify(
    artifact: StrPath,
    source: StrPath,
    *,
    inputs: Inputs | None = None,
    reference: StrPath | None = None,
    min_snr: float | None = None,
    metric: Metric | str | None = None,
    min_metric: float | None = None,
    save_feeds: StrPath | None = None,
    captured: StrPath | None = None,
    timeout: float = 600,
    cache: bool | StrPath = True,
    progress: Progress | None = None,
) -> Verification:
    """Check an artifact against the model that it was compiled from, on this machine.

    The result's `status` is "verified", "inconclusive" or "failed". The keywords are `compile`'s.
    The artifact is held to the demands that it was compiled with, unless others are given.

    Args:
        save_feeds: Only write the feeds into this folder, as raw files for a program on a device.
        captured: Judge the outputs that such a program wrote into this folder, for the feeds that
            are there. `inputs` then plays no part.
    """
    if save_feeds and captured:
        raise InputError("--save-feeds comes before the device's run, and --captured after it.")
    variants, report = stored_variants(first_model(Path(artifact))), progress or _silent
    target = _target_of(variants[0])
    if variants[0].plan.chat or is_genai_folder(Path(source)):
        if reference or save_feeds or captured:
            raise InputError(
                "a genai folder is verified where it runs, so with no --reference, --save-feeds "
                "or --captured."
            )
        checks = Checks(True, min_snr, metric=read_metric(metric), min_metric=min_metric)
        with open_devices(target, cache, timeout, 1) as devices:
            refuse_this_host(variants[0], target, devices)
            texts = text_files(inputs)
            return verify_folder(variants, Path(source), texts, checks, devices, report)
    first, folder = variants[0], Path(captured or "")
    saved = saved_feeds(folder, variants) if captured else []
    if captured:
        jobs = [(each, _job_for(each, source, feeds.values())) for each, feeds in saved]
    else:
        by_source = {each.source: each for each in variants}
        pairs = read_jobs_of([(each.source, each.plan) for each in variants], source, inputs)
        jobs = [(by_source[variant], job) for variant, job in pairs]
    original = read_original(reference, jobs[0][1])
    checks = Checks(
        True, min_snr, original=original, metric=read_metric(metric), min_metric=min_metric
    )
    found = {}
    with open_devices(target, cache, timeout, 1) as devices:
        if not (save_feeds or captured):
            refuse_this_host(first, target, devices)
        refuse_large_values([job for _, job in jobs], devices.cpu)
        for variant, _ in jobs:
            variant.manifest.check_side_files(variant.source, devices.store.fingerprint)
        if save_feeds:
            with protecting([*jobs[0][1].files, *paths_in(inputs), *metric_files(metric)]):
                return save_raw_feeds(Path(save_feeds), first, jobs, devices)
        for position, (variant, job) in enumerate(jobs):
            rest = job, checks, devices, report
            found[variant.path.name] = (
                verify_captured(folder, variant, saved[position][1], *rest)
                if captured
                else verify_variant(variant.path, variant.plan, *rest)
            )
    return combined(found)


def _target_of(variant: Stored) -> Loads:
    manifest = variant.manifest
    return target_named(manifest.target, ",".join(manifest.socs), manifest.options)


def _job_for(variant: Stored, source: StrPath, feeds: Iterable[RawFeed]) -> Job:
    inputs = [feed.inputs for feed in feeds]
    return read_jobs_of([(variant.source, variant.plan)], source, inputs)[0][1]


def _refuse_sharing_among_chips(target: Target, share_weights: bool, model: StrPath) -> None:
    if len(chips_of(target)) == 1:
        return
    if share_weights:
        raise InputError(
            "the plugin cannot share weights in a binary for several chips. Drop --share-weights, "
            "or compile for each chip apart."
        )
    if is_genai_folder(Path(model)):
        raise InputError(
            "a genai folder is compiled for one chip, as its pieces are tuned and checked on the "
            "emulator, which plays one. Compile it for each chip apart."
        )


def _decoder(
    model: StrPath, context: int | None, chunk: int | None, for_a_file: object
) -> Decoder | None:
    if not is_genai_folder(Path(model)):
        if context is not None or chunk is not None:
            if not Path(model).is_file():
                trouble = "has no genai_config.json" if Path(model).exists() else "does not exist"
                raise ModelError(f"{model} {trouble}. Give the folder that genai's builder wrote.")
            raise InputError("--context and --prompt-chunk are for a genai folder. Use --dim.")
        return None
    if for_a_file:
        raise InputError(
            "a genai folder takes --context and --prompt-chunk, and no --dim, --shape, "
            "--const, --up-to, --keep-output, --range, --reference, --image, "
            "--channels-last or --integer-io."
        )
    return read_decoder(Path(model), context, chunk)


def _placing_attention(target: Target, attention: str | None) -> Target:
    if attention not in (None, "cpu", "npu"):
        raise InputError(f"--attention is {attention!r}. Give cpu or npu.")
    if attention == "npu" and isinstance(target, ServesChat):
        return target.with_attention()
    return target


def _for_weights(target: Target, quantize: str | None) -> Target:
    if quantize in IN_BLOCKS and isinstance(target, ServesChat):
        return target.with_blocked_weights()
    return target


def _listed(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _silent(_step: str, _done: int, _total: int) -> None:
    pass
