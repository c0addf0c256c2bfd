"""The CPU time of a whole process, and the stock plugin's job to hold a compile against."""

import os
import subprocess
import sys

STOCK = """
import sys, numpy as np, onnxruntime as ort, onnxruntime_qnn as qnn
ort.register_execution_provider_library("QNNExecutionProvider", qnn.get_library_path())
options = ort.SessionOptions()
devices = [device for device in ort.get_ep_devices() if device.ep_name == "QNNExecutionProvider"]
settings = {"backend_path": qnn.get_qnn_htp_path(), "soc_model": "69"}
options.add_provider_for_devices(devices, settings)
options.add_free_dimension_override_by_name("unk__214", 1)  # magika's batch
session = ort.InferenceSession(sys.argv[1], options, enable_fallback=False)
feed = np.load(sys.argv[2])
np.savez(sys.argv[3], *session.run(None, {v.name: feed[v.name] for v in session.get_inputs()}))
"""


def timed(*arguments):
    """The process's output, or None if it failed, and its CPU time with its children's."""
    before = os.times()
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True)
    seconds = sum(os.times()[2:4]) - sum(before[2:4])
    return None if result.returncode else result.stdout, seconds
