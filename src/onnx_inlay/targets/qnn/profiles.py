"""Read the file that the plugin writes with `profiling_level=detailed`."""

import csv
import re
from collections import Counter
from pathlib import Path
from statistics import fmean

from onnx_inlay.errors import InputError
from onnx_inlay.targets.abilities import Estimate, Timing

_TIME = "Simulated (Accelerator exec time us)"
_UNCOSTED = "Missing Ops (Number of Ops with no Costs associated)"
_CURE = (
    "Run the artifact with the provider options profiling_level=detailed and profiling_file_path."
)


def read_profile(path: Path) -> list[Timing]:
    """Each node's mean over the runs."""
    times: dict[tuple[str, str], list[float]] = {}
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            for row in csv.DictReader(file):
                if row["Message"] == "NODE":
                    event = row["Event Identifier"], row["Unit of Measurement"].lower()
                    times.setdefault(event, []).append(float(row["Time"]))
    except (KeyError, ValueError, TypeError, AttributeError, csv.Error):
        raise InputError(f"{path} is not a profile from the QNN plugin. {_CURE}") from None
    if not times:
        raise InputError(f"{path} has no times for nodes. {_CURE}")
    return [
        Timing(re.sub(r"[: ]OpId_\d+.*", "", event), fmean(runs), unit)
        for (event, unit), runs in times.items()
    ]


def read_estimate(path: Path) -> Estimate:
    """The compiler writes it while it builds. Each op with no cost has a row of its own."""
    totals: Counter[str] = Counter()
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            totals[row["Event Identifier"]] += round(float(row["Time"]))
    if _TIME not in totals:
        raise RuntimeError(
            "the plugin's profile holds no estimate. Its build for x86-64 Linux gives one"
        )
    spilt = totals["Intermediate Fill"] + totals["Intermediate Spill"]
    named = (re.search(r"inlay_node_(\d+)_.* : OpId_", event) for event in totals)
    nodes = sorted({int(found[1]) for found in named if found})
    return Estimate(totals[_TIME], spilt, totals[_UNCOSTED], nodes)
