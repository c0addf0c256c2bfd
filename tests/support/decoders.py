"""A tiny folder in the form that onnxruntime-genai's model builder writes, and genai run on one."""

import json
import subprocess
import sys
import tempfile

import numpy as np
import onnx
from onnx import helper
from tokenizers import Tokenizer

from tests.support import stock
from tests.support.nets import Net

VOCABULARY, HEADS, CACHE_HEADS, HEAD, LONGEST = 96, 4, 2, 16, 128
WIDTH = HEADS * HEAD
_GENERATE = """
import json, sys, numpy as np, onnxruntime_genai as genai, onnxruntime_qnn as qnn
genai.register_execution_provider_library("QNNExecutionProvider", qnn.get_library_path())
model, (conversations, ids, steps), rows = genai.Model(sys.argv[1]), json.load(sys.stdin), []
for turns in conversations:
    parameters, text = genai.GeneratorParams(model), iter(ids)
    generator = genai.Generator(model, parameters)
    for length in map(int, str(turns).split("+")):
        generator.append_tokens([next(text) for _ in range(length)])
        for _ in range(steps):
            logits = np.array(generator.get_logits())
            rows.append(logits.ravel().copy())
            logits[..., next(text)] = 1e4  # so that both folders go on with the same text
            generator.set_logits(logits)
            generator.generate_next_token()
        rows.append(np.array(generator.get_logits()).ravel())  # or genai never runs the last token
assert "onnx_inlay" not in sys.modules
np.save(sys.argv[2], rows)
"""
IDS = np.random.default_rng(1).integers(3, 90, LONGEST).tolist()


def logits_from_genai(folder, conversations, ids=IDS, steps=4):
    """After each prompt and each of its next steps. "5+1" is a conversation of two turns."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-c", _GENERATE, folder, result := f"{scratch}/logits.npy"]
        given = json.dumps([conversations, ids, steps]).encode()
        subprocess.run(command, input=given, check=True, stdout=subprocess.DEVNULL)
        return np.load(result)


def write_decoder(folder, layers=1, **kind):
    """`kind` has the keywords of `_layer`."""
    folder.mkdir()
    onnx.save(_model(layers, kind), folder / "model.onnx")
    names = {role: role for role in ("input_ids", "attention_mask")}
    decoder = {
        "filename": "model.onnx",
        "session_options": {"provider_options": []},
        "head_size": HEAD,
        "hidden_size": WIDTH,
        "num_attention_heads": HEADS,
        "num_key_value_heads": CACHE_HEADS,
        "num_hidden_layers": layers,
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


def source_logits(folder, ids):
    """For every token, from stock ONNX Runtime in one pass."""
    session = stock.session(folder / "model.onnx", 0)
    given = {"input_ids": [ids], "attention_mask": [[1] * len(ids)]}
    given["position_ids"] = [list(range(len(ids)))]
    empty = np.zeros((1, CACHE_HEADS, 0, HEAD), "f")
    feed = {each.name: np.array(given.get(each.name, empty)) for each in session.get_inputs()}
    return session.run(["logits"], feed)[0][0]


def _model(layers, kind):
    net = Net()
    ids = net.input(name="input_ids", value=np.ones((1, 1), int), declared=("batch", "new"))
    mask = net.input(name="attention_mask", value=np.ones((1, 1), int), declared=("batch", "all"))
    if kind.get("rotates_apart"):
        net.input(name="position_ids", value=np.ones((1, 1), int), declared=("batch", "new"))
    last = net.Cast(net.Sub(net.ReduceSum(mask, np.int64([1]), keepdims=0), np.int64(1)), to=6)
    total = net.Cast(net.Gather(net.Shape(mask), np.int64(1)), to=6)
    x = net.Gather(net.normal(VOCABULARY, WIDTH), ids)
    normed = net.SimplifiedLayerNormalization(x, np.ones(WIDTH, "f"))
    for index in range(layers):
        normed, x = _layer(net, index, normed, x, (last, total), **kind)
    net.MatMul(normed, net.normal(WIDTH, VOCABULARY, scale=WIDTH**-0.5))
    net.nodes[-1].output[0] = "logits"
    model = net.model()
    shapes = {"logits": ("batch", "new", VOCABULARY)}
    presents = (f"present.{n}.{part}" for n in range(layers) for part in ("key", "value"))
    shapes |= dict.fromkeys(presents, ("batch", CACHE_HEADS, "all", HEAD))
    model.graph.output.extend(helper.make_tensor_value_info(n, 1, s) for n, s in shapes.items())
    return model


def _layer(
    net,
    index,
    normed,
    x,
    lengths,
    packed=False,
    rotated=HEAD,
    rotates_apart=False,
    biased=False,
    gain=1.0,
    key_offset=0.0,
    **attributes,
):
    ours, cache = {"domain": "com.microsoft"}, ("batch", CACHE_HEADS, "past", HEAD)
    past = [net.input((1,), f"past.{index}.{part}", declared=cache) for part in ("key", "value")]
    counts = [HEADS + 2 * CACHE_HEADS] if packed else [HEADS, CACHE_HEADS, CACHE_HEADS]
    parts = [net.MatMul(normed, net.normal(WIDTH, n * HEAD, scale=WIDTH**-0.5)) for n in counts]
    if key_offset:  # in the channel that turns least, as Qwen 2 has it
        offset = np.eye(HEAD, dtype="f")[HEAD // 2 - 1]
        parts[0] = net.Mul(parts[0], np.tile(1 - offset - np.roll(offset, HEAD // 2), HEADS))
        parts[1] = net.Add(parts[1], np.tile(offset * key_offset, CACHE_HEADS))
    angles = np.outer(np.arange(LONGEST), 1e4 ** -np.linspace(0, 1, rotated // 2)).astype("f")
    tables = [net.constant(np.cos(angles)), net.constant(np.sin(angles))]
    if rotates_apart:
        parts[:2] = (net.RotaryEmbedding(p, "position_ids", *tables, **ours) for p in parts[:2])
    heads = {"num_heads": HEADS, "kv_num_heads": CACHE_HEADS, "do_rotary": int(not rotates_apart)}
    inputs = *[*parts, "", ""][:3], *past, *lengths, *([] if rotates_apart else tables)
    attended, _, _ = net.GroupQueryAttention(*inputs, outputs=3, **heads, **attributes, **ours)
    net.nodes[-1].output[1:] = [f"present.{index}.key", f"present.{index}.value"]
    added = net.MatMul(attended, net.normal(WIDTH, WIDTH, scale=gain * WIDTH**-0.5))
    norm = net.SkipLayerNormalization if biased else net.SkipSimplifiedLayerNormalization
    biases = [net.normal(WIDTH, scale=0.3) for _ in range(2 * biased)]
    normed, _, _, x = norm(x, added, np.ones(WIDTH, "f"), *biases, outputs=4, **ours)
    net.nodes[-1].output[1:3] = "", ""
    return normed, x
