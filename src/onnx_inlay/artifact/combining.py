"""Make one verification of those of several variants or chips."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import get_args

from onnx_inlay.artifact.plan import InputRange, Status, Verification


def worst_of(results: Iterable[Verification]) -> Verification:
    order = get_args(Status)[::-1]
    return min(results, key=lambda one: (order.index(one.status), one.snr_db or math.inf))


def combined(by_file: Mapping[str, Verification]) -> Verification:
    """Give the worst of the variants' results, with every output and the ranges that all share."""
    results = by_file.values()
    worst = worst_of(results)
    statuses = {file: found.status for file, found in by_file.items()}
    if len(by_file) == 1:
        return replace(worst, files=statuses)
    outputs = [
        replace(check, name=f"{file}: {check.name}")
        for file, found in by_file.items()
        for check in found.outputs
    ]
    reason = worst.reason
    if len(set(statuses.values())) > 1:
        reason = next(f"in {file}, {reason}" for file in by_file if by_file[file] is worst)
    return replace(
        worst,
        reason=reason,
        inputs=", ".join(dict.fromkeys(str(found.inputs) for found in results)),
        outputs=outputs,
        ranges=_shared(each for found in results for each in found.ranges),
        measured=[each for found in results for each in found.measured],
        files=statuses,
    )


def _shared(ranges: Iterable[InputRange]) -> list[InputRange]:
    found: dict[str, InputRange] = {}
    for each in ranges:
        other = found.get(each.name, each)
        found[each.name] = replace(
            each, low=max(each.low, other.low), high=min(each.high, other.high)
        )
    return list(found.values())
