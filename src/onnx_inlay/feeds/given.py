"""Turn the feeds that a caller gave into ones that the model takes."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.feeds.constants import without_constants
from onnx_inlay.feeds.files import Arrays, feed_paths, read_feed
from onnx_inlay.feeds.interface import Input, check_feed
from onnx_inlay.formats.elements import ELEMENTS
from onnx_inlay.formats.source import StrPath
from onnx_inlay.ort.sessions import Feed

Inputs = StrPath | Mapping[str, Any] | Sequence[StrPath | Mapping[str, Any]]


class Given(NamedTuple):
    label: str
    feed: Feed
    notes: list[str]
    read: Callable[[], Feed]
    """It can be sent to a child."""


def given_feeds(
    inputs: Inputs | None, declared: Sequence[Input], constants: Feed, *, hollow: bool = False
) -> list[Given]:
    """`declared` are the source's inputs, those that became constants included.

    A `hollow` feed from a file keeps only its shapes, and is read again when it is needed.
    """
    free = [value.name for value in declared if value.required and value.name not in constants]
    given = []
    for item in _listed(inputs):
        for source in [item] if isinstance(item, Mapping) else feed_paths(Path(item), free):
            one = _read(source, declared, constants)
            if hollow and isinstance(source, Path):
                read = partial(_read_again, source, declared, constants)
                one = one._replace(feed={n: _hollow(v) for n, v in one.feed.items()}, read=read)
            given.append(one)
    return given


def _read(source: Path | Mapping[str, Any], declared: Sequence[Input], constants: Feed) -> Given:
    required = [value.name for value in declared if value.required]
    free = [name for name in required if name not in constants]
    expected = [value for value in declared if value.name not in constants]
    arrays: Arrays
    if isinstance(source, Path):
        label, arrays = (
            source.resolve().name if source.is_dir() else source.name,
            read_feed(source, free),
        )
    else:
        label, arrays = "the given feed", dict(source.items())
    by_position = dict(enumerate(required if len(arrays) > len(free) else free))
    named = {
        by_position.get(key, f"#{key}") if isinstance(key, int) else key: value
        for key, value in arrays.items()
    }
    feed, notes = _cast(without_constants(named, constants, label), expected)
    feed = check_feed(feed, expected, label)
    return Given(label, feed, notes, partial(dict, feed))


def _read_again(path: Path, declared: Sequence[Input], constants: Feed) -> Feed:
    return _read(path, declared, constants).feed


def _hollow(array: Any) -> Any:
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def paths_in(inputs: Inputs | None) -> list[Path]:
    paths = [Path(item) for item in _listed(inputs) if not isinstance(item, Mapping)]
    patterns = "*.np[yz]", "input_*.pb", "test_data_set_*/input_*.pb"
    return paths + [file for path in paths for pattern in patterns for file in path.glob(pattern)]


def _listed(inputs: Inputs | None) -> list[StrPath | Mapping[str, Any]]:
    return [inputs] if isinstance(inputs, str | os.PathLike | Mapping) else list(inputs or ())


def _cast(feed: Feed, inputs: Sequence[Input]) -> tuple[Feed, list[str]]:
    """NumPy makes float64 and int64 unless it is told otherwise."""
    cast, notes = dict(feed), []
    for value in (value for value in inputs if value.element in ELEMENTS):
        array, wanted = feed.get(value.name), np.dtype(ELEMENTS[value.element].numpy or "O")
        if isinstance(array, np.ndarray | np.generic) and _is_harmless(array, wanted):
            cast[value.name] = array.astype(wanted)
            notes.append(f"The feed's {value.name!r} was cast from {array.dtype} to {wanted}.")
    return cast, notes


def _is_harmless(array: Any, wanted: np.dtype[Any]) -> bool:
    if array.dtype == wanted:
        return False
    with np.errstate(all="ignore"):
        if array.dtype == np.float64 and wanted == np.float32:
            return np.array_equal(np.isfinite(array), np.isfinite(array.astype(wanted)))
        # Integers for a float input are often pixels that nobody has scaled yet.
        integers = array.dtype.kind in "biu" and wanted.kind in "biu"
        return integers and np.array_equal(array, array.astype(wanted))
