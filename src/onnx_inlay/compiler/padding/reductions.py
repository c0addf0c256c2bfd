"""Ops that mix all positions of an axis. Each first gets its neutral value in the padding."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis.size_expressions import either, equal, less, maximum, product
from onnx_inlay.compiler.analysis.size_rules import LAYER_NORMS, reduced_axes
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.padding.extents import (
    ONE,
    Padded,
    UnfollowedError,
    extent_of,
    filled,
    with_the_end_repeated,
    without_holes,
)
from onnx_inlay.compiler.padding.products import aligned
from onnx_inlay.compiler.padding.site import Rule, Site
from onnx_inlay.formats.elements import FLOAT, element_of

_NEUTRAL = {
    **dict.fromkeys(ops.family("ReduceL1 ReduceL2 ReduceLogSum ReduceSum ReduceSumSquare"), 0.0),
    **dict.fromkeys(ops.family("GlobalAveragePool GlobalLpPool ReduceMean"), 0.0),
    **dict.fromkeys(ops.family("ArgMax GlobalMaxPool ReduceLogSumExp ReduceMax"), -math.inf),
    **dict.fromkeys(ops.family("ArgMin ReduceMin"), math.inf),
    "ReduceProd": 1.0,
}
_ROW_BY_ROW = ops.family(
    "DynamicQuantizeMatMul MatMulInteger MatMulIntegerToFloat MatMulNBits QLinearMatMul"
)


def reduction(site: Site) -> list[Padded]:
    draft, op_type, x, axes = site.draft, site.node.op_type, site.input(0), reduced_axes(site.view)
    kept = [ONE if axis in axes else extent for axis, extent in enumerate(x.extents)]
    if len(site.result_shape) < len(x.extents):
        kept = [extent for axis, extent in enumerate(x.extents) if axis not in axes]
    padded, neutral = x.padded_among(axes), _NEUTRAL[op_type]
    if op_type in ops.RANKINGS:
        x = without_holes(draft, x, padded)
    is_never_empty = less(0, product(x.extents[axis].size for axis in padded)) is True
    if math.isinf(neutral) and x.dtype.kind != "f" and is_never_empty:
        # An NPU holds 32 bits of an int64, so it would misread that type's extremes.
        for axis in padded:
            x = with_the_end_repeated(draft, x, axis)
    else:
        x = filled(draft, x, padded, neutral)
    (y,) = site.again({0: x}, kept)
    if op_type in ("GlobalAveragePool", "ReduceMean"):
        return [y._replace(name=_true_mean(site, y.name, x, axes))]
    if padded and site.view.attribute("select_last_index"):
        # The padding wins only where it ties with the last real position.
        last = draft.cpu("Reshape", draft.size(x.extents[axes[0]].size - 1), [])
        return [y._replace(name=draft.npu("Where", draft.npu("Less", y.name, last), y.name, last))]
    return [y]


def softmax(site: Site) -> list[Padded]:
    x, view = site.input(0), site.view
    axes = [view.axis(-1)] if view.opset >= 13 else range(view.axis(1), len(x.extents))
    (y,) = site.again({0: filled(site.draft, x, axes, -math.inf)}, x.extents)
    # A row of nothing but padding comes out as NaN.
    rows = product(extent.size for axis, extent in enumerate(x.extents) if axis not in axes)
    row = product(x.extents[axis].size for axis in axes)
    gives_zeros = site.node.op_type == "Softmax" and either(less(0, row), equal(rows, 0)) is True
    return [y._replace(zeroed=frozenset(axes if gives_zeros else ()))]


def cumulative_sum(site: Site) -> list[Padded]:
    x = site.input(0)
    axis = site.view.constants("axis", 1)[0] % len(x.extents)
    is_safe = not (site.view.attribute("reverse") or x.extents[axis].holes)
    return site.again({0: x if is_safe else filled(site.draft, x, [axis], 0)}, x.extents)


def top_k(site: Site) -> list[Padded]:
    x = without_holes(site.draft, site.input(0), [axis := site.view.axis(-1)])
    if x.extents[axis].is_padded:
        x = filled(site.draft, x, [axis], _ranked_last(site, x))
    taken = extent_of(site.result_shape[axis])
    if not site.view.attribute("sorted", 1) and (taken.is_padded or x.extents[axis].is_padded):
        raise UnfollowedError("the order of its unsorted results depends on the length")
    return site.again({0: x, 1: [taken.bound]}, x.along(axis, taken, "").extents)


def _ranked_last(site: Site, x: Padded) -> Any:
    """Return a value that TopK takes after every real one. An NPU's can misplace an infinity."""
    draft, sign = site.draft, -1 if site.view.attribute("largest", 1) else 1
    if x.dtype.kind != "f":
        return sign * math.inf
    with_zeros = filled(draft, x, x.axes, 0).name
    last = draft.npu("ReduceMin" if sign < 0 else "ReduceMax", with_zeros, keepdims=0)
    margin = draft.npu("Add", draft.npu("Abs", last), x.dtype.type(1))
    return draft.npu("Sub" if sign < 0 else "Add", last, margin)


