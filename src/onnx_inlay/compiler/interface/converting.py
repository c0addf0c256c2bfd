"""Put the nodes of a conversion around a model.

    bytes -> DequantizeLinear -> Transpose -> Resize -> Pad -> a pointwise Conv -> the source

That Conv reorders and normalises the colours. Sub and Mul would take the NPU three times as long,
and `rules/colours.py` can fold a Conv into the weights beside it. A Cast from bytes is wrong.
"""

import json
from typing import Any

import numpy as np

from onnx_inlay.artifact.interface import Conversion, Frame, Picture
from onnx_inlay.compiler.ir.graph import DEQUANTISE, PICTURES_KEY, QUANTISE
from onnx_inlay.compiler.ir.order import keep_nodes, rename_values
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import FLOAT, element_of
from onnx_inlay.formats.node_writer import NodeWriter
from onnx_inlay.formats.schema import ModelProto, Shape, ValueInfoProto

_PIXEL = np.float32(1 / 255), np.uint8(0)
"""The scale and the zero point."""
_CONTRIB = "com.microsoft"
_QDQ_OPSET = 13
"""Before it, ONNX's own Q and DQ lack channels or do not exist. ONNX Runtime's are in any opset."""
_TO_FIRST, _TO_LAST = [0, 3, 1, 2], [0, 2, 3, 1]
_AXES = "batch", "height", "width"


def convert(model: ModelProto, conversion: Conversion) -> None:
    """Each edge keeps its name and its place."""
    graph, names = model.graph, [*conversion.pictures, *conversion.channels_last]
    if not names:
        return
    rename_values(graph, {name: _inner(name) for name in names})
    nodes = list(graph.node)
    for value in (value for value in graph.input if value.name in names):
        nodes[:0] = _Converter(model, value, conversion).entering()
    for value in (value for value in graph.output if value.name in names):
        nodes += _Converter(model, value, conversion).leaving()
    keep_nodes(graph, nodes)
    imported = {opset.domain for opset in model.opset_import}
    if _CONTRIB in {node.domain for node in graph.node} - imported:
        model.opset_import.add(domain=_CONTRIB, version=1)
    if model.ir_version < 4:  # each initializer had to be an input too, and ours are not
        weights = schema.initializer_names(graph)
        inputs = [value for value in graph.input if value.name not in weights]
        del graph.input[:]
        graph.input.extend(inputs)
        model.ir_version = 4
    if conversion.pictures:
        _mark_pictures(model, list(conversion.pictures))


def converted_shape(name: str, shape: Shape, conversion: Conversion) -> Shape:
    """Give the shape of the artifact's edge, from the source's."""
    picture = conversion.pictures.get(name)
    if name in conversion.channels_last or (picture and picture.channels_first):
        shape = (shape[0], *shape[2:], shape[1])
    if picture is None:
        return shape
    return (shape[0], *(picture.frame.size if picture.frame else shape[1:3]), picture.channels)


def _inner(name: str) -> str:
    return f"{name}/inlay_source"


def _mark_pictures(model: ModelProto, names: list[str]) -> None:
    entry = next((each for each in model.metadata_props if each.key == PICTURES_KEY), None)
    entry = entry or model.metadata_props.add(key=PICTURES_KEY, value="[]")
    entry.value = json.dumps([*json.loads(entry.value), *names])


