"""Attention masks, with a fill that the target's floats hold, and in few passes over scores."""

import math

import numpy as np

from onnx_inlay.compiler.analysis.magnitudes import is_mask, too_large
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import UnfitError, require
from onnx_inlay.compiler.rewrite.finiteness import MODERATE, finite
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.shapes import cast
from onnx_inlay.compiler.rewrite.views import Node, Tensor

_CARRIES_A_MASK = ops.CARRIES_A_MASK | {"Gemm"}


@rule(" ".join(_CARRIES_A_MASK), exact=False, for_range=True)
def mask_fill(node: Node, op: Builder) -> Replacement:
    graph, fill = op.graph, _fill(op)
    found = op.context.ranges.get(node.y.name)
    require(found and is_mask(found, op.context.target.arithmetic), "a mask")

    def onward(index: int) -> list[int]:
        return graph.successors(index) if graph.nodes[index].op_type in _CARRIES_A_MASK else []

    def backward(index: int) -> list[int]:
        known = (name for name in graph.reads[index] if name in op.context.ranges)
        masked = (n for n in known if too_large(op.context.ranges[n], op.context.target.arithmetic))
        return [graph.producer[name] for name in masked]

    region = graph.reach([node.index], lambda index: onward(index) + backward(index))
    new: dict[Tensor, Tensor] = {}
    results = {}
    for old in (Node(op, index) for index in sorted(region)):
        op.standing_for = old
        if old.op_type == "Softmax":
            # The lowest float swallows the scores, so a row that is all masked comes out even.
            floored = op.Max(new[old.x], fill / 2) if _can_mask_a_row(old, fill) else new[old.x]
            (results[old.y],) = op.copy(old, {old.x: floored})
            continue
        require(old.op_type in _CARRIES_A_MASK and not old.y.is_output, "a mask for Softmax alone")
        for constant in (tensor for tensor in old.inputs if tensor.is_constant and tensor.is_float):
            if abs(constant.value).max() > -fill:
                new[constant] = op.constant(np.clip(constant.value, fill, -fill), constant.dtype)
        new |= zip(old.outputs, op.copy(old, new), strict=True)
    return results


def _can_mask_a_row(softmax: Node, fill: float) -> bool:
    """By adding. A Where leaves such a row even already, and a constant shows if it has one."""
    maker = softmax.x.producer
    if maker and maker.op_type == "Where":
        return not all(x.is_constant or finite(x).peak <= MODERATE for x in maker.inputs[1:])
    constants = [x for x in maker.inputs if x.is_constant] if maker else []
    if not (maker and maker.op_type == "Add" and constants and _is_over_rows(softmax)):
        return True
    (scores,) = (x for x in maker.inputs if not x.is_constant)
    has_live_rows = (np.atleast_1d(constants[0].value).max(axis=-1) > fill / 4).all()
    return not (has_live_rows and finite(scores).peak <= MODERATE)


@rule("Where", for_range=True, for_speed=True)
def without_nan_guard(node: Node, op: Builder) -> Tensor:
    """Softmax gives NaN only for a row that is all minus infinity, and the mask shows which are."""
    test, fill, weights = node.inputs
    check, softmax = test.producer, weights.producer
    require(
        check and check.op_type == "IsNaN" and check.x is weights and fill.number == 0, "a guard"
    )
    if softmax is None or softmax.op_type != "Softmax" or not _is_over_rows(softmax):
        raise UnfitError("it needs a Softmax over the last axis")
    where, peak = finite(softmax.x)
    require(peak <= np.finfo(weights.dtype).max, "scores that cannot overflow")
    if where is None or (where.is_constant and np.atleast_1d(where.value).any(axis=-1).all()):
        return op.copy(softmax, {})[0]
    require(peak <= MODERATE and where.rank, "one kind of mask")
    op.exact = False
    live = op.ReduceMax(cast(op, where, weights.dtype), axes=[-1], keepdims=1)
    return op.copy(softmax, {softmax.x: op.Max(softmax.x, _fill(op))})[0] * live


@rule("Equal", exact=False, for_range=True)
def below_every_score(node: Node, op: Builder) -> Tensor:
    """A target's kernels may give its lowest number for minus infinity."""
    x, other = sorted(node.inputs, key=lambda tensor: tensor.is_constant)
    require(other.number == -math.inf and x.shape == node.y.shape, "a test for minus infinity")
    return op.Less(x, _fill(op) / 2)


@rule("Where", for_speed=True)
def mask_by_arithmetic(node: Node, op: Builder) -> Tensor:
    """The scores times the mask, plus the fill times its opposite. Masked rows stay even."""
    test, first, second = node.inputs
    x, fill = (second, first.number) if first.is_constant else (first, second.number)
    require(x.is_float and x.shape == node.y.shape and test.size < x.size, "a smaller mask")
    require(fill is not None and finite(x).where is None, "finite scores and a number")
    require(finite(x).peak <= MODERATE, "moderate scores")
    assert fill is not None
    if fill < _fill(op):
        after = [(r.op_type, {n.op_type for n in r.y.readers}) for r in node.y.readers]
        is_lost = (kind == "Max" or (kind == "Softmax" and "IsNaN" not in on) for kind, on in after)
        require(all(is_lost) and not node.y.is_output, "a fill that only has to be low")
        fill, op.exact = _fill(op), False
    chosen = cast(op, test, x.dtype)
    kept, filled = (1.0 - chosen, chosen) if first.is_constant else (chosen, 1.0 - chosen)
    return x * kept + filled * fill


def _is_over_rows(softmax: Node) -> bool:
    return softmax.x.axis(softmax.get("axis")) == softmax.x.rank - 1


def _fill(op: Builder) -> float:
    """The lowest power of two that the target's floats hold."""
    return -(2.0 ** math.floor(math.log2(op.context.target.arithmetic.largest)))
