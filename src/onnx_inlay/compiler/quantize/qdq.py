"""Write a float graph with Q and DQ nodes around each node that is to work on integers."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.ir.graph import DEQUANTISE, QUANTISE, Graph, Value
from onnx_inlay.compiler.ir.order import keep_nodes, tidy
from onnx_inlay.compiler.quantize import operands
from onnx_inlay.compiler.quantize.encodings import PIXELS, Encoding
from onnx_inlay.compiler.quantize.weights import LARGEST_BIAS, Stored
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import ELEMENTS, FLOAT
from onnx_inlay.formats.schema import ModelProto, NodeProto, TensorProto
from onnx_inlay.storage.stamps import digest

_CONTRIB = "com.microsoft"
_FIRST_OPSET = {4: 21, 8: 13, 16: 21, 32: 13}
"""By bits, where ONNX's own Q and DQ take them by channel. ONNX Runtime's own do in any opset."""
_BIAS_TOLERANCE = 1.5
"""Times `LARGEST_BIAS`. It leaves room for the sum, and for a nudge to the weight's scales."""


class Layout(NamedTuple):
    """All that is decided about one node."""

    activations: Mapping[int, int]
    """The bits of each such input, by slot."""
    constants: Mapping[int, Stored]
    result_bits: int
    signed: Collection[int] = ()
    """The slots of the activations that must be."""


def qdq_graph(
    graph: Graph,
    layouts: Mapping[int, Layout],
    encoding: Callable[[str, int], Encoding],
    multiplier_bits: int,
) -> Graph:
    """Nodes keep their names. Those with no layout stay in float."""
    writer = _Writer(graph, encoding, multiplier_bits)
    for index in range(len(graph.nodes)):
        writer.write(index, layouts.get(index))
    return writer.finished()


class _Integers(NamedTuple):
    name: str
    encoding: Encoding


