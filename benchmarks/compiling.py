"""Compile time, memory and boundary bytes. Run: python -m benchmarks.compiling [PART...]"""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from unittest import mock

import psutil

import onnx_inlay as inlay
from benchmarks import models
from benchmarks.figures import at_most, run_parts, show
from onnx_inlay import solver
from onnx_inlay.report.words import boundary_bytes

MIB = 2**20
STOCK_COMPILE = """
import sys, onnxruntime as ort, onnxruntime_qnn as qnn
ort.register_execution_provider_library("QNNExecutionProvider", qnn.get_library_path())
options = ort.SessionOptions()
options.add_free_dimension_override_by_name("batch_size", 1)
options.add_free_dimension_override_by_name("sequence_length", 32)
options.add_session_config_entry("ep.context_enable", "1")
options.add_session_config_entry("ep.context_file_path", sys.argv[2])
devices = [device for device in ort.get_ep_devices() if device.ep_name == "QNNExecutionProvider"]
settings = {"backend_path": qnn.get_qnn_htp_path(), "soc_model": "69"}
options.add_provider_for_devices(devices, settings)
ort.InferenceSession(sys.argv[1], options)
"""


def started(*arguments, cache):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    environment = {**os.environ, "INLAY_CACHE_DIR": str(cache)}
    return psutil.Popen([sys.executable, *map(str, arguments)], env=environment, **quiet)


def compiling(model, folder, *flags):
    return (
        "-m",
        "onnx_inlay",
        "compile",
        model,
        "-o",
        folder / "out.onnx",
        "--soc",
        "SM8750",
        *flags,
    )


def seconds(*arguments, cache):
    start = time.perf_counter()
    process = started(*arguments, cache=cache)
    process.communicate()
    assert process.returncode == 0
    return time.perf_counter() - start


def speed(folder):
    """Whole processes on both sides, in turns."""
    model, rows = models.minilm(), []
    flags = "--no-verify", "--dim", "batch_size=1", "--dim", "sequence_length=32"
    for attempt in range(7):
        (here := folder / str(attempt)).mkdir()
        stock = seconds("-c", STOCK_COMPILE, model, here / "stock.onnx", cache=here)
        first, second = (seconds(*compiling(model, here, *flags), cache=here) for _ in range(2))
        rows.append((stock, first / stock, second / first))
    stock, first, second = map(statistics.median, zip(*rows, strict=True))
    show("MiniLM: the stock plugin's compile, seconds", stock)
    at_most("MiniLM: inlay compile --no-verify", first, 1.5)
    at_most("MiniLM: a second compile, against the first", second, 0.3)


def peak_private(process):
    """The most private memory that the process and its children hold together."""
    peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            usage = (each.memory_info() for each in (process, *process.children()))
            peak = max(peak, sum(memory.rss - memory.shared for memory in usage))
        time.sleep(0.02)
    assert process.returncode == 0
    return peak


def memory(folder):
    """One piece at a time, each with 128 MiB of weights, on a cold cache."""
    ways = {"--no-verify": ["--no-verify"], "verified": []}
    peaks = {}
    for layers in (2, 34):
        model = folder / f"{layers}.onnx"
        models.write_large(model, layers, blocker="Softsign", every=2)
        for way, flags in ways.items():
            (here := folder / f"{layers} {way}").mkdir()
            process = started(*compiling(model, here, "--jobs", "1", *flags), cache=here)
            peaks[layers, way] = peak = peak_private(process)
            show(f"{64 * layers} MiB of weights, {way}: peak private MiB", peak / MIB)
    for way in ways:
        at_most(f"17 pieces against one, {way}", peaks[34, way] / peaks[2, way], 1.5)


def boundaries(folder):
    from examples.smollm2_model import feed_for, write_model

    write_model(llm := folder / "smollm2.onnx", [feed_for("Once upon a")])
    cases = {"Kokoro": (models.kokoro(), models.kokoro_feed()), "SmolLM2": (llm, None)}
    for name, (model, feed) in cases.items():
        ours = inlay.plan(model, inlay.Qnn("SM8750"), inputs=feed)
        with mock.patch.object(solver, "cheapest_stages", solver.earliest_stages):
            earliest = inlay.plan(model, inlay.Qnn("SM8750"), inputs=feed)
        show(f"{name}: NPU partitions", len(ours.npu_partitions))
        show(f"{name}: boundary KiB", boundary_bytes(ours) / 1024)
        at_most(
            f"{name}: against earliest staging", boundary_bytes(ours) / boundary_bytes(earliest), 1
        )


if __name__ == "__main__":
    run_parts(speed, memory, boundaries)
