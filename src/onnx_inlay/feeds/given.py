"""Turn the feeds that a caller gave into ones that the model takes."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from onnx_inlay.artifact.interface import Conversion
from onnx_inlay.errors import InputError
from onnx_inlay.feeds.adapting import Room, adapter_for, takes_pictures
from onnx_inlay.feeds.constants import without_constants
from onnx_inlay.feeds.files import (
    Arrays,
    feed_paths,
    files_under,
    hollow_array,
    read_feed,
    read_shapes,
)
from onnx_inlay.feeds.interface import Input, Sizes, check_feed
from onnx_inlay.feeds.limits import check_value_size
from onnx_inlay.feeds.pictures import PictureFile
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
    fitted: "Callable[[Room], Given] | None" = None
    """If it has pictures, this gives it with them at another size."""
    pictures: Mapping[str, PictureFile] = {}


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

    def at(self, sizes: Sizes) -> "Feeds":
        """Give these with their pictures fitted to one variant's sizes."""
        room = Room.of(sizes, next((one.pictures for one in self.given if one.pictures), {}))
        return self._replace(given=[one.fitted(room) if one.fitted else one for one in self.given])


class _Taker(NamedTuple):
    """The model that feeds are for."""

    declared: Sequence[Input]
    """Its inputs, those that became constants included."""
    constants: Feed
    conversion: Conversion
    room: Room = Room()

    @property
    def fed(self) -> list[Input]:
        return [value for value in self.declared if value.name not in self.constants]

    @property
    def names(self) -> list[str]:
        return [value.name for value in self.fed if value.required]

    def feed_paths(self, path: Path) -> list[Path]:
        return feed_paths(path, self.names, takes_pictures=any(map(takes_pictures, self.fed)))


def open_feeds(
    inputs: Inputs | None, declared: Sequence[Input], constants: Feed, conversion: Conversion
) -> Feeds:
    """Check each feed's names, types and shapes, and leave its data in its file.

    `declared` are the model's inputs, those that became constants included.
    """
    feeds, taker = Feeds([], set(), []), _Taker(declared, constants, conversion)
    for item in _listed(inputs):
        if isinstance(item, Mapping):
            feeds.named.add(len(feeds.given))
            feeds.given.append(_from_memory(item, taker))
            continue
        paths = taker.feed_paths(Path(item))
        if len(paths) == 1:
            feeds.named.add(len(feeds.given))
        if len(paths) > MOST_OPENED:
            feeds.notes.append(
                f"Of the {len(paths):,} feeds in {_label(Path(item))}, only {MOST_OPENED:,} were "
                "opened, evenly spread."
            )
        feeds.given.extend(_from_file(path, taker) for path in evenly_spread(paths, MOST_OPENED))
    return feeds


def open_one_feed(path: Path, declared: Sequence[Input], conversion: Conversion) -> Given:
    """Open the one feed at `path`, for a single run."""
    taker = _Taker(declared, {}, conversion)
    paths = taker.feed_paths(path)
    if len(paths) > 1:
        raise InputError(f"{path} holds {len(paths):,} feeds. Give one of them.")
    return _from_file(paths[0], taker)


def evenly_spread(items: Sequence[_T], most: int) -> list[_T]:
    """Pick at most so many items, from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(most, len(items)))
    return [items[round(place)] for place in places]


def paths_in(inputs: Inputs | None) -> list[Path]:
    """List every file and folder that reading these feeds may touch."""
    paths = [Path(item) for item in _listed(inputs) if not isinstance(item, Mapping)]
    return [file for path in paths for file in files_under(path)]


def _from_memory(arrays: Mapping[str, Any], taker: _Taker) -> Given:
    label = "the given feed"
    feed = without_constants(arrays, taker.constants, label)
    feed, notes = _conformed(feed, taker, label, hollow=False)
    return Given(label, feed, notes, partial(dict, feed))


def _from_file(path: Path, taker: _Taker) -> Given:
    constants = taker.constants
    shapes = _by_name(read_shapes(path, taker.names), taker)
    # One of a constant's size is compared with it when the data are read.
    comparable = {
        name: constants[name]
        for name in shapes.keys() & constants.keys()
        if shapes[name].size == constants[name].size
    }
    shapes = without_constants(shapes | comparable, constants, _label(path))
    return _from_shapes(path, shapes, taker, taker.room)


def _from_shapes(path: Path, shapes: Feed, taker: _Taker, room: Room) -> Given:
    taker, label = taker._replace(room=room), _label(path)
    hollow, notes = _conformed(shapes, taker, label, hollow=True)
    pictures = {name: value for name, value in shapes.items() if isinstance(value, PictureFile)}
    fitted = partial(_from_shapes, path, shapes, taker) if pictures else None
    return Given(label, hollow, notes, partial(_read, path, taker), fitted, pictures)


def _read(path: Path, taker: _Taker) -> Feed:
    label = _label(path)
    arrays = _by_name(read_feed(path, taker.names), taker)
    arrays = without_constants(arrays, taker.constants, label)
    feed, _ = _conformed(arrays, taker, label, hollow=False)
    return feed


def _label(path: Path) -> str:
    return path.resolve().name if path.is_dir() else path.name


def _by_name(arrays: Arrays, taker: _Taker) -> Feed:
    required, fed = [value.name for value in taker.declared if value.required], taker.names
    by_position = dict(enumerate(required if len(arrays) > len(fed) else fed))
    return {
        by_position.get(key, f"#{key}") if isinstance(key, int) else key: value
        for key, value in arrays.items()
    }


def _listed(inputs: Inputs | None) -> list[StrPath | Mapping[str, Any]]:
    return [inputs] if isinstance(inputs, str | os.PathLike | Mapping) else list(inputs or ())


def _conformed(feed: Feed, taker: _Taker, label: str, *, hollow: bool) -> tuple[Feed, list[str]]:
    """Check a feed, once it is adapted and NumPy's default types are cast. Each gets a note."""
    changed, notes = dict(feed), []
    for value in (value for value in taker.fed if value.name in feed):
        array, what = feed[value.name], f"in {label}, {value.name!r}"
        if adapter := adapter_for(array, value, taker.conversion, taker.room):
            dtype = np.dtype(adapter.dtype)
            check_value_size(what, adapter.shape, 8 * dtype.itemsize)
            array = hollow_array(adapter.shape, dtype) if hollow else adapter.convert(array)
            notes += [adapter.note] if adapter.note else []
        wanted = np.dtype((value.element in ELEMENTS and ELEMENTS[value.element].numpy) or "O")
        if isinstance(array, np.ndarray | np.generic) and _may_be_cast(array.dtype, wanted):
            check_value_size(what, array.shape, 8 * wanted.itemsize)
            notes.append(f"The feed's {value.name!r} was cast from {array.dtype} to {wanted}.")
            array = hollow_array(array.shape, wanted) if hollow else _converted(array, wanted)
        changed[value.name] = array
    return check_feed(changed, taker.fed, label), notes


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
