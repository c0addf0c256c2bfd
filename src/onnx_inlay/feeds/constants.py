"""Make some of a model's inputs constants."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_inlay.errors import InputError
from onnx_inlay.feeds.interface import Input, fits
from onnx_inlay.feeds.limits import check_value_size
from onnx_inlay.formats.elements import ELEMENTS, STRING
from onnx_inlay.formats.schema import ModelProto, make_tensor
from onnx_inlay.ort.sessions import Feed


def read_constants(given: Mapping[str, Any], inputs: Sequence[Input]) -> Feed:
    """Each value as an array that its input takes. One number fills a fixed shape."""
    known = {value.name: value for value in inputs}
    if unknown := [name for name in given if name not in known]:
        raise InputError(
            f"--const names {unknown[0]!r}, which is not an input. "
            f"The model has {', '.join(map(str, inputs)) or 'none'}."
        )
    return {name: _as_array(value, known[name]) for name, value in given.items()}


def freeze_inputs(model: ModelProto, constants: Feed) -> None:
    graph = model.graph
    for field in (graph.input, graph.initializer):
        for index in reversed(range(len(field))):
            if field[index].name in constants:
                del field[index]
    graph.initializer.extend(make_tensor(name, array) for name, array in constants.items())


def without_constants(feed: Mapping[str, Any], constants: Feed, label: str) -> Feed:
    for name in constants.keys() & feed.keys():
        if not _is_equal(feed[name], constants[name]):
            raise InputError(
                f"in {label}, {name!r} is not the value that --const gives it. "
                "Make them agree, or leave it out of the feed."
            )
    return {name: value for name, value in feed.items() if name not in constants}


def _is_equal(given: Any, fixed: Any) -> bool:
    if np.size(given) != fixed.size:
        return False
    given = np.ravel(given)
    are_floats = given.dtype.kind == fixed.dtype.kind == "f"
    return np.array_equal(given.astype(fixed.dtype) if are_floats else given, fixed.ravel())


def _as_array(value: Any, wanted: Input) -> Any:
    dtype = ELEMENTS[wanted.element].numpy if wanted.element in ELEMENTS else None
    misfit = InputError(f"--const gives {value!r}, which does not fit the input {wanted}.")
    try:
        given = np.asarray(value)
    except ValueError:
        raise misfit from None
    if dtype is None or wanted.element == STRING or given.dtype.kind not in "biuf":
        raise misfit
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
    if array.dtype.kind != "f" and not np.array_equal(array, given):
        raise misfit
    if not np.isfinite(array).all():  # a plan holds it, and JSON has no such numbers
        raise InputError(
            f"--const gives {value!r} to {wanted}. Give a number that is finite there."
        )
    if not array.ndim and wanted.shape:
        check_value_size(f"the constant {wanted.name!r}", wanted.shape, 8 * array.itemsize)
        array = np.full([size if isinstance(size, int) else 1 for size in wanted.shape], array)
    if not fits(array.shape, wanted.shape):
        raise misfit
    return array
