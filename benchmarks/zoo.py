"""Models that others wrote, compiled as they are shipped. Run: python -m benchmarks.zoo [NAME...]

Each gets only a chip and one feed, which gives its sizes. It is judged on stock ONNX Runtime with
another feed, beside the stock plugin at the same sizes. Packages are unpacked into `INLAY_ZOO`.
"""

import json
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from benchmarks.figures import at_least, at_most, run_parts
from benchmarks.processes import timed
from benchmarks.zoo_models import ZOO
from tests.support import stock

LEAST_AGREEMENT = 0.9
PRODUCTS = re.compile("Conv|MatMul|Gemm|Einsum|LSTM|GRU|^If$")
ON_THE_PLUGIN = """
import sys, numpy as np, onnxruntime as ort, onnxruntime_qnn as qnn
ort.register_execution_provider_library("QNNExecutionProvider", qnn.get_library_path())
options = ort.SessionOptions()
options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
devices = [device for device in ort.get_ep_devices() if device.ep_name == "QNNExecutionProvider"]
settings = {"backend_path": qnn.get_qnn_htp_path(), "soc_model": "69"}
options.add_provider_for_devices(devices, settings)
session = ort.InferenceSession(sys.argv[1], options, enable_fallback=False)
parts = [part.ep_name for part in session.get_provider_graph_assignment_info()]
outputs = session.run(None, dict(np.load(sys.argv[2])))
np.savez(sys.argv[3], *outputs, partitions=parts.count("QNNExecutionProvider"))
"""


class Run(NamedTuple):
    decibels: float
    """Of the worst output of floats."""
    agreement: float
    """Of the worst output of labels."""
    partitions: int

    def __str__(self):
        labels = f", {self.agreement:.0%} of labels" if self.agreement < 1 else ""
        return f"{min(self.decibels, 200):.1f} dB{labels}" if self.partitions else "All on the CPU"


def on_the_plugin(model, unseen, expected):
    """Give None if it fails."""
    if timed("-c", ON_THE_PLUGIN, model, unseen, saved := unseen.with_name("out.npz"))[0] is None:
        return None
    outputs = dict(np.load(saved))
    partitions, scores, agreements = int(outputs.pop("partitions")), [np.inf], [1.0]
    for wanted, found in zip(expected, outputs.values(), strict=True):
        if wanted.dtype.kind != "f":
            agreements.append(np.mean(wanted == found))
        else:
            scores.append(stock.snr([wanted], [found]) if np.isfinite(found).all() else -np.inf)
    return Run(min(scores), min(agreements), partitions)


def at_fixed_sizes(path, feed, copy):
    """The stock plugin takes nothing with a free size."""
    model = onnx.load(path)
    for value in (value for value in model.graph.input if value.name in feed):
        for dim, size in zip(value.type.tensor_type.shape.dim, feed[value.name].shape, strict=True):
            dim.dim_value = size
    onnx.save(model, copy)
    return copy


def judge(name, folder):
    """Print the model's row. Say whether it is right, and whether it is whole."""
    model, artifact = ZOO[name], folder / "out" / "model.onnx"
    path, seen, unseen = model.path(), folder / "seen.npz", folder / "unseen.npz"
    np.savez(seen, **model.feed(0))
    np.savez(unseen, **(feed := model.feed(1)))
    expected = stock.on_cpu(path, feed, level=0)
    theirs = on_the_plugin(at_fixed_sizes(path, feed, folder / "fixed.onnx"), unseen, expected)
    before = f"{theirs} | {theirs.partitions}" if theirs else "Fails | "
    command = "compile", path, "-o", artifact, "--soc", "SM8750", "--inputs", seen, "--json"
    printed, seconds = timed("-m", "onnx_inlay", *command)
    if not (ours := printed and on_the_plugin(artifact, unseen, expected)):
        print(f"| {name} | {model.field} | {before} | Fails | | |", flush=True)
        return False, False
    plan = json.loads(printed)
    left = {n["op_type"] for n in plan["nodes"] if n["device"] == "cpu" and n["macs"]}
    row = name, model.field, before, ours, ours.partitions, ", ".join(sorted(left))
    print("|", " | ".join(map(str, row)), f"| {seconds:.0f} |", flush=True)
    is_right = ours.decibels >= model.least_db and ours.agreement >= LEAST_AGREEMENT
    return is_right, ours.partitions == 1 and not any(map(PRODUCTS.search, left))


def zoo(names):
    print(
        "| Model | Field | Stock plugin | Partitions | Ours | Partitions | On the CPU | Seconds |"
    )
    found = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            found.append(judge(name, Path(folder)))
    at_most("Wrong, or not compiled", sum(not is_right for is_right, _ in found), 0)
    if len(found) == len(ZOO):
        at_least("With every product in one partition", sum(is_whole for _, is_whole in found), 18)


if __name__ == "__main__":
    zoo(sys.argv[1:] or ZOO)
    run_parts()
