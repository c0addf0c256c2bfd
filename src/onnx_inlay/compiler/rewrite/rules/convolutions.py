"""Convolutions without dilation, padding or offsets of their own."""

import math
from typing import Any

import numpy as np

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.quantised import like_weight
from onnx_inlay.compiler.rewrite.rule import rule
from onnx_inlay.compiler.rewrite.shapes import leading_pads, reshape, take, transpose
from onnx_inlay.compiler.rewrite.views import Node, Tensor


@rule("Conv ConvTranspose")
def zeros_for_dilation(node: Node, op: Builder) -> Tensor:
    weight, dilations = node.inputs[1], node.get("dilations") or [1]
    require(max(dilations) > 1, "a dilation")
    kernel = [(size - 1) * step + 1 for size, step in zip(weight.shape[2:], dilations, strict=True)]
    op.afford(int(np.prod([*weight.shape[:2], *kernel])))
    spread = np.zeros([*weight.shape[:2], *kernel], weight.dtype)
    taps: Any = (..., *(slice(None, None, step) for step in dilations))
    spread[taps] = weight.value
    return op.copy(
        node, {weight: like_weight(op, weight, spread)}, dilations=None, kernel_shape=kernel
    )[0]


@rule("Conv ConvTranspose")
def padding_apart(node: Node, op: Builder) -> Tensor:
    """A convolution's padding as a Pad before it, and a transposed one's as a crop after it."""
    x, y, kernel = node.x, node.y, node.inputs[1].shape[2:]
    strides, dilations = (node.get(name) or [1] * len(kernel) for name in ("strides", "dilations"))
    before = leading_pads(node, kernel)
    few, many = (y, x) if node.op_type == "Conv" else (x, y)
    spans = zip(few.shape[2:], strides, kernel, dilations, strict=True)
    covered = [(size - 1) * stride + (k - 1) * dilation + 1 for size, stride, k, dilation in spans]
    after = [n - pad - size for n, pad, size in zip(covered, before, many.shape[2:], strict=True)]
    require(any(before) or any(after), "padding")
    plain = dict.fromkeys(("pads", "auto_pad", "output_padding", "output_shape"))
    if node.op_type == "Conv":
        padded = op.Pad(x, pads=[0, 0, *before, 0, 0, *(max(pad, 0) for pad in after)])
        return op.copy(node, {x: padded}, **plain)[0]
    bias = node.input("B")
    result = op.ConvTranspose(
        x, node.inputs[1], strides=strides, dilations=dilations, group=node.get("group")
    )
    if min(after) < 0:
        result = op.Pad(result, pads=[0] * (x.rank + 2) + [max(-pad, 0) for pad in after])
    for axis, pad in enumerate(before, 2):
        result = take(op, result, axis, range(pad, pad + y.shape[axis]))
    return result + reshape(op, bias, [bias.size] + [1] * len(kernel)) if bias else result


@rule("DeformConv")
def sample_then_convolve(node: Node, op: Builder) -> Tensor:
    """GridSample reads each tap where its offset points, and a pointwise Conv sums them."""
    x, weight, offsets = node.inputs[:3]
    require(x.rank == 4, "images")
    (batch, channels, *size), kernel, result = x.shape, weight.shape[2:], node.y.shape[2:]
    planes, taps = batch * node.get("offset_group"), math.prod(kernel)
    strides, dilations = (np.array(node.get(name) or [1, 1]) for name in ("strides", "dilations"))
    op.afford(2 * taps * math.prod(result))
    corners = np.indices(result).reshape(2, -1).T * strides - leading_pads(node, kernel)
    places = np.indices(kernel).reshape(2, -1).T[:, None] * dilations + corners
    shifts = reshape(op, offsets, [planes, taps, 2, math.prod(result)])
    across_then_down = transpose(op, take(op, shifts, 2, [1, 0]), [0, 1, 3, 2])
    step = 2 / np.array(size[::-1])
    grid = across_then_down * step + ((places[..., ::-1] + 0.5) * step - 1)
    read = op.GridSample(reshape(op, x, [planes, x.size // planes // math.prod(size), *size]), grid)
    if mask := node.input("mask"):
        read = read * reshape(op, mask, [planes, 1, *read.shape[2:]])
    pointwise = reshape(op, weight, [weight.shape[0], weight.shape[1] * taps, 1, 1])
    columns = reshape(op, read, [batch, channels * taps, *result])
    return op.Conv(columns, pointwise, B=node.input("B"), group=node.get("group"))
