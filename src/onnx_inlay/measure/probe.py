"""One measured process of `inlay bench`.

It is run as a script and imports nothing of ours before the baseline, so that our import counts
in our time and memory. It reports its load, then times as many seconds of runs as each line asks.
Asked for none, it reports its memory.
"""

import json
import runpy
import sys
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

_memory = runpy.run_path(str(Path(__file__).parents[1] / "memory.py"))


def _stage() -> dict[str, int]:
    return {"private_bytes": _memory["private_bytes"](), "peak_bytes": _memory["peak_bytes"]()}


def _load(job: dict[str, Any], model: str | bytes) -> Any:
    options = ort.SessionOptions() if job["entries"] else None
    for name, value in job["entries"].items():
        options.add_session_config_entry(name, value)  # type: ignore[union-attr]
    if job["ours"] is not None:
        import onnx_inlay

        return onnx_inlay.InferenceSession(model, options, **job["ours"])
    if job["target"]:  # an artifact needs its plugin under stock, too
        from onnx_inlay.targets import target_named

        return target_named(*job["target"]).open(Path(job["model"]))
    return ort.InferenceSession(model, options)


def checksum(output: Any) -> int:
    """Of a tensor's bits, or of all that a sequence, a map or a tensor of strings holds."""
    if isinstance(output, np.ndarray) and output.dtype != object:
        return zlib.crc32(output.tobytes(), zlib.crc32(repr(output.shape).encode()))
    if isinstance(output, list | np.ndarray):
        items = output if isinstance(output, list) else output.flat
        output = [checksum(item) for item in items]
    return zlib.crc32(repr(output).encode())


def _say(reply: object) -> None:
    print("\nreply:" + json.dumps(reply), flush=True)


def _main(job: dict[str, Any]) -> None:
    with np.load(job["feed"]) as archive:
        feed = dict(archive)
    stages = {"baseline": _stage()}
    model = Path(job["model"]).read_bytes() if job["as_buffer"] else job["model"]
    stages["model read or mapped"] = _stage()
    start = time.perf_counter()
    session = _load(job, model)
    seconds = time.perf_counter() - start
    stages["session ready"] = _stage()
    checksums = [checksum(output) for output in session.run(None, feed)]
    stages["first run"] = _stage()
    _say({"stages": stages, "load_seconds": seconds, "checksums": checksums})
    for line in sys.stdin:
        times: list[float] = []
        while sum(times) < float(line):
            start = time.perf_counter()
            session.run(None, feed)
            times.append(time.perf_counter() - start)
        _say(times if float(line) else _stage())


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
