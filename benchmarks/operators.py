"""How many of ONNX's node tests run right on the NPU. Run: python -m benchmarks.operators

A test counts if it is one standard op on a float32 input, with fixed and finite results that stock
ONNX Runtime gives on the CPU. Its other inputs become constants, as weights are.
"""

import warnings
from collections import Counter
from itertools import groupby

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import onnx_inlay as inlay
from benchmarks.figures import at_least, at_most, run_parts, show
from tests.support import stock

NOT_A_FIXED_FUNCTION = (
    *("Random", "Bernoulli", "Dropout", "Loss"),
    *("Sequence", "Optional", "Loop", "If", "Scan", "TfIdf"),
    *("NonZero", "Unique", "Compress", "NonMax"),
    *("Constant", "Shape", "Size", "Window", "MelWeight", "Range", "EyeLike", "Det"),
)
PLAIN_TYPES = ("float32", "int64", "int32", "bool")
TOGETHER = 24


def is_right(expected, actual):
    if expected.dtype.kind != "f" or expected.shape != actual.shape:
        return np.array_equal(expected, actual)
    return stock.snr([expected], [actual]) >= 30 or abs(expected - actual).max() < 1e-4


def cases():
    """Each as a model with names of its own, a feed and the specified outputs."""
    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases(None)
    for test in tests:
        (inputs, outputs), graph = test.data_sets[0], test.model.graph
        values, (node, *others) = [*inputs, *outputs], graph.node
        if (
            others
            or node.domain
            or "expanded" in test.name
            or any(word in node.op_type for word in NOT_A_FIXED_FUNCTION)
        ):
            continue
        if not inputs or not all(
            str(getattr(value, "dtype", "")) in PLAIN_TYPES for value in values
        ):
            continue
        if inputs[0].dtype != "float32" or not all(v.size and np.isfinite(v).all() for v in values):
            continue
        while graph.input[1:]:
            name = graph.input.pop().name
            graph.initializer.append(
                numpy_helper.from_array(np.asarray(inputs[len(graph.input)]), name)
            )
        node.name = node.op_type
        model = compose.add_prefix(test.model, f"{test.name}/")
        feed, expected = (
            {model.graph.input[0].name: np.asarray(inputs[0])},
            [np.asarray(v) for v in outputs],
        )
        try:
            if all(map(is_right, expected, stock.on_cpu(model.SerializeToString(), feed))):
                yield model, feed, expected
        except Exception:
            continue


def outcomes(batch, folder):
    """ "npu", "cpu" or "wrong" for each case, with its op."""
    graph, feed = onnx.GraphProto(), {}
    for model, own_feed, _ in batch:
        graph.MergeFrom(model.graph)
        feed |= own_feed
    first = batch[0][0]
    merged = helper.make_model(
        graph, opset_imports=first.opset_import, ir_version=max(m.ir_version for m, *_ in batch)
    )
    onnx.save(merged, source := folder / "source.onnx")
    artifact = folder / "out" / "model.onnx"
    options = {"inputs": feed, "keep_idle": True, "speed": "off"}
    plan = inlay.compile(source, artifact, inlay.Qnn("SM8750"), **options)
    results = iter((stock.with_plugin if plan.npu_partitions else stock.on_cpu)(artifact, feed))
    for node, (_, _, expected) in zip(plan.nodes, batch, strict=True):
        rights = [is_right(value, next(results)) for value in expected]
        yield node.op_type, node.device if all(rights) else "wrong"


def node_tests(folder):
    def opset(case):
        return case[0].opset_import[0].version

    found = []
    for _, group in groupby(sorted(cases(), key=opset), opset):
        alike = list(group)
        for start in range(0, len(alike), TOGETHER):
            found += outcomes(alike[start : start + TOGETHER], folder)
    totals = Counter(outcome for _, outcome in found)
    show("Node tests", len(found))
    at_least("Right on the NPU", totals["npu"], 600)
    at_most("Wrong", totals["wrong"], 0)
    print("Not on the NPU:", dict(Counter(op for op, outcome in sorted(found) if outcome != "npu")))


if __name__ == "__main__":
    run_parts(node_tests)
