"""Ops that mix neighbouring positions. The padding must look like what lies past the true end."""

import math

import numpy as np

from onnx_inlay.compiler.padding.extents import (
    Extent,
    Padded,
    UnfollowedError,
    filled,
    picked,
    size_of,
    without_holes,
)
from onnx_inlay.compiler.padding.site import Rule, Site
from onnx_inlay.formats.elements import INT32

_SHIFT_ONLY = ("asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")
"""Coordinates that do not depend on the length."""


def window(site: Site) -> list[Padded]:
    draft, op_type, x = site.draft, site.node.op_type, site.input(0)
    axes = x.padded_among(range(2, len(x.extents)))
    is_same = site.attribute("auto_pad", "").startswith("SAME")
    strides = [1, 1, *site.attribute("strides", [1] * len(x.extents))]
    if x.extents[1].size or any(site.node.output[1:]):
        raise UnfollowedError("its channels are free, or its indices are read")
    if axes and (site.attribute("output_shape") or (is_same and max(strides) > 1)):
        raise UnfollowedError("its own padding depends on the length")
    has_edges = is_same or any(site.attribute("pads", ())) or site.attribute("ceil_mode")
    counts_zeros = site.attribute("count_include_pad") and not site.attribute("ceil_mode")
    if axes and op_type == "AveragePool" and has_edges and not counts_zeros:
        raise UnfollowedError("its last window is shorter than the others")
    x = without_holes(draft, x, axes)
    if has_edges or op_type == "ConvTranspose":
        x = filled(draft, x, axes, -math.inf if op_type == "MaxPool" else 0)
    extents = [x.extents[0], *(Extent(max(seen)) for seen in site.result_seen[1:])]
    for axis in axes:
        extents[axis] = _scaled(site, x, axis, strides[axis])
    return site.again({0: x}, extents)


def resize(site: Site) -> list[Padded]:
    draft, x = site.draft, site.input(0)
    if site.has(3) or site.attribute("axes") or not site.has(2):
        raise UnfollowedError("it is given sizes, and not a scale for each axis")
    scales, extents = site.setting("scales", 2), [Extent(max(seen)) for seen in site.result_seen]
    for axis in x.padded_among(range(len(scales))):
        if scales[axis] == 1:
            extents[axis] = x.extents[axis]
            continue
        mode = site.attribute("coordinate_transformation_mode", "half_pixel")
        if (
            mode not in _SHIFT_ONLY
            or site.attribute("exclude_outside")
            or site.attribute("antialias")
        ):
            raise UnfollowedError("its coordinates depend on the length")
        x = without_holes(draft, x, [axis])
        bound, size = x.extents[axis][:2]
        is_repeat = mode == "asymmetric" and site.attribute("nearest_mode") == "floor"
        if not (is_repeat and site.attribute("mode", "nearest") == "nearest"):
            places, last = np.arange(bound), draft.cpu("Sub", size, 1)
            slots = draft.cpu("Where", draft.cpu("Less", places, size), places, last)
            repeating_the_end = picked(draft, x, axis, slots, Extent(bound))
            x = x.along(axis, x.extents[axis], repeating_the_end.name)
        ratio = scales[axis] if scales[axis] > 1 else 1 / scales[axis]
        extents[axis] = _scaled(site, x, axis, round(ratio))
    return site.again({0: x}, extents)


def recurrence(site: Site) -> list[Padded]:
    """It is told the true length, unless it only goes forward and its last state is not read."""
    draft, x = site.draft, without_holes(site.draft, site.input(0), [0])
    steps, batch, _ = x.extents
    if site.attribute("layout") or batch.size:
        raise UnfollowedError("its batch is free, or comes first")
    inputs, graph = {0: x}, site.graph
    is_read = any(name in graph.consumers or name in graph.outputs for name in site.node.output[1:])
    if (is_read or site.attribute("direction", "forward") != "forward") and not site.has(4):
        lengths = draft.cpu(
            "Expand", draft.cpu("Cast", size_of(draft, steps), to=INT32), [batch.bound]
        )
        inputs[4] = Padded(lengths, np.dtype(np.int32), (batch,))
    directions, _, width = site.input(2).extents
    return site.again(inputs, [steps, directions, batch, width], [directions, batch, width])


def _scaled(site: Site, x: Padded, axis: int, ratio: int) -> Extent:
    """A size that is `ratio` times the input's or one `ratio`th of it, but for a constant.

    Every run must agree with it.
    """
    draft, size = site.draft, x.extents[axis].size
    before, after = np.array(site.seen(0)[axis]), np.array(site.result_seen[axis])
    if (after == before).all():
        return x.extents[axis]
    offsets = after - before * ratio
    if site.node.op_type in ("ConvTranspose", "Resize") and len({*offsets}) == 1:
        scaled = draft.cpu("Add", draft.cpu("Mul", size, ratio), int(offsets[0]))
        return Extent(int(after.max()), scaled)
    offset = _offset(site, axis, ratio)
    if ((before + offset) // ratio != after).any():
        raise UnfollowedError("its result's length is not in proportion to its input's")
    return Extent(int(after.max()), draft.cpu("Div", draft.cpu("Add", size, offset), ratio))


def _offset(site: Site, axis: int, stride: int) -> int:
    if site.node.op_type == "Resize":
        return 0
    kernel = site.attribute("kernel_shape") or site.input(1).dims[2:]
    pads, place = site.attribute("pads", [0] * 2 * len(kernel)), axis - 2
    span = (kernel[place] - 1) * site.attribute("dilations", [1] * len(kernel))[place] + 1
    rounding = (stride - 1) * site.attribute("ceil_mode", 0)
    return int(sum(pads[place :: len(kernel)]) - span + stride + rounding)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("AveragePool", "Conv", "ConvTranspose", "MaxPool"), window),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), recurrence),
    "Resize": resize,
}
