"""Which sizes an artifact takes, and which of its files serves each."""

from dataclasses import replace
from typing import NamedTuple

from onnx_inlay.artifact.combining import combined
from onnx_inlay.artifact.plan import Plan, Variant
from onnx_inlay.report.phrases import decibels, plural, roughly, share


class Row(NamedTuple):
    sizes: str
    file: str
    placement: str
    result: str
    time: str


def as_a_whole(plan: Plan) -> Plan:
    """Give the plan with one result for all of its variants."""
    results = {str(each.file): each.verification for each in plan.variants if each.verification}
    return replace(plan, verification=combined(results)) if results else plan


def own_sizes(plan: Plan) -> str | None:
    """Name the variant whose nodes and time a plan has, if there are several."""
    own = (each for each in plan.variants if each.dims == plan.dims | plan.bounds)
    return next((_row(each, plan).sizes for each in own), None)


def rows(plan: Plan) -> list[Row]:
    """Give one for each variant. Those of a chat model are only its prompt and its step."""
    return [] if plan.chat else [_row(each, plan) for each in plan.variants]


def sizes(plan: Plan) -> list[str]:
    """List what each named dimension may be, in any variant that has a result."""
    if plan.chat:
        return [f"a context of {plan.chat.context:,} tokens"]
    checked = (each for each in plan.variants if each.status or not plan.verification)
    every = [each.dims for each in checked] or [plan.dims | plan.bounds]
    values = {name: sorted({each[name] for each in every if name in each}) for name in every[0]}
    return [
        f"{name} up to {own[-1]}" if name in plan.bounds else f"{name} {' or '.join(map(str, own))}"
        for name, own in values.items()
    ]


def _row(variant: Variant, plan: Plan) -> Row:
    partitions = plural(variant.npu_partitions, "partition")
    score = None if variant.snr_db is None else decibels(variant.snr_db)
    return Row(
        ", ".join(_extent(name, variant, plan) for name in variant.dims),
        variant.file or "",
        f"{share(variant.npu_share, 1)} in {partitions}",
        ", ".join(filter(None, [variant.status or "not run", score])),
        f"about {roughly(variant.device_ms.typical)} ms" if variant.device_ms else "",
    )


def _extent(name: str, variant: Variant, plan: Plan) -> str:
    """A bounded variant serves the sizes that no smaller one takes."""
    own = variant.dims[name]
    if name not in plan.bounds:
        return f"{name} {own}"
    alike = (each.dims for each in plan.variants if each.dims | {name: own} == variant.dims)
    if smaller := [dims[name] for dims in alike if dims[name] < own]:
        return f"{name} {max(smaller) + 1} to {own}"
    return f"{name} up to {own}"