class _Converter:
    """For one edge."""

    def __init__(self, model: ModelProto, value: ValueInfoProto, conversion: Conversion) -> None:
        self._graph, self._value, self._conversion = model.graph, value, conversion
        self._name, self._inner = value.name, _inner(value.name)
        self._element = value.type.tensor_type.elem_type
        self._picture = conversion.pictures.get(value.name)
        self._shape = schema.shape_of(value) or ((None,) * 4 if self._picture else None)
        self._writer = NodeWriter(model.graph, f"{value.name}/interface/")
        self._op = self._writer.op
        versions = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        self._opset = max(versions, default=0)

    def entering(self) -> list[schema.NodeProto]:
        if self._picture:
            readers = {node.op_type for node in self._graph.node if self._inner in node.input}
            self._from_pixels(self._picture, is_quantised=readers == {QUANTISE})
        else:
            last = self._rank() - 1
            self._op("Transpose", self._name, perm=[0, last, *range(1, last)])
        self._declare(is_input=True)
        return self._ending_in(self._inner)

    def leaving(self) -> list[schema.NodeProto]:
        if self._picture:
            makers = {node.op_type for node in self._graph.node if self._inner in node.output}
            self._to_pixels(self._picture, is_quantised=makers == {DEQUANTISE})
        else:
            self._op("Transpose", self._inner, perm=[0, *range(2, self._rank()), 1])
        self._declare(is_input=False)
        return self._ending_in(self._name)

    def _rank(self) -> int:
        return self._conversion.channels_last[self._name]

    def _from_pixels(self, picture: Picture, *, is_quantised: bool) -> None:
        x = self._qdq(DEQUANTISE, self._name, *_PIXEL)
        if not _is_plain(picture):
            x = self._as_bytes(self._op("Transpose", x, perm=_TO_FIRST))
            if picture.frame:
                x = self._framed(x, picture.frame)
            mean, std = np.array(picture.mean), np.array(picture.std)
            mix = _order(picture, picture.channels) / std[:, None]
            x = self._mixed(x, mix, -mean / std, _PIXEL[0] if is_quantised else None)
            if not picture.channels_first:
                x = self._op("Transpose", x, perm=_TO_LAST)
        if self._element != FLOAT:
            self._op("Cast", x, to=self._element)

    def _to_pixels(self, picture: Picture, *, is_quantised: bool) -> None:
        x = self._inner if self._element == FLOAT else self._op("Cast", self._inner, to=FLOAT)
        if not _is_plain(picture):
            if not picture.channels_first:
                x = self._op("Transpose", x, perm=_TO_FIRST)
            order = _order(picture, picture.channels)
            scale = self._scale_of_maker() if is_quantised else None
            x = self._mixed(x, order * picture.std, order @ picture.mean, scale)
            x = self._op("Transpose", x, perm=_TO_LAST)
        self._qdq(QUANTISE, x, *_PIXEL)

    def _framed(self, x: str, frame: Frame) -> str:
        """Each step gives bytes again, in which the NPU does it twice as fast."""
        if frame.resized != frame.size:
            scales = np.array([1, 1, *map(_scale_up_to, frame.size, frame.resized)], np.float32)
            unused = "" if self._opset >= 13 else np.zeros(0, np.float32)
            x = self._as_bytes(self._op("Resize", x, unused, scales, mode="linear"))
        if frame.resized != frame.source_size:
            after = np.subtract(frame.source_size, frame.resized)
            x = self._as_bytes(self._op("Pad", x, np.array([0] * 6 + [*after], np.int64)))
        return x

    def _as_bytes(self, x: str) -> str:
        return self._qdq(DEQUANTISE, self._qdq(QUANTISE, x, *_PIXEL), *_PIXEL)

    def _mixed(self, x: str, mix: Any, offset: Any, scale: Any) -> str:
        """Add a pointwise Conv, if it does anything. Given the `scale` of `x`, it is quantised."""
        if np.array_equal(mix, np.eye(len(mix))) and not offset.any():
            return x
        weight = mix[..., None, None]
        if scale is None:
            return self._op("Conv", x, np.float32(weight), np.float32(offset))
        # Each channel reads just one, so a scale for each channel holds its weight exactly.
        steps = np.float32(mix.max(axis=1) / 127)
        integers = np.int8(127 * np.sign(weight)), steps, np.zeros(len(mix), np.int8)
        bias = np.int32(np.rint(offset / (steps * scale))), steps * np.float32(scale)
        constants = (self._qdq(DEQUANTISE, *each, axis=0) for each in (integers, bias))
        return self._op("Conv", x, *constants)

    def _scale_of_maker(self) -> Any:
        """Give that of the source's last DQ node, if it has a single one."""
        maker = next(node for node in self._graph.node if self._inner in node.output)
        for tensor in self._graph.initializer:
            if tensor.name == maker.input[1] and not tensor.dims and not tensor.external_data:
                return schema.array_of(tensor)
        return None

    def _qdq(self, op_type: str, *operands: Any, **attributes: Any) -> str:
        result = self._op(op_type, *operands, **attributes)
        self._writer.nodes[-1].domain = "" if self._opset >= _QDQ_OPSET else _CONTRIB
        return result

    def _declare(self, *, is_input: bool) -> None:
        shape = self._shape and converted_shape(self._name, self._shape, self._conversion)
        if shape and self._picture and is_input:  # so that --dim and --up-to can name them
            shape = (*(size or axis for size, axis in zip(shape, _AXES, strict=False)), shape[3])
        element = element_of("uint8") if self._picture else self._element
        self._value.type.CopyFrom(schema.tensor_info(self._name, element, shape).type)

    def _ending_in(self, name: str) -> list[schema.NodeProto]:
        self._writer.nodes[-1].output[0] = name
        return self._writer.nodes


def _is_plain(picture: Picture) -> bool:
    """Has the source the very pixels, but for their scale?"""
    is_moved = picture.channels_first or picture.frame or picture.bgr
    return not (is_moved or any(picture.mean)) and set(picture.std) == {1}


def _order(picture: Picture, channels: int) -> Any:
    """Give a matrix that picks each of the source's channels from so many of a pixel's."""
    straight = np.eye(len(picture.mean), channels)
    return straight[::-1] if picture.bgr else straight


def _scale_up_to(before: int, after: int) -> Any:
    """Resize rounds its sizes down, and giving them outright would fix the batch."""
    scale = np.float32(after / before)
    return scale if float(scale) * before >= after else np.nextafter(scale, np.float32(np.inf))
