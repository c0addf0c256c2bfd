"""The small models that `inlay demo` and `inlay doctor` make for themselves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper, save

from onnx_inlay.ort.sessions import Feed

_TOKENS, _WIDTH, _HEADS, _BLOCK = 8, 64, 4, 16


class _Builder:
    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self._nodes: list[NodeProto] = []
        self._weights: list[TensorProto] = []

    def constant(self, value: Any) -> str:
        self._weights.append(numpy_helper.from_array(np.asarray(value), f"c{len(self._weights)}"))
        return self._weights[-1].name

    def node(self, op_type: str, *inputs: str, outputs: int = 1, **attributes: Any) -> str:
        name = f"{op_type}_{len(self._nodes)}"
        results = [f"{name}_out{index or ''}" for index in range(outputs)]
        self._nodes.append(helper.make_node(op_type, inputs, results, name, **attributes))
        return results[0]

    def quantised(self, value: str) -> str:
        scale, zero = self.constant(np.float32(2e-4)), self.constant(np.uint16(32768))
        return self.node(
            "DequantizeLinear", self.node("QuantizeLinear", value, scale, zero), scale, zero
        )

    def lpbq_matmul(self, value: str) -> str:
        """int4 weights in blocks, whose scales are themselves quantised for each channel."""
        blocks = (_WIDTH // _BLOCK, _WIDTH)
        scales = self.node(
            "DequantizeLinear",
            self.constant(self.random.integers(1, 16, blocks, np.uint8)),
            self.constant(np.full(_WIDTH, 3e-3, np.float32)),
            self.constant(np.zeros(_WIDTH, np.uint8)),
            axis=1,
        )
        int4 = helper.tensor_dtype_to_np_dtype(TensorProto.INT4)
        weight = self.constant(self.random.integers(-7, 8, (_WIDTH, _WIDTH)).astype(int4))
        zero = self.constant(np.zeros(blocks, int4))
        weight = self.node("DequantizeLinear", weight, scales, zero, axis=0, block_size=_BLOCK)
        return self.quantised(self.node("MatMul", value, weight))

    def save(self, path: Path, output: str, shape: Sequence[int]) -> Feed:
        ends = ([helper.make_tensor_value_info(n, TensorProto.FLOAT, shape)] for n in ("x", output))
        graph = helper.make_graph(self._nodes, path.stem, next(ends), next(ends), self._weights)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        save(ModelProto(ir_version=10, graph=graph, opset_import=opsets), path)
        return {"x": self.random.standard_normal(shape, np.float32)}


def write_attention(path: Path) -> Feed:
    """Four LPBQ projections around attention, which the plugin refuses as it is written."""
    model = _Builder()
    x = model.quantised("x")
    projections = [model.lpbq_matmul(x) for _ in "qkv"]
    lengths = model.constant(np.array([_TOKENS - 1], np.int32)), model.constant(np.int32(_TOKENS))
    attention = model.node(
        "GroupQueryAttention",
        *(*projections, "", "", *lengths),
        outputs=3,
        domain="com.microsoft",
        num_heads=_HEADS,
        kv_num_heads=_HEADS,
    )
    return model.save(path, model.lpbq_matmul(model.quantised(attention)), (1, _TOKENS, _WIDTH))


def write_dense(path: Path, layers: int, width: int) -> Feed:
    model, value = _Builder(), "x"
    for _ in range(layers):
        weight = model.random.standard_normal((width, width), np.float32) / np.float32(width**0.5)
        value = model.node("Tanh", model.node("MatMul", value, model.constant(weight)))
    return model.save(path, value, (1, width))
