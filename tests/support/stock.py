"""Expected values, from ONNX Runtime alone."""

import csv
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort

_AS_A_USER_WOULD = """
import pickle, sys
import onnxruntime as ort, onnxruntime_qnn as qnn
ort.register_execution_provider_library("QNNExecutionProvider", qnn.get_library_path())
options = ort.SessionOptions()
devices = [d for d in ort.get_ep_devices() if d.ep_name == "QNNExecutionProvider"]
settings = {"backend_path": qnn.get_qnn_htp_path(), "soc_model": "69"}
options.add_provider_for_devices(devices, settings)
session = ort.InferenceSession(sys.argv[1], options, enable_fallback=False)
outputs = [session.run(None, feed) for feed in pickle.load(sys.stdin.buffer)]
assert "onnx_inlay" not in sys.modules
with open(sys.argv[2], "wb") as file:
    pickle.dump(outputs, file)
"""


_ESTIMATING = """
import sys, onnxruntime as ort, onnxruntime_qnn as qnn
ort.register_execution_provider_library("QNNExecutionProvider", qnn.get_library_path())
options = ort.SessionOptions()
options.add_session_config_entry("ep.context_enable", "1")
options.add_session_config_entry("ep.context_file_path", sys.argv[2] + "/built.onnx")
devices = [d for d in ort.get_ep_devices() if d.ep_name == "QNNExecutionProvider"]
settings = {"backend_path": qnn.get_qnn_htp_path(), "soc_model": "77"}
settings["profiling_level"] = "detailed"
settings["profiling_file_path"] = sys.argv[2] + "/profile.csv"
settings["htp_graph_finalization_optimization_mode"] = "3"
options.add_provider_for_devices(devices, settings)
ort.InferenceSession(sys.argv[1], options, enable_fallback=False)
"""


def session(model, level=None):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    if level is not None:
        options.graph_optimization_level = ort.GraphOptimizationLevel(level)
    return ort.InferenceSession(model, options)


def on_cpu(model, feed, level=None):
    return session(model, level).run(None, feed)


def with_plugin(model, feed):
    return each_with_plugin(model, [feed])[0]


def each_with_plugin(model, feeds):
    """Copy the model's folder elsewhere, and run it there in a fresh process."""
    with tempfile.TemporaryDirectory() as name:
        moved, result = shutil.copytree(model.parent, Path(name, "moved")), Path(name, "result")
        command = [sys.executable, "-c", _AS_A_USER_WOULD, moved / model.name, result]
        subprocess.run(command, input=pickle.dumps(feeds), check=True, capture_output=True)
        return pickle.loads(result.read_bytes())


def estimate(model):
    """The stock plugin's for QCS9075: microseconds, ops with no cost, and partitions."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", _ESTIMATING, model, folder]
        subprocess.run(command, check=True, capture_output=True)
        with Path(folder, "profile.csv").open(newline="") as file:
            rows = [(row["Event Identifier"], float(row["Time"])) for row in csv.DictReader(file)]
    times = [time for event, time in rows if event.endswith("exec time us)")]
    uncosted = sum(count for event, count in rows if event.startswith("Missing Ops"))
    return {"us": sum(times), "uncosted": uncosted, "partitions": len(times)}


def as_ort(model, level=1):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel(level)
    options.optimized_model_filepath, options.log_severity_level = str(model.with_suffix(".ort")), 4
    ort.InferenceSession(model, options)
    return model.with_suffix(".ort")


def snr(expected, actual):
    """The worst output's, in decibels."""
    pairs = [(np.float64(a), np.float64(b)) for a, b in zip(expected, actual, strict=True)]
    assert any(a.size for a, _ in pairs), "nothing was compared"
    assert all(a.shape == b.shape and np.isfinite(b).all() for a, b in pairs)
    return min(
        10 * np.log10((np.sum(a**2) + 1e-30) / (np.sum((a - b) ** 2) + 1e-40)) for a, b in pairs
    )


def signature(loaded):
    groups = (loaded.get_inputs(), loaded.get_overridable_initializers(), loaded.get_outputs())
    meta = loaded.get_modelmeta()
    described = [meta.producer_name, meta.graph_name, meta.version, meta.custom_metadata_map]
    return [[(v.name, v.type, v.shape) for v in group] for group in groups], described
