"""Compile time, memory and boundary bytes. Run: python -m benchmarks.compiling [PART...]

All with `--speed off`. `benchmarks.networks` has the time of a tuned compile.
"""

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
from onnx_inlay.report.placement import boundary_bytes
from tests.support.nets import Net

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
settings["htp_graph_finalization_optimization_mode"] = sys.argv[3]
options.add_provider_for_devices(devices, settings)
ort.InferenceSession(sys.argv[1], options)
"""


def started(*arguments, cache, errors=subprocess.DEVNULL):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": errors}
    environment = {**os.environ, "INLAY_CACHE_DIR": str(cache)}
    return psutil.Popen([sys.executable, *map(str, arguments)], env=environment, **quiet)


def compiling(model, folder, *flags):
    command = "-m", "onnx_inlay", "compile", "--soc", "SM8750", "--speed", "off"
    return *command, model, "-o", folder / "out.onnx", *flags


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
        quick, stock = (
            seconds("-c", STOCK_COMPILE, model, here / f"{mode}.onnx", mode, cache=here)
            for mode in (0, 3)
        )
        first, second = (seconds(*compiling(model, here, *flags), cache=here) for _ in range(2))
        rows.append((stock, stock / quick, first / stock, second / first))
    stock, mode, first, second = map(statistics.median, zip(*rows, strict=True))
    show("MiniLM: the stock plugin's compile, seconds", stock)
    show("MiniLM: that, in finalisation mode 3, against mode 0", mode)
    at_most("MiniLM: inlay compile --no-verify", first, 1.5)
    at_most("MiniLM: a second compile, against the first", second, 0.3)


def chains(folder):
    """In CPU time. The stock plugin has its own defaults."""
    explaining = []
    for nodes in (2_000, 20_000):
        net = Net()
        x = net.input()
        for _ in range(nodes // 2):
            x = net.Tanh(net.Add(x, net.normal(64)))
        model = net.save(folder, x)
        explaining.append(
            cpu_seconds("-m", "onnx_inlay", "explain", model, "--soc", 69, cache=folder)
        )
    at_most("explain: 20,000 nodes against 2,000", explaining[1] / explaining[0], 15)
    theirs = cpu_seconds("-c", STOCK_COMPILE, model, folder / "stock.onnx", 0, cache=folder)
    ours = cpu_seconds(*compiling(model, folder), cache=folder / "empty")
    at_most("20,000 nodes: a verified compile against stock's", ours / theirs, 2)


def cpu_seconds(*arguments, cache):
    before = sum(os.times()[2:4])
    seconds(*arguments, cache=cache)
    return sum(os.times()[2:4]) - before


def peaks(process, log):
    """The most private bytes in the process and its children: before the last step, and in it."""
    found = [0, 0]
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            usage = (each.memory_info() for each in (process, *process.children()))
            private = sum(memory.rss - memory.shared for memory in usage)
            step = "running the artifact" in log.read_text()
            found[step] = max(found[step], private)
        time.sleep(0.02)
    assert process.returncode == 0
    return found


def memory(folder):
    """Verified compiles, one piece at a time. Each piece holds 128 MiB of weights."""
    by_pieces, last_step_shares = [], []
    for layers in (2, 34):
        (here := folder / str(layers)).mkdir()
        models.write_large(model := here / "model.onnx", layers, blocker="Softsign", every=2)
        with (log := here / "progress").open("w") as errors:
            process = started(
                *compiling(model, here, "--jobs", "1", "--no-rewrite"), cache=here, errors=errors
            )
            piecewise, whole = peaks(process, log)
        by_pieces.append(piecewise)
        last_step_shares.append(whole / (64 * layers * MIB))
        show(f"{64 * layers} MiB: peak private MiB, building and verifying pieces", piecewise / MIB)
        show(f"{64 * layers} MiB: peak private MiB, running the whole artifact", whole / MIB)
    at_most("17 pieces: the last step against the model's size", last_step_shares[1], 0.75)
    at_most("17 pieces against one: building and verifying", by_pieces[1] / by_pieces[0], 1.5)


def boundaries(folder):
    from examples.smollm2_model import feed_for, write_model

    write_model(llm := folder / "smollm2.onnx", [feed_for("Once upon a")])
    cases = {"Kokoro": (models.kokoro(), models.kokoro_feed()), "SmolLM2": (llm, None)}
    for name, (model, feed) in cases.items():
        ours = inlay.plan(model, inlay.Qnn("SM8750"), inputs=feed, rewrite=False)
        with mock.patch.object(solver, "cheapest_stages", solver.earliest_stages):
            earliest = inlay.plan(model, inlay.Qnn("SM8750"), inputs=feed, rewrite=False)
        show(f"{name}: NPU partitions", len(ours.npu_partitions))
        show(f"{name}: boundary KiB", boundary_bytes(ours) / 1024)
        at_most(
            f"{name}: against earliest staging", boundary_bytes(ours) / boundary_bytes(earliest), 1
        )


if __name__ == "__main__":
    run_parts(speed, chains, memory, boundaries)
