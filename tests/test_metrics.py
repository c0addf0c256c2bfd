"""Metrics and the noise model, on arrays whose errors are known."""

import numpy as np
import pytest
from onnx import TensorProto

from onnx_inlay.compiler.compare import metrics
from onnx_inlay.compiler.compare.comparer import whole_model
from onnx_inlay.compiler.compare.marks import CLEAN, USABLE
from onnx_inlay.compiler.compare.noise_model import ROUNDING, Noise, NoiseModel
from tests.support import stock
from tests.support.cpu_target import CpuTarget
from tests.support.nets import Net
from tests.support.rewriting import graph_of

FP16 = CpuTarget.arithmetic
VALUES = Net().normal(100, 5)


def score(net, output, actual):
    graph = graph_of(net, output)
    (expected,) = stock.on_cpu(graph.skeleton().model, net.feed, level=0)
    return whole_model(graph, FP16).score(output, net.feed | {output: expected}, actual(expected))


def test_the_overall_score_is_the_plain_ratio():
    assert metrics.numbers(VALUES, VALUES * 1.01, 1e-4, 65504).overall == pytest.approx(
        40, abs=0.01
    )


@pytest.mark.parametrize(
    "large",
    [np.float32([640, 640, 640, 640, 0]), np.where(Net(1).normal(100, 5) > 0, np.float32(-1e4), 0)],
    ids=["boxes", "mask"],
)
def test_large_values_hide_no_wrong_small_ones(large):
    expected = VALUES + large
    wrong = metrics.numbers(expected, np.where(large, expected, np.clip(VALUES, 0, 1)), 1e-3, 65504)
    assert wrong.overall > 50
    assert not USABLE.met_by(wrong)
    assert CLEAN.met_by(metrics.numbers(expected, np.float16(expected), 1e-3, 65504))


@pytest.mark.parametrize(
    ("expected", "actual", "is_right"),
    [(np.inf, 65504, True), (np.inf, 9, False), (np.nan, 9, True), (9, np.nan, False)],
)
def test_infinity_may_saturate_and_nan_is_only_the_cpus_to_give(expected, actual, is_right):
    found = metrics.numbers(np.float32([1, expected]), np.float32([1, actual]), 1e-3, 65504)
    assert found.overall == (metrics.EXACT if is_right else metrics.BROKEN)


def test_ids_that_are_nearly_right_are_wrong():
    net = Net()
    ids = net.Cast(net.input(value=np.arange(30001, 30017, dtype="f")), to=TensorProto.INT64)
    assert score(net, ids, lambda right: np.int64(np.float16(right))).agreement == 1 / 16


def test_another_index_is_accepted_only_at_a_tie():
    net = Net()
    best = net.ArgMax(net.input(value=np.float32([[1.5, 1.4999, 0], [1.5, 1.4, 0]])), axis=1)
    assert score(net, best, lambda right: right + 1).agreement == 0.5


def test_a_comparison_may_flip_only_at_its_threshold():
    net = Net()
    x, limit = (
        net.input(value=np.float32([0.30001, 0.4])),
        net.input(name="limit", value=np.float32([0.3])),
    )
    assert score(net, net.Greater(x, limit), np.logical_not).agreement == 0.5


def test_rows_are_compared_as_sets():
    kept = np.arange(60).reshape(20, 3)
    assert metrics.rows(kept, kept[::-1][:19], axis=0).agreement == 0.95
    assert metrics.rows(kept, kept + 1, axis=0).agreement == 0


@pytest.mark.parametrize(("keys", "metric"), [(np.int64, "snr"), (np.float32, "rows")])
def test_only_an_order_that_rounding_can_change_makes_rows(keys, metric):
    net = Net()
    lengths = net.input(name="lengths", value=keys([3, 9, 1, 4]))
    _, order = net.TopK(lengths, np.int64([4]), outputs=2)
    sorted_rows = net.Gather(net.input(), order)
    assert score(net, sorted_rows, lambda expected: expected[::-1]).metric == metric


def test_the_rows_that_both_sides_have_get_a_score_in_decibels():
    kept = np.arange(60.0).reshape(20, 3)
    assert metrics.rows(kept, 1.01 * kept[::-1], axis=0).overall == pytest.approx(40)


def simulated(net, output, noise):
    graph = graph_of(net, output)
    noisy = NoiseModel(graph, FP16).applied(graph.model, graph.live, {}, noise)
    return stock.on_cpu(noisy.SerializeToString(), net.feed, level=0)[0]


def test_the_noise_model_rounds_and_saturates_as_numpys_float16_does():
    net = Net()
    product = net.Mul(net.input(value=np.float32([3001, 0.1, 1e-9, 6e4])), 1.7)
    exact = np.float32(np.float16(net.feed["x"])) * np.float32(np.float16(1.7))
    np.testing.assert_equal(simulated(net, product, ROUNDING), np.float16(np.minimum(exact, 65504)))


def test_its_noise_grows_with_its_strength_and_spares_whole_numbers():
    net = Net()
    y = net.Neg(net.input(value=np.float32([*Net().normal(4000), 1, 7])))
    weak, strong = (simulated(net, y, Noise(strength)) for strength in (2, 20))
    gap = stock.snr([-net.feed["x"]], [weak]) - stock.snr([-net.feed["x"]], [strong])
    assert (gap, list(strong[-2:])) == (pytest.approx(20, abs=1), [-1, -7])