def dynamic_quantisation(site: Site) -> list[Padded]:
    """Its range always holds zero."""
    x = site.input(0)
    return site.again({0: filled(site.draft, x, x.axes, 0)}, x.extents, [])


def layer_norm(site: Site) -> list[Padded]:
    x, first = site.input(0), site.view.axis(-1)
    if x.padded_among(range(first, len(x.extents))):
        raise UnfollowedError("it has a weight for each position of the free axis")
    return site.again({0: x}, x.extents, [*x.extents[:first], *[ONE] * len(x.dims[first:])])


def skip_norm(site: Site) -> list[Padded]:
    labels = {slot: range(-len(site.input(slot).extents), 0) for slot in (0, 1)}
    inputs, _ = aligned(site, labels)
    if any(site.node.output[1:3]):
        raise UnfollowedError("its statistics are read")
    return site.again(inputs, inputs[0].extents)


def instance_norm(site: Site) -> list[Padded]:
    draft, x = site.draft, site.input(0)
    if not x.padded_among(axes := range(2, len(x.extents))):
        return site.again({0: x}, x.extents)

    def mean(name: str) -> str:
        return _true_mean(site, draft.npu("GlobalAveragePool", name), x, axes)

    centred = draft.npu("Sub", x.name, mean(filled(draft, x, axes, 0).name))
    centred = filled(draft, Padded(centred, x.dtype, x.extents), axes, 0).name
    variance = mean(draft.npu("Mul", centred, centred))
    spread = draft.npu(
        "Sqrt", draft.npu("Add", variance, x.dtype.type(site.view.attribute("epsilon", 1e-5)))
    )
    scale, bias = (_by_channel(site, slot, [-1] + [1] * len(axes)) for slot in (1, 2))
    scaled = draft.npu("Mul", centred, draft.npu("Div", scale, spread))
    return [Padded(draft.npu("Add", scaled, bias), x.dtype, x.extents)]


def by_position(site: Site) -> list[Padded]:
    """It mixes channels, or the last axis, and no others."""
    x = site.input(0)
    mixed = len(x.extents) - 1 if site.node.op_type in _ROW_BY_ROW else 1
    mixed = site.view.axis(-1) if site.node.op_type == "LpNormalization" else mixed
    if (
        x.extents[mixed].is_padded
        or site.view.attribute("training_mode")
        or len(site.result_shape) != len(x.dims)
    ):
        raise UnfollowedError("it works along the free axis")
    return site.again({0: x}, x.along(mixed, extent_of(site.result_shape[mixed]), "").extents)


def _true_mean(site: Site, mean: str, x: Padded, axes: Sequence[int]) -> str:
    if not (padded := x.padded_among(axes)):
        return mean
    if x.dtype.kind != "f":
        raise UnfollowedError("it takes a mean of integers")
    draft = site.draft
    count = maximum(
        product(x.extents[axis].size for axis in padded), 1
    )  # a mean of nothing is zero
    size = draft.cpu("Cast", draft.cpu("Reshape", draft.size(count), []), to=FLOAT)
    factor = draft.cpu("Div", np.float32(math.prod(x.dims[axis] for axis in padded)), size)
    return draft.npu("Mul", mean, draft.cpu("Cast", factor, to=element_of(x.dtype.name)))


def _by_channel(site: Site, slot: int, shape: Sequence[int]) -> object:
    array = site.constant(slot)
    return (
        site.draft.npu("Reshape", site.input(slot).name, shape)
        if array is None
        else array.reshape(shape)
    )


RULES: dict[str, Rule] = {
    **dict.fromkeys(_NEUTRAL, reduction),
    **dict.fromkeys(ops.family("Hardmax LogSoftmax Softmax"), softmax),
    **dict.fromkeys(_ROW_BY_ROW | {"BatchNormalization", "LRN", "LpNormalization"}, by_position),
    **dict.fromkeys(LAYER_NORMS, layer_norm),
    **dict.fromkeys(
        ops.family("SkipLayerNormalization SkipSimplifiedLayerNormalization"), skip_norm
    ),
    "CumSum": cumulative_sum,
    "DynamicQuantizeLinear": dynamic_quantisation,
    "InstanceNormalization": instance_norm,
    "TopK": top_k,
}
