"""A tiny folder in the form that onnxruntime-genai's model builder writes, and genai run on one."""

import json
import subprocess
import sys

import numpy as np
import onnx
from onnx import helper
from tokenizers import Tokenizer

from tests.support.nets import Net

VOCABULARY, HEADS, CACHE_HEADS, HEAD, LONGEST = 96, 4, 2, 16, 128
WIDTH = HEADS * HEAD
_GENERATE = """
import sys, numpy as np, onnxruntime_genai as genai, onnxruntime_qnn as qnn
genai.register_execution_provider_library("QNNExecutionProvider", qnn.get_library_path())
model, ids, rows = genai.Model(sys.argv[1]), np.random.default_rng(1).integers(3, 90, 64), []
for turns in sys.argv[3:]:
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=128)
    generator = genai.Generator(model, parameters)
    for length in map(int, turns.split("+")):
        generator.append_tokens(ids[:length])
        for token in ids[length : length + 4]:
            logits = np.array(generator.get_logits())
            rows.append(logits.ravel().copy())
            logits[..., token] = 1e4  # so that both folders go on with the same text
            generator.set_logits(logits)
            generator.generate_next_token()
        rows.append(np.array(generator.get_logits()).ravel())  # or genai never runs the last token
assert "onnx_inlay" not in sys.modules
np.save(sys.argv[2], rows)
"""


def logits_from_genai(folder, lengths):
    """After each prompt and its next four steps. "5+1" is a conversation of two turns."""
    result = folder.with_name("logits.npy")
    command = [sys.executable, "-c", _GENERATE, folder, result, *map(str, lengths)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return np.load(result)


def write_decoder(folder):
    folder.mkdir()
    onnx.save(_model(), folder / "model.onnx")
    names = {role: role for role in ("input_ids", "attention_mask")}
    decoder = {
        "filename": "model.onnx",
        "session_options": {"provider_options": []},
        "head_size": HEAD,
        "hidden_size": WIDTH,
        "num_attention_heads": HEADS,
        "num_key_value_heads": CACHE_HEADS,
        "num_hidden_layers": 1,
        "inputs": names | {f"past_{kind}_names": f"past.%d.{kind}" for kind in ("key", "value")},
        "outputs": {"logits": "logits"}
        | {f"present_{kind}_names": f"present.%d.{kind}" for kind in ("key", "value")},
    }
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "vocab_size": VOCABULARY}
    model = {"type": "llama", "context_length": LONGEST, "decoder": decoder, **tokens}
    search = {"max_length": LONGEST, "past_present_share_buffer": True}
    (folder / "genai_config.json").write_text(json.dumps({"model": model, "search": search}))
    letters = {chr(32 + index): index for index in range(VOCABULARY - 1)}  # one to pad with
    tokenizer = {"version": "1.0", "model": {"type": "BPE", "vocab": letters, "merges": []}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert Tokenizer.from_file(str(folder / "tokenizer.json"))
    return folder


def _model():
    net, ours = Net(), {"domain": "com.microsoft"}
    ids = net.input(name="input_ids", value=np.ones((1, 1), int), declared=("batch", "new"))
    mask = net.input(name="attention_mask", value=np.ones((1, 1), int), declared=("batch", "all"))
    cache = "batch", CACHE_HEADS, "past", HEAD
    past = [net.input((1,), f"past.0.{kind}", declared=cache) for kind in ("key", "value")]
    last = net.Cast(net.Sub(net.ReduceSum(mask, np.int64([1]), keepdims=0), np.int64(1)), to=6)
    total = net.Cast(net.Gather(net.Shape(mask), np.int64(1)), to=6)
    x = net.Gather(net.normal(VOCABULARY, WIDTH), ids)
    query, key, value = (
        net.MatMul(x, net.normal(WIDTH, heads * HEAD, scale=WIDTH**-0.5))
        for heads in (HEADS, CACHE_HEADS, CACHE_HEADS)
    )
    angles = np.outer(np.arange(LONGEST), 1e4 ** -np.linspace(0, 1, HEAD // 2)).astype("f")
    heads = {"num_heads": HEADS, "kv_num_heads": CACHE_HEADS, "do_rotary": 1}
    inputs = query, key, value, *past, last, total, np.cos(angles), np.sin(angles)
    attended, _, _ = net.GroupQueryAttention(*inputs, outputs=3, **heads, **ours)
    net.nodes[-1].output[1:] = ["present.0.key", "present.0.value"]
    x = net.SkipSimplifiedLayerNormalization(x, net.dense(attended), np.ones(WIDTH, "f"), **ours)
    net.MatMul(x, net.normal(WIDTH, VOCABULARY, scale=WIDTH**-0.5))
    net.nodes[-1].output[0] = "logits"
    model = net.model()
    shapes = {"logits": ("batch", "new", VOCABULARY)}
    shapes |= {
        f"present.0.{kind}": ("batch", CACHE_HEADS, "all", HEAD) for kind in ("key", "value")
    }
    model.graph.output.extend(helper.make_tensor_value_info(n, 1, s) for n, s in shapes.items())
    return model
