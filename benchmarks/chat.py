"""Chat models from genai's builder. Run: python -m benchmarks.chat [PART...]

It needs torch, transformers and onnx-ir. All but SmolLM2 have random weights.
"""

import contextlib
import json
import shlex
import sys
import tempfile
import time
from pydoc_data.topics import topics

import numpy as np
import psutil
from scipy.special import log_softmax

import onnx_inlay as inlay
from benchmarks import decoders
from benchmarks.decoders import LLAMA_1B, LLAMA_3B, SMALL, with_random_weights
from benchmarks.figures import at_least, at_most, run_parts, show
from onnx_inlay.llm.config import read_decoder
from onnx_inlay.llm.tokens import encoded
from onnx_inlay.targets.abilities import Workload
from tests.support import stock
from tests.support.compiling import CHIP
from tests.support.decoders import logits_from_genai

REAL_SIZE = {"context": 4096, "prompt_chunk": 128}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "phi3": {"original_max_position_embeddings": 256},
    "gemma": {"head_dim": 32},
    "gemma2": {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16},
}
PUBLISHED = {
    "SM8750": [(64.14, 39.570), (28.03, 82.049)],
    "SM8850": [(74.39, 30.247), (32.65, 68.954)],
    "SC8380XP": [(23.70, 69.256), (11.87, 116.884)],
    "SC8480XP": [(90.36, 50.183), (42.77, 75.045)],
    "SA8775": [(32.61, 67.938), (17.47, 109.614)],
}
"""For Llama-3.2-1B and 3B at w4a16: tokens a second, and milliseconds for a chunk of 128.

From qualcomm/ai-hub-models (BSD-3-Clause).
"""


def families(folder):
    """Prompts of 32 and 45 tokens and three turns, in stock genai."""
    conversations = 32, 45, "5+1+20"
    for family, settings in FAMILIES.items():
        for precision, quantize, least in (("int4", None, 30), ("fp32", "w8a16", 25)):
            name = f"{family}_{precision}"
            source = with_random_weights(folder, name, precision, family, **SMALL | settings)
            plan = inlay.compile(
                source, folder / "out" / name, CHIP, context=128, quantize=quantize
            )
            title = f"{family}, {quantize or 'int4 as it is'}"
            at_most(f"{title}: NPU partitions", len(plan.npu_partitions), 2)
            logits = (logits_from_genai(f, conversations) for f in (source, folder / "out" / name))
            at_least(f"{title}: dB in genai", stock.snr(*logits), least)


