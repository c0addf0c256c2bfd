"""Ops that only move data. On a padded axis, the CPU applies them to the positions instead."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.padding import extents as layout
from onnx_inlay.compiler.padding.extents import Extent, Padded, UnfollowedError
from onnx_inlay.compiler.padding.observation import Seen, varies
from onnx_inlay.compiler.padding.products import aligned
from onnx_inlay.compiler.padding.site import Rule, Site

_ENDLESS = 2**31 - 1


def transpose(site: Site) -> list[Padded]:
    x = site.input(0)
    order = site.attribute("perm") or range(len(x.extents))[::-1]
    (y,) = site.again({0: x}, [x.extents[axis] for axis in order])
    return [y._replace(zeroed=frozenset(order.index(axis) for axis in x.zeroed))]


def reshape(site: Site) -> list[Padded]:
    draft, x, after = site.draft, site.input(0), site.result_seen
    groups = [*_groups(site.seen(0), after)]
    flat = [_whole(site, x.extents[old], site.seen(0)[old]) for old, _ in groups]
    wanted = [
        _factors(site, whole, after[new]) for whole, (_, new) in zip(flat, groups, strict=True)
    ]
    y = Padded(x.name, x.dtype, tuple(flat))
    for axis, factors in enumerate(wanted):
        if (whole := layout.merged(draft, factors)).holes != flat[
            axis
        ].holes or whole.bound != flat[axis].bound:
            y = y._replace(name=draft.npu("Reshape", y.name, y.dims))
            y = layout.laid_out(draft, y, axis, whole)
    extents = tuple(extent for factors in wanted for extent in factors)
    zeroed = {x.extents[axis] for axis in x.zeroed} if y.name == x.name else set()
    is_plain = len({e for e in x.extents if e.size}) == sum(bool(e.size) for e in x.extents)
    kept = frozenset(axis for axis, e in enumerate(extents) if e.size and e in zeroed and is_plain)
    return [
        Padded(draft.npu("Reshape", y.name, [e.bound for e in extents]), x.dtype, extents, kept)
    ]


def concat(site: Site) -> list[Padded]:
    axis, rank = site.axis(0), len(site.input(0).extents)
    labels = {s: [(s, a) if a == axis else a for a in range(rank)] for s in site.slots}
    inputs, _ = aligned(site, labels)
    whole = layout.joined(site.draft, [x.extents[axis] for x in inputs.values()])
    (y,) = site.again(inputs, inputs[0].along(axis, whole, "").extents)
    zeroed = (
        a for a in range(rank) if all(a in x.zeroed for x in inputs.values() if x.extents[a].size)
    )
    return [y._replace(zeroed=frozenset(zeroed))]


def split(site: Site) -> list[Padded]:
    x, axis = site.input(0), site.axis(0)
    sizes = [site.forms.seen[name][axis] for name in site.node.output]
    if x.extents[axis].size or any(map(varies, sizes)):
        raise UnfollowedError("it splits the free axis")
    return site.again({0: x}, *(x.along(axis, Extent(size[0]), "").extents for size in sizes))


def slice_(site: Site) -> list[Padded]:
    draft, x, node = site.draft, site.input(0), site.node
    count = site.seen(1)[0][0]
    axes, steps = site.setting("axes", 3, range(count)), site.setting("steps", 4, [1] * count)
    starts, ends = site.constant(1), site.constant(2)
    for n, (axis, step) in enumerate(zip(axes, steps, strict=True)):
        own, seen = x.extents[axis := axis % len(x.extents)], site.result_seen[axis]
        if starts is not None and ends is not None and not own.size:
            name = draft.npu("Slice", x.name, [starts[n]], [ends[n]], [axis], [step])
            x = x.along(axis, Extent(seen[0]), name)
            continue
        if (
            starts is not None
            and ends is not None
            and (starts[n], step) == (0, 1)
            and ends[n] >= _ENDLESS
        ):
            continue
        start, end = (draft.cpu("Gather", name, [n]) for name in node.input[1:3])
        zero, stride = (np.array([k], site.graph.values[node.input[1]].dtype) for k in (0, step))
        slots = draft.cpu("Slice", layout.slots_of(draft, own), start, end, zero, stride)
        result = _extent_of(site, slots, seen)
        if starts is not None and starts[n] >= 0 and step > 0 and not own.holes:
            end_at_most = starts[n] + result.bound * step
            name = draft.npu("Slice", x.name, [starts[n]], [end_at_most], [axis], [step])
            x = x.along(axis, result, name)
        else:
            x = layout.picked(draft, x, axis, slots, result)
    return [x]


def gather(site: Site) -> list[Padded]:
    draft, x, indices, axis = site.draft, site.input(0), site.input(1), site.axis(0)
    if site.node.op_type != "Gather":
        axis = site.attribute("gather_axis", 0)
    indices = layout.filled(draft, indices, range(len(indices.extents)), 0)
    if (own := x.extents[axis]).size and site.constant(1) is not None:
        slots = draft.cpu("Gather", layout.slots_of(draft, own), indices.name)
        indices = indices._replace(name=draft.cpu("Reshape", slots, indices.dims))
    elif own.size:  # an index below zero counts from the true end
        x = layout.without_holes(draft, x, [axis])
        size = draft.cpu(
            "Cast",
            draft.cpu("Reshape", own.size, []),
            to=site.graph.values[site.node.input[1]].element,
        )
        is_negative = draft.npu("Less", indices.name, indices.dtype.type(0))
        name = draft.npu("Where", is_negative, draft.npu("Add", indices.name, size), indices.name)
        indices = indices._replace(name=name)
    extents = *x.extents[:axis], *indices.extents, *x.extents[axis + 1 :]
    return site.again({0: x, 1: indices}, extents)


def pad(site: Site) -> list[Padded]:
    draft, x, mode = site.draft, site.input(0), site.attribute("mode", "constant")
    rank = len(x.extents)
    axes = [axis % rank for axis in site.setting("axes", 3, range(rank))]
    value = site.input(2).name if site.has(2) else x.dtype.type(0)
    amounts = site.constant(1)
    for n, axis in enumerate(axes):
        own, seen = x.extents[axis], site.result_seen[axis]
        pair = None if amounts is None else amounts[n :: len(axes)].tolist()
        if pair == [0, 0]:
            continue
        if pair and min(pair) >= 0 and (not own.size or mode == "constant"):
            pads = [amount * (each == axis) for amount in pair for each in range(rank)]
            extent = layout.joined(draft, [Extent(pair[0]), own, Extent(pair[1])])
            x = x.along(axis, extent, draft.npu("Pad", x.name, pads, value, mode=mode))._replace(
                zeroed=frozenset()
            )
            continue
        if mode == "constant":  # one more position holds the value
            pads = [0] * rank + [int(each == axis) for each in range(rank)]
            x = Padded(draft.npu("Pad", x.name, pads, value), x.dtype, x.extents)
        own_pads = draft.cpu("Gather", site.node.input[1], [n, n + len(axes)])
        slots = draft.cpu("Pad", layout.slots_of(draft, own), own_pads, own.bound, mode=mode)
        x = layout.picked(draft, x, axis, slots, _extent_of(site, slots, seen))
    return [x]


def expand(site: Site) -> list[Padded]:
    draft, x, after = site.draft, site.input(0), site.result_seen
    extents = [*[Extent(1)] * (len(after) - len(x.extents)), *x.extents]
    for axis, seen in enumerate(after, -len(after)):
        if extents[axis] == Extent(1):
            size = draft.cpu("Gather", site.node.input[1], [axis]) if varies(seen) else None
            extents[axis] = Extent(max(seen), size)
        elif seen != site.seen(0)[axis]:
            raise UnfollowedError("it broadcasts at some sizes only")
    bounds = [extent.bound for extent in extents]
    return [Padded(draft.npu("Expand", x.name, bounds), x.dtype, tuple(extents))]


def tile(site: Site) -> list[Padded]:
    x, counts = site.input(0), site.setting("repeats", 1)
    pairs = zip(counts, x.extents, strict=True)
    return site.again({0: x}, [layout.merged(site.draft, [Extent(n), own]) for n, own in pairs])


def triangle(site: Site) -> list[Padded]:
    x = site.input(0)
    x = layout.without_holes(site.draft, x, range(len(x.extents))[-2:])
    return site.again({0: x}, x.extents)


def _extent_of(site: Site, slots: str, seen: Seen) -> Extent:
    return Extent(max(seen), site.draft.cpu("Shape", slots) if varies(seen) else None)


def _groups(before: Sequence[Seen], after: Sequence[Seen]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of old and of new axes that hold the same elements, in every run."""
    runs = len((*before, *after, ())[0])
    products: list[list[Any]] = [
        [tuple(p) for p in accumulate(side, np.multiply, initial=np.ones(runs, int))]
        for side in (before, after)
    ]
    old, new = ({product: end for end, product in enumerate(side)} for side in products)
    starts = 0, 0
    for product in (product for product in old if product in new):
        ends = old[product], new[product]
        yield slice(starts[0], ends[0]), slice(starts[1], ends[1])
        starts = ends


