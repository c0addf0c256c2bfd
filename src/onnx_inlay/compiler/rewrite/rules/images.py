"""Ops that treat each axis apart from the others, applied to just two of their axes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.shapes import leading_pads
from onnx_inlay.compiler.rewrite.views import Node, Tensor

_Axes = Sequence[int | None]
"""The node's own axes that the image's height and width are. None for one that stays as it is."""


def _resized(node: Node, op: Builder, image: Tensor, axes: _Axes) -> Tensor:
    """A scale is kept where there was one, as the sizes do not tell it exactly."""
    settings = node.attributes
    listed = [node.x.axis(axis) for axis in settings.pop("axes", range(node.x.rank))]
    require(settings.pop("keep_aspect_ratio_policy", "stretch") == "stretch", "the sizes as given")
    require(node.get("coordinate_transformation_mode") != "tf_crop_and_resize", "no crop")
    settings.pop("scales", None)
    empty = np.zeros(0, np.float32)
    if node.input("roi"):
        settings["roi"] = empty
    if scales := node.get("scales"):
        own = _of(dict(zip(listed, scales, strict=True)), axes, [1, 1])
        if own == [1, 1]:
            return image
        return op.call(node.op_type, image, scales=[1.0, 1.0, *own], **settings)[0]
    sizes = [*image.shape[:2], *_of(dict(enumerate(node.y.shape)), axes, image.shape[2:])]
    if node.input("scales"):
        settings["scales"] = empty
    return image if sizes == image.shape else op.Resize(image, sizes=sizes, **settings)


def _padded(node: Node, op: Builder, image: Tensor, axes: _Axes) -> Tensor:
    listed = [node.x.axis(axis) for axis in node.get("axes") or range(node.x.rank)]
    sides = np.reshape(node.get("pads"), (2, -1))
    before, after = (_of(dict(zip(listed, side, strict=True)), axes, [0, 0]) for side in sides)
    if not any([*before, *after]):
        return image
    value = node.input("constant_value")
    return op.Pad(image, pads=[0, 0, *before, 0, 0, *after], constant_value=value, **_rest(node))


def _rest(pad: Node) -> dict[str, Any]:
    return {name: value for name, value in pad.attributes.items() if name != "pads"}


def _pooled(node: Node, op: Builder, image: Tensor, axes: _Axes) -> Tensor:
    require(len(node.outputs) == 1, "no indices")
    kernel, settings = node.get("kernel_shape"), node.attributes
    for name in settings.keys() & {"dilations", "kernel_shape", "strides"}:
        settings[name] = _of(dict(enumerate(settings[name], 2)), axes, [1, 1])
    if "pads" in settings:
        sides = leading_pads(node, kernel), settings["pads"][len(kernel) :]
        settings["pads"] = [
            n for side in sides for n in _of(dict(enumerate(side, 2)), axes, [0, 0])
        ]
    return op.call(node.op_type, image, **settings)[0]


def _of(by_axis: Mapping[int, Any], axes: _Axes, unchanged: Sequence[Any]) -> list[Any]:
    pairs = zip(axes, unchanged, strict=True)
    return [usual if axis is None else by_axis.get(axis, usual) for axis, usual in pairs]


ON_AN_IMAGE: Mapping[str, Callable[[Node, Builder, Tensor, _Axes], Tensor]] = {
    "AveragePool": _pooled,
    "MaxPool": _pooled,
    "Pad": _padded,
    "Resize": _resized,
    "Upsample": _resized,
}
