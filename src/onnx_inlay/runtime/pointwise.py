"""Write products with a constant matrix as 1x1 convolutions.

ONNX Runtime packs a MatMul's weights again at every load. It turns a Conv into its NCHWc form once,
and those weights are plain tensors that a later load only maps.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import FLOAT
from onnx_inlay.formats.node_writer import NodeWriter
from onnx_inlay.formats.schema import AttributeProto, ModelProto, NodeProto
from onnx_inlay.runtime.routes import POINTWISE

_FIRST_OPSET = 10
"""From which Slice takes its bounds as inputs."""
_CONTRIB = "com.microsoft"
_PRODUCTS = ("", "MatMul"), ("", "Gemm"), (_CONTRIB, "FusedMatMul"), (_CONTRIB, "FusedGemm")
_ACTIVATIONS = "Gelu", "QuickGelu", "Relu", "Sigmoid", "Tanh"


class _Image(NamedTuple):
    """A value with its last axis as channels, and all other axes as one row of pixels."""

    name: str
    leading: str
    """The sizes of those other axes, at run time."""


def as_convolutions(model: ModelProto, pays: Callable[[int, int], bool]) -> bool:
    """Rewrite each product whose rows and columns `pays` accepts. Were there any?"""
    opset = next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 0)
    return opset >= _FIRST_OPSET and _Rewriter(model, pays).rewrite()


class _Rewriter:
    """Ops on constants are left for ONNX Runtime to fold, so no weight is read here."""

    def __init__(self, model: ModelProto, pays: Callable[[int, int], bool]) -> None:
        self._graph, self._pays = (graph := model.graph), pays
        inputs = {value.name for value in graph.input}
        constants = (t for t in graph.initializer if t.name not in inputs and t.data_type == FLOAT)
        self._sizes = {tensor.name: list(tensor.dims) for tensor in constants}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in schema.reads(node):
                self._readers[name].append(node)
        for value in graph.output:
            self._readers[value.name].append(NodeProto())
        self._images: dict[str, _Image] = {}
        self._absorbed: set[str] = set()
        self._writer = NodeWriter(graph, POINTWISE)  # an error then shows that a node is ours
        self._nodes = self._writer.nodes

    def rewrite(self) -> bool:
        for node in self._graph.node:
            if self._absorbed.isdisjoint(node.output) and not self._convert(node):
                self._nodes.append(node)
        needed, kept = {value.name for value in self._graph.output}, []
        for node in reversed(self._nodes):  # a value that stays an image needs no way back
            if not needed.isdisjoint(node.output):
                needed.update(schema.reads(node))
                kept.append(node)
        del self._graph.node[:]
        self._graph.node.extend(reversed(kept))
        return bool(self._images)

    def _convert(self, node: NodeProto) -> bool:
        sizes = self._sizes.get(_input(node, 1), [])[
            :: -1 if schema.attribute(node, "transB") else 1
        ]
        if len(sizes) != 2:
            return False
        if (node.domain, node.op_type) in _PRODUCTS:
            return self._product(node, *sizes)
        is_attention = (node.domain, node.op_type) == (_CONTRIB, "Attention")
        return is_attention and self._attention(node, *sizes)

    def _product(self, node: NodeProto, rows: int, columns: int) -> bool:
        """Its bias and activation come along, so that a next product finds the image as it is."""
        activation, bias = schema.attribute(node, "activation", ""), _input(node, 2)
        transposes_x = any(schema.attribute(node, f"trans{x}") for x in ("A", "BatchA", "BatchB"))
        odd_bias = bias and self._sizes.get(bias) != [columns]
        if transposes_x or odd_bias or activation not in ("", *_ACTIVATIONS):
            return False
        if not self._pays(rows, columns):
            return False
        last, bias = node, bias and self._scaled(bias, node, "beta")
        then = NodeProto(op_type=activation) if activation else None
        reader = self._only_reader(last)
        addends = [name for name in reader.input if self._sizes.get(name) == [columns]]
        if not (bias or then) and addends and reader.op_type in ("Add", "BiasGelu"):
            last, bias = reader, addends[0]
            then = NodeProto(op_type="Gelu", domain=_CONTRIB) if last.op_type != "Add" else None
        if not then and (reader := self._only_reader(last)).op_type in _ACTIVATIONS:
            last = then = reader
        self._absorbed.update(last.output)
        image = self._convolved(node, rows, columns, bias)
        if then:
            image = image._replace(name=self._add(then.op_type, image.name, like=then))
        self._restore(image, columns, last.output[0])
        return True

    def _attention(self, node: NodeProto, rows: int, columns: int) -> bool:
        """Its own projection is the product, and MultiHeadAttention does the rest."""
        shared = "num_heads", "scale", "mask_filter_value", "unidirectional"
        others = (attribute.i for attribute in node.attribute if attribute.name not in shared)
        uneven = len(set(schema.attribute(node, "qkv_hidden_sizes", ()))) > 1
        mask, has_cache = _input(node, 3), _input(node, 4) or any(node.output[1:])
        if uneven or has_cache or any(others) or (mask and not self._is_padding_mask(mask)):
            return False
        if not self._pays(rows, columns):
            return False
        image, width = self._convolved(node, rows, columns, _input(node, 2)), columns // 3
        self._restore(image, columns, projected := f"{node.output[0]}/inlay_projected")
        starts = range(0, columns, width)
        parts = [self._add("Slice", projected, [n], [n + width], [2]) for n in starts]
        like = NodeProto(domain=_CONTRIB, attribute=[a for a in node.attribute if a.name in shared])
        self._add("MultiHeadAttention", *parts, "", mask, _input(node, 5), like=like)
        self._nodes[-1].output[0] = node.output[0]
        return True

    def _is_padding_mask(self, name: str) -> bool:
        """Lengths, or one flag for each token. The other forms mean something else there."""
        maker = next((node for node in self._nodes if name in node.output), NodeProto())
        described = (v for v in (*self._graph.input, *self._graph.value_info) if v.name == name)
        shape = next(map(schema.shape_of, described), None)
        return maker.op_type == "EmbedLayerNormalization" or len(shape or ()) == 2

    def _convolved(self, node: NodeProto, rows: int, columns: int, bias: str) -> _Image:
        x, weight = node.input[0], self._scaled(node.input[1], node, "alpha")
        if not schema.attribute(node, "transB"):
            weight = self._add("Transpose", weight)
        if x not in self._images:  # the NCHWc pass absorbs this Transpose, and the one after
            pixels = self._transposed(self._add("Reshape", x, [1, 1, -1, rows]), [0, 3, 1, 2])
            self._images[x] = _Image(pixels, self._add("Slice", self._add("Shape", x), [0], [-1]))
        kernel, image = self._add("Reshape", weight, [columns, rows, 1, 1]), self._images[x]
        return image._replace(name=self._add("Conv", image.name, kernel, *filter(None, [bias])))

    def _restore(self, image: _Image, columns: int, name: str) -> None:
        pixels = self._transposed(image.name, [0, 2, 3, 1])
        self._add("Reshape", pixels, self._add("Concat", image.leading, [columns], axis=0))
        self._nodes[-1].output[0], self._images[name] = name, image

    def _only_reader(self, node: NodeProto) -> NodeProto:
        readers = self._readers[node.output[0]]
        return (
            readers[0] if len(readers) == 1 and readers[0].domain in ("", _CONTRIB) else NodeProto()
        )

    def _transposed(self, x: str, order: Sequence[int]) -> str:
        perm = AttributeProto(name="perm", ints=order, type=AttributeProto.INTS)
        return self._add("Transpose", x, like=NodeProto(attribute=[perm]))

    def _scaled(self, name: str, node: NodeProto, factor: str) -> str:
        value = schema.attribute(node, factor, 1)
        return name if value == 1 else self._add("Mul", name, np.float32(value))

    def _add(
        self, op_type: str, *inputs: Any, like: NodeProto | None = None, **integers: Any
    ) -> str:
        """Inputs that are not names become constants. `like` gives a domain and attributes."""
        output = self._writer.op(op_type, *inputs, **integers)
        node = self._nodes[-1]
        if like is not None:
            node.domain = like.domain
            node.attribute.extend(like.attribute)
        return output


def _input(node: NodeProto, slot: int) -> str:
    return str(node.input[slot]) if slot < len(node.input) else ""
