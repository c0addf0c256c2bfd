"""Ops that only move data. On a padded axis, the CPU applies them to the positions instead."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from onnx_inlay.compiler.analysis.size_expressions import Size, product
from onnx_inlay.compiler.analysis.size_rules import pad_amounts
from onnx_inlay.compiler.analysis.size_view import Sizes
from onnx_inlay.compiler.analysis.size_windows import Run, runs_of
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.padding import extents as layout
from onnx_inlay.compiler.padding.extents import ONE, Extent, Padded, UnfollowedError, extent_of
from onnx_inlay.compiler.padding.products import aligned
from onnx_inlay.compiler.padding.site import Rule, Site


def transpose(site: Site) -> list[Padded]:
    x = site.input(0)
    order = site.view.attribute("perm", x.axes[::-1])
    (y,) = site.again({0: x}, [x.extents[axis] for axis in order])
    return [y._replace(zeroed=frozenset(order.index(axis) for axis in x.zeroed))]


def reshape(site: Site) -> list[Padded]:
    draft, x, after = site.draft, site.input(0), site.result_shape
    groups = list(_groups(site.view.shape(0), after))
    flat = [layout.merged(draft, x.extents[old]) for old, _ in groups]
    wanted = [_factors(whole, after[new]) for whole, (_, new) in zip(flat, groups, strict=True)]
    y = Padded(x.name, x.dtype, tuple(flat))
    for axis, factors in enumerate(wanted):
        whole = layout.merged(draft, factors)
        if (whole.bound, whole.holes) != (flat[axis].bound, flat[axis].holes):
            y = y._replace(name=draft.npu("Reshape", y.name, y.dims))
            y = layout.laid_out(draft, y, axis, whole)
    extents = tuple(extent for factors in wanted for extent in factors)
    padded = [extent for extent in x.extents if extent.is_padded]
    is_traceable = y.name == x.name and len({*padded}) == len(padded)
    zeroed = {x.extents[axis] for axis in x.zeroed} if is_traceable else set()
    kept = frozenset(axis for axis, e in enumerate(extents) if e.is_padded and e in zeroed)
    return [
        Padded(draft.npu("Reshape", y.name, [e.bound for e in extents]), x.dtype, extents, kept)
    ]


def concat(site: Site) -> list[Padded]:
    axis, axes = site.view.axis(0), site.input(0).axes
    labels = {s: [(s, a) if a == axis else a for a in axes] for s in site.view.slots}
    inputs, _ = aligned(site, labels)
    whole = layout.joined(site.draft, [x.extents[axis] for x in inputs.values()])
    (y,) = site.again(inputs, inputs[0].along(axis, whole, "").extents)
    zeroed = (a for a in axes if all(a in x.zeroed for x in inputs.values() if x.padded_among([a])))
    return [y._replace(zeroed=frozenset(zeroed))]


def split(site: Site) -> list[Padded]:
    x, axis = site.input(0), site.view.axis(0)
    sizes = [site.forms.sizes.shapes[name][axis] for name in site.node.output]
    if all(isinstance(size, int) for size in sizes):
        return site.again({0: x}, *(x.along(axis, extent_of(size), "").extents for size in sizes))
    starts = accumulate(sizes, initial=0)
    return [
        _taken(site, x, Run(axis, at, 1, size)) for at, size in zip(starts, sizes, strict=False)
    ]


def slice_(site: Site) -> list[Padded]:
    x = site.input(0)
    for run in runs_of(site.view):
        x = _taken(site, x, run)
    return [x]


def pad(site: Site) -> list[Padded]:
    draft, x, mode = site.draft, site.input(0), site.view.attribute("mode", "constant")
    value = site.input(2).name if site.view.has(2) else x.dtype.type(0)
    for axis, (before, after) in pad_amounts(site.view).items():
        own, result = x.extents[axis], extent_of(site.result_shape[axis])
        if (before, after) == (0, 0):
            continue
        are_plain = all(isinstance(amount, int) and amount >= 0 for amount in (before, after))
        if are_plain and (not own.is_padded or mode == "constant"):
            pads = [amount if each == axis else 0 for amount in (before, after) for each in x.axes]
            extent = layout.joined(draft, [extent_of(before), own, extent_of(after)])
            name = draft.npu("Pad", x.name, pads, value, mode=mode)
            x = Padded(name, x.dtype, x.along(axis, extent, name).extents)
            continue
        if mode == "constant":  # one more position holds the value
            one_more = [0] * len(x.axes) + [int(each == axis) for each in x.axes]
            name = draft.npu("Pad", x.name, one_more, value)
            x = Padded(name, x.dtype, x.along(axis, extent_of(own.bound + 1), name).extents)
        amounts = draft.shape([before, after])
        slots = draft.cpu("Pad", layout.slots_of(draft, own), amounts, own.bound, mode=mode)
        x = layout.picked(draft, x, axis, slots, result)
    return [x]


def expand(site: Site) -> list[Padded]:
    draft, x, after = site.draft, site.input(0), site.result_shape
    added = len(after) - len(x.extents)
    extents = list(map(extent_of, after))
    for axis, own in enumerate(x.extents):
        if own.size == after[added + axis]:
            extents[added + axis] = own
        elif own != ONE:
            x = layout.laid_out(draft, x, axis, extents[added + axis])
    bounds = [extent.bound for extent in extents]
    return [Padded(draft.npu("Expand", x.name, bounds), x.dtype, tuple(extents))]


def tile(site: Site) -> list[Padded]:
    x, counts = site.input(0), list(map(extent_of, site.view.listed("repeats", 1)))
    extents = [layout.merged(site.draft, pair) for pair in zip(counts, x.extents, strict=True)]
    return site.again({0: x, 1: [count.bound for count in counts]}, extents)


def triangle(site: Site) -> list[Padded]:
    x = site.input(0)
    x = layout.without_holes(site.draft, x, x.axes[-2:])
    return site.again({0: x}, x.extents)


def blocks(site: Site) -> list[Padded]:
    x = site.input(0)
    if x.extents[1].is_padded:
        raise UnfollowedError("its channels are free")
    x = layout.without_holes(site.draft, x, x.axes[2:])
    return site.again({0: x}, [x.extents[0], *map(extent_of, site.result_shape[1:])])


def _taken(site: Site, x: Padded, run: Run) -> Padded:
    draft, (axis, first, step, number) = site.draft, run
    own, result = x.extents[axis], extent_of(number)
    if number == own.size and (first, step) == (0, 1):
        return x
    if isinstance(first, int) and not own.holes:
        end = first + result.bound * step
        end = min(end, own.bound) if end >= 0 else -own.bound - 1
        return x.along(axis, result, draft.npu("Slice", x.name, [first], [end], [axis], [step]))
    places = draft.cpu("Add", np.arange(result.bound) * step, draft.size(first))
    places = draft.cpu("Slice", places, [0], draft.size(number))
    slots = draft.cpu("Gather", layout.slots_of(draft, own), places) if own.holes else places
    return layout.picked(draft, x, axis, slots, result)


def _groups(before: Sizes, after: Sizes) -> Iterator[tuple[slice, slice]]:
    """List the shortest runs of old and of new axes that always hold the same elements."""
    old, new = ({product(s[:end]): end for end in range(len(s) + 1)} for s in (before, after))
    starts = 0, 0
    for elements in (elements for elements in old if elements in new):
        ends = old[elements], new[elements]
        yield slice(starts[0], ends[0]), slice(starts[1], ends[1])
        starts = ends


def _factors(whole: Extent, sizes: Sequence[Size]) -> list[Extent]:
    """Lay out the new axes that one is split into, as they lie already if that is possible."""
    real = [size for size in sizes if size != 1]
    for known in ((whole,), whole.factors):
        if real == [factor.size for factor in known]:
            remaining = iter(known)
            return [ONE if size == 1 else next(remaining) for size in sizes]
    return list(map(extent_of, sizes))


RULES: dict[str, Rule] = {
    **dict.fromkeys(ops.RESHAPES - {"Identity"}, reshape),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), blocks),
    "Concat": concat,
    "Expand": expand,
    "Pad": pad,
    "Slice": slice_,
    "Split": split,
    "Tile": tile,
    "Transpose": transpose,
    "Trilu": triangle,
}
