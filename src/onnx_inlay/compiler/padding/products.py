"""Ops whose inputs' axes pair up: elementwise ones, and products, which sum over some."""

import math
from collections.abc import Hashable, Mapping, Sequence

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.padding.extents import Extent, Padded, UnfollowedError, filled, laid_out
from onnx_inlay.compiler.padding.site import Rule, Site

Labels = Sequence[Hashable]
_ALSO_ELEMENTWISE = ops.family(
    """
    Acosh Asinh Atanh BiasGelu BitwiseAnd BitwiseNot BitwiseOr BitwiseXor FastGelu Identity
    QuickGelu Shrink Swish ThresholdedRelu
    """
)


def aligned(
    site: Site, labels: Mapping[int, Labels]
) -> tuple[dict[int, Padded], dict[Hashable, Extent]]:
    """The inputs with one layout for each label: that of the largest, so that the least moves."""
    inputs = {slot: site.input(slot) for slot in labels}
    chosen: dict[Hashable, Extent] = {}
    seen: dict[Hashable, object] = {}
    for slot in sorted(inputs, key=lambda slot: -math.prod(inputs[slot].dims)):
        for axis, label in enumerate(labels[slot]):
            if (extent := inputs[slot].extents[axis]) == Extent(1):
                continue
            own = site.seen(slot)[axis]
            if seen.setdefault(label, own) != own:
                raise UnfollowedError("it broadcasts at some sizes only")
            inputs[slot] = laid_out(
                site.draft, inputs[slot], axis, chosen.setdefault(label, extent)
            )
    return inputs, {
        label: chosen.get(label, Extent(1)) for each in labels.values() for label in each
    }


def elementwise(site: Site) -> list[Padded]:
    slots = [0] if "uantize" in site.node.op_type else site.slots
    inputs, extents = aligned(site, {slot: _from_the_end(site, slot) for slot in slots})
    if site.node.op_type in ("Div", "Mod") and inputs[1].dtype.kind != "f":  # or it would trap
        inputs[1] = filled(site.draft, inputs[1], range(len(inputs[1].extents)), 1)
    return site.again(inputs, [extents[label] for label in range(-len(extents), 0)])


def mat_mul(site: Site) -> list[Padded]:
    first, second = (list[Hashable](_from_the_end(site, slot)) for slot in (0, 1))
    first[-1] = second[-min(len(second), 2)] = "sum"
    batch = range(-max(len(first), len(second)), -2)
    result = [*batch, *[-2] * (len(first) > 1), *[-1] * (len(second) > 1)]
    return _product(site, {0: first, 1: second}, result)


def gemm(site: Site) -> list[Padded]:
    labels: dict[int, Labels] = {
        0: ["sum", -2] if site.attribute("transA") else [-2, "sum"],
        1: [-1, "sum"] if site.attribute("transB") else ["sum", -1],
    }
    return _product(site, labels | ({2: _from_the_end(site, 2)} if site.has(2) else {}), [-2, -1])


def einsum(site: Site) -> list[Padded]:
    left, arrow, right = site.attribute("equation").replace(" ", "").partition("->")
    terms = [*left.split(","), right]
    if not arrow:
        raise UnfollowedError("its equation does not name the result")
    ranks = [*(len(site.input(slot).extents) for slot in site.slots), len(site.result_seen)]
    labels = []
    for term, rank in zip(terms, ranks, strict=True):
        before, _, after = term.partition("...")
        labels.append([*before, *range(len(before + after) - rank, 0), *after])
    return _product(site, dict(enumerate(labels[:-1])), labels[-1])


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
    **dict.fromkeys(ops.ELEMENTWISE | _ALSO_ELEMENTWISE, elementwise),
    "Einsum": einsum,
    "Gemm": gemm,
    "MatMul": mat_mul,
}
