"""Work out the sets of sizes that a compile is for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.errors import InputError
from onnx_inlay.feeds.interface import Input, Sizes, sizes_from
from onnx_inlay.feeds.limits import check_variant_count
from onnx_inlay.ort.sessions import Feed

Dims = Mapping[str, int | str | Sequence[int]]


class Choice(NamedTuple):
    sizes: Sizes
    feeds: list[int]
    """The positions of the feeds that have these sizes."""


def choices(
    inputs: Sequence[Input],
    dims: Dims,
    shapes: Mapping[str, Sequence[int | str]],
    feeds_at: Callable[[Sizes], Sequence[Feed]],
) -> list[Choice]:
    """One for each entry of the lists in `dims`, and for each size among the feeds that fit it.

    `feeds_at` gives the feeds for some sizes, since a picture can be had at any.
    """
    found: list[Choice] = []
    misfits: dict[int, InputError] = {}
    for row in rows(dims):
        fitting: list[Choice] = []
        unfed = sizes_from(inputs, row, shapes, [])
        for position, feed in enumerate(feeds_at(unfed)):
            try:
                _add(fitting, Choice(sizes_from(inputs, row, shapes, [feed]), [position]))
            except InputError as error:
                misfits.setdefault(position, error)
        for choice in fitting or [Choice(unfed, [])]:
            _add(found, choice)
        check_variant_count(len(found))
    for position in misfits.keys() - {position for choice in found for position in choice.feeds}:
        raise misfits[position]
    return found


def resized(feed: Feed, sizes: Sizes) -> Feed:
    """Each axis is cropped, or repeated from its start."""
    changed = dict(feed)
    for name, shape in sizes.shapes.items():
        if isinstance(feed.get(name), np.ndarray) and feed[name].size and shape is not None:
            for axis, size in enumerate(shape[: feed[name].ndim]):
                if isinstance(size, int):
                    changed[name] = changed[name].take(range(size), axis, mode="wrap")
    return changed


def rows(dims: Dims) -> list[dict[str, Any]]:
    lists = {
        name: np.asarray(sizes, object).tolist() for name, sizes in dims.items() if np.ndim(sizes)
    }
    lengths = {len(sizes) for sizes in lists.values()} - {1}
    if len(lengths) > 1 or 0 in lengths:
        given = ", ".join(f"{len(sizes)} for {name}" for name, sizes in lists.items())
        raise InputError(f"lists of sizes go together, and these have {given}. Give each as many.")
    check_variant_count(max(lengths, default=1))
    numbers = range(max(lengths, default=1))
    return [
        {**dims, **{n: sizes[row % len(sizes)] for n, sizes in lists.items()}} for row in numbers
    ]


def _add(found: list[Choice], new: Choice) -> None:
    for choice in found:
        if choice.sizes.shapes == new.sizes.shapes:
            choice.feeds.extend(position for position in new.feeds if position not in choice.feeds)
            return
    found.append(new)
