"""Run a model once, on given or seeded inputs."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.artifact.interface import Conversion
from onnx_inlay.artifact.manifest import Manifest, manifest_of
from onnx_inlay.errors import InputError
from onnx_inlay.feeds.adapting import Room
from onnx_inlay.feeds.given import Given, open_one_feed
from onnx_inlay.feeds.interface import Input, inputs_of, show_shape
from onnx_inlay.feeds.pictures import CHANNELS
from onnx_inlay.feeds.seeded import candidate_feeds
from onnx_inlay.formats import schema
from onnx_inlay.formats.source import Source
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed, quiet_options, run_feeds
from onnx_inlay.runtime.session import InferenceSession


class Run(NamedTuple):
    label: str
    """Of the inputs."""
    feed: Feed
    outputs: dict[str, Any]
    """Arrays. An item of a sequence or a map is named `output[key]`."""
    notes: list[str]


def run(model: Path, inputs: Path | None) -> Run:
    source = Source.from_file(model)
    proto = schema.parse(source.skeleton().model, source.name)
    candidates: Iterator[tuple[str, Feed]] = candidate_feeds(proto, {})
    notes: list[str] = []
    if inputs:
        given = _opened(inputs, inputs_of(proto.graph), manifest_of(source))
        candidates, notes = iter([(given.label, given.read())]), given.notes
    session = InferenceSession(model, quiet_options(), enable_fallback=False)
    failures = []
    for label, feed in candidates:
        try:
            (outputs,) = run_feeds(session, [feed])
        except Exception as error:
            failures.append(f"{label}: {plain_message(error)}")
        else:
            return Run(label, feed, dict(_arrays(outputs)), notes)
    raise InputError(f"{model} fails on {failures[0]}. Try other values with --inputs.")


def _opened(path: Path, inputs: list[Input], manifest: Manifest | None) -> Given:
    """A picture goes to the variant that it fits as it is, or else to the largest."""
    if manifest is None:
        return open_one_feed(path, inputs, Conversion())
    variants = [each.shapes for each in manifest.variants]
    free = [_over_variants(value, variants) for value in inputs]
    given = open_one_feed(path, free, manifest.conversion)
    if given.fitted is None:
        return given
    rooms = [Room({value.name: value.shape for value in inputs}, manifest.bounds)]
    for variant in manifest.variants[1:]:
        shapes = {value.name: _named(value, variant.shapes[value.name]) for value in inputs}
        rooms.append(Room(shapes, variant.bounds))
    ways = [given.fitted(room) for room in rooms]
    return max(ways, key=lambda way: (not way.notes, _pixels(way)))


def _over_variants(value: Input, variants: Sequence[Mapping[str, Sequence[int | None]]]) -> Input:
    """Leave free each size that they differ in. The session judges those."""
    shapes = [each[value.name] for each in variants if value.name in each]
    if not shapes:
        return value
    if len({*map(len, shapes)}) > 1:
        return value._replace(shape=None)
    axes = zip(*shapes, strict=True)
    return value._replace(shape=tuple(sizes[0] if len({*sizes}) == 1 else None for sizes in axes))


def _named(value: Input, shape: Sequence[int | None]) -> schema.Shape:
    """A variant's free dimensions have the names that the first one's have."""
    return tuple(size or name for size, name in zip(shape, value.shape or shape, strict=False))


def _pixels(given: Given) -> int:
    return sum(given.feed[name][0].size for name in given.pictures)


def only_picture(outputs: Mapping[str, Any]) -> Any:
    """Give the pixels of the one output that is a picture."""
    found = {
        name: array
        for name, array in outputs.items()
        if array.dtype == np.uint8 and array.ndim == 4 and array.shape[3] in CHANNELS
    }
    if not found:
        raise InputError(
            "no output is a picture: bytes, with their channels last. Compile the model with "
            "--image NAME for that output, or save the outputs as an .npz."
        )
    if (count := sum(map(len, found.values()))) != 1:
        raise InputError(
            f"there are {count} pictures in {', '.join(map(repr, found))}, and a file holds one. "
            "Save the outputs as an .npz."
        )
    return np.concatenate([*found.values()])[0]


def describe(array: Any) -> str:
    """Type, shape and range."""
    kind = "str" if array.dtype.kind in "OU" else str(array.dtype)
    described = f"{kind} {show_shape(array.shape)}"
    if kind == "str" or not array.size:
        return described
    finite = array[np.isfinite(array)]
    if finite.size:
        style = ".6g" if array.dtype.kind == "f" else ""
        described += f" from {finite.min():{style}} to {finite.max():{style}}"
    unusual = array.size - finite.size
    return described + (f", with {unusual:,} NaN or infinite" if unusual else "")


def _arrays(values: Mapping[Any, Any], within: str | None = None) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        name = key if within is None else f"{within}[{key}]"
        if isinstance(value, list | dict):
            yield from _arrays(dict(enumerate(value)) if isinstance(value, list) else value, name)
        elif value is not None:
            yield name, np.asarray(value)