def _whole(site: Site, factors: Sequence[Extent], axes: Sequence[Seen]) -> Extent:
    whole, seen = layout.merged(site.draft, factors), tuple(a for a in axes if {*a} != {1})
    return whole._replace(factors_seen=seen) if seen[1:] and whole.size else whole


def _factors(site: Site, whole: Extent, axes: Sequence[Seen]) -> list[Extent]:
    """The new axes that one is split into."""
    plain = [Extent(max(seen)) for seen in axes]
    free = [axis for axis, seen in enumerate(axes) if varies(seen)]
    real = [axis for axis, extent in enumerate(plain) if extent.bound > 1 or axis in free]
    if len(real) == 1:
        plain[real[0]] = whole
        return plain
    if real and tuple(axes[axis] for axis in real) == whole.factors_seen:
        for axis, factor in zip(real, whole.factors, strict=True):
            plain[axis] = factor
    elif free[1:]:
        raise UnfollowedError("it splits an axis into two free ones")
    elif free:
        others = math.prod(plain[axis].bound for axis in real if axis not in free)
        plain[free[0]] = Extent(plain[free[0]].bound, site.draft.cpu("Div", whole.size, others))
    return plain


RULES: dict[str, Rule] = {
    **dict.fromkeys(ops.RESHAPES - {"Identity"}, reshape),
    **dict.fromkeys(("Gather", "GatherBlockQuantized"), gather),
    "Concat": concat,
    "Expand": expand,
    "Pad": pad,
    "Slice": slice_,
    "Split": split,
    "Tile": tile,
    "Transpose": transpose,
    "Trilu": triangle,
}
