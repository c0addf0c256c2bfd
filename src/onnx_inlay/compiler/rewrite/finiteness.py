"""Work out from the graph alone where a value can be minus infinity, as a mask's may."""

import math
from typing import NamedTuple

import numpy as np

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import contracts
from onnx_inlay.compiler.rewrite.views import Tensor

_PRODUCT, MODERATE = 1e12, 1e20
"""Both are far above any score, and far below the lowest float."""


class Finite(NamedTuple):
    where: Tensor | None
    """A mask that broadcasts to the value. None for everywhere."""
    peak: float
    """The most that those elements can be in size. Infinite if nothing is known."""


def finite(x: Tensor, depth: int = 16) -> Finite:
    """Where a value is above minus infinity. Products are taken to be moderate."""
    op = x.maker
    if x.is_constant:
        is_finite = np.isfinite(x.value)
        peak = float(abs(x.value[is_finite].astype(np.float64)).max(initial=0))
        peak = peak if (is_finite | (x.value < 0)).all() else math.inf
        return Finite(None if is_finite.all() else op.constant(is_finite), peak)
    maker = x.producer
    if x.dtype == bool or (maker and maker.op_type in ("Sigmoid", "Tanh")):
        return Finite(None, 1)
    if maker and contracts(op.graph, maker.index):
        return Finite(None, _PRODUCT)
    if not (maker and depth and maker.op_type in ops.CARRIES_A_MASK):
        return Finite(None, math.inf)
    data = {"Where": maker.inputs[1:]}.get(maker.op_type, maker.inputs)
    data = data[:1] if maker.op_type in ops.REARRANGES else data
    parts = [finite(each, depth - 1) for each in data]
    masks, peaks = [part.where for part in parts if part.where], [part.peak for part in parts]
    if maker.op_type == "Add":
        both = op.call("And", *masks)[0] if masks[1:] else next(iter(masks), None)
        return Finite(both, _rounded(sum(peaks), x))
    if maker.op_type == "Where" and masks:
        sides = [part.where or op.constant(True) for part in parts]
        is_none = [side.is_constant and not side.value.any() for side in sides]
        if any(is_none):
            kept = is_none.index(False) if False in is_none else 0
            chosen = op.call("Not", maker.x)[0] if kept else maker.x
            own = parts[kept].where
            return Finite(op.call("And", chosen, own)[0] if own else chosen, peaks[kept])
    floors = [each.number for each in data if each.number is not None and each.number > -math.inf]
    if maker.op_type == "Max" and floors:
        return Finite(None, max(peaks) if max(peaks) < math.inf else float(np.finfo(x.dtype).max))
    if masks or (maker.op_type == "Div" and not data[1].number):
        return Finite(None, math.inf)
    if maker.op_type == "Div":
        return Finite(None, peaks[0] / abs(data[1].number or 1))
    combined = {"Mul": math.prod, "Sub": sum}.get(maker.op_type, max)
    return Finite(None, _rounded(combined(peaks), x))  # type: ignore[operator]


def _rounded(peak: float, like: Tensor) -> float:
    with np.errstate(over="ignore"):
        return float(np.array(peak).astype(like.dtype if like.is_float else np.float64))
