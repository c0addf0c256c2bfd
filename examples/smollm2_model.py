"""SmolLM2 as an ONNX model with LPBQ weights and GroupQueryAttention, straight from safetensors."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file
from tokenizers import Tokenizer

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 16
"""The NPU needs a fixed length. Attention is causal, so padding after a prompt changes nothing."""
BLOCK = 16
INT4 = helper.tensor_dtype_to_np_dtype(TensorProto.INT4)


def tokenizer():
    return Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()


def feed_for(prompt):
    ids = list(tokenizer().encode(prompt).ids)[-TOKENS:]
    padded = np.array([ids + ids[-1:] * (TOKENS - len(ids))], np.int32)
    return {"input_ids": padded, "last_position": np.array([len(ids) - 1], np.int32)}


def write_model(path, calibration_feeds):
    """Build it twice: once to see the range of each activation, and once quantised to those."""
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    probe = _Graph(config, weights, None)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(probe.model().SerializeToString(), options)
    runs = [session.run(probe.activations, feed) for feed in calibration_feeds]
    peaks = {
        name: max(abs(run[i]).max() for run in runs) for i, name in enumerate(probe.activations)
    }
    onnx.save(_Graph(config, weights, peaks).model(), path)


def lpbq(weight):
    """Quantise [inputs, outputs] to int4 in blocks, and each block's scale to a step of 1 to 16."""
    blocks = weight.reshape(-1, BLOCK, weight.shape[1])
    wanted = np.maximum(abs(blocks).max(axis=1), 1e-8) / 7
    channel_scales = wanted.max(axis=0) / 16
    steps = np.ceil(wanted / channel_scales).clip(1, 16)
    values = np.rint(blocks / (steps * channel_scales)[:, None]).clip(-8, 7)
    return (
        values.reshape(weight.shape).astype(np.int8).astype(INT4),
        steps.astype(np.uint8),
        channel_scales,
    )


class _Graph:
    def __init__(self, config, weights, peaks):
        self._config, self._weights, self._peaks = config, weights, peaks
        self._nodes, self._initializers, self.activations = [], [], []
        self._rotary = [self._constant(name, table) for name, table in self._rotary_tables()]
        embeddings = self._weight("model.embed_tokens")
        x = self._node("embed", "Gather", self._constant("embeddings", embeddings), "input_ids")
        for index in range(config["num_hidden_layers"]):
            x = self._layer(f"model.layers.{index}", x)
        x = self._norm("model.norm", self._node("last", "Gather", x, "last_position", axis=1))
        logits = self._linear("lm_head", self._quantised(x), embeddings)  # the weights are tied
        self._nodes.append(helper.make_node("Identity", [logits], ["logits"], "logits"))

    def model(self):
        inputs = [
            helper.make_tensor_value_info("input_ids", TensorProto.INT32, (1, TOKENS)),
            helper.make_tensor_value_info("last_position", TensorProto.INT32, (1,)),
        ]
        shape = (1, 1, self._config["vocab_size"])
        outputs = [helper.make_tensor_value_info("logits", TensorProto.FLOAT, shape)]
        outputs += (onnx.ValueInfoProto(name=name) for name in self.activations)
        graph = helper.make_graph(self._nodes, "smollm2", inputs, outputs, self._initializers)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11)

    def _layer(self, name, x):
        normal = self._quantised(self._norm(f"{name}.input_layernorm", x))
        heads = [self._linear(f"{name}.self_attn.{role}_proj", normal) for role in "qkv"]
        attended = self._quantised(self._attention(f"{name}.self_attn", heads))
        x = self._node(f"{name}.add", "Add", x, self._linear(f"{name}.self_attn.o_proj", attended))
        normal = self._quantised(self._norm(f"{name}.post_attention_layernorm", x))
        gate, up = (self._linear(f"{name}.mlp.{role}_proj", normal) for role in ("gate", "up"))
        silu = self._node(
            f"{name}.silu", "Mul", gate, self._node(f"{name}.sigmoid", "Sigmoid", gate)
        )
        hidden = self._quantised(self._node(f"{name}.gated", "Mul", silu, up))
        return self._node(name, "Add", x, self._linear(f"{name}.mlp.down_proj", hidden))

    def _attention(self, name, heads):
        lengths = [
            self._constant(f"{name}.last", np.array([TOKENS - 1], np.int32)),
            self._constant(f"{name}.total", np.int32(TOKENS)),
        ]
        self._node(
            name,
            "GroupQueryAttention",
            *(*heads, "", "", *lengths, *self._rotary),
            domain="com.microsoft",
            do_rotary=1,
            num_heads=self._config["num_attention_heads"],
            kv_num_heads=self._config["num_key_value_heads"],
        )
        self._nodes[-1].output.extend([f"{name}.present_key", f"{name}.present_value"])
        return name

    def _rotary_tables(self):
        size = self._config["hidden_size"] // self._config["num_attention_heads"]
        speeds = self._config["rope_theta"] ** (-np.arange(0, size, 2) / size)
        angles = np.outer(np.arange(TOKENS), speeds)
        return [("cos", np.float32(np.cos(angles))), ("sin", np.float32(np.sin(angles)))]

    def _norm(self, name, x):
        scale = self._constant(f"{name}.weight", self._weight(name))
        return self._node(name, "RMSNormalization", x, scale, epsilon=self._config["rms_norm_eps"])

    def _linear(self, name, x, weight=None):
        values, steps, channel_scales = lpbq((self._weight(name) if weight is None else weight).T)
        scales = self._node(
            f"{name}.scales",
            "DequantizeLinear",
            self._constant(f"{name}.steps", steps),
            self._constant(f"{name}.channel_scales", channel_scales),
            self._constant(f"{name}.channel_zeros", np.zeros(len(channel_scales), np.uint8)),
            axis=1,
        )
        weight = self._node(
            f"{name}.weight",
            "DequantizeLinear",
            self._constant(f"{name}.values", values),
            scales,
            self._constant(f"{name}.zeros", np.zeros(steps.shape, INT4)),
            axis=0,
            block_size=BLOCK,
        )
        return self._quantised(self._node(name, "MatMul", x, weight))

    def _quantised(self, x):
        if self._peaks is None:
            self.activations.append(x)
            return x
        scale = self._constant(f"{x}.scale", np.float32(1.2 * self._peaks[x] / 32767))
        zero = self._constant(f"{x}.zero", np.uint16(32768))
        integers = self._node(f"{x}.q", "QuantizeLinear", x, scale, zero)
        return self._node(f"{x}.dq", "DequantizeLinear", integers, scale, zero)

    def _weight(self, name):
        return self._weights[f"{name}.weight"].astype(np.float32)

    def _constant(self, name, value):
        self._initializers.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def _node(self, name, op_type, *inputs, **attributes):
        self._nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name
