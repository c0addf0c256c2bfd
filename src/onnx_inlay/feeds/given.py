"""Turn the feeds that a caller gave into ones that the model takes."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from onnx_inlay.errors import InputError
from onnx_inlay.feeds.constants import without_constants
from onnx_inlay.feeds.files import (
    Arrays,
    feed_paths,
    files_under,
    hollow_array,
    read_feed,
    read_shapes,
)
from onnx_inlay.feeds.interface import Input, check_feed
from onnx_inlay.feeds.limits import check_value_size
from onnx_inlay.formats.elements import ELEMENTS
from onnx_inlay.formats.source import StrPath
from onnx_inlay.ort.sessions import Feed

_T = TypeVar("_T")
Inputs = StrPath | Mapping[str, Any] | Sequence[StrPath | Mapping[str, Any]]

MOST_OPENED = 1024
"""Of one folder's feeds. Their shapes take a fraction of a second to read."""


class Given(NamedTuple):
    label: str
    feed: Feed
    """From a file it is hollow: its arrays have the right types and shapes, and no data."""
    notes: list[str]
    read: Callable[[], Feed]
    """It gives the data, and can be sent to a child."""


class Feeds(NamedTuple):
    given: list[Given]
    named: set[int]
    """The positions of those that the caller gave one by one, and not in a folder."""
    notes: list[str]

    def chosen(self, positions: Sequence[int], most: int) -> list[Given]:
        """Return the named ones among these, and an even spread of at most `most` others."""
        others = [position for position in positions if position not in self.named]
        kept = self.named.union(evenly_spread(others, most))
        return [self.given[position] for position in positions if position in kept]


def open_feeds(inputs: Inputs | None, declared: Sequence[Input], constants: Feed) -> Feeds:
    """Check each feed's names, types and shapes, and leave its data in its file.

    `declared` are the source's inputs, those that became constants included.
    """
    feeds = Feeds([], set(), [])
    for item in _listed(inputs):
        if isinstance(item, Mapping):
            feeds.named.add(len(feeds.given))
            feeds.given.append(_from_memory(item, declared, constants))
            continue
        paths = feed_paths(Path(item), _fed_names(declared, constants))
        if len(paths) == 1:
            feeds.named.add(len(feeds.given))
        if len(paths) > MOST_OPENED:
            feeds.notes.append(
                f"Of the {len(paths):,} feeds in {_label(Path(item))}, only {MOST_OPENED:,} were "
                "opened, evenly spread."
            )
        opened = evenly_spread(paths, MOST_OPENED)
        feeds.given.extend(_from_file(path, declared, constants) for path in opened)
    return feeds


def read_one_feed(path: Path, declared: Sequence[Input]) -> Given:
    """Read the one feed at `path`, with its data, for a single run."""
    paths = feed_paths(path, _fed_names(declared, {}))
    if len(paths) > 1:
        raise InputError(f"{path} holds {len(paths):,} feeds. Give one of them.")
    one = _from_file(paths[0], declared, {})
    return one._replace(feed=one.read())


def evenly_spread(items: Sequence[_T], most: int) -> list[_T]:
    """Pick at most so many items, from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(most, len(items)))
    return [items[round(place)] for place in places]


def paths_in(inputs: Inputs | None) -> list[Path]:
    """List every file and folder that reading these feeds may touch."""
    paths = [Path(item) for item in _listed(inputs) if not isinstance(item, Mapping)]
    return [file for path in paths for file in files_under(path)]


def _from_memory(arrays: Mapping[str, Any], declared: Sequence[Input], constants: Feed) -> Given:
    label = "the given feed"
    feed = without_constants(arrays, constants, label)
    feed, notes = _conformed(feed, declared, constants, label, _converted)
    return Given(label, feed, notes, partial(dict, feed))


def _from_file(path: Path, declared: Sequence[Input], constants: Feed) -> Given:
    label = _label(path)
    shapes = _by_name(read_shapes(path, _fed_names(declared, constants)), declared, constants)
    # One of a constant's size is compared with it when the data are read.
    comparable = {
        name: constants[name]
        for name in shapes.keys() & constants.keys()
        if shapes[name].size == constants[name].size
    }
    shapes = without_constants(shapes | comparable, constants, label)
    hollow, notes = _conformed(shapes, declared, constants, label, _retyped)
    return Given(label, hollow, notes, partial(_read, path, declared, constants))


def _read(path: Path, declared: Sequence[Input], constants: Feed) -> Feed:
    label = _label(path)
    arrays = _by_name(read_feed(path, _fed_names(declared, constants)), declared, constants)
    arrays = without_constants(arrays, constants, label)
    feed, _ = _conformed(arrays, declared, constants, label, _converted)
    return feed


def _label(path: Path) -> str:
    return path.resolve().name if path.is_dir() else path.name


def _fed_names(declared: Sequence[Input], constants: Feed) -> list[str]:
    return [value.name for value in declared if value.required and value.name not in constants]


def _by_name(arrays: Arrays, declared: Sequence[Input], constants: Feed) -> Feed:
    required = [value.name for value in declared if value.required]
    fed = _fed_names(declared, constants)
    by_position = dict(enumerate(required if len(arrays) > len(fed) else fed))
    return {
        by_position.get(key, f"#{key}") if isinstance(key, int) else key: value
        for key, value in arrays.items()
    }


def _listed(inputs: Inputs | None) -> list[StrPath | Mapping[str, Any]]:
    return [inputs] if isinstance(inputs, str | os.PathLike | Mapping) else list(inputs or ())


def _conformed(
    feed: Feed,
    declared: Sequence[Input],
    constants: Feed,
    label: str,
    convert: Callable[[Any, np.dtype[Any]], Any],
) -> tuple[Feed, list[str]]:
    """Check a feed, once NumPy's default types are cast. Returns it with a note for each cast."""
    expected = [value for value in declared if value.name not in constants]
    cast, notes = dict(feed), []
    for value in (value for value in expected if value.element in ELEMENTS):
        array, wanted = feed.get(value.name), np.dtype(ELEMENTS[value.element].numpy or "O")
        if isinstance(array, np.ndarray | np.generic) and _may_be_cast(array.dtype, wanted):
            check_value_size(f"in {label}, {value.name!r}", array.shape, 8 * wanted.itemsize)
            cast[value.name] = convert(array, wanted)
            notes.append(f"The feed's {value.name!r} was cast from {array.dtype} to {wanted}.")
    return check_feed(cast, expected, label), notes


def _may_be_cast(given: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    # Integers for a float input are often pixels that nobody has scaled yet.
    are_integers = given.kind in "biu" and wanted.kind in "biu"
    is_narrowing = given == np.float64 and wanted == np.float32
    return is_narrowing or (are_integers and given != wanted)


def _converted(array: Any, wanted: np.dtype[Any]) -> Any:
    """Cast an array, unless that would change a value by more than rounding."""
    with np.errstate(all="ignore"):
        cast = array.astype(wanted)
    if wanted.kind == "f":
        return cast if np.array_equal(np.isfinite(array), np.isfinite(cast)) else array
    return cast if np.array_equal(array, cast) else array


def _retyped(array: Any, wanted: np.dtype[Any]) -> Any:
    return hollow_array(array.shape, wanted)
