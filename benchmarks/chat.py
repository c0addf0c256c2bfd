"""Chat models from genai's builder, judged in stock genai. Run: python -m benchmarks.chat [NAME...]

All but SmolLM2 are small configurations with random weights and SmolLM2's tokenizer.
"""

import subprocess
import sys

import onnx_inlay as inlay
from benchmarks.figures import at_least, at_most, run_parts, show
from examples.chat import MODEL
from tests.support import stock
from tests.support.compiling import CHIP, cpu_ops
from tests.support.decoders import logits_from_genai

PROMPTS = 32, 45, "5+1+20"
SMALL = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def built(folder, *source, layers=2):
    arguments = [*source, "-o", folder / "source", "-c", folder / "downloads", "-p", "int4"]
    arguments += ["-e", "cpu", "--extra_options", "hf_token=false", f"num_hidden_layers={layers}"]
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    subprocess.run([*builder, *map(str, arguments)], check=True, capture_output=True)
    return folder / "source"


def judge(name, source, attention):
    out, title = source.with_name(attention), f"{name}, attention on the {attention.upper()}"
    plan = inlay.compile(source, out, CHIP, context=128, attention=attention)
    partitions = max(variant.npu_partitions for variant in plan.variants)
    at_most(f"{title}: NPU partitions", partitions, 1 if attention == "npu" else 3)
    logits = (logits_from_genai(folder, PROMPTS) for folder in (source, out))
    at_least(f"{title}: dB in genai", stock.snr(*logits), 30)
    print("  on the CPU:", sorted(cpu_ops(plan)))
    return out


def total_bytes(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def smollm2(folder):
    source = built(folder, "-m", MODEL)
    judge("SmolLM2", source, "cpu")
    apart = judge("SmolLM2", source, "npu")
    options = {"context": 128, "attention": "npu", "share_weights": True}
    inlay.compile(source, shared := folder / "shared", CHIP, **options)
    smaller_context = min(file.stat().st_size for file in apart.glob("*.bin"))
    larger_context = max(file.stat().st_size for file in apart.glob("*.bin"))
    one_variant = total_bytes(apart) - larger_context
    show("SmolLM2: MB of one variant's context", smaller_context / 1e6)
    at_most("SmolLM2 --share-weights: against one variant", total_bytes(shared) / one_variant, 1.3)


def family(name, **settings):
    def part(folder):
        import torch
        import transformers

        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **SMALL | settings)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "weights")
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "weights")
        judge(name, built(folder, "-i", folder / "weights"), "npu")

    part.__name__ = name
    return part


if __name__ == "__main__":
    run_parts(
        smollm2,
        family("qwen2"),
        family("qwen3", head_dim=32),
        family("phi3", original_max_position_embeddings=256),
        family("gemma", head_dim=32),
        family("gemma2", head_dim=32, query_pre_attn_scalar=32, sliding_window=16),
    )
