"""Norms by a tensor's own statistics, in the forms that a target takes."""

import math

import numpy as np

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.shapes import cast, on_rows, reduced_axes, reshape
from onnx_inlay.compiler.rewrite.views import Node, Tensor


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def norm_on_rows(node: Node, op: Builder) -> Replacement:
    x, scale, *bias = node.inputs
    axis, centred = x.axis(node.get("axis")), node.op_type == "LayerNormalization"
    width = math.prod(x.shape[axis:])
    rows = reshape(op, x, [x.size // width, width])
    if all(
        term.is_constant and term.size == width == math.prod(term.shape[axis - x.rank :])
        for term in (scale, *bias)
    ):
        flat = (reshape(op, term, [width]) for term in (scale, *bias))
        y = reshape(op, _norm(node, op, centred, rows, *flat), x.shape)
    else:
        ones = op.constant(np.ones(width), x.dtype)
        y = reshape(op, _norm(node, op, centred, rows, ones), x.shape) * scale
        y = y + bias[0] if bias else y
    mean = op.ReduceMean(rows, axes=[1], keepdims=1)
    spread = rows - mean if centred else rows
    variance = op.ReduceMean(spread * spread, axes=[1], keepdims=1)
    statistics = [mean] * centred + [1.0 / op.Sqrt(variance + node.get("epsilon"))]
    extras = zip(node.proto.output[1:], statistics, strict=False)
    pairs = [(op.tensor(name), value) for name, value in extras if name]
    return {node.y: y} | {
        old: cast(op, reshape(op, new, old.shape), old.dtype) for old, new in pairs
    }


@rule("MeanVarianceNormalization")
def centre_then_scale(node: Node, op: Builder) -> Tensor:
    """ONNX's own form subtracts two means of squares, which cancel if the values have an offset."""

    def normalise(rows: Tensor) -> Tensor:
        centred = rows - op.ReduceMean(rows, axes=[1], keepdims=1)
        ones = op.constant(np.ones(rows.shape[1]), rows.dtype)
        return op.SimplifiedLayerNormalization(centred, ones, axis=-1, epsilon=1e-18)

    return on_rows(op, node.x, reduced_axes(node), normalise)


@rule("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def add_then_norm(node: Node, op: Builder) -> Replacement:
    total = node.x + node.inputs[1]
    if bias := node.input("bias"):
        total = total + bias
    weights = filter(None, [node.input("gamma"), node.input("beta")])
    y = _norm(node, op, "Simplified" not in node.op_type, total, *weights)
    return {node.y: y} | {op.tensor(name): total for name in node.proto.output[3:] if name}


def _norm(node: Node, op: Builder, centred: bool, *inputs: Tensor) -> Tensor:
    op_type = "LayerNormalization" if centred else "SimplifiedLayerNormalization"
    return op.call(op_type, *inputs, axis=-1, epsilon=node.get("epsilon"))[0]


@rule("BatchNormalization")
def norm_by_the_batch(node: Node, op: Builder) -> Replacement:
    """A model that was exported in training mode normalises each channel by its own values."""
    require(node.get("training_mode"), "training mode")
    x, scale, bias, *running = node.inputs
    axes, kept = [0, *range(2, x.rank)], node.get("momentum")
    mean = op.ReduceMean(x, axes=axes, keepdims=1)
    centred = x - mean
    variance = op.ReduceMean(centred * centred, axes=axes, keepdims=1)
    gain = reshape(op, scale, mean.shape) / op.Sqrt(variance + node.get("epsilon"))
    updates = zip(node.proto.output[1:], running, (mean, variance), strict=False)
    return {node.y: centred * gain + reshape(op, bias, mean.shape)} | {
        op.tensor(name): old * kept + reshape(op, new, old.shape) * (1 - kept)
        for name, old, new in updates
        if name
    }
