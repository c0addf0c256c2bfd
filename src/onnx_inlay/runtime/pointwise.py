"""Write products with a constant matrix as 1x1 convolutions.

ONNX Runtime packs a MatMul's weights again at every load. It turns a Conv into its NCHWc form once,
and those weights are plain tensors that a later load only maps.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import FLOAT
from onnx_inlay.formats.schema import AttributeProto, ModelProto, NodeProto, TensorProto

_FIRST_OPSET = 10
"""From which Slice takes its bounds as inputs."""
_CONTRIB = "com.microsoft"
_PLAIN_ACTIVATIONS = ("", "Relu", "Sigmoid", "Tanh")


def as_convolutions(model: ModelProto, pays: Callable[[int, int], bool]) -> int:
    """Rewrite each product whose rows and columns `pays` accepts. Returns how many it did."""
    graph = model.graph
    opset = next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 0)
    overridable = {value.name for value in graph.input}
    weights = {t.name: t for t in graph.initializer if t.name not in overridable}
    nodes, count = [], 0
    for index, node in enumerate(graph.node):
        writer = _Writer(node, f"inlay_pointwise_{index}", model, weights, pays)
        is_rewritten = opset >= _FIRST_OPSET and writer.rewrite()
        nodes += writer.nodes if is_rewritten else [node]
        count += is_rewritten
    del graph.node[:]
    graph.node.extend(nodes)
    return count


class _Writer:
    """Ops on constants are left for ONNX Runtime to fold, so no weight is read here."""

    def __init__(
        self,
        node: NodeProto,
        prefix: str,
        model: ModelProto,
        weights: dict[str, TensorProto],
        pays: Callable[[int, int], bool],
    ) -> None:
        self._node, self._prefix, self._graph = node, prefix, model.graph
        self._weights, self._pays = weights, pays
        self._attributes = {attribute.name: attribute for attribute in node.attribute}
        self.nodes: list[NodeProto] = []

    def rewrite(self) -> bool:
        forms = {
            ("", "MatMul"): self._gemm,
            ("", "Gemm"): self._gemm,
            (_CONTRIB, "FusedMatMul"): self._gemm,
            (_CONTRIB, "FusedGemm"): self._gemm,
            (_CONTRIB, "Attention"): self._attention,
        }
        form = forms.get((self._node.domain, self._node.op_type))
        weight = self._weights.get(self._input(1))
        if not (form and weight and weight.data_type == FLOAT and len(weight.dims) == 2):
            return False
        rows, columns = weight.dims[:: -1 if self._integer("transB") else 1]
        if not (self._pays(rows, columns) and form(rows, columns)):
            return False
        self.nodes[-1].output[0] = self._node.output[0]
        return True

    def _gemm(self, rows: int, columns: int) -> bool:
        activation = self._attributes.get("activation", AttributeProto()).s.decode()
        transposes_x = any(map(self._integer, ("transA", "transBatchA", "transBatchB")))
        if transposes_x or activation not in _PLAIN_ACTIVATIONS:
            return False
        addend = self._input(2) and self._scaled(self._input(2), "beta")
        bias = self._weights.get(self._input(2))
        is_bias = bias is not None and list(bias.dims) == [columns]
        result = self._product(rows, columns, addend if is_bias else "")
        if addend and not is_bias:
            result = self._add("Add", result, addend)
        if activation:
            self._add(activation, result)
        return True

    def _attention(self, rows: int, columns: int) -> bool:
        """Its own projection is the product, and MultiHeadAttention does the rest."""
        node, kept = self._node, {"num_heads", "scale", "mask_filter_value", "unidirectional"}
        sizes = self._attributes.get("qkv_hidden_sizes", AttributeProto()).ints
        others = (a for name, a in self._attributes.items() if name not in kept)
        if (
            len(set(sizes)) > 1
            or any(a.i for a in others)
            or self._input(4)
            or any(node.output[1:])
        ):
            return False
        mask = self._input(3)
        if mask and not self._is_padding_mask(mask):
            return False
        projected, width = self._product(rows, columns, self._input(2)), columns // 3
        parts = [
            self._add("Slice", projected, [n], [n + width], [2]) for n in range(0, columns, width)
        ]
        self._add("MultiHeadAttention", *parts, "", mask, self._input(5))
        self.nodes[-1].domain = _CONTRIB
        self.nodes[-1].attribute.extend(a for a in node.attribute if a.name in kept)
        return True

    def _is_padding_mask(self, name: str) -> bool:
        """Lengths, or one flag for each token. The other forms mean something else there."""
        maker = next((node for node in self._graph.node if name in node.output), NodeProto())
        described = (v for v in (*self._graph.input, *self._graph.value_info) if v.name == name)
        shape = next(map(schema.shape_of, described), None)
        return maker.op_type == "EmbedLayerNormalization" or len(shape or ()) == 2

    def _product(self, rows: int, columns: int, bias: str) -> str:
        x, weight = self._input(0), self._scaled(self._input(1), "alpha")
        if not self._integer("transB"):
            weight = self._add("Transpose", weight)
        kernel = self._add("Reshape", weight, [columns, rows, 1, 1])
        # The NCHWc pass absorbs these two Transposes.
        image = self._transposed(self._add("Reshape", x, [1, 1, -1, rows]), [0, 3, 1, 2])
        convolved = self._add("Conv", image, kernel, *filter(None, [bias]))
        result = self._transposed(convolved, [0, 2, 3, 1])
        leading = self._add("Slice", self._add("Shape", x), [0], [-1])
        shape = self._add("Concat", leading, [columns], axis=0)
        return self._add("Reshape", result, shape)

    def _transposed(self, x: str, order: Sequence[int]) -> str:
        result = self._add("Transpose", x)
        self.nodes[-1].attribute.add(name="perm", ints=order, type=AttributeProto.INTS)
        return result

    def _scaled(self, name: str, factor: str) -> str:
        value = self._attributes[factor].f if factor in self._attributes else 1
        return name if value == 1 else self._add("Mul", name, np.float32(value))

    def _add(self, op_type: str, *inputs: Any, **integers: int) -> str:
        output = f"{self._prefix}_{len(self.nodes)}"
        names = [x if isinstance(x, str) else f"{output}_{n}" for n, x in enumerate(inputs)]
        for name, value in zip(names, inputs, strict=True):
            if not isinstance(value, str):
                self._graph.initializer.append(schema.make_tensor(name, np.asarray(value)))
        self.nodes.append(schema.make_node(op_type, names, [output], **integers))
        return output

    def _input(self, slot: int) -> str:
        return str(self._node.input[slot]) if slot < len(self._node.input) else ""

    def _integer(self, name: str) -> int:
        return int(self._attributes[name].i) if name in self._attributes else 0
