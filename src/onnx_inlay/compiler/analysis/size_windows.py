"""Where the windows of a convolution, a pool or a slice lie along an axis."""

from typing import Any, NamedTuple

from onnx_inlay.compiler.analysis.size_expressions import (
    Size,
    at_most,
    less,
    maximum,
    minimum,
    quotient,
    quotient_rounded_up,
    where,
)
from onnx_inlay.compiler.analysis.size_view import UnknownSizeError, View

_ENDLESS = 2**31 - 1, 2**63 - 1
"""As a Slice's end, ONNX Runtime takes these for the far side, whichever way it goes."""
_PAST_ANY_SIZE = 2**40
_DILATED_AVERAGES = 19
"""The opset that gave AveragePool dilations."""


class Windows(NamedTuple):
    """Along one spatial axis."""

    kernel: int
    stride: int
    dilation: int
    before: Size
    """The node's own padding. With `auto_pad`, it depends on the size."""
    after: Size
    number: Size

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


class Run(NamedTuple):
    """The positions that a Slice takes from one axis."""

    axis: int
    first: Size
    step: int
    number: Size


def windows_of(view: View) -> list[Windows]:
    """Lay out a Conv's or a pool's windows, as ONNX Runtime does where ONNX leaves it open."""
    is_pool, mode = "Pool" in view.node.op_type, view.attribute("auto_pad", "NOTSET")
    found = []
    for size, (kernel, stride, dilation, *pads) in zip(
        view.shape(0)[2:], _settings(view), strict=True
    ):
        before: Size
        after: Size
        before, after = pads if mode == "NOTSET" else (0, 0)
        span = (kernel - 1) * dilation + 1
        if mode.startswith("SAME"):
            steps = quotient_rounded_up(size, stride) - 1
            total = steps * stride + (kernel if is_pool else span) - size
            if is_plain_pool(view):
                view.require(at_most(0, total))
            before = quotient(total + 1 if mode == "SAME_LOWER" else total, 2)
            after = total - before
        room = size + before + after - span
        if not is_pool:
            view.require(at_most(0, room))
        if view.attribute("ceil_mode"):
            number = quotient_rounded_up(room, stride) + 1
            starts_inside = less((number - 1) * stride, size + before)
            number = where(starts_inside, number, number - 1)
        else:  # rounding toward zero gives a pool one window over an input that is a little short
            number = quotient(room, stride) + 1
        if is_pool:
            view.require(less(0, size))
            view.require(at_most(0, number))
        found.append(Windows(kernel, stride, dilation, before, after, number))
    return found


def is_plain_pool(view: View) -> bool:
    """Does ONNX Runtime run it with its older kernel, which differs at an axis's ends?

    That one refuses negative pads, and counts the whole of a window that overhangs them.
    """
    if view.node.op_type == "AveragePool":
        return view.opset < _DILATED_AVERAGES and not view.attribute("ceil_mode")
    return view.node.op_type == "MaxPool" and max(view.attribute("dilations", [1])) == 1


def transposed_sizes(view: View) -> list[Size]:
    """Return the spatial sizes of a ConvTranspose's result."""
    sizes, mode = view.shape(0)[2:], view.attribute("auto_pad", "NOTSET")
    if given := view.attribute("output_shape"):
        return list(given[-len(sizes) :])
    extras = view.attribute("output_padding", [0] * len(sizes))
    found = []
    for size, extra, setting in zip(sizes, extras, _settings(view), strict=True):
        kernel, stride, dilation, *pads = setting
        whole = (size - 1) * stride + (kernel - 1) * dilation + 1 + extra
        if mode.startswith("SAME"):
            whole = minimum(whole, size * stride)
        found.append(whole - sum(pads) if mode == "NOTSET" else whole)
        view.require(less(0, size))
        view.require(less(0, found[-1]))
    return found


def runs_of(view: View) -> list[Run]:
    """Work out what a Slice takes from each axis that it names."""
    shape, starts, ends = view.shape(0), view.listed("starts", 1), view.listed("ends", 2)
    axes = view.constants("axes", 3, range(len(starts)))
    steps = view.constants("steps", 4, [1] * len(starts))
    runs = []
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = shape[axis]
        if step > 0:
            first, stop = (_clamped(place, size, 0, size) for place in (start, end))
            distance = stop - first
        else:
            first = _clamped(start, size, 0, size - 1)
            distance = first - (-1 if end in _ENDLESS else _clamped(end, size, -1, size))
        number = quotient_rounded_up(maximum(distance, 0), min(abs(step), _PAST_ANY_SIZE))
        if step > 0 and isinstance(start, int) and start >= 0:
            first = start  # it is only clamped where nothing is taken
        runs.append(Run(axis % len(shape), first, step, number))
    return runs


def _clamped(place: Size, size: Size, lowest: int, highest: Size) -> Size:
    if isinstance(place, int):
        place = max(-_PAST_ANY_SIZE, min(place, _PAST_ANY_SIZE))
    place = where(less(place, 0), place + size, place)
    return minimum(maximum(place, lowest), highest)  # type: ignore[no-any-return]


def _settings(view: View) -> list[tuple[int, int, int, int, int]]:
    """Return each axis's kernel, stride, dilation and pads."""
    weights = 3 if view.node.op_type == "QLinearConv" else 1
    kernel: Any = view.attribute("kernel_shape") or view.shape(weights)[2:]
    if not all(isinstance(size, int) for size in kernel):
        raise UnknownSizeError
    count = len(kernel)
    strides, dilations = (view.attribute(name, [1] * count) for name in ("strides", "dilations"))
    pads = view.attribute("pads", [0] * 2 * count)
    return list(zip(kernel, strides, dilations, pads[:count], pads[count:], strict=True))
