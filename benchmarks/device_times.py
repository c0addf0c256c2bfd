"""Fit each chip's time to Qualcomm's estimate. Run: python -m benchmarks.device_times LATENCIES.csv

The file holds the latencies that qualcomm/ai-hub-models (BSD-3-Clause) publishes, with the columns
model, precision, chipset, runtime, latency_ms and min_ms. This prints the table in
`targets/qnn/device_times.py`, and the error on each model when the fit leaves it out.
A second argument names a folder that keeps the exported models between runs.
"""

import csv
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from scipy.optimize import least_squares

import onnx_inlay as inlay
from benchmarks import vision
from benchmarks.figures import at_least, at_most, run_parts, show
from onnx_inlay.targets.qnn.device_times import Fit

CHIPS = {
    "qualcomm-qcs6490": "QCM6490",
    "qualcomm-qcs8275-proxy": "QCS8275",
    "qualcomm-qcs8450-proxy": "SM8450",
    "qualcomm-qcs8550-proxy": "QCS8550",
    "qualcomm-qcs9075": "QCS9075",
    "qualcomm-sa8775p": "SA8775",
    "qualcomm-snapdragon-7gen4": "SM7750",
    "qualcomm-snapdragon-8gen3": "SM8650",
    "qualcomm-snapdragon-8-elite-for-galaxy": "SM8750",
    "qualcomm-snapdragon-8-elite-gen5": "SM8850",
    "qualcomm-snapdragon-x-elite": "SC8380XP",
    "qualcomm-snapdragon-x2-elite": "SC8480XP",
}
EDITED_BY_HAND = {"swin_tiny"}
SPAN = 2.95
"""Of a range's high end over its low end."""


def workload(name, precision, folder):
    model, quantised = (folder / f"{name}.{kind}.onnx" for kind in ("float", precision))
    if not model.exists():
        vision.classifier(name, model)
    if not quantised.exists():
        vision.quantise(model, quantised, {"x": vision.PICTURE}, precision)
    with mock.patch.object(inlay.Qnn, "device_time", return_value=None) as asked:
        inlay.plan(quantised, inlay.Qnn("SM8750"), speed="estimate", cache=folder / "cache")
    (work,) = asked.call_args_list[0].args
    print(name, precision, work, flush=True)
    return work


def fit(works, milliseconds):
    """By relative error, with little weight on outliers."""

    def misses(logs):
        return np.log(works @ np.exp(logs) / 1000 / milliseconds)

    start = np.log([0.5, 0.5, 10, 100])
    factors = np.exp(least_squares(misses, start, loss="soft_l1", f_scale=0.2).x)
    ratios = np.log(milliseconds / (works @ factors / 1000))
    # Of the ranges that hold the most figures, the middle one.
    lows = np.linspace(-np.log(SPAN), 0, 100)
    held = np.array([np.sum((ratios >= low) & (ratios <= low + np.log(SPAN))) for low in lows])
    low = np.exp(np.median(lows[held >= held.max() - 1]))
    rounded = [float(f"{factor:.3g}") if factor > 1e-3 else 0.0 for factor in factors]
    return Fit(
        (rounded[0] if works[:, 0].any() else None, *rounded[1:]),
        round(low, 2),
        round(low * SPAN, 2),
    )


def chip(name, rows, workloads):
    models = np.array([row["model"] for row in rows])
    works = np.array([workloads[row["model"], row["precision"]] for row in rows], float)
    column = "min_ms" if name == "SA8775" else "latency_ms"  # its figures jump between releases
    published = np.array([float(row[column]) for row in rows])
    without = {m: fit(works[models != m], published[models != m]) for m in set(models)}
    times = (
        without[row["model"]].time_for(workloads[row["model"], row["precision"]]) for row in rows
    )
    low, typical, high = np.array(list(times)).T
    errors, held = abs(typical / published - 1), (low <= published) & (published <= high)
    title = f"{name}, {len(rows)} figures"
    if name in ("SM8750", "SC8380XP"):
        at_most(f"{title}: median error", np.median(errors), 0.25)
        at_least(f"{title}: share in the range", held.mean(), 0.9)
    else:
        show(f"{title}: median error", np.median(errors), f"{held.mean():.2f} in the range")
    for runtime in sorted({row["runtime"] for row in rows}):
        own = np.array([row["runtime"] == runtime for row in rows])
        show(
            f"  on {runtime} alone", np.median(errors[own]), f"{held[own].mean():.2f} in the range"
        )
    found = fit(works, published)
    return f'    "{name}": Fit({found.microseconds}, {found.low}, {found.high}),'


def fits(folder):
    with Path(LATENCIES).open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["model"] not in EDITED_BY_HAND]
    cases = sorted({(row["model"], row["precision"]) for row in rows})
    workloads = {case: workload(*case, Path(*KEPT) if KEPT else folder) for case in cases}
    by_chip = {name: [row for row in rows if row["chipset"] == key] for key, name in CHIPS.items()}
    print(*[chip(name, own, workloads) for name, own in by_chip.items()], sep="\n")


if __name__ == "__main__":
    LATENCIES, *KEPT = sys.argv[1:]
    del sys.argv[1:]
    run_parts(fits)
