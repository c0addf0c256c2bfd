"""Make pictures, and arrays for the other side of a conversion, into what an input takes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.artifact.interface import Conversion, Picture
from onnx_inlay.errors import InputError
from onnx_inlay.feeds import conversions, pictures
from onnx_inlay.feeds.interface import Input, Sizes, fits, show_shape
from onnx_inlay.feeds.pictures import PictureFile, Size
from onnx_inlay.formats.elements import ELEMENTS
from onnx_inlay.formats.schema import Shape
from onnx_inlay.shell import flag

_MOST_OUTSIDE = 0.01
"""Of a feed's values, beyond what any pixel gives. Sharpening or added noise leave a few there."""


class Adapter(NamedTuple):
    """What a value will become. It is known without the value's data."""

    shape: tuple[int, ...]
    dtype: str
    convert: Callable[[Any], Any]
    note: str | None = None


class Room(NamedTuple):
    """The sizes that one variant has for pictures."""

    shapes: Mapping[str, Shape | None] = {}
    bounds: Mapping[str, int] = {}

    @classmethod
    def of(cls, sizes: Sizes, first: Mapping[str, PictureFile]) -> "Room":
        """What nothing else decides, the first pictures do."""
        shapes, bounds = dict(sizes.shapes), dict(sizes.bounds)
        for name in first.keys() & sizes.undecided:
            own = 1, *first[name].size, None
            pairs = zip(shapes[name] or own, own, strict=True)
            shapes[name] = tuple(
                size if isinstance(size, int) or size in bounds else its for size, its in pairs
            )
        return cls(shapes, bounds)


def takes_pictures(wanted: Input) -> bool:
    shape = wanted.shape or ()
    return _dtype(wanted) == "uint8" and len(shape) == 4 and shape[3] in pictures.CHANNELS


def adapter_for(value: Any, wanted: Input, conversion: Conversion, room: Room) -> Adapter | None:
    """Give None for a value that is to stay as it is, whether or not it fits."""
    name, picture = wanted.name, conversion.pictures.get(wanted.name)
    shape = room.shapes.get(name) or wanted.shape
    if isinstance(value, PictureFile):
        if name in conversion.integers:
            raise InputError(
                f"{value.path.name} is a picture, and the integers of {name!r} stand for the "
                "source's own values. Compile it with --image to have it take pictures."
            )
        return _from_a_file(value, wanted._replace(shape=shape), picture, room.bounds)
    if not isinstance(value, np.ndarray):
        return None
    if picture:
        return _from_the_sources_values(value, name, picture)
    adapter = _from_the_sources_layout(value, wanted) if name in conversion.channels_last else None
    if edge := conversion.integers.get(name):
        if value.dtype.kind == "f" and _dtype(wanted) == edge.dtype:
            note = f"The feed's {name!r} was quantised with the artifact's scale."
            return _then(adapter, value, edge.dtype, partial(conversions.quantised, edge), note)
        if value.dtype == edge.dtype != _dtype(wanted):
            return _then(adapter, value, "float32", partial(conversions.dequantised, edge), None)
    return adapter


def _from_a_file(
    file: PictureFile, wanted: Input, picture: Picture | None, bounds: Mapping[str, int]
) -> Adapter:
    if not (wanted.shape and takes_pictures(wanted)):
        raise InputError(
            f"{file.path.name} is a picture, and the model takes {wanted}. To have it take "
            f"pictures, compile it with {flag('--image', wanted.name)} and the --mean and "
            "--std that it expects."
        )
    batch, height, width, channels = wanted.shape
    size = _size_for(file.size, (height, width), bounds)
    letterbox = bool(picture and picture.frame and picture.frame.letterbox)
    keeps_its_shape = pictures.within(file.size, size) == size
    how = "scaled" if keeps_its_shape else "letterboxed" if letterbox else "stretched"
    note = f"A picture of another size was {how} to {size[0]}x{size[1]}."
    if not (isinstance(height, int) or isinstance(width, int)):
        note = "A picture beyond the bounds was scaled down to them."
    shape = (batch if isinstance(batch, int) else 1, *size, int(channels or 3))
    read = partial(_read_batch, shape, letterbox)
    return Adapter(shape, "uint8", read, None if size == file.size else note)


def _size_for(own: Size, wanted: Shape, bounds: Mapping[str, int]) -> Size:
    """A free side keeps the picture's shape, as far as its bound allows."""
    sides = list(zip(wanted, own, strict=True))
    fixed = [size / its for size, its in sides if isinstance(size, int)]
    limits = [bounds[size] / its for size, its in sides if isinstance(size, str) and size in bounds]
    scale = min([*(fixed or [1]), *limits])
    height, width = (
        size if isinstance(size, int) else max(round(its * scale), 1) for size, its in sides
    )
    return height, width


def _read_batch(shape: tuple[int, ...], letterbox: bool, file: PictureFile) -> Any:
    batch, height, width, channels = shape
    pixels = pictures.read_pixels(file.path, channels)
    return np.stack([pictures.fitted(pixels, (height, width), letterbox=letterbox)] * batch)


def _from_the_sources_values(value: Any, name: str, picture: Picture) -> Adapter | None:
    if value.dtype.kind != "f" or value.ndim != 4:
        return None
    batch, height, width, channels = value.shape
    if picture.channels_first:
        batch, channels, height, width = value.shape
    frame = picture.frame
    if channels != len(picture.mean) or (frame and [height, width] != frame.source_size):
        return None
    shape = (batch, *(frame.size if frame else (height, width)), picture.channels)
    note = f"The feed's {name!r} had the source's values, and was turned back into pixels."
    return Adapter(shape, "uint8", partial(_back_to_pixels, name, picture), note)


def _back_to_pixels(name: str, picture: Picture, value: Any) -> Any:
    levels = conversions.levels(picture, value)
    if np.mean((levels < -1) | (levels > 256)) > _MOST_OUTSIDE:
        raise InputError(
            f"a feed has {name!r} {show_shape(value.shape)} from {value.min():.3g} to "
            f"{value.max():.3g}, which no picture gives with this --mean and --std. Correct them, "
            "or give pictures."
        )
    pixels = conversions.as_bytes(levels)
    if (frame := picture.frame) is None:
        return pixels
    parts = pixels[:, : frame.resized[0], : frame.resized[1]]
    size = frame.size[0], frame.size[1]
    frames = np.stack([pictures.fitted(part, size, letterbox=False) for part in parts])
    return np.pad(frames, [(0, 0)] * 3 + [(0, int(frame.has_alpha))], constant_values=255)


def _from_the_sources_layout(value: Any, wanted: Input) -> Adapter | None:
    if value.ndim < 3 or fits(value.shape, wanted.shape):
        return None
    moved = np.moveaxis(value, 1, -1).shape
    if not fits(moved, wanted.shape):
        return None
    note = f"The feed's {wanted.name!r} had the source's layout, and its channels were moved last."
    return Adapter(moved, value.dtype.name, conversions.channels_last, note)


def _then(
    first: Adapter | None, value: Any, dtype: str, convert: Callable[[Any], Any], note: str | None
) -> Adapter:
    if first is None:
        return Adapter(value.shape, dtype, convert, note)
    notes = " ".join(filter(None, [first.note, note]))
    return Adapter(first.shape, dtype, lambda array: convert(first.convert(array)), notes)


def _dtype(wanted: Input) -> str | None:
    return ELEMENTS[wanted.element].numpy if wanted.element in ELEMENTS else None
