"""A padded value, and the small tensors that say which of its positions are real."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.padding.draft import Draft
from onnx_inlay.compiler.padding.observation import Seen
from onnx_inlay.formats.elements import BOOL, INT32, INT64


class UnfollowedError(Exception):
    """Why a padded axis cannot be followed through a node."""


class Extent(NamedTuple):
    """One axis. Its real positions keep their order."""

    bound: int
    size: str | None = None
    """An int64[1] that counts them. None for an axis that is not padded."""
    holes: str | None = None
    """A bool[bound] that marks them, unless they come first."""
    factors: tuple["Extent", ...] = ()
    """The axes that a reshape merged into it."""
    factors_seen: tuple[Seen, ...] = ()


class Padded(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    extents: tuple[Extent, ...]
    zeroed: frozenset[int] = frozenset()
    """The axes whose padding is known to hold zeros."""

    @property
    def dims(self) -> list[int]:
        return [extent.bound for extent in self.extents]

    def padded_among(self, axes: Iterable[int]) -> list[int]:
        return [axis for axis in axes if self.extents[axis].size]

    def along(self, axis: int, extent: Extent, name: str) -> "Padded":
        extents = (*self.extents[:axis], extent, *self.extents[axis + 1 :])
        return Padded(name, self.dtype, extents, self.zeroed - {axis})


def size_of(draft: Draft, extent: Extent) -> str:
    return extent.size or draft.operand([extent.bound])


def mask_of(draft: Draft, extent: Extent) -> str:
    if extent.size is None:
        return draft.operand(np.ones(extent.bound, bool))
    return extent.holes or draft.cpu("Less", np.arange(extent.bound), extent.size)


def slots_of(draft: Draft, extent: Extent) -> str:
    """Where each real position lies."""
    if extent.size is None:
        return draft.operand(np.arange(extent.bound))
    return draft.cpu("Compress", np.arange(extent.bound), mask_of(draft, extent), axis=0)


def joined(draft: Draft, parts: Sequence[Extent]) -> Extent:
    """End to end. Nothing moves, so the padding of all but the last leaves holes."""
    bound, padded = sum(part.bound for part in parts), [part for part in parts if part.size]
    if not padded:
        return Extent(bound)
    fixed = sum(part.bound for part in parts if not part.size)
    size = reduce(
        lambda total, part: draft.cpu("Add", total, part.size), padded, draft.operand([fixed])
    )
    if not (parts[-1].holes or any(part.size for part in parts[:-1])):
        return Extent(bound, size)
    return Extent(bound, size, draft.cpu("Concat", *(mask_of(draft, p) for p in parts), axis=0))


def merged(draft: Draft, factors: Sequence[Extent]) -> Extent:
    """As a reshape makes one axis of them."""
    factors = [factor for factor in factors if factor != Extent(1)]
    bound, padded = math.prod(f.bound for f in factors), [f for f in factors if f.size]
    if len(factors) == 1 or not padded:
        return factors[0] if padded else Extent(bound)
    fixed = math.prod(factor.bound for factor in factors if not factor.size)
    size = reduce(lambda total, f: draft.cpu("Mul", total, f.size), padded, draft.operand([fixed]))
    if not (factors[0].holes or any(factor.size for factor in factors[1:])):
        return Extent(bound, size, None, tuple(factors))
    masks = (_mask_along(draft, factor, len(factors) - 1 - n) for n, factor in enumerate(factors))
    both = reduce(lambda first, second: draft.cpu("And", first, second), masks)
    return Extent(bound, size, draft.cpu("Reshape", both, [bound]), tuple(factors))


def filled(draft: Draft, x: Padded, axes: Iterable[int], value: Any) -> Padded:
    """With this value in the padding of these axes. Where removes a NaN, and a product does not."""
    wanted = [
        a for a in x.padded_among(axes) if isinstance(value, str) or value or a not in x.zeroed
    ]
    if not wanted:
        return x
    masks = (_mask_along(draft, x.extents[axis], len(x.extents) - 1 - axis) for axis in wanted)
    real = reduce(lambda first, second: draft.cpu("And", first, second), masks)
    if x.dtype.itemsize < 4 and x.dtype.kind != "f" and x.dtype != np.uint8:
        raise UnfollowedError(f"its {x.dtype} values cannot be masked")
    if not isinstance(value, str) and x.dtype.kind != "f" and math.isinf(value):
        value = np.iinfo(np.int32 if x.dtype.itemsize > 4 else x.dtype).max * int(np.sign(value))
    name = draft.npu(
        "Where", real, x.name, value if isinstance(value, str) else x.dtype.type(value)
    )
    return x._replace(name=name, zeroed=x.zeroed | {*wanted} if value == 0 else frozenset())


def picked(draft: Draft, x: Padded, axis: int, slots: str, result: Extent) -> Padded:
    """`slots` has the place in `x` of each real position of the result."""
    indices = to_bounds(draft, slots, np.dtype(np.int64), [result._replace(holes=None)])
    if result.holes:
        counts = draft.cpu("CumSum", draft.cpu("Cast", result.holes, to=INT64), 0)
        indices = draft.cpu("Gather", indices, draft.cpu("Sub", counts, 1))
    indices = draft.cpu("Cast", indices, to=INT32)
    return x.along(axis, result, draft.npu("Gather", x.name, indices, axis=axis))


def laid_out(draft: Draft, x: Padded, axis: int, wanted: Extent) -> Padded:
    """With the same real positions, in the places that `wanted` has for them."""
    own = x.extents[axis]
    if (own.bound, own.holes) == (wanted.bound, wanted.holes):
        return x
    return picked(draft, x, axis, slots_of(draft, own), wanted)


def without_holes(draft: Draft, x: Padded, axes: Iterable[int]) -> Padded:
    for axis in axes:
        x = laid_out(draft, x, axis, Extent(*x.extents[axis][:2]))
    return x


def to_bounds(draft: Draft, name: str, dtype: np.dtype[Any], extents: Sequence[Extent]) -> str:
    """A value of the true size, padded with zeros. A larger one fails, where Pad would crop it."""
    bounds = [extent.bound for extent in extents]
    if any(extent.size for extent in extents):
        sizes = draft.cpu("Concat", *(size_of(draft, extent) for extent in extents), axis=0)
        room = draft.cpu("Sub", bounds, sizes)
        room = draft.cpu("Where", draft.cpu("Less", room, 0), 0, room)
        pads = draft.cpu("Concat", [0] * len(bounds), room, axis=0)
        if dtype.kind == "b":  # which older opsets cannot pad
            name = draft.cpu(
                "Cast", draft.cpu("Pad", draft.cpu("Cast", name, to=INT32), pads), to=BOOL
            )
        else:
            name = draft.cpu("Pad", name, pads)
    return draft.cpu("Reshape", name, bounds)


def _mask_along(draft: Draft, extent: Extent, later_axes: int) -> str:
    mask = mask_of(draft, extent)
    return draft.cpu("Reshape", mask, [extent.bound] + [1] * later_axes) if later_axes else mask
