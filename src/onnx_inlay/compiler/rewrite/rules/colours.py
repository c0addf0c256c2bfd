"""Fold a picture's colour conversion, which is a pointwise Conv, into the weights beside it."""

from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.ir.graph import DEQUANTISE
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import rule
from onnx_inlay.compiler.rewrite.views import Node, Tensor

_MOST_CHANNELS = 4


class _Colours(NamedTuple):
    """A value, as `mix @ x + offset` at each pixel."""

    x: Tensor
    mix: Any
    offset: Any


@rule("Conv", for_speed=True)
def colours_into_first_weights(node: Node, op: Builder) -> Tensor:
    """Padding stands for a pixel of the mean, so a mean goes into the bias only without any."""
    x, mix, offset = _colours(node.x.producer)
    weight, bias = _constants(node)
    require(not (offset.any() and _is_padded(node)), "no mean, or no padding")
    bias = bias + np.einsum("ocyx,c->o", weight, offset)
    return _with_weights(op, node, x, np.einsum("ocyx,ci->oiyx", weight, mix), bias)


@rule("Conv", for_speed=True)
def fourth_channel(node: Node, op: Builder) -> Tensor:
    """The NPU reads a picture of four channels faster than one of three.

    Ones in the fourth could carry the mean, but the NPU takes such a Pad for zeros.
    """
    require(node.x.rank == 4 and node.x.shape[1] == _MOST_CHANNELS - 1, "three channels")
    require(node.y.shape[1] > _MOST_CHANNELS, "a layer, and not a conversion")
    if _is_pixels(node.x):
        x = _with_four_channels(op, node.x)
    else:
        x, mix, offset = _colours(maker := node.x.producer)
        assert maker is not None
        require(_is_pixels(x), "a picture's bytes")
        square = np.pad(mix, [(0, 1), (0, _MOST_CHANNELS - mix.shape[1])])[..., None, None]
        x = _with_weights(op, maker, _with_four_channels(op, x), square, np.pad(offset, (0, 1)))
    weight, bias = _constants(node)
    return _with_weights(op, node, x, np.pad(weight, [(0, 0), (0, 1), (0, 0), (0, 0)]), bias)


@rule("Conv", for_speed=True)
def colours_into_last_weights(node: Node, op: Builder) -> Tensor:
    """The layer before may be a Conv or a ConvTranspose, with a DepthToSpace after it."""
    x, mix, offset = _colours(node)
    shuffle = x.producer if x.producer and x.producer.op_type == "DepthToSpace" else None
    x_of_last = shuffle.x if shuffle else x
    last = x_of_last.producer
    require(last and last.op_type in ("Conv", "ConvTranspose"), "a convolution before it")
    require(len(x.readers) == len(x_of_last.readers) == 1, "to be that layer's only reader")
    assert last is not None
    weight, bias = _constants(last)
    if shuffle:
        block = shuffle.get("blocksize") ** 2
        same, each = np.eye(block), np.ones(block)
        if shuffle.get("mode", "DCR") == "CRD":
            mix, offset = np.kron(mix, same), np.kron(offset, each)
        else:
            mix, offset = np.kron(same, mix), np.kron(each, offset)
    spelling = "no,oiyx->niyx" if last.op_type == "Conv" else "no,ioyx->inyx"
    y = _with_weights(op, last, last.x, np.einsum(spelling, mix, weight), mix @ bias + offset)
    return op.copy(shuffle, {shuffle.x: y})[0] if shuffle else y


def _is_pixels(x: Tensor) -> bool:
    return bool(x.producer and x.producer.op_type == DEQUANTISE)


def _with_four_channels(op: Builder, x: Tensor) -> Tensor:
    if x.shape[1] == _MOST_CHANNELS or x.producer is None:
        return x
    # After a DQ node of its own, the Pad stays in float, where it costs next to nothing.
    (own,) = op.copy(x.producer, {})
    return op.Pad(own, pads=[0, 0, 0, 0, 0, _MOST_CHANNELS - x.shape[1], 0, 0])


def _colours(node: Node | None) -> _Colours:
    require(node and node.op_type == "Conv", "a pointwise Conv")
    assert node is not None
    require(max(node.x.shape[1], node.y.shape[1]) <= _MOST_CHANNELS, "a picture's few channels")
    weight, bias = _constants(node)
    is_pointwise = weight.shape[2:] == (1, 1) and node.x.shape[2:] == node.y.shape[2:]
    require(is_pointwise and not _is_padded(node), "a pointwise Conv")
    return _Colours(node.x, weight[:, :, 0, 0], bias)


def _constants(node: Node) -> tuple[Any, Any]:
    """Give the weight and the bias of a convolution that takes or gives a picture."""
    require(node.x.rank == 4 and node.get("group") == 1, "a dense convolution of images")
    weight, bias = node.inputs[1], node.input("B")
    require(weight.name in weight.maker.graph.initializers, "a weight that is stored in float")
    return np.float64(weight.value), np.float64(bias.value) if bias else np.zeros(node.y.shape[1])


def _is_padded(node: Node) -> bool:
    kernel = node.inputs[1].shape[2:]
    is_same = node.get("auto_pad", "NOTSET").startswith("SAME") and max(kernel) > 1
    return is_same or any(node.get("pads") or ())


def _with_weights(op: Builder, node: Node, x: Tensor, weight: Any, bias: Any) -> Tensor:
    op.standing_for = node
    constants = (op.constant(array, x.dtype) for array in (weight, bias))
    return op.call(node.op_type, x, *constants, **node.attributes)[0]
