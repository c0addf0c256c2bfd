"""Folders from genai's model builder. They are kept in INLAY_NETWORKS, if that names a folder."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from examples.chat import MODEL

SMALL = {
    "vocab_size": 640,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
LLAMA_1B = {
    "vocab_size": 49152,  # as SmolLM2's tokenizer has
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
LLAMA_3B = LLAMA_1B | {"hidden_size": 3072, "num_attention_heads": 24}


def smollm2(folder, name, precision):
    if not _is_built(path := _place(folder, name)):
        _build(path, precision, "-m", MODEL)
    return path


def with_random_weights(folder, name, precision, family, **settings):
    """With SmolLM2's tokenizer."""
    if _is_built(path := _place(folder, name)):
        return path
    import torch
    import transformers

    torch.manual_seed(0)
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **tokens | settings)
    with tempfile.TemporaryDirectory() as weights:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(weights)
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(weights)
        _build(path, precision, "-i", weights)
    return path


def _place(folder, name):
    return Path(os.environ.get("INLAY_NETWORKS", folder), name)


def _is_built(path):
    return (path / "genai_config.json").exists()


def _build(path, precision, *source):
    arguments = [*source, "-o", path, "-c", path.with_name("downloads"), "-p", precision]
    arguments += ["-e", "cpu", "--extra_options", "hf_token=false"]
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    subprocess.run([*builder, *map(str, arguments)], check=True, capture_output=True)
