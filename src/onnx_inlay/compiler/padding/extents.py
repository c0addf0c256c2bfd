"""A padded value, and the small tensors that say which of its positions are real."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.analysis.size_expressions import Size, largest, maximum, product
from onnx_inlay.compiler.padding.draft import Draft
from onnx_inlay.formats.elements import BOOL, INT32, INT64, element_of


class UnfollowedError(Exception):
    """Why a padded axis cannot be followed through a node."""


class Extent(NamedTuple):
    """One axis. Its real positions keep their order."""

    bound: int
    size: Size
    """How many of its positions are real."""
    holes: str | None = None
    """A bool[bound] that marks them, unless they come first."""
    factors: tuple["Extent", ...] = ()
    """The axes that a reshape merged into it."""

    @property
    def is_padded(self) -> bool:
        return self.size != self.bound


def extent_of(size: Size) -> Extent:
    """Return the shortest axis that always has room, with the real positions first."""
    return Extent(largest(size), size)


ONE = extent_of(1)


class Padded(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    extents: tuple[Extent, ...]
    zeroed: frozenset[int] = frozenset()
    """The axes whose padding is known to hold zeros."""

    @property
    def dims(self) -> list[int]:
        return [extent.bound for extent in self.extents]

    @property
    def axes(self) -> range:
        return range(len(self.extents))

    def padded_among(self, axes: Iterable[int]) -> list[int]:
        return [axis for axis in axes if self.extents[axis].is_padded]

    def along(self, axis: int, extent: Extent, name: str) -> "Padded":
        extents = (*self.extents[:axis], extent, *self.extents[axis + 1 :])
        return Padded(name, self.dtype, extents, self.zeroed - {axis})


def mask_of(draft: Draft, extent: Extent) -> str:
    if not extent.is_padded:
        return draft.operand(np.ones(extent.bound, bool))
    return extent.holes or draft.cpu("Less", np.arange(extent.bound), draft.size(extent.size))


def slots_of(draft: Draft, extent: Extent) -> str:
    """List where each real position lies."""
    if not extent.is_padded:
        return draft.operand(np.arange(extent.bound))
    return draft.cpu("Compress", np.arange(extent.bound), mask_of(draft, extent), axis=0)


def joined(draft: Draft, parts: Sequence[Extent]) -> Extent:
    """Put axes end to end. Nothing moves, so the padding of all but the last leaves holes."""
    parts = [part for part in parts if part.bound] or parts
    bound, size = sum(part.bound for part in parts), sum(part.size for part in parts)
    if not (parts[-1].holes or any(part.is_padded for part in parts[:-1])):
        return Extent(bound, size)
    return Extent(bound, size, draft.cpu("Concat", *(mask_of(draft, p) for p in parts), axis=0))


def merged(draft: Draft, factors: Sequence[Extent]) -> Extent:
    """Make one axis of several, as a reshape does."""
    factors = [factor for factor in factors if factor != ONE]
    if len(factors) == 1:
        return factors[0]
    bound, size = math.prod(f.bound for f in factors), product(f.size for f in factors)
    if size == bound:
        return extent_of(bound)
    if not (factors[0].holes or any(factor.is_padded for factor in factors[1:])):
        return Extent(bound, size, None, tuple(factors))
    masks = (_mask_along(draft, factor, len(factors) - 1 - n) for n, factor in enumerate(factors))
    both = reduce(lambda first, second: draft.cpu("And", first, second), masks)
    return Extent(bound, size, draft.cpu("Reshape", both, [bound]), tuple(factors))


def filled(draft: Draft, x: Padded, axes: Iterable[int], value: Any) -> Padded:
    """Put a value in the padding of these axes. Where removes a NaN, and a product does not."""
    wanted = [axis for axis in x.padded_among(axes) if value != 0 or axis not in x.zeroed]
    if not wanted:
        return x
    masks = (_mask_along(draft, x.extents[axis], len(x.extents) - 1 - axis) for axis in wanted)
    real = reduce(lambda first, second: draft.cpu("And", first, second), masks)
    if x.dtype.kind == "f" or x.dtype in (np.int32, np.int64, np.uint8):
        name = draft.npu("Where", real, x.name, _as_type(value, x.dtype))
    elif x.dtype.itemsize < 4:  # ONNX Runtime's Where takes no other narrow type
        wide = draft.npu("Cast", x.name, to=INT32)
        wide = draft.npu("Where", real, wide, np.int32(_as_type(value, x.dtype)))
        name = draft.npu("Cast", wide, to=element_of(x.dtype.name))
    else:
        raise UnfollowedError(f"its {x.dtype} values cannot be masked")
    return x._replace(name=name, zeroed=x.zeroed | {*wanted} if value == 0 else frozenset())


def with_the_end_repeated(draft: Draft, x: Padded, axis: int) -> Padded:
    """Fill an axis's padding with its last real position."""
    x = without_holes(draft, x, [axis])
    own = x.extents[axis]
    places, last = np.arange(own.bound), draft.size(maximum(own.size - 1, 0))
    indices = draft.cpu("Where", draft.cpu("Less", places, last), places, last)
    return gathered(draft, x, axis, indices, own)


