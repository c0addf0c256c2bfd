"""Give a compiled decoder a plan for its prompts and one for its steps."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from onnx_inlay.artifact.chat import Chat, Quality, Rate
from onnx_inlay.artifact.plan import Plan, Variant, Verification
from onnx_inlay.artifact.tradeoffs import Precision
from onnx_inlay.llm import layout, models, plain_forms
from onnx_inlay.llm.layout import File
from onnx_inlay.llm.merged_plan import merged
from onnx_inlay.llm.models import Design
from onnx_inlay.targets.abilities import DeviceTime, ServesChat, Workload


def plans_by_pass(
    design: Design,
    plans: Mapping[File, Plan],
    target: object,
    precision: Precision | None,
    notes: list[str],
) -> dict[str, Plan]:
    """Give the plans for "prompt" and "step", but for their verification."""
    decoder, passes = design.network.decoder, {}
    for kind, tokens in (("prompt", decoder.chunk), ("step", 1)):
        plan = merged(design, [plans[file] for file in layout.in_a_pass(list(plans), kind)])
        passes[kind] = replace(plan, dims={models.TOKENS: tokens}, notes=[*notes, *plan.notes])
    chat = _chat(design, passes["prompt"], passes["step"], target)
    return {kind: replace(plan, chat=chat, precision=precision) for kind, plan in passes.items()}


def completed(
    passes: Mapping[str, Plan],
    paths: Mapping[File, Path],
    found: Verification | None = None,
    quality: Quality | None = None,
) -> dict[str, Plan]:
    """Add what was found, and list both passes as variants. Each names its first file."""
    firsts: dict[str, str] = {file.kind: path.name for file, path in reversed([*paths.items()])}
    result = (found.status, found.snr_db) if found else (None, None)
    variants = [
        Variant(plan.dims, firsts.get(kind), len(plan.npu_partitions), plan.npu_share, *result)
        for kind, plan in passes.items()
    ]
    chat = passes["step"].chat
    assert chat is not None
    chat = replace(chat, quality=quality)
    return {
        kind: replace(plan, verification=found, variants=variants, chat=chat)
        for kind, plan in passes.items()
    }


def _chat(design: Design, prompt: Plan, step: Plan, target: object) -> Chat:
    network, decoder = design.network, design.network.decoder
    attention = "npu" if design.spells_attention else "cpu"
    chat = Chat(decoder.context, decoder.chunk, attention, len(layout.pieces(network)))
    if not (prompt.speed and step.speed):
        return chat
    uncosted = prompt.speed.uncosted_ops + step.speed.uncosted_ops
    step_us, prompt_us = step.speed.estimate_us, prompt.speed.estimate_us
    chat = replace(chat, step_us=step_us, prompt_us=prompt_us, uncosted_ops=uncosted)
    embedding = set(map(plain_forms.origin, network.embedding.nodes))
    on_cpu = {node.name for node in (*prompt.nodes, *step.nodes) if node.device == "cpu"}
    if on_cpu - embedding or not isinstance(target, ServesChat):  # the CPU has no estimate
        return chat
    # However long a prompt is, the head runs once.
    layers = [part.estimate_us or 0 for part in prompt.npu_partitions[:-1]]
    times = target.chat_times(
        Workload(0, step_us, 0, len(step.npu_partitions)), Workload(0, sum(layers), 0, len(layers))
    )
    if times is None:
        return chat
    decoding, reading = _rate(1, times[0]), _rate(decoder.chunk, times[1])
    return replace(chat, decode_tokens_per_s=decoding, prompt_tokens_per_s=reading)


def _rate(tokens: int, time: DeviceTime) -> Rate:
    return Rate(*(float(f"{1000 * tokens / ms:.3g}") for ms in reversed(time)))
