"""Qualcomm's estimate on the stock plugin and tuned. Run: python -m benchmarks.speed [OPTIONS]

Both figures are the stock plugin's: of the export, and of the graph that a compile saves. With
random weights nothing is verified here; `benchmarks.networks` does that.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch

import onnx_inlay as inlay
from benchmarks.architectures import EXPORTERS
from tests.support import stock
from tests.support.compiling import CHIP

BYTES_IN_A_MICROSECOND, MACS_IN_A_MICROSECOND = 45e3, 4e6
"""The best that the estimate gives for reading weights, and for fp16 products."""
COLUMNS = "network", "stock, us", "ours, us", "ratio", "ours/floor", "published, us", "rules"


def published_times(path):
    """On the estimate's reference chip."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = (row for row in csv.DictReader(file) if row["chipset"] == "qualcomm-qcs9075")
        wanted = (r for r in rows if (r["precision"], r["runtime"]) == ("float", "qnn_dlc"))
        return {row["model"]: round(1000 * float(row["latency_ms"])) for row in wanted}


def on_stock(model):
    try:
        return stock.estimate(model)
    except subprocess.CalledProcessError:
        return None


def shown(found):
    if found is None:
        return "fails"
    parts = f" in {found['partitions']}" * (found["partitions"] > 1)
    return f"{found['us']:,.0f}{'*' * bool(found['uncosted'])}{parts}"


def measure(name, folder, published):
    """Prints a row. Returns ours over stock's, where stock has the same partitions to compare."""
    model, feed = folder / f"{name}.onnx", folder / f"{name}.npz"
    if not feed.exists():
        torch.manual_seed(0)
        np.savez(feed, **EXPORTERS[name](model))
    with tempfile.TemporaryDirectory() as scratch:
        graph, options = Path(scratch, "graph.onnx"), {"verify": False, "cache": False}
        plan = inlay.compile(
            model, Path(scratch, "out.onnx"), CHIP, inputs=feed, save_graph=graph, **options
        )
        theirs, ours = on_stock(model), on_stock(graph)
        weights = sum(file.stat().st_size for file in Path(scratch).glob("*.bin"))
    macs = sum(part.macs for part in plan.npu_partitions)
    floor = max(weights / BYTES_IN_A_MICROSECOND, macs / MACS_IN_A_MICROSECOND)
    ratio = (
        ours["us"] / theirs["us"] if theirs and theirs["partitions"] == ours["partitions"] else None
    )
    rules = ", ".join(dict.fromkeys(rewrite.rule for rewrite in plan.rewrites))
    figures = f"{ratio:.2f}" if ratio else "", f"{ours['us'] / floor:.1f}", published.get(name, "")
    print(
        "|",
        " | ".join(map(str, (name, shown(theirs), shown(ours), *figures, rules))),
        "|",
        flush=True,
    )
    is_priced = any((rewrite.saved_us or 0) < 0 for rewrite in plan.rewrites)
    return ratio, bool(ratio and ratio > 1.03 and not is_priced)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(EXPORTERS))
    parser.add_argument("--latencies", type=Path, help="as for benchmarks.device_times")
    parser.add_argument("--folder", type=Path, help="keeps the exports between runs")
    given = parser.parse_args()
    published = published_times(given.latencies) if given.latencies else {}
    print("|", " | ".join(COLUMNS), "|")
    with tempfile.TemporaryDirectory() as scratch:
        rows = {
            name: measure(name, given.folder or Path(scratch), published) for name in given.names
        }
    ratios = [ratio for ratio, _ in rows.values() if ratio]
    print(f"geometric mean of {len(ratios)} ratios: {geometric_mean(ratios):.2f}")
    slower = [name for name, (_, is_unexplained) in rows.items() if is_unexplained]
    return f"slower than stock, with no price given: {', '.join(slower)}" if slower else 0


if __name__ == "__main__":
    sys.exit(main())
