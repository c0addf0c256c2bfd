"""Read the file that the plugin writes with `profiling_level=detailed`."""

import csv
import re
from pathlib import Path
from statistics import fmean

from onnx_inlay.errors import InputError
from onnx_inlay.targets.protocol import Timing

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
