"""Run a model once, on given or seeded inputs."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from onnx_inlay.errors import InputError
from onnx_inlay.feeds.files import read_feed
from onnx_inlay.feeds.interface import check_feed, inputs_of, show_shape
from onnx_inlay.feeds.seeded import candidate_feeds
from onnx_inlay.formats import schema
from onnx_inlay.formats.source import Source
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import ONLY_FATAL, Feed, run_feeds
from onnx_inlay.runtime.session import InferenceSession


class Run(NamedTuple):
    label: str
    """Of the inputs."""
    feed: Feed
    outputs: dict[str, Any]
    """Arrays. An item of a sequence or a map is named `output[key]`."""


def run(model: Path, inputs: Path | None) -> Run:
    source = Source.from_file(model)
    proto = schema.parse(source.skeleton().model, source.name)
    candidates: Iterator[tuple[str, Feed]] = candidate_feeds(proto, {})
    if inputs:
        given = check_feed(read_feed(inputs), inputs_of(proto.graph), str(inputs))
        candidates = iter([(inputs.name, given)])
    options = ort.SessionOptions()
    options.log_severity_level = ONLY_FATAL
    session = InferenceSession(model, options, enable_fallback=False)
    failures = []
    for label, feed in candidates:
        try:
            (outputs,) = run_feeds(session, [feed])
        except Exception as error:
            failures.append(f"{label}: {plain_message(error)}")
        else:
            return Run(label, feed, dict(_arrays(outputs)))
    raise InputError(f"{model} fails on {failures[0]}. Try other values with --inputs.")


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
