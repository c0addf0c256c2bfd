"""ONNX's own node tests through our session. Run them all: python -m tests.support.conformance"""

import os
import sys
import tempfile
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx.backend.test.runner import Runner

import onnx_inlay as inlay
from tests.support import stock


@cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def passes(case, open_session):
    session = open_session()
    for inputs, expected in case.data_sets:
        feed = zip(
            (value.name for value in case.model.graph.input), map(_plain, inputs), strict=False
        )
        outputs = session.run(None, {name: value for name, value in feed if value is not None})
        Runner.assert_similar_outputs([*map(_plain, expected)], outputs, case.rtol, case.atol)


def check(case, folder):
    """The formats in which stock passes the case. Raises unless we pass wherever it does."""
    path = folder / "case.onnx"
    path.write_bytes(case.model.SerializeToString())
    formats = []
    for make in (lambda: path, lambda: stock.as_ort(path)):
        try:
            model = make()
            passes(case, lambda model=model: stock.session(model))
        except Exception:
            break
        formats.append(model.suffix)
        for given in (model, model.read_bytes()):
            for use_cache in (folder, False):
                passes(case, lambda a=given, b=use_cache: inlay.InferenceSession(a, cache=b))
    return formats


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    ort.set_default_logger_severity(4)
    counts = Counter(cases=len(cases()))
    for each in cases():
        with tempfile.TemporaryDirectory() as name:
            try:
                counts.update(f"pass as {suffix}" for suffix in check(each, Path(name)))
            except Exception as error:
                counts["failed"] += 1
                print(f"FAILED {each.name}: {error}", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["failed"]))