def smollm2(folder):
    """All 30 layers in stock genai on the emulator: two turns, with 20 steps after each."""
    source = decoders.smollm2(folder, "chat_float", "fp32")
    (ids,) = encoded(read_decoder(source, None, None), [" ".join(topics["objects"].split())])
    conversation = ["27+11"], ids, 20
    theirs = log_softmax(logits_from_genai(source, *conversation), axis=1)
    for quantize, most in (("w8a16", 0.05), ("w4a16", 0.22)):
        plan = inlay.compile(source, folder / quantize, CHIP, context=256, quantize=quantize)
        ours = log_softmax(logits_from_genai(folder / quantize, *conversation), axis=1)
        kl = (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean()
        at_most(f"SmolLM2, {quantize}: KL in genai", kl, most)
        show("  the same top token", (ours.argmax(axis=1) == theirs.argmax(axis=1)).mean())
        print(f"  the report has {plan.chat.quality}")


def estimates(folder):
    """Two layers of Llama-3.2-1B's size, and a head."""
    cases = ("llama_1b", "fp32", "w4a16", 4650, 8550), ("llama_1b_int4", "int4", None, 7200, 26000)
    for name, precision, quantize, step, chunk in cases:
        source = with_random_weights(folder, name, precision, "llama", **_layers(LLAMA_1B, 2))
        chat = inlay.plan(source, CHIP, quantize=quantize, speed="estimate", **REAL_SIZE).chat
        at_most(f"{name}: estimated us for a step", chat.step_us, step)
        at_most(f"{name}: estimated us for a chunk", chat.prompt_us, chunk)
        if quantize:
            at_most(f"{name}: ops with no cost", chat.uncosted_ops, 0)


def rates(folder):
    """Predict the published rates from two layers and the real head, and print a new fit."""
    ours = []
    for name, sizes, layers, pieces in (("1b", LLAMA_1B, 16, 4), ("3b", LLAMA_3B, 28, 14)):
        settings = _layers(sizes, 2) | {"vocab_size": 128256}
        source = with_random_weights(folder, f"llama_{name}_head", "fp32", "llama", **settings)
        plan = inlay.plan(source, CHIP, quantize="w4a16", speed="estimate", **REAL_SIZE)
        head = plan.npu_partitions[-1].estimate_us
        step, chunk = ((us - head) * layers / 2 for us in (plan.chat.step_us, plan.chat.prompt_us))
        ours.append((Workload(0, step + head, 0, pieces + 1), Workload(0, chunk, 0, pieces)))
        print(f"{name}: {step + head:,.0f} estimated us for a step, and {chunk:,.0f} for a chunk")
    _fit(ours)


def _fit(ours):
    _, estimated, _, calls = np.moveaxis(ours, -1, 0)
    for soc, published in PUBLISHED.items():
        chip, theirs = inlay.Qnn(soc), np.array([(1000 / rate, ms) for rate, ms in published])
        working = theirs - calls * chip.device_time(Workload(0, 0, 0, 1)).typical
        factors = 1000 * working / estimated
        print(f"{soc}: factors {np.sqrt(factors.prod(axis=0)).round(2)}")
        show("  the two models' own factors differ by", abs(factors[0] / factors[1] - 1).max())
        if all(times := [chip.chat_times(*each) for each in ours]):
            predicted = np.array([[each.typical for each in pair] for pair in times])
            at_most("  worst error of the predicted rates", abs(theirs / predicted - 1).max(), 0.25)


def real_size(folder):
    """The whole command at w4a16, with verification. Memory is that of all its processes."""
    peaks = []
    for layers in (4, 16):
        settings = _layers(LLAMA_1B, layers)
        source = with_random_weights(folder, f"llama_1b_{layers}", "fp32", "llama", **settings)
        flags = shlex.split("--soc SM8750 --quantize w4a16 --context 4096 --prompt-chunk 128")
        plan, minutes, peak = _watched("compile", source, "-o", folder / f"out{layers}", *flags)
        at_least(f"{layers} layers: verified", plan["verification"]["status"] == "verified", 1)
        at_most(f"{layers} layers: minutes", minutes, 60)
        at_most(f"{layers} layers: peak GB", peak, 8)
        print(f"  {plan['chat']}")
        peaks.append(peak)
    at_most("peak memory of 16 layers over 4", peaks[1] / peaks[0], 1.2)


def shared_weights(folder):
    source = with_random_weights(folder, "llama_1b_int4", "int4", "llama", **_layers(LLAMA_1B, 2))
    sizes = []
    for shares in (False, True):
        inlay.compile(source, out := folder / str(shares), CHIP, verify=False, share_weights=shares)
        sizes.append(sum(file.stat().st_size for file in out.iterdir()))
    at_most("the folder's bytes with --share-weights, over without", sizes[1] / sizes[0], 0.8)


def _layers(settings, count):
    return settings | {"num_hidden_layers": count}


def _watched(*arguments):
    start, peak = time.monotonic(), 0
    with tempfile.TemporaryFile() as output:
        command = [sys.executable, "-m", "onnx_inlay", *arguments, "--json"]
        process = psutil.Popen(command, stdout=output)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                every = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in every))
            time.sleep(0.2)
        output.seek(0)
        return json.load(output), (time.monotonic() - start) / 60, peak / 1e9


if __name__ == "__main__":
    run_parts(families, smollm2, estimates, rates, real_size, shared_weights)
