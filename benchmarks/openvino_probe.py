"""Print OpenVINO's private bytes, load seconds and latency on MiniLM, with its model cache."""

import statistics
import sys
import time

from benchmarks import models
from onnx_inlay.memory import private_bytes

# OpenVINO's converter is not needed to run ONNX, and importing it reports usage.
sys.modules["openvino.tools.ovc"] = None
import openvino  # noqa: E402

path, feed = str(models.minilm()), models.minilm_feed()
baseline, start = private_bytes(), time.perf_counter()
settings = {"CACHE_DIR": sys.argv[1], "INFERENCE_PRECISION_HINT": "f32"}
request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
load = time.perf_counter() - start
request.infer(feed)
private, times = private_bytes() - baseline, []
for _ in range(1000):
    start = time.perf_counter()
    request.infer(feed)
    times.append(time.perf_counter() - start)
print(private, load, statistics.quantiles(times, n=10)[0])
