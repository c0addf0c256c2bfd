"""Ops that mix all positions of an axis. Each first gets its neutral value in the padding."""

import math
from collections.abc import Sequence

import numpy as np

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.padding.extents import (
    Extent,
    Padded,
    UnfollowedError,
    filled,
    merged,
    without_holes,
)
from onnx_inlay.compiler.padding.products import aligned
from onnx_inlay.compiler.padding.site import Rule, Site
from onnx_inlay.formats.elements import FLOAT, element_of

_NEUTRAL = {
    **dict.fromkeys(ops.family("ReduceL1 ReduceL2 ReduceLogSum ReduceSum ReduceSumSquare"), 0.0),
    **dict.fromkeys(ops.family("GlobalAveragePool ReduceMean"), 0.0),
    **dict.fromkeys(ops.family("ArgMax GlobalMaxPool ReduceLogSumExp ReduceMax"), -math.inf),
    **dict.fromkeys(ops.family("ArgMin ReduceMin"), math.inf),
    "ReduceProd": 1.0,
}
_ROW_BY_ROW = ops.family("DynamicQuantizeMatMul MatMulInteger MatMulNBits QLinearMatMul")


def reduction(site: Site) -> list[Padded]:
    op_type, x = site.node.op_type, site.input(0)
    rank = len(x.extents)
    if op_type in ops.RANKINGS:
        x = without_holes(site.draft, x, axes := [site.axis(0)])
    elif op_type.startswith("Global"):
        axes = list(range(2, rank))
    else:
        everything = [] if site.attribute("noop_with_empty_axes") else range(rank)
        axes = [axis % rank for axis in site.setting("axes", 1) or everything]
    kept = [Extent(1) if axis in axes else extent for axis, extent in enumerate(x.extents)]
    if len(site.result_seen) < rank:
        kept = [extent for axis, extent in enumerate(x.extents) if axis not in axes]
    (y,) = site.again({0: filled(site.draft, x, axes, _NEUTRAL[op_type])}, kept)
    is_mean = op_type in ("GlobalAveragePool", "ReduceMean")
    return [y._replace(name=_true_mean(site, y.name, x, axes)) if is_mean else y]


def softmax(site: Site) -> list[Padded]:
    x = site.input(0)
    axes = [site.axis(-1)] if site.draft.opset >= 13 else range(site.axis(1), len(x.extents))
    (y,) = site.again({0: filled(site.draft, x, axes, -math.inf)}, x.extents)
    return [y._replace(zeroed=frozenset(axes if site.node.op_type == "Softmax" else ()))]


def cumulative_sum(site: Site) -> list[Padded]:
    x = site.input(0)
    axis = int(np.ravel(site.setting("axis", 1))[0]) % len(x.extents)
    is_safe = not (site.attribute("reverse") or x.extents[axis].holes)
    return site.again({0: x if is_safe else filled(site.draft, x, [axis], 0)}, x.extents)


def top_k(site: Site) -> list[Padded]:
    x = without_holes(site.draft, site.input(0), [axis := site.axis(-1)])
    x = filled(site.draft, x, [axis], -math.inf if site.attribute("largest", 1) else math.inf)
    (count,) = site.setting("k", 1)
    return site.again({0: x}, x.along(axis, Extent(count), "").extents)


def dynamic_quantisation(site: Site) -> list[Padded]:
    """Its range always holds zero."""
    x = site.input(0)
    return site.again({0: filled(site.draft, x, range(len(x.extents)), 0)}, x.extents, [])


def layer_norm(site: Site) -> list[Padded]:
    x, first = site.input(0), site.axis(-1)
    if x.padded_among(range(first, len(x.extents))):
        raise UnfollowedError("it has a weight for each position of the free axis")
    return site.again({0: x}, x.extents, [*x.extents[:first], *[Extent(1)] * len(x.dims[first:])])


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
        "Sqrt", draft.npu("Add", variance, x.dtype.type(site.attribute("epsilon", 1e-5)))
    )
    scale, bias = (_by_channel(site, slot, [-1] + [1] * len(axes)) for slot in (1, 2))
    scaled = draft.npu("Mul", centred, draft.npu("Div", scale, spread))
    return [Padded(draft.npu("Add", scaled, bias), x.dtype, x.extents)]


def by_position(site: Site) -> list[Padded]:
    """It mixes channels, or the last axis, and no others."""
    x = site.input(0)
    mixed = len(x.extents) - 1 if site.node.op_type in _ROW_BY_ROW else 1
    mixed = site.axis(-1) if site.node.op_type == "LpNormalization" else mixed
    if (
        x.extents[mixed].size
        or site.attribute("training_mode")
        or len(site.result_seen) != len(x.dims)
    ):
        raise UnfollowedError("it works along the free axis")
    return site.again({0: x}, x.along(mixed, Extent(site.result_seen[mixed][0]), "").extents)


def _true_mean(site: Site, mean: str, x: Padded, axes: Sequence[int]) -> str:
    if not (padded := x.padded_among(axes)):
        return mean
    if x.dtype.kind != "f":
        raise UnfollowedError("it takes a mean of integers")
    draft = site.draft
    count = merged(draft, [x.extents[axis] for axis in padded])
    size = draft.cpu("Cast", draft.cpu("Reshape", count.size, []), to=FLOAT)
    size = draft.cpu("Max", size, np.float32(1))  # the CPU's mean of nothing is zero
    factor = draft.cpu("Div", np.float32(count.bound), size)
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
    **dict.fromkeys(ops.family("LogSoftmax Softmax"), softmax),
    **dict.fromkeys(_ROW_BY_ROW | {"BatchNormalization", "LRN", "LpNormalization"}, by_position),
    **dict.fromkeys(
        ops.family("LayerNormalization RMSNormalization SimplifiedLayerNormalization"), layer_norm
    ),
    **dict.fromkeys(
        ops.family("SkipLayerNormalization SkipSimplifiedLayerNormalization"), skip_norm
    ),
    "CumSum": cumulative_sum,
    "DynamicQuantizeLinear": dynamic_quantisation,
    "InstanceNormalization": instance_norm,
    "TopK": top_k,
}