class _Writer:
    def __init__(
        self, graph: Graph, encoding: Callable[[str, int], Encoding], multiplier_bits: int
    ) -> None:
        self._graph, self._encoding, self._multiplier_bits = graph, encoding, multiplier_bits
        self._values, self._digests = dict(graph.values), dict(graph.digests)
        self._nodes: list[NodeProto] = []
        self._tensors: dict[str, TensorProto] = {}
        self._written: dict[str, _Integers] = {}
        """By the name of the float value."""
        self._converted: dict[tuple[str, str], _Integers] = {}

    def write(self, index: int, layout: Layout | None) -> None:
        node = NodeProto.FromString(self._graph.nodes[index].SerializeToString())
        if layout:
            self._write_unit(index, node, layout)
            return
        for slot, name in enumerate(node.input):
            if name in self._written:
                node.input[slot] = self._read(self._written[name], f"{node.name}/input{slot}")
        self._nodes.append(node)
        if node.op_type == DEQUANTISE and self._graph.converts_pixels(index):
            self._written[node.output[0]] = self._encoded(node.input[0], PIXELS)

    def finished(self) -> Graph:
        model = ModelProto()
        model.CopyFrom(self._graph.model)
        keep_nodes(model.graph, self._nodes)
        model.graph.initializer.extend(self._tensors.values())
        tidy(model)
        imported = {opset.domain for opset in model.opset_import}
        if _CONTRIB in {node.domain for node in model.graph.node} - imported:
            model.opset_import.add(domain=_CONTRIB, version=1)
        result = Graph(model, self._graph.folder, self._values, self._digests)
        result.body_macs = self._graph.body_macs
        return result

    def _write_unit(self, index: int, node: NodeProto, layout: Layout) -> None:
        scales: dict[int, Any] = {}
        shared: Encoding | None = None
        for slot, role in operands.roles(self._graph, index).items():
            name, alias = node.input[slot], f"{node.name}/input{slot}"
            if role == "activation":
                integers = self._as_integers(name, layout.activations[slot], slot in layout.signed)
                if not slot:
                    integers = self._with_room_for_the_bias(index, layout, integers)
                node.input[slot] = self._read(integers, alias)
                scales[slot], shared = integers.encoding.scale, shared or integers.encoding
            elif role == "bias":
                bias, steps = self._corrected_bias(index, layout), scales[0] * scales.get(1, 1)
                if node.op_type not in operands.PRODUCTS:  # a norm adds its bias in any scale
                    steps = max(steps, abs(bias).max() / LARGEST_BIAS)
                node.input[slot] = self._bias(bias, steps, alias)
            else:
                stored = layout.constants[slot]
                if role == "weight":
                    result = self._encoding(node.output[0], layout.result_bits)
                    stored = self._exactly_held(stored, scales[0] / result.scale)
                axis = operands.channel_axis(self._graph, index)
                node.input[slot] = self._constant(stored, axis, alias)
                scales[slot], shared = stored.scales, shared or stored.encoding
        self._nodes.append(node)
        for slot, name in enumerate(node.output):
            if name and self._graph.values[name].element == FLOAT:
                own = self._encoding(name, layout.result_bits)
                keeps = node.op_type in operands.KEEPS_ENCODING
                node.output[slot] = self._like(f"{name}/float", name)
                self._written[name] = self._quantise(node.output[slot], (keeps and shared) or own)
                self._read(self._written[name], name)  # for an output or a subgraph

    def _corrected_bias(self, index: int, layout: Layout) -> Any:
        """Give a node's bias, less the mean error of its rounded weight."""
        bias = operands.constant(self._graph, self._graph.nodes[index].input[2])
        return bias.astype(np.float64) - (layout.constants[1].shift if 1 in layout.constants else 0)

    def _with_room_for_the_bias(self, index: int, layout: Layout, data: _Integers) -> _Integers:
        """Make a product's first input coarser, if its bias would not fit the scale of the sum.

        A weight is rounded with such room, so this is mostly for a product of two activations.
        """
        node, roles = self._graph.nodes[index], operands.roles(self._graph, index)
        if node.op_type not in operands.PRODUCTS or roles.get(2) != "bias":
            return data
        if 1 in layout.constants:
            scales = layout.constants[1].scales
        else:
            factor = self._as_integers(node.input[1], layout.activations[1], 1 in layout.signed)
            scales = factor.encoding.scale
        steps = self._corrected_bias(index, layout) / (data.encoding.scale * scales)
        excess = float(np.max(abs(steps), where=np.isfinite(steps), initial=0)) / LARGEST_BIAS
        if excess <= _BIAS_TOLERANCE:
            return data
        coarser = data.encoding._replace(scale=float(np.float32(data.encoding.scale * excess)))
        return self._quantise(self._read(data, f"{node.name}/for_bias"), coarser)

    def _exactly_held(self, weight: Stored, ratio: float) -> Stored:
        """Nudge its scales so that the target need not round its multipliers.

        It would scale the zero point by that error, which shifts each channel by many steps.
        """
        fractions, exponents = np.frexp(weight.scales.astype(np.float64) * ratio)
        bits = self._multiplier_bits
        multipliers = np.ldexp(np.rint(np.ldexp(fractions, bits)), exponents - bits)
        return weight._replace(scales=np.array(multipliers / ratio, np.float32))

    def _as_integers(self, name: str, bits: int, is_signed: bool) -> _Integers:
        written = self._written.get(name)
        if written and written.encoding.bits == bits and not is_signed:
            return written
        wanted = self._encoding(name, bits).signed if is_signed else self._encoding(name, bits)
        if (name, wanted.dtype) not in self._converted:
            source = self._read(written, f"{name}/for_{wanted.dtype}") if written else name
            self._converted[name, wanted.dtype] = self._quantise(source, wanted)
        return self._converted[name, wanted.dtype]

    def _quantise(self, source: str, encoding: Encoding) -> _Integers:
        result = self._like(f"{source}/{encoding.dtype}", source, encoding.dtype)
        self._node(QUANTISE, source, result, result, encoding.bits)
        return self._encoded(result, encoding)

    def _encoded(self, name: str, encoding: Encoding) -> _Integers:
        self._tensor(f"{name}/scale", np.array(encoding.scale, np.float32))
        self._tensor(f"{name}/zero_point", np.array(encoding.zero_point, encoding.dtype))
        return _Integers(name, encoding)

    def _read(self, integers: _Integers, alias: str) -> str:
        """Each reader has a DQ node of its own, which is part of its unit."""
        result = self._like(alias, integers.name, "float")
        return self._node(DEQUANTISE, integers.name, integers.name, result, integers.encoding.bits)

    def _constant(self, stored: Stored, axis: int, alias: str) -> str:
        tensor, element = stored.tensor, ELEMENTS[stored.tensor.data_type]
        self._add(tensor, stored.digest)
        self._tensor(f"{alias}/scale", stored.scales)
        zeros = TensorProto(name=f"{alias}/zero_point", data_type=tensor.data_type)
        zeros.dims.extend(stored.scales.shape)
        zeros.raw_data = bytes((stored.scales.size * element.bits + 7) // 8)
        if stored.encoding:
            zeros.raw_data = np.array(stored.encoding.zero_point, element.numpy).tobytes()
        self._add(zeros)
        result, by_channel = self._like(alias, tensor.name, "float"), stored.scales.ndim
        axes = {"axis": axis} if by_channel else {}
        return self._node(DEQUANTISE, tensor.name, alias, result, element.bits, **axes)

    def _bias(self, bias: Any, scales: Any, alias: str) -> str:
        """A product's is added to its sum, so it has that sum's scale."""
        scales, most = np.array(scales, np.float32), _BIAS_TOLERANCE * LARGEST_BIAS
        steps = np.rint(np.nan_to_num(bias / scales, posinf=most, neginf=-most)).astype(np.int32)
        self._tensor(source := f"{alias}/int32", steps)
        self._tensor(f"{alias}/scale", scales)
        self._tensor(f"{alias}/zero_point", np.zeros(scales.shape, np.int32))
        axes = {"axis": steps.ndim - 1} if scales.ndim else {}
        return self._node(DEQUANTISE, source, alias, self._like(alias, source, "float"), 32, **axes)

    def _node(
        self, op_type: str, source: str, encoded: str, result: str, bits: int, **axes: int
    ) -> str:
        inputs = source, f"{encoded}/scale", f"{encoded}/zero_point"
        node = schema.make_node(op_type, inputs, [result], **axes)
        node.name = f"{result}/{op_type}"
        node.domain = "" if self._graph.opset >= _FIRST_OPSET[bits] else _CONTRIB
        self._nodes.append(node)
        return result

    def _like(self, name: str, other: str, element: str | None = None) -> str:
        value = self._values[other]
        self._values[name] = value._replace(type=f"tensor({element})") if element else value
        return name

    def _tensor(self, name: str, array: Any) -> None:
        self._add(schema.make_tensor(name, array))

    def _add(self, tensor: TensorProto, content: str | None = None) -> None:
        self._tensors[tensor.name] = tensor
        self._digests[tensor.name] = content or digest(tensor.SerializeToString())
        kind = ELEMENTS[tensor.data_type].name
        self._values[tensor.name] = Value(f"tensor({kind})", tuple(tensor.dims))
