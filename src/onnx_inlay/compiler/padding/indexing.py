"""Ops that read by index. An index counts real positions, and one past them must fail."""

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.padding import extents as layout
from onnx_inlay.compiler.padding.extents import Extent, Padded
from onnx_inlay.compiler.padding.site import Rule, Site
from onnx_inlay.formats.elements import element_of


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


def _with_indices(site: Site, x: Padded, axis: int) -> tuple[Padded, Padded]:
    """Return the data, and indices into its padded form."""
    draft, name, own = site.draft, site.node.input[1], x.extents[axis]
    indices = site.input(1)
    if not own.is_padded:
        return x, layout.filled(draft, indices, indices.axes, 0)
    slots = draft.cpu("Gather", layout.slots_of(draft, own), name)  # it fails where the source does
    if name not in site.forms.computed:
        slots = draft.cpu("Cast", slots, to=element_of(indices.dtype.name))
        return x, indices._replace(
            name=layout.to_bounds(draft, slots, indices.dtype, indices.extents)
        )
    # These indices come from the NPU. Waiting for the CPU to look them up would split its work.
    x, indices = (
        layout.without_holes(draft, x, [axis]),
        layout.filled(draft, indices, indices.axes, 0),
    )
    if _rank_positions_of(site, name, own):
        return x, indices
    count = draft.cpu("Reshape", draft.cpu("Size", slots), [1])
    draft.late_guards.append(draft.cpu("Sub", count, count))
    size = draft.cpu("Reshape", draft.size(own.size), [])
    from_the_end = draft.npu(
        "Add", indices.name, draft.cpu("Cast", size, to=element_of(indices.dtype.name))
    )
    is_negative = draft.npu("Less", indices.name, indices.dtype.type(0))
    return x, indices._replace(name=draft.npu("Where", is_negative, from_the_end, indices.name))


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
    "GatherElements": gather_elements,
}
