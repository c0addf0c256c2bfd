"""Between an artifact's values and its source's, in plain NumPy.

This is what the conversions inside an artifact are checked against, so it shares no code with them.
"""

from typing import Any

import numpy as np

from onnx_inlay.artifact.interface import Conversion, Edge, Frame, Picture
from onnx_inlay.ort.sessions import Feed


def feed_for_source(conversion: Conversion, feed: Feed) -> Feed:
    changed = dict(feed)
    for name in feed:
        if name in conversion.pictures:
            changed[name] = normalised(conversion.pictures[name], feed[name])
        elif name in conversion.channels_last:
            changed[name] = np.ascontiguousarray(np.moveaxis(feed[name], -1, 1))
    return changed


def outputs_of_source(conversion: Conversion, outputs: Feed) -> Feed:
    """Give them as the artifact does, but for its integer edges."""
    changed = dict(outputs)
    for name in outputs:
        if name in conversion.pictures:
            changed[name] = as_bytes(levels(conversion.pictures[name], outputs[name]))
        elif name in conversion.channels_last:
            changed[name] = channels_last(outputs[name])
    return changed


def encoded(conversion: Conversion, values: Feed) -> Feed:
    edges = conversion.integers
    return values | {name: quantised(edges[name], values[name]) for name in edges.keys() & values}


def decoded(conversion: Conversion, values: Feed) -> Feed:
    edges = conversion.integers
    return values | {name: dequantised(edges[name], values[name]) for name in edges.keys() & values}


def normalised(picture: Picture, pixels: Any) -> Any:
    """Give the source's values for a batch of pixels."""
    colours = pixels[..., :3] / 255
    if picture.frame:
        colours = _framed(picture.frame, colours)
    if picture.bgr:
        colours = colours[..., ::-1]
    values = (colours - picture.mean) / picture.std
    if picture.channels_first:
        values = np.moveaxis(values, -1, 1)
    return np.ascontiguousarray(values, picture.source_dtype)


def levels(picture: Picture, values: Any) -> Any:
    """Give the pixels that the source's values stand for, neither rounded nor clipped."""
    colours = np.moveaxis(values, 1, -1) if picture.channels_first else values
    colours = 255 * (colours * np.array(picture.std) + picture.mean)
    return colours[..., ::-1] if picture.bgr else colours


def as_bytes(levels: Any) -> Any:
    return np.ascontiguousarray(np.rint(np.nan_to_num(levels)).clip(0, 255), np.uint8)


def channels_last(array: Any) -> Any:
    return np.ascontiguousarray(np.moveaxis(array, 1, -1))


def quantised(edge: Edge, array: Any) -> Any:
    """As QuantizeLinear does."""
    limits = np.iinfo(edge.dtype)
    with np.errstate(over="ignore"):
        steps = np.rint(np.nan_to_num(array) / np.float32(edge.scale)) + edge.zero_point
    return np.asarray(np.clip(steps, limits.min, limits.max)).astype(edge.dtype)


def dequantised(edge: Edge, array: Any) -> Any:
    return np.asarray((array.astype(np.float32) - edge.zero_point) * np.float32(edge.scale))


def _framed(frame: Frame, colours: Any) -> Any:
    for axis, size in enumerate(frame.resized, 1):
        colours = _interpolated(colours, axis, size)
    below, beside = np.subtract(frame.source_size, frame.resized)
    return np.pad(colours, [(0, 0), (0, below), (0, beside), (0, 0)])


def _interpolated(colours: Any, axis: int, size: int) -> Any:
    """Blend the two pixels that are nearest to each new one's centre."""
    last = colours.shape[axis] - 1
    places = ((np.arange(size) + 0.5) * (last + 1) / size - 0.5).clip(0, last)
    before = places.astype(int)
    share = (places - before).reshape(-1, *[1] * (3 - axis))
    after = np.minimum(before + 1, last)
    return colours.take(before, axis) * (1 - share) + colours.take(after, axis) * share
