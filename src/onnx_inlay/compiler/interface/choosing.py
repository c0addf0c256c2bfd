"""Hold the interface's flags against a model, and say what becomes of each edge."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from onnx_inlay import shell
from onnx_inlay.artifact.interface import Conversion, Frame, Picture
from onnx_inlay.compiler.interface.converting import converted_shape
from onnx_inlay.compiler.interface.flags import InterfaceFlags
from onnx_inlay.errors import InputError
from onnx_inlay.feeds.bounds import UpTo
from onnx_inlay.feeds.interface import Input, fits, inputs_of
from onnx_inlay.feeds.pictures import within
from onnx_inlay.feeds.variants import Dims
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import ELEMENTS
from onnx_inlay.formats.schema import ModelProto, Shape

Shapes = Mapping[str, Sequence[int | str]]
_COLOURS = 3, 1
_RESIZING_OPSET = 11
"""Before it, Resize does not align the centres of pixels."""


class Chosen(NamedTuple):
    """A conversion, and the caller's sizes in the terms of the model that it gives."""

    conversion: Conversion
    dims: Dims
    shapes: Shapes


def choose(
    model: ModelProto, flags: InterfaceFlags, dims: Dims, shapes: Shapes, up_to: UpTo
) -> Chosen:
    edges = _Edges(model, shapes)
    pictures = {}
    for name in flags.image:
        edge = edges.named(name, "--image")
        axis = _channel_axis(edge)
        frame = None
        if flags.frame and name in edges.inputs:
            frame = _frame(flags, _source_size(edge, axis, flags.frame, dims, up_to))
        pictures[name] = _picture(edge, axis, flags, frame, edges)
    _refuse_unused_flags(flags, pictures, model)
    ranks = {name: _rank(edges.named(name, "--channels-last")) for name in flags.channels_last}
    conversion = Conversion(pictures, ranks)
    return Chosen(conversion, _dims_left(dims, edges, pictures), edges.shapes_after(conversion))


class _Edges:
    """A model's inputs and outputs, with what is known of their shapes."""

    def __init__(self, model: ModelProto, shapes: Shapes) -> None:
        self._model, self._shapes = model, shapes
        self.inputs = {each.name: each for each in inputs_of(model.graph) if each.required}
        self._outputs = {value.name: value for value in model.graph.output}

    def named(self, name: str, flag: str) -> Input:
        if name in self.inputs and name in self._outputs:
            raise InputError(f"{name!r} is both an input and an output, so {flag} cannot name it.")
        if name in self.inputs:
            edge = self.inputs[name]
            return edge._replace(shape=tuple(self._shapes[name])) if self._is_sized(name) else edge
        if name not in self._outputs:
            inputs, outputs = (", ".join(map(repr, side)) for side in (self.inputs, self._outputs))
            raise InputError(
                f"{flag} names {name!r}, which is no input or output. The model takes "
                f"{inputs or 'nothing'}, and gives {outputs}."
            )
        shape = schema.shape_of(self._outputs[name])
        if not shape or not any(size in _COLOURS for size in shape[1:]):
            shape = self._inferred[name] or shape
        return Input(name, self._outputs[name].type.tensor_type.elem_type, shape, True)

    def shapes_after(self, conversion: Conversion) -> Shapes:
        """A shape may be given in the source's layout, or in the artifact's."""
        shapes = dict(self._shapes)
        for name in filter(self._is_sized, shapes):
            after = converted_shape(name, tuple(shapes[name]), conversion)
            shapes[name] = [size for size in after if size is not None]
        return shapes

    def _is_sized(self, name: str) -> bool:
        is_given = name in self._shapes and name in self.inputs
        return is_given and fits(self._shapes[name], self.inputs[name].shape)

    @cached_property
    def _inferred(self) -> dict[str, Shape | None]:
        """Exporters often leave an output's channels unnamed."""
        from onnx.shape_inference import infer_shapes  # slow to import

        outputs = infer_shapes(self._model, data_prop=True).graph.output
        return {value.name: schema.shape_of(value) for value in outputs}


def _rank(edge: Input) -> int:
    if edge.shape is None or len(edge.shape) < 3:
        raise InputError(
            f"--channels-last needs three axes or more, and the model has {edge}. Drop the flag."
        )
    return len(edge.shape)


