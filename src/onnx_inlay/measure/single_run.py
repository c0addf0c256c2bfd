"""Run a model once, on given or seeded inputs."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.artifact.manifest import MANIFEST_KEY, Manifest
from onnx_inlay.errors import InputError
from onnx_inlay.feeds.given import read_one_feed
from onnx_inlay.feeds.interface import Input, inputs_of, show_shape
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
        label, feed, notes, _ = read_one_feed(inputs, _of_any_size(source, proto))
        candidates = iter([(label, feed)])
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


def _of_any_size(source: Source, proto: schema.ModelProto) -> list[Input]:
    """The model's inputs. Where it has variants, the session judges their shapes."""
    record, inputs = source.outline.metadata.get(MANIFEST_KEY), inputs_of(proto.graph)
    if record and Manifest.loads(record, source.name).variants:
        return [value._replace(shape=None) for value in inputs]
    return inputs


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
