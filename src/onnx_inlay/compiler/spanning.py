"""The stage that makes one artifact serve several chips.

The recipe is searched for on the least able chip, with only the nodes that all of them take. The
emulator cannot load the final binary, so the same pieces are built for each chip alone, and judged.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnx_inlay.artifact.combining import worst_of
from onnx_inlay.artifact.plan import ChipCheck, Plan, Verification
from onnx_inlay.artifact.tradeoffs import ChipTime
from onnx_inlay.compiler.accept import accept, blaming, require, with_verification
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.packaging import package
from onnx_inlay.compiler.placing import Variant
from onnx_inlay.compiler.request import Request
from onnx_inlay.compiler.speed.summary import call_ms, device_ms, workload
from onnx_inlay.errors import VerificationError
from onnx_inlay.isolation import ChildError
from onnx_inlay.targets.abilities import Estimates, chips_of
from onnx_inlay.targets.protocol import Target

_STOOD_IN = "a build for each chip alone stood in, as the emulator cannot load one for several"


def accept_on_each_chip(
    variants: Sequence[Variant],
    paths: Sequence[Path],
    request: Request,
    devices: Devices,
    progress: Progress,
) -> list[Verification]:
    """Give each variant's result on its worst chip, or raise if one misses its marks."""
    assert request.packaging is not None
    found: dict[str, list[Verification]] = {}
    chips = chips_of(devices.npu.target)
    for chip in chips if request.checks.verify else chips[:1]:
        progress(f"checking for {chip.soc}", 0, 1)
        with devices.for_target(chip) as own:
            package(variants, paths, request.packaging, own, progress)
            pairs = zip(paths, variants, strict=True)
            found[chip.soc] = [accept(path, each.exam, own, progress) for path, each in pairs]
        for variant, verification in zip(variants, found[chip.soc], strict=True):
            with blaming(with_verification(variant.plan, verification, None)):
                _require_on(chip, verification, request, variant.exam.job.source.name)
    return [
        _on_all(dict(zip(found, row, strict=True))) for row in zip(*found.values(), strict=True)
    ]


def for_each_chip(variant: Variant, target: Target) -> Variant:
    """Have a plan that was made on one chip speak of them all."""
    plan, chips = variant.plan, chips_of(target)
    record = replace(plan.target, soc=chips[0].soc, socs=[chip.soc for chip in chips])
    return variant._replace(plan=_timed(replace(plan, target=record), variant, chips))


def _require_on(chip: Target, found: Verification, request: Request, model: str) -> None:
    try:
        require(found, request, model)
    except VerificationError as error:
        raise VerificationError(f"for {chip.soc}, {error}") from None


def _timed(plan: Plan, variant: Variant, chips: Sequence[Target]) -> Plan:
    if plan.speed is None or isinstance(estimates := variant.evaluation.estimates, ChildError):
        return plan
    work = workload(variant.evaluation.cut, estimates)
    timed = [chip for chip in chips if isinstance(chip, Estimates)]
    times = [ChipTime(chip.soc, device_ms(chip, work)) for chip in timed]
    first = times[0].device_ms
    call = call_ms(timed[0]) if first else None
    return replace(plan, speed=replace(plan.speed, device_ms=first, call_ms=call, chips=times))


def _on_all(by_chip: dict[str, Verification]) -> Verification:
    worst = worst_of(by_chip.values())
    if worst.status == "not verified":
        return worst
    chips = [ChipCheck(soc, each.status, each.snr_db) for soc, each in by_chip.items()]
    return replace(worst, reason="; ".join(filter(None, [worst.reason, _STOOD_IN])), chips=chips)
