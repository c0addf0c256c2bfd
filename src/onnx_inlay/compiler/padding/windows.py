"""Ops that mix neighbouring positions. The padding must look like what lies past the true end."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis.size_expressions import Size, at_most, either, equal, largest
from onnx_inlay.compiler.analysis.size_windows import Windows, is_plain_pool, windows_of
from onnx_inlay.compiler.padding.extents import (
    Extent,
    Padded,
    UnfollowedError,
    extent_of,
    filled,
    laid_out,
    without_holes,
)
from onnx_inlay.compiler.padding.products import aligned
from onnx_inlay.compiler.padding.site import Rule, Site
from onnx_inlay.formats.elements import FLOAT, INT32, element_of


def window(site: Site) -> list[Padded]:
    """Run a Conv or a pool with explicit pads, over the longest input's windows."""
    draft, op_type, x = site.draft, site.node.op_type, _spatial_input(site)
    extents = [x.extents[0], *map(extent_of, site.result_shape[1:])]
    if not x.padded_among(x.axes[2:]):
        return site.again({0: x}, extents)
    windows = dict(enumerate(windows_of(site.view), 2))
    sizes = {axis: x.extents[axis].size for axis in windows}
    fixed_pads = {axis: 0 - largest(0 - each.before) for axis, each in windows.items()}
    if min(fixed_pads.values()) < 0:
        raise UnfollowedError("its own padding is negative at some sizes")
    read_past = []
    for axis, each in windows.items():
        shift = each.before - fixed_pads[axis]
        reach = (extents[axis].bound - 1) * each.stride + each.span - fixed_pads[axis]
        # A pool's pads must be shorter than its kernel, however far a dilated window reaches.
        is_too_short = "Pool" in op_type and reach - x.dims[axis] >= each.kernel
        if shift != 0 or is_too_short:
            x = _shifted(site, x, axis, shift, reach if is_too_short else 0)
        if shift != 0 or not _stay_inside(each, sizes[axis]):
            read_past.append(axis)
    x = filled(draft, x, read_past, _neutral(site))
    before, after = list(fixed_pads.values()), []
    for axis, each in windows.items():
        room = x.dims[axis] + fixed_pads[axis] - each.span
        after.append(max((extents[axis].bound - 1) * each.stride - room, 0))
        extents[axis] = extents[axis]._replace(bound=(room + after[-1]) // each.stride + 1)
    settings: dict[str, Any] = {"auto_pad": None, "pads": before + after}
    if "Pool" in op_type:
        settings["ceil_mode"] = None
    if op_type != "AveragePool":
        return site.again({0: x}, extents, **settings)
    (y,) = site.again({0: x}, extents, **settings, count_include_pad=1)
    return [_true_average(site, y, windows, sizes)]


def transposed_convolution(site: Site) -> list[Padded]:
    x = _spatial_input(site)
    axes = x.padded_among(x.axes[2:])
    if axes and site.view.attribute("output_shape"):
        raise UnfollowedError("its own padding depends on the length")
    extents = [x.extents[0], *map(extent_of, site.result_shape[1:])]
    return site.again({0: filled(site.draft, x, axes, 0)}, extents)


def short_time_fourier(site: Site) -> list[Padded]:
    """No frame reaches past the true end."""
    x = without_holes(site.draft, site.input(0), [1])
    return site.again({0: x}, [x.extents[0], *map(extent_of, site.result_shape[1:])])


def recurrence(site: Site) -> list[Padded]:
    """It is told the true length, unless it only goes forward and its last state is not read."""
    draft, view, graph = site.draft, site.view, site.graph
    if view.attribute("layout"):
        raise UnfollowedError("its batch comes first")
    states = {slot: ["directions", "batch", "width"] for slot in (5, 6) if view.has(slot)}
    lengths = {4: ["batch"]} if view.has(4) else {}
    inputs, extents = aligned(site, {0: ["steps", "batch", "features"], **lengths, **states})
    inputs[0] = without_holes(draft, inputs[0], [0])
    steps, batch = inputs[0].extents[0], extents["batch"]
    is_read = any(name in graph.consumers or name in graph.outputs for name in site.node.output[1:])
    if lengths:
        inputs[4] = filled(draft, inputs[4], [0], 1)
    elif steps.is_padded and (is_read or view.attribute("direction", "forward") != "forward"):
        length = draft.cpu("Cast", draft.size(steps.size), to=INT32)
        inputs[4] = Padded(draft.cpu("Expand", length, [batch.bound]), np.dtype(np.int32), (batch,))
    directions, _, width = site.input(2).extents
    return site.again(inputs, [steps, directions, batch, width], [directions, batch, width])


def _spatial_input(site: Site) -> Padded:
    x = site.input(0)
    if x.extents[1].is_padded or any(site.node.output[1:]):
        raise UnfollowedError("its channels are free, or its indices are read")
    return without_holes(site.draft, x, x.axes[2:])


def _stay_inside(windows: Windows, end: Size) -> bool:
    """Does the last window always end by this position?"""
    reach = (windows.number - 1) * windows.stride + windows.span - windows.before
    return either(equal(windows.number, 0), at_most(reach, end)) is True


def _neutral(site: Site) -> Any:
    """Return what the node's own padding stands for."""
    if site.node.op_type == "MaxPool":
        return -math.inf
    if site.node.op_type in ("ConvInteger", "QLinearConv") and site.view.has(2):
        zero_point = site.constant(2)
        return site.input(2).name if zero_point is None else zero_point.item()
    return 0


def _shifted(site: Site, x: Padded, axis: int, shift: Size, least: int) -> Padded:
    """Move the real positions back, within an axis of at least so many places."""
    draft, size = site.draft, x.extents[axis].size
    places = np.arange(max(largest(size + shift), least))
    has_begun = draft.cpu("Less", draft.size(shift - 1), places)
    real = draft.cpu("And", has_begun, draft.cpu("Less", places, draft.size(size + shift)))
    return laid_out(draft, x, axis, Extent(len(places), size, real))


def _true_average(
    site: Site, y: Padded, windows: Mapping[int, Windows], sizes: Mapping[int, Size]
) -> Padded:
    """Correct averages over whole windows for the places that the source counts."""
    draft, view = site.draft, site.view
    counts_pads = view.attribute("count_include_pad")
    if counts_pads and is_plain_pool(view):
        return y
    factors = []
    for axis, each in windows.items():
        start, end = (
            (0 - each.before, sizes[axis] + each.after) if counts_pads else (0, sizes[axis])
        )
        if not (_stay_inside(each, end) and (counts_pads or each.before == 0)):
            factor = _correction(site, each, y.dims[axis], [start, end])
            factors.append(
                draft.cpu("Reshape", factor, [y.dims[axis]] + [1] * len(y.dims[axis + 1 :]))
            )
    if not factors:
        return y
    factor = factors[0]
    for other in factors[1:]:
        factor = draft.cpu("Mul", factor, other)
    factor = draft.cpu("Cast", factor, to=element_of(y.dtype.name))
    return y._replace(name=draft.npu("Mul", y.name, factor))


def _correction(site: Site, windows: Windows, number: int, counted: Sequence[Size]) -> str:
    """For each window, divide its size by the number of its places that are counted."""
    draft = site.draft
    places = (
        np.arange(number)[:, None] * windows.stride + np.arange(windows.kernel) * windows.dilation
    )
    start, end = (draft.size(limit + windows.before) for limit in counted)
    inside = draft.cpu(
        "And", draft.cpu("Not", draft.cpu("Less", places, start)), draft.cpu("Less", places, end)
    )
    running = draft.cpu("CumSum", draft.cpu("Cast", inside, to=FLOAT), 1)
    counts = draft.cpu("Max", draft.cpu("Gather", running, -1, axis=1), np.float32(1))
    return draft.cpu("Div", np.float32(windows.kernel), counts)


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ("AveragePool", "Conv", "ConvInteger", "LpPool", "MaxPool", "QLinearConv"), window
    ),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), recurrence),
    "ConvTranspose": transposed_convolution,
    "STFT": short_time_fourier,
}