def _channel_axis(edge: Input) -> int:
    flag, shape = shell.flag("--image", edge.name), edge.shape or ()
    dtype = np.dtype((edge.element in ELEMENTS and ELEMENTS[edge.element].numpy) or "O")
    if dtype == np.uint8:
        raise InputError(
            f"{flag} is for floats, and the model has {edge}, which is bytes already. Drop the "
            "flag, or pass --channels-last if the channels come first."
        )
    if dtype.kind != "f":
        raise InputError(f"{flag} is for floats, and the model has {edge}. Drop the flag.")
    if edge.shape is not None and len(shape) != 4:
        raise InputError(
            f"{flag} needs four axes: batch, channels, height and width. The model has {edge}."
        )
    for count, axis in product(_COLOURS, (1, 3)) if shape else ():
        if shape[axis] == count:
            return axis
    is_free = not (shape and isinstance(shape[1], int))
    hint = "Give its input's shape with --shape." if is_free else "Try --channels-last instead."
    raise InputError(
        f"{flag} needs 3 channels or 1, on the second axis or the last, and the model has {edge}. "
        + hint
    )


def _picture(
    edge: Input, axis: int, flags: InterfaceFlags, frame: Frame | None, edges: _Edges
) -> Picture:
    channels, dtype = _channels(edge), str(ELEMENTS[edge.element].numpy)
    others = (edges.named(name, "--image") for name in flags.image)
    if channels == 1 and any(_channels(other) > 1 for other in others):
        # The flags are about the colours. A mask or a map beside them runs from zero to one.
        return Picture([0.0], [1.0], False, axis == 1, dtype, frame)
    for_colours = {
        "--mean has three values": len(flags.mean) > channels,
        "--std has three values": len(flags.std) > channels,
        "--bgr orders colours": flags.bgr and channels == 1,
        "--frame has four channels": flags.has_alpha and channels == 1,
    }
    for why in (why for why, holds in for_colours.items() if holds):
        raise InputError(f"{why}, and the model has {edge}, which is grey.")
    mean, std = (np.broadcast_to(each, channels).tolist() for each in (flags.mean, flags.std))
    return Picture(mean, std, flags.bgr, axis == 1, dtype, frame)


def _channels(edge: Input) -> int:
    return 3 if (edge.shape or ())[_channel_axis(edge)] == 3 else 1


def _source_size(
    edge: Input, axis: int, frame: tuple[int, int], dims: Dims, up_to: UpTo
) -> tuple[int, int]:
    """A side that nothing fixes is the frame's own."""

    def side(declared: int | str | None, of_frame: int) -> int:
        if isinstance(declared, int):
            return declared
        size = dims.get(declared or "", of_frame)
        if declared in up_to or not isinstance(size, int | np.integer) or size < 1:
            raise InputError(
                f"--frame resizes to one size, so {declared!r} cannot vary. Give it a single size "
                "with --dim, or drop --frame."
            )
        return int(size)

    height, width = (edge.shape or ())[2:] if axis == 1 else (edge.shape or ())[1:3]
    return side(height, frame[0]), side(width, frame[1])


def _frame(flags: InterfaceFlags, source_size: tuple[int, int]) -> Frame:
    assert flags.frame is not None
    resized = within(flags.frame, source_size) if flags.letterbox else source_size
    scale = [after / before for after, before in zip(resized, flags.frame, strict=True)]
    sizes = list(flags.frame), list(source_size), list(resized)
    return Frame(*sizes, scale, flags.letterbox, flags.has_alpha)


def _refuse_unused_flags(
    flags: InterfaceFlags, pictures: Mapping[str, Picture], model: ModelProto
) -> None:
    frames = [picture.frame for picture in pictures.values() if picture.frame]
    if flags.frame and not frames:
        raise InputError("--frame is for an input, and --image names only outputs. Name one.")
    opsets = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    resizes = any(frame.size != frame.source_size for frame in frames)
    if resizes and max(opsets, default=0) < _RESIZING_OPSET:
        raise InputError(
            f"--frame needs opset {_RESIZING_OPSET} or later to resize. Export the model again, "
            "or convert it with onnx.version_converter."
        )


def _dims_left(dims: Dims, edges: _Edges, pictures: Mapping[str, Picture]) -> Dims:
    """Leave out those that only said what a frame is resized to."""
    before, after = set[object](), set[object]()
    for name, edge in edges.inputs.items():
        is_framed = name in pictures and pictures[name].frame
        before.update(edge.shape or ())
        after.update((edge.shape or ())[: 1 if is_framed else None])
    return {name: size for name, size in dims.items() if name not in before - after}
