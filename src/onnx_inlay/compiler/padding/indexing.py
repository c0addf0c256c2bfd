"""Ops that read or write by index. An index counts real positions, and one past them must fail."""

import math
from collections.abc import Sequence

import numpy as np

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.padding import extents as layout
from onnx_inlay.compiler.padding.draft import Draft
from onnx_inlay.compiler.padding.extents import Extent, Padded, UnfollowedError
from onnx_inlay.compiler.padding.site import Rule, Site
from onnx_inlay.formats.elements import INT32, element_of


def gather(site: Site) -> list[Padded]:
    view, x = site.view, site.input(0)
    axis = view.attribute("axis", view.attribute("gather_axis", 0)) % len(x.extents)
    x, indices = _with_indices(site, x, axis)
    extents = *x.extents[:axis], *indices.extents, *x.extents[axis + 1 :]
    return site.again({0: x, 1: indices}, extents)


def gather_elements(site: Site) -> list[Padded]:
    draft, axis = site.draft, site.view.axis(0)
    x, indices = _with_indices(site, site.input(0), axis)
    others = [other for other in x.axes if other != axis]
    x, indices = (layout.without_holes(draft, each, others) for each in (x, indices))
    return site.again({0: x, 1: indices}, indices.extents)


def gather_nd(site: Site) -> list[Padded]:
    draft, x, indices = site.draft, site.input(0), site.input(1)
    if site.view.attribute("batch_dims"):
        raise UnfollowedError("it has batch axes")
    depth = indices.dims[-1]
    indexed, extents = x.extents[:depth], (*indices.extents[:-1], *x.extents[depth:])
    slots = draft.cpu("GatherND", _slots_in(draft, indexed), site.node.input[1])
    if site.node.input[1] not in site.forms.computed:
        return [_rows_at(draft, _as_rows(draft, x, depth), slots, indices.extents[:-1], x, depth)]
    x = layout.without_holes(draft, x, range(depth))
    indices = layout.filled(draft, indices, indices.axes, 0)
    if x.padded_among(range(depth)):
        sizes = draft.shape([extent.size for extent in indexed])
        indices = _from_the_start(draft, indices, sizes, slots)
    return site.again({0: x, 1: indices}, extents)


def scatter(site: Site) -> list[Padded]:
    """Gather from the old rows and the new. The CPU scatters their positions to learn which."""
    draft, name, x, updates = site.draft, site.node.input[1], site.input(0), site.input(2)
    if name in site.forms.computed or site.view.attribute("reduction", "none") != "none":
        raise UnfollowedError("it accumulates, or the data decide its indices")
    depth = site.input(1).dims[-1] if site.node.op_type == "ScatterND" else len(x.extents)
    outer = len(updates.extents) - len(x.extents[depth:])
    for axis, extent in enumerate(x.extents[depth:], outer):
        updates = layout.laid_out(draft, updates, axis, extent)
    new = draft.cpu("Add", _slots_in(draft, updates.extents[:outer]), math.prod(x.dims[:depth]))
    operands = _slots_in(draft, x.extents[:depth]), name, new
    slots = draft.cpu_with(site.node.op_type, operands, site.node.attribute)
    rows = draft.npu("Concat", _as_rows(draft, x, depth), _as_rows(draft, updates, outer), axis=0)
    return [_rows_at(draft, rows, slots, x.extents[:depth], x, depth)]


def _slots_in(draft: Draft, extents: Sequence[Extent]) -> str:
    """For each real position of these axes, give its place once they are flattened."""
    places = draft.operand(0)
    for axis, extent in enumerate(extents):
        later = [each.bound for each in extents[axis + 1 :]]
        column = draft.cpu("Reshape", layout.slots_of(draft, extent), [-1] + [1] * len(later))
        places = draft.cpu("Add", places, draft.cpu("Mul", column, math.prod(later)))
    return places


def _as_rows(draft: Draft, x: Padded, depth: int) -> str:
    """Flatten the first axes."""
    return draft.npu("Reshape", x.name, [math.prod(x.dims[:depth]), *x.dims[depth:]])


def _rows_at(
    draft: Draft, rows: str, slots: str, outer: Sequence[Extent], x: Padded, depth: int
) -> Padded:
    """Gather rows that are shaped like those of `x`. `slots` has the true sizes of `outer`."""
    plain = [layout.extent_of(extent.size) for extent in outer]
    indices = layout.to_bounds(draft, slots, np.dtype(np.int64), plain)
    name = draft.npu("Gather", rows, draft.cpu("Cast", indices, to=INT32))
    return Padded(name, x.dtype, (*plain, *x.extents[depth:]))


def _with_indices(site: Site, x: Padded, axis: int) -> tuple[Padded, Padded]:
    """Return the data, and indices into its padded form."""
    draft, name, own = site.draft, site.node.input[1], x.extents[axis]
    indices = site.input(1)
    if not own.is_padded:
        return x, layout.filled(draft, indices, indices.axes, 0)
    slots = draft.cpu("Gather", layout.slots_of(draft, own), name)  # it fails where the source does
    if name not in site.forms.computed:
        slots = draft.cpu("Cast", slots, to=element_of(indices.dtype.name))
        name = layout.to_bounds(draft, slots, indices.dtype, indices.extents)
        return x, indices._replace(name=name)
    x = layout.without_holes(draft, x, [axis])
    indices = layout.filled(draft, indices, indices.axes, 0)
    if _rank_positions_of(site, name, own):
        return x, indices
    size = draft.cpu("Reshape", draft.size(own.size), [])
    return x, _from_the_start(draft, indices, size, slots)


def _from_the_start(draft: Draft, indices: Padded, sizes: str, looked_up: str) -> Padded:
    """Count negative indices from the true end, where the NPU computes them.

    Waiting for the CPU to look them up would split the NPU's work, so that only checks them after.
    """
    count = draft.cpu("Reshape", draft.cpu("Size", looked_up), [1])
    draft.late_guards.append(draft.cpu("Sub", count, count))
    sizes = draft.cpu("Cast", sizes, to=element_of(indices.dtype.name))
    is_negative = draft.npu("Less", indices.name, indices.dtype.type(0))
    name = draft.npu("Where", is_negative, draft.npu("Add", indices.name, sizes), indices.name)
    return indices._replace(name=name)


def _rank_positions_of(site: Site, name: str, extent: Extent) -> bool:
    """Are these the indices that an ArgMax or a TopK found along an axis of this size?"""
    graph = site.graph
    while name in graph.producer:
        maker = graph.nodes[graph.producer[name]]
        if maker.op_type in ops.RANKINGS:
            view = site.forms.sizes.view(maker)
            axis = view.axis(-1 if maker.op_type == "TopK" else 0)
            return name == maker.output[-1] and view.shape(0)[axis] == extent.size
        if maker.op_type not in ops.REARRANGES:
            break
        name = maker.input[0]
    return False


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Gather", "GatherBlockQuantized"), gather),
    **dict.fromkeys(("ScatterElements", "ScatterND"), scatter),
    "GatherElements": gather_elements,
    "GatherND": gather_nd,
}
