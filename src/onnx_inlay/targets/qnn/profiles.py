"""Read the file that the plugin writes with `profiling_level=detailed`."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from statistics import fmean

from onnx_inlay.errors import InputError
from onnx_inlay.targets.abilities import Estimate, Timing

_TIME = "Simulated (Accelerator exec time us)"
_UNCOSTED = "Missing Ops (Number of Ops with no Costs associated)"
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")
_CURE = (
    "Run the artifact with the provider options profiling_level=detailed and profiling_file_path."
)


def read_profile(path: Path) -> list[Timing]:
    """Each node's mean over the runs. A spreadsheet may have saved the file in its own way."""
    times: dict[tuple[str, str], list[float]] = {}
    try:
        for row in _rows(path):
            if row["Message"] == "NODE":
                event = row["Event Identifier"], row["Unit of Measurement"].lower()
                times.setdefault(event, []).append(_number(row["Time"], path))
    except InputError:
        raise
    except (KeyError, ValueError, TypeError, AttributeError, csv.Error):
        raise InputError(f"{path} is not a profile from the QNN plugin. {_CURE}") from None
    if not times:
        raise InputError(f"{path} has no times for nodes. {_CURE}")
    return [
        Timing(re.sub(r"[: ]OpId_\d+.*", "", event), fmean(runs), unit)
        for (event, unit), runs in times.items()
    ]


def _rows(path: Path) -> Iterator[dict[str, str]]:
    with path.open("rb") as raw:
        is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    encoding = "utf-16" if is_utf16 else "utf-8-sig"
    with path.open(encoding=encoding, errors="replace", newline="") as file:
        header = file.readline()
        if header.startswith("sep="):
            header = file.readline()
        yield from csv.DictReader(chain([header], file), delimiter=max(",;\t", key=header.count))


def _number(text: str, path: Path) -> float:
    if _GROUPED.fullmatch(text):
        raise InputError(
            f"{path} has the time {text}, whose separator could mark thousands or decimals. "
            "Give the file that the plugin wrote, or save it with plain numbers."
        )
    return float(text.replace(",", "."))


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
