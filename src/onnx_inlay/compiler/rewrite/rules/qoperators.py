"""Quantised ops of the older kind, in the forms that a target fuses."""

from collections.abc import Sequence

import numpy as np

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import UnfitError, require
from onnx_inlay.compiler.rewrite.quantised import KEEPS_SCALE
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.shapes import reshape
from onnx_inlay.compiler.rewrite.views import Node, Tensor

_Triple = Sequence[Tensor | None]
"""Quantised values, their scale and their zero point."""


@rule(
    """
    QGemm QLinearAdd QLinearAveragePool QLinearConcat QLinearConv QLinearGlobalAveragePool
    QLinearLeakyRelu QLinearMatMul QLinearMul QLinearSigmoid QLinearSoftmax
    """,
    for_quantised=True,
)
def qoperator_as_qdq(node: Node, op: Builder) -> Tensor:
    """The op between DQ nodes and a Q node, with the same scales."""
    op_type = node.op_type.removeprefix("QLinear").removeprefix("Q")
    given = [op.tensor(name) if name else None for name in node.proto.input]
    settings = node.attributes
    require(not settings.pop("channels_last", 0), "channels first")
    settings.pop("opset", None)
    bias = None
    if op_type == "Concat":
        operands, result = given[2:], given[:2]
    elif op_type == "Gemm":
        operands, bias, result = given[:6], given[6] if given[6:] else None, given[7:]
    else:
        count = 6 if op_type in ("Add", "Conv", "MatMul", "Mul") else 3
        operands, result = given[:count], given[count : count + 2]
        bias = given[8] if given[8:] else None
    channel_axis = {"Conv": 0, "Gemm": 1 - settings.get("transB", 0)}.get(op_type, -1)
    inputs = [
        _dequantised(op, operands[n : n + 3], channel_axis) for n in range(0, len(operands), 3)
    ]
    if bias:
        scale = op.Mul(operands[1], operands[4]) * settings.get("alpha", 1.0)
        inputs.append(
            _dequantised(op, [bias, scale, op.constant(np.zeros(scale.shape, np.int32))], 0)
        )
    y = op.call(op_type, *inputs, **settings)[0]
    return op.QuantizeLinear(y, *result) if any(result) else y


@rule(" ".join(KEEPS_SCALE), for_quantised=True)
def movement_as_qdq(node: Node, op: Builder) -> Replacement:
    """An op that only picks quantised values, between DQ and Q nodes with its neighbour's scale."""
    require(node.op_type not in ("Concat", "Pad") and not node.x.is_float, "one quantised input")
    settings = _scale_upstream(node.x) or _scale_downstream(node.y)
    require(settings and settings[0].size == 1, "a neighbour with one scale")
    results = op.copy(node, {node.x: op.DequantizeLinear(node.x, *settings)})
    return [op.QuantizeLinear(y, *settings) if y.is_float else y for y in results]


@rule("ConvInteger MatMulInteger", exact=False)
def dynamic_quantisation_in_float(node: Node, op: Builder) -> Replacement:
    """The product of the float input and the dequantised weight, which skips a rounding."""
    x, weight, *zeros = node.inputs
    quantiser = x.producer
    require(
        quantiser and quantiser.op_type == "DynamicQuantizeLinear", "an input quantised at run time"
    )
    assert quantiser is not None
    biased = node.y.readers[0] if [r.op_type for r in node.y.readers] == ["Add"] else None
    scaled = _only_reader(_only_reader(biased or node, "Cast"), "Mul")
    scales = next(
        (t.producer for t in scaled.inputs if t.producer and t.producer.op_type == "Mul"), None
    )
    if scales is None or quantiser.outputs[1] not in scales.inputs:
        raise UnfitError("it needs the product of both scales")
    (weight_scale,) = (t for t in scales.inputs if t is not quantiser.outputs[1])
    per_channel = [-1] + [1] * (weight.rank - 1) if node.op_type == "ConvInteger" else [-1]
    zero = zeros[1].value.reshape(per_channel) if zeros[1:] else 0
    floats = (weight.value.astype(np.float32) - zero) * weight_scale.value.reshape(per_channel)
    op_type = node.op_type.removesuffix("Integer")
    y = op.call(op_type, quantiser.x, floats, **node.attributes)[0]
    if biased:
        (steps,) = (term for term in biased.inputs if term is not node.y)
        y = y + reshape(op, _before_rounding(steps, scales), steps.shape)
    return {scaled.y: y}


@rule("DynamicQuantizeLSTM", exact=False)
def dynamic_lstm_in_float(node: Node, op: Builder) -> Replacement:
    """Its weights are stored transposed, with a scale for each direction or for each column."""
    given = [op.tensor(name) if name else None for name in node.proto.input[:8]]
    for slot, name in enumerate("WR", 1):
        steps = node.required(name).value.astype(np.float32)
        scale, zero = (node.required(f"{name}_{part}").value for part in ("scale", "zero_point"))
        by_column = len(steps), 1, -1
        weight = (steps - zero.reshape(by_column)) * scale.reshape(by_column)
        given[slot] = op.constant(weight.swapaxes(1, 2), node.x.dtype)
    results = op.call("LSTM", *given, outputs=len(node.proto.output), **node.attributes)
    pairs = zip(node.proto.output, results, strict=True)
    return {op.tensor(name): result for name, result in pairs if name}


def _before_rounding(steps: Tensor, scales: Node) -> Tensor:
    """Older quantisers bring a bias to the sum's scale in each run. Give the bias itself."""
    while (maker := steps.producer) and maker.op_type in ("Cast", "Floor", "Reshape", "Round"):
        steps = maker.x
    divisor = maker.inputs[1].producer if maker and maker.op_type == "Div" else None
    is_the_sums = divisor and divisor.op_type == "Mul" and {*divisor.inputs} == {*scales.inputs}
    if not (maker and is_the_sums and maker.x.is_constant):
        raise UnfitError("it needs a bias that is divided by the product of both scales")
    return maker.x


def _scale_upstream(x: Tensor) -> list[Tensor]:
    while (maker := x.producer) and maker.op_type in KEEPS_SCALE:
        x = maker.x
    if maker and maker.op_type == "QuantizeLinear":
        return maker.inputs[1:]
    names = [formal.name for formal in maker.schema.inputs] if maker else []
    wanted = [name for name in names if name.lower().startswith(("y_", "c_"))]
    return [maker.required(name) for name in wanted] if maker else []


def _scale_downstream(y: Tensor) -> list[Tensor]:
    readers = [reader for reader in y.readers if reader.op_type == "DequantizeLinear"]
    return readers[0].inputs[1:] if readers else []


def _dequantised(op: Builder, triple: _Triple, axis: int) -> Tensor:
    values, scale, zero = triple
    if values is None or scale is None:
        raise UnfitError("it needs a scale for each input")
    if scale.size > 1:
        return op.DequantizeLinear(values, scale, zero, axis=values.axis(axis))
    plain = (op.constant(t.value.reshape(())) if t and t.rank else t for t in (scale, zero))
    return op.DequantizeLinear(values, *plain)


def _only_reader(node: Node, op_type: str) -> Node:
    require([reader.op_type for reader in node.y.readers] == [op_type], f"a {op_type} after it")
    return node.y.readers[0]
