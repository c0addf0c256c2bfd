"""The public models that the figures are measured on, and inputs for them."""

from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download


def minilm(name="model.onnx"):
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}"))


def kokoro():
    return Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))


def minilm_feed(tokens=32):
    ids = np.random.default_rng(0).integers(1000, 20000, (1, tokens))
    ones = np.ones_like(ids)
    return {"input_ids": ids, "attention_mask": ones, "token_type_ids": 0 * ones}


def kokoro_feed():
    """Twelve tokens. The voice is random, because voices are separate downloads."""
    return {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 0]]),
        "style": np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }


def write_large(path, layers, width=4096, blocker=None, every=4):
    """A chain of MatMuls with 64 MiB of external weights each. `blocker` cuts it into pieces."""
    from onnx import TensorProto, helper, save

    rng = np.random.default_rng(0)
    weight = rng.standard_normal((width, width), np.float32) / np.float32(width**0.5)
    nodes, weights, value = [], [], "x"
    with path.with_suffix(".data").open("wb") as file:
        for layer in range(layers):
            tensor = TensorProto(name=f"w{layer}", data_type=1, dims=weight.shape, data_location=1)
            place = {
                "location": Path(file.name).name,
                "offset": file.tell(),
                "length": weight.nbytes,
            }
            for key, entry in place.items():
                tensor.external_data.add(key=key, value=str(entry))
            np.roll(weight, layer, axis=0).tofile(file)
            weights.append(tensor)
            nodes.append(helper.make_node("MatMul", [value, tensor.name], [f"product{layer}"]))
            activation = blocker if blocker and layer % every == every - 1 else "Tanh"
            nodes.append(helper.make_node(activation, [f"product{layer}"], [value := f"y{layer}"]))
    ends = ([helper.make_tensor_value_info(name, 1, [1, width])] for name in ("x", value))
    graph = helper.make_graph(nodes, "large", *ends, weights)
    save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), path)
    return {"x": rng.standard_normal((1, width), np.float32)}
