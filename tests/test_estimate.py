"""Qualcomm's estimate and the table of kernels, on the real plugin."""

import json

import pytest

import onnx_inlay as inlay
from benchmarks.kernels import kernel_errors
from onnx_inlay.targets.qnn.kernel_errors import MEASURED
from tests.support import stock
from tests.support.compiling import artifact_of, command
from tests.support.nets import Net, dense_model

pytestmark = pytest.mark.plugin


@pytest.mark.slow
def test_a_compile_prints_what_the_stock_plugin_estimates_and_bench_repeats_it(tmp_path):
    model, _ = dense_model(tmp_path, width=512)
    out, graph = artifact_of(model), tmp_path / "graph/model.onnx"
    printed = command("compile", model, "-o", out, "--soc", "X Elite", "--save-graph", graph).stdout
    speed = json.loads(command("explain", out, "--json").stdout)["speed"]
    assert speed["estimate_us"] == pytest.approx(stock.estimate(graph)["us"], rel=0.15)
    low, typical, high = speed["device_ms"].values()
    assert low < typical < high <= 3 * low
    assert "ms on SC8380XP, by Qualcomm's estimate" in printed
    first, second = command("bench", out).stderr.splitlines()[:2]
    assert ("mean nothing" in first, "Qualcomm's estimate" in second) == (True, True)


@pytest.mark.slow
def test_a_chip_with_no_data_gets_no_milliseconds_and_uncosted_nodes_are_named(tmp_path):
    net = Net()
    windows = net.Transpose(net.input((64, 49, 3, 3, 32)), perm=[2, 0, 3, 1, 4])
    model = net.save(tmp_path, net.Softmax(net.Gather(windows, 0)))
    speed = inlay.plan(model, inlay.Qnn("SM8475"), speed="estimate").speed
    assert (speed.device_ms, speed.uncosted_ops > 0) == (None, True)
    assert set(speed.uncosted) & {"transpose0", "gather1"}


@pytest.mark.slow
def test_the_table_of_kernel_errors_is_what_the_plugin_gives(tmp_path):
    for op_type, *found in kernel_errors(list(MEASURED), tmp_path):
        assert found == pytest.approx(MEASURED[op_type], rel=0.1, abs=1e-6), op_type