def gathered(draft: Draft, x: Padded, axis: int, indices: str, result: Extent) -> Padded:
    """`indices` has a place in `x` for every position of the result, real or not."""
    indices = draft.cpu("Cast", indices, to=INT32)
    if axis != len(x.dims) - 2 or (matrices := math.prod(x.dims[:axis])) == 1:
        return x.along(axis, result, draft.npu("Gather", x.name, indices, axis=axis))
    # An NPU can get computed rows of several matrices wrong, and the same planes right.
    planes = draft.npu("Reshape", x.name, [matrices, x.dims[axis], 1, x.dims[-1]])
    y = x.along(axis, result, draft.npu("Gather", planes, indices, axis=1))
    return y._replace(name=draft.npu("Reshape", y.name, y.dims))


def picked(draft: Draft, x: Padded, axis: int, slots: str, result: Extent) -> Padded:
    """`slots` has the place in `x` of each real position of the result."""
    indices = to_bounds(draft, slots, np.dtype(np.int64), [result])
    if result.holes:
        counts = draft.cpu("CumSum", draft.cpu("Cast", result.holes, to=INT64), 0)
        before = draft.cpu("Where", result.holes, draft.cpu("Sub", counts, 1), 0)
        indices = draft.cpu("Gather", indices, before)
    return gathered(draft, x, axis, indices, result)


def laid_out(draft: Draft, x: Padded, axis: int, wanted: Extent) -> Padded:
    """Move the real positions to the places that `wanted` has for them.

    Where the axis has one position and `wanted` has another number, it is broadcast.
    """
    own = x.extents[axis]
    if own.size != wanted.size:
        slots = draft.cpu("Expand", slots_of(draft, own), draft.size(wanted.size))
        return picked(draft, x, axis, slots, wanted)
    if (own.bound, own.holes) == (wanted.bound, wanted.holes):
        return x
    if own.bound > wanted.bound and not (own.holes or wanted.holes):
        return x.along(axis, wanted, draft.npu("Slice", x.name, [0], [wanted.bound], [axis]))
    return picked(draft, x, axis, slots_of(draft, own), wanted)


def without_holes(draft: Draft, x: Padded, axes: Iterable[int]) -> Padded:
    for axis in axes:
        x = laid_out(draft, x, axis, Extent(x.extents[axis].bound, x.extents[axis].size))
    return x


def to_bounds(draft: Draft, name: str, dtype: np.dtype[Any], extents: Sequence[Extent]) -> str:
    """Pad a value of the true size with zeros. One of another size fails."""
    if any(extent.is_padded for extent in extents):
        pads = draft.shape([0] * len(extents) + [each.bound - each.size for each in extents])
        if dtype.kind == "b":  # which older opsets cannot pad
            name = draft.cpu(
                "Cast", draft.cpu("Pad", draft.cpu("Cast", name, to=INT32), pads), to=BOOL
            )
        else:
            name = draft.cpu("Pad", name, pads)
    bounds = [extent.bound for extent in extents]
    return (
        draft.cpu("Reshape", name, bounds)
        if all(bounds)
        else draft.operand(np.zeros(bounds, dtype))
    )


def _as_type(value: Any, dtype: np.dtype[Any]) -> Any:
    """An infinity stands for an integer type's own extreme."""
    if isinstance(value, str):
        return value
    if dtype.kind == "b":
        return np.bool_(value > 0)
    if dtype.kind != "f" and math.isinf(value):
        value = np.iinfo(dtype).max if value > 0 else np.iinfo(dtype).min
    return dtype.type(value)


def _mask_along(draft: Draft, extent: Extent, later_axes: int) -> str:
    mask = mask_of(draft, extent)
    return draft.cpu("Reshape", mask, [extent.bound] + [1] * later_axes) if later_axes else mask
