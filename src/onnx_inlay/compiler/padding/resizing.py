"""Resize along a padded axis.

A whole-number enlargement reads the same places at every length, and stays one node. Otherwise the
CPU resizes the positions themselves, and so tells the NPU which to read and how to blend them.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis.size_expressions import (
    Expression,
    Size,
    apply,
    both,
    equal,
    largest,
    less,
    negation,
    where,
)
from onnx_inlay.compiler.analysis.size_rules import resize_scales
from onnx_inlay.compiler.padding.extents import (
    ONE,
    Padded,
    UnfollowedError,
    extent_of,
    filled,
    gathered,
    to_bounds,
    with_the_end_repeated,
    without_holes,
)
from onnx_inlay.compiler.padding.site import Rule, Site
from onnx_inlay.formats.elements import FLOAT, INT64, element_of

_SHIFT_ONLY = (
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
)
"""Coordinates that do not depend on the length, when the scale is a whole number."""
_LARGEST_MATRIX = 1 << 20
"""Elements. The CPU works such a matrix out in every run, which then takes milliseconds."""
_FLOAT32 = np.dtype(np.float32)


def resize(site: Site) -> list[Padded]:
    draft, view, x, shape = site.draft, site.view, site.input(0), site.result_shape
    scales = resize_scales(view)
    if view.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise UnfollowedError("it crops as it resizes")
    left_over: list[Any] = []
    for axis, size in enumerate(shape):
        own, scale = x.extents[axis], None if scales is None else scales.get(axis, np.float32(1))
        is_fixed = isinstance(size, int) and not own.is_padded and not isinstance(scale, Expression)
        if is_fixed and not _may_only_shift(site, axis, scale):
            left_over.append(scale if scales else largest(size) / max(own.bound, 1))
        elif size == own.size and (scale is None or scale == 1):
            left_over.append(1)
        elif factor := _whole_factor(site, own.size, size, scale):
            x = without_holes(draft, x, [axis])
            if not _only_repeats(site):
                x = with_the_end_repeated(draft, x, axis)
            left_over.append(factor)
        else:
            x = _resized_by_position(site, x, axis, scale)
            left_over.append(1)
    if all(scale == 1 for scale in left_over):
        return [x]
    pairs = zip(x.extents, shape, left_over, strict=True)
    extents = [own if scale == 1 else extent_of(size) for own, size, scale in pairs]
    settings = (
        {2: np.array(left_over, np.float32)} if scales else {3: [each.bound for each in extents]}
    )
    return site.again({0: x, **settings}, extents, axes=None)


def _may_only_shift(site: Site, axis: int, scale: Any) -> bool:
    """Can a scale other than one leave an axis's size as it is?

    ONNX Runtime then still moves its positions, unless no other axis changes either.
    """
    before, after = site.view.shape(0)[axis], site.result_shape[axis]
    is_scaled = scale is not None and negation(equal(scale, np.float32(1)))
    return both(is_scaled, both(equal(before, after), less(0, after))) is not False


def _whole_factor(site: Site, before: Size, after: Size, scale: Any) -> int:
    """Return how many times longer the axis always gets, or zero if that would not be enough."""
    view, factor = site.view, largest(after) // max(largest(before), 1)
    mode = view.attribute("coordinate_transformation_mode", "half_pixel")
    is_plain = mode in _SHIFT_ONLY and not view.attribute("exclude_outside")
    is_whole = before * factor == after and (scale is None or scale == factor)
    return factor if is_plain and is_whole and not view.attribute("antialias") else 0


def _only_repeats(site: Site) -> bool:
    """Does it never read the position after the one that a result lies in?"""
    view = site.view
    mode = view.attribute("coordinate_transformation_mode", "half_pixel")
    floors = mode == "asymmetric" and view.attribute("nearest_mode") == "floor"
    return bool(view.attribute("mode", "nearest") == "nearest" and floors)


def _resized_by_position(site: Site, x: Padded, axis: int, scale: Any) -> Padded:
    draft, mode = site.draft, site.view.attribute("mode", "nearest")
    x = without_holes(draft, x, [axis])
    own, result = x.extents[axis], extent_of(site.result_shape[axis])
    if mode != "nearest" and x.dtype.kind != "f":
        raise UnfollowedError("it blends integers")
    if mode == "cubic" or site.view.attribute("antialias"):
        return _resized_by_matrix(site, x, axis, scale)
    row = np.arange(own.bound, dtype=np.float32)[None]
    row_of_places = draft.cpu("Slice", row, [0], draft.size(own.size), [1])
    rows = 1
    if _may_only_shift(site, axis, scale):  # a second row stands for a change in any axis
        is_same = reduce(both, map(equal, site.view.shape(0), site.result_shape))
        rows = where(is_same, 1, 2)
    places = _on_the_cpu(site, row_of_places, [rows, result.size], [rows, scale])
    places = draft.cpu("Slice", places, [0], [1], [0])
    places = draft.cpu("Reshape", to_bounds(draft, places, _FLOAT32, [ONE, result]), [result.bound])
    below = draft.cpu("Cast", places, to=INT64)
    low = gathered(draft, x, axis, below, result)
    if mode == "nearest":
        return low
    has_next = draft.cpu("Less", below, draft.size(own.size - 1))
    above = draft.cpu("Where", has_next, draft.cpu("Add", below, 1), below)
    high = gathered(draft, x, axis, above, result)
    share = draft.cpu("Sub", places, draft.cpu("Cast", below, to=FLOAT))
    share = draft.cpu("Reshape", share, [result.bound] + [1] * len(x.dims[axis + 1 :]))
    shares = draft.cpu("Sub", np.float32(1), share), share
    parts = (
        draft.npu("Mul", part.name, draft.cpu("Cast", weight, to=element_of(x.dtype.name)))
        for part, weight in zip((low, high), shares, strict=True)
    )
    return Padded(draft.npu("Add", *parts), x.dtype, low.extents)


def _resized_by_matrix(site: Site, x: Padded, axis: int, scale: Any) -> Padded:
    """Resizing is linear, so the resized identity matrix does the same."""
    draft, own, result = site.draft, x.extents[axis], extent_of(site.result_shape[axis])
    if own.bound * max(own.bound, result.bound) > _LARGEST_MATRIX:
        raise UnfollowedError("it blends many positions of a long axis")
    if _may_only_shift(site, axis, scale):
        raise UnfollowedError("its scale changes some sizes and not others")
    places = np.arange(own.bound)
    real = draft.cpu("Slice", places, [0], draft.size(own.size))
    identity = draft.cpu("Cast", draft.cpu("Equal", places[:, None], real), to=FLOAT)
    matrix = _on_the_cpu(site, identity, [own.bound, result.size], [1, scale])
    matrix = to_bounds(draft, matrix, _FLOAT32, [extent_of(own.bound), result])
    matrix = draft.cpu("Cast", matrix, to=element_of(x.dtype.name))
    order = list(x.axes)
    order[axis], order[-1] = order[-1], order[axis]
    name = filled(draft, x, [axis], 0).name
    if axis == x.axes[-1]:
        name = draft.npu("MatMul", name, matrix)
    else:
        name = draft.npu("MatMul", draft.npu("Transpose", name, perm=order), matrix)
        name = draft.npu("Transpose", name, perm=order)
    return Padded(name, x.dtype, x.along(axis, result, name).extents)


def _on_the_cpu(site: Site, matrix: str, sizes: Sequence[Size], scales: Sequence[Any]) -> str:
    """Resize a matrix as the node would, by sizes or else by scales."""
    draft, nothing = site.draft, np.zeros(0, np.float32)
    operands: tuple[Any, ...]
    if scales[-1] is None:
        operands = nothing, nothing if draft.opset < 13 else "", draft.shape(sizes)
    else:
        parts = (draft.size(apply("ToFloat", scale)) for scale in scales)
        operands = nothing, draft.cpu("Concat", *parts, axis=0)
    settings = [each for each in site.node.attribute if each.name != "axes"]
    return draft.cpu_with("Resize", [matrix, *operands], settings)


RULES: dict[str, Rule] = {"Resize": resize}
