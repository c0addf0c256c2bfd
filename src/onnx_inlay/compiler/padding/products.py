"""Ops whose inputs' axes pair up: elementwise ones, and products, which sum over some."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import reduce

from onnx_inlay.compiler.analysis.size_expressions import broadcast
from onnx_inlay.compiler.analysis.size_rules import ELEMENTWISE, einsum_labels
from onnx_inlay.compiler.padding.extents import ONE, Extent, Padded, extent_of, filled, laid_out
from onnx_inlay.compiler.padding.site import Rule, Site

Labels = Sequence[Hashable]
_ONE_OPERAND = ("CastLike", "DequantizeLinear", "QuantizeLinear")
"""Their other inputs do not broadcast with it."""


def aligned(
    site: Site, labels: Mapping[int, Labels]
) -> tuple[dict[int, Padded], dict[Hashable, Extent]]:
    """Give the inputs one layout for each label: that of the largest, so that the least moves."""
    inputs = {slot: site.input(slot) for slot in labels}
    places: dict[Hashable, list[tuple[int, int]]] = {}
    for slot in sorted(inputs, key=lambda slot: -math.prod(inputs[slot].dims)):
        for axis, label in enumerate(labels[slot]):
            places.setdefault(label, []).append((slot, axis))
    chosen: dict[Hashable, Extent] = {}
    for label, axes in places.items():
        own = [inputs[slot].extents[axis] for slot, axis in axes]
        size = reduce(broadcast, (extent.size for extent in own))
        chosen[label] = next((extent for extent in own if extent.size == size), extent_of(size))
        for (slot, axis), extent in zip(axes, own, strict=True):
            if extent != ONE:
                inputs[slot] = laid_out(site.draft, inputs[slot], axis, chosen[label])
    return inputs, chosen


def elementwise(site: Site) -> list[Padded]:
    slots = [0] if site.node.op_type in _ONE_OPERAND else site.view.slots
    inputs, extents = aligned(site, {slot: _from_the_end(site, slot) for slot in slots})
    if site.node.op_type == "CastLike":
        return site.again({**inputs, 1: site.input(1)}, inputs[0].extents)
    if site.node.op_type in ("Div", "Mod") and inputs[1].dtype.kind != "f":  # or it would trap
        inputs[1] = filled(site.draft, inputs[1], inputs[1].axes, 1)
    return site.again(inputs, [extents[label] for label in range(-len(extents), 0)])


def mat_mul(site: Site) -> list[Padded]:
    first, second = (list[Hashable](_from_the_end(site, slot)) for slot in (0, 1))
    first[-1] = second[-min(len(second), 2)] = "sum"
    batch = range(-max(len(first), len(second)), -2)
    result = [*batch, *[-2] * (len(first) > 1), *[-1] * (len(second) > 1)]
    return _product(site, {0: first, 1: second}, result)


def gemm(site: Site) -> list[Padded]:
    labels: dict[int, Labels] = {
        0: ["sum", -2] if site.view.attribute("transA") else [-2, "sum"],
        1: [-1, "sum"] if site.view.attribute("transB") else ["sum", -1],
    }
    return _product(
        site, labels | ({2: _from_the_end(site, 2)} if site.view.has(2) else {}), [-2, -1]
    )


def einsum(site: Site) -> list[Padded]:
    *terms, result = einsum_labels(site.view)
    return _product(site, dict(enumerate(terms)), result)


def _product(site: Site, labels: Mapping[int, Labels], result: Labels) -> list[Padded]:
    """Both sides are masked, as zero times infinity is NaN."""
    inputs, extents = aligned(site, labels)
    for slot, x in inputs.items():
        summed = [axis for axis, label in enumerate(labels[slot]) if label not in result]
        inputs[slot] = filled(site.draft, x, summed, 0)
    return site.again(inputs, [extents[label] for label in result])


def _from_the_end(site: Site, slot: int) -> range:
    return range(-len(site.input(slot).extents), 0)


RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE | {*_ONE_OPERAND}, elementwise),
    "Einsum": einsum,
    "Gemm": gemm,
    "MatMul": mat_mul,
}
