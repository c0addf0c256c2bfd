"""Memory, load time and latency beside stock. Run: python -m benchmarks.loading [PART...]"""

import contextlib
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import onnxruntime as ort
import psutil

from benchmarks import models
from benchmarks.figures import at_most, run_parts, show
from onnx_inlay.feeds.files import write_feed
from onnx_inlay.formats.source import Source
from onnx_inlay.measure.comparison import Loading, job_for, measure, probe, reply

MIB = 2**20
STOCK, WARM = Loading(), Loading({})


def compare(name, stock, ours, private=None, load=None, latency=None):
    show(f"{name}: private MiB, stock", stock.private_growth / MIB)
    show(f"{name}: load seconds, stock", stock.load_seconds)
    for what, ratio, target in (
        ("private memory", ours.private_growth / stock.private_growth, private),
        ("private memory after many runs", steady(ours) / steady(stock), None),
        ("load time", ours.load_seconds / stock.load_seconds, load),
        ("latency", ours.latency_seconds / stock.latency_seconds, latency),
    ):
        at_most(f"{name}: {what}", ratio, target) if target else show(f"{name}: {what}", ratio)


def steady(result):
    return result.stages["many runs"]["private_bytes"] - result.stages["baseline"]["private_bytes"]


def warm(_):
    for name, model, feed, private, load in (
        ("MiniLM", models.minilm(), models.minilm_feed(), 0.10, 0.35),
        ("MiniLM int8", models.minilm("model_quantized.onnx"), models.minilm_feed(), 0.25, 0.45),
        ("Kokoro", models.kokoro(), models.kokoro_feed(), 0.10, 0.35),
    ):
        ways = {"stock": STOCK, "ours": WARM, "control": STOCK}
        turns = 40 if name == "Kokoro" else 150
        stock, ours, control = measure(model, feed, ways, loads=9, turns=turns).values()
        compare(name, stock, ours, private, load, 1.03)
        show(
            f"{name}: latency of stock against itself",
            control.latency_seconds / stock.latency_seconds,
        )
        at_most(f"{name}: outputs that differ from stock's", stock.checksums != ours.checksums, 0)


def workers(_):
    both = {"a": STOCK, "b": WARM}
    stock, ours = measure(models.kokoro(), models.kokoro_feed(), both, workers=8, turns=0).values()
    show("eight Kokoro workers: total Pss in MiB, stock", stock.workers_pss_bytes / MIB)
    at_most(
        "eight Kokoro workers: total Pss", ours.workers_pss_bytes / stock.workers_pss_bytes, 0.3
    )


def first_load(folder):
    write_feed(feed := folder / "feed.npz", models.kokoro_feed())
    times, peaks = [], []
    for attempt in range(5):
        cold = Loading({"cache": str(folder / f"cold{attempt}")})
        stock, ours = (watched(job_for(models.kokoro(), feed, way)) for way in (STOCK, cold))
        times.append(ours[0] / stock[0])
        peaks.append(ours[1] / stock[1])
    at_most("first load of Kokoro: time", statistics.median(times), 3)
    at_most("first load of Kokoro: peak RSS, child included", max(peaks), 1.2)


def watched(job):
    """Load seconds and peak RSS up to then. A child's own peak is added to its parent's RSS."""
    peak = 0
    with probe(job) as process, ThreadPoolExecutor(1) as pool:
        report, parent = pool.submit(reply, process), psutil.Process(process.pid)
        while not report.done():
            with contextlib.suppress(OSError, IndexError, psutil.Error):
                for child in parent.children():
                    status = Path(f"/proc/{child.pid}/status").read_text()
                    its_peak = int(status.split("VmHWM:")[1].split()[0]) << 10
                    peak = max(peak, its_peak + parent.memory_info().rss)
            time.sleep(0.02)
    ready = report.result()["stages"]["session ready"]["peak_bytes"]
    return report.result()["load_seconds"], max(peak, ready)


def uncached(_):
    both = {"a": STOCK, "b": Loading({"cache": False})}
    stock, ours = measure(models.minilm(), models.minilm_feed(), both, loads=5, turns=150).values()
    compare("MiniLM, cache=False", stock, ours, private=0.55, latency=1.03)


def as_ort(folder):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "minilm.ort"), 3
    ort.InferenceSession(models.minilm(), options)
    return folder / "minilm.ort"


def buffers(folder):
    ways = {
        "stock": Loading(as_buffer=True),
        "default": Loading({}, as_buffer=True),
        "cached": Loading({"cache": True}, as_buffer=True),
        "borrowed": Loading({"cache": False, "prepack": False}, as_buffer=True),
    }
    results = measure(as_ort(folder), models.minilm_feed(), ways, turns=0)
    peaks = {}
    for name, result in results.items():
        baseline, read, _, ran = result.stages.values()
        growth = (ran["private_bytes"] - read["private_bytes"]) / MIB
        label = f"MiniLM as a .ort buffer, {name}: MiB of growth"
        show(label, growth) if name in ("stock", "default") else at_most(label, growth, 15)
        peaks[name] = ran["peak_bytes"] - baseline["peak_bytes"]
    at_most("MiniLM as a .ort buffer, borrowed: peak", peaks["borrowed"] / peaks["stock"], 0.45)


def large(folder):
    feed = models.write_large(model := folder / "large.onnx", layers=48)
    (ours,) = measure(model, feed, {"ours": WARM}, loads=1, turns=0).values()
    at_most("3 GiB model, warm: private MiB", ours.private_growth / MIB, 50)
    show("3 GiB model, warm: load seconds", ours.load_seconds)
    models.write_large(small := folder / "small.onnx", layers=48, width=64)
    at_most("reading its graph, against 1/4096 of the weights", reading(model) / reading(small), 2)


def reading(model):
    times = []
    for _ in range(20):
        start = time.perf_counter()
        Source.from_file(model).skeleton()
        times.append(time.perf_counter() - start)
    return min(times)


def alternatives(folder):
    """MiniLM, as a .ort because stock can map only that."""
    mapped = {
        "session.use_memory_mapped_ort_model": "1",
        "session.use_ort_model_bytes_for_initializers": "1",
    }
    ways = {
        "stock": STOCK,
        "stock, mapped": Loading(entries=mapped),
        "stock, mapped, no packing": Loading(entries={**mapped, "session.disable_prepacking": "1"}),
        "ours": WARM,
    }
    results = measure(as_ort(folder), models.minilm_feed(), ways, loads=5, turns=100)
    rows = {n: (r.private_growth, r.load_seconds, r.latency_seconds) for n, r in results.items()}
    if find_spec("openvino"):
        command = [sys.executable, "-m", "benchmarks.openvino_probe", str(folder)]
        for _ in range(3):  # the first fills its cache
            output = subprocess.run(command, check=True, capture_output=True).stdout
        rows["OpenVINO, cached, float32"] = tuple(map(float, output.split()))
    else:
        print("OpenVINO: not compared (pip install openvino)")
    for name, (private, load, latency) in rows.items():
        show(f"{name}: private MiB", private / MIB)
        show(f"{name}: load time", load / rows["stock"][1])
        show(f"{name}: latency", latency / rows["stock"][2])


if __name__ == "__main__":
    run_parts(warm, workers, first_load, uncached, buffers, large, alternatives)
