"""`--quantize`, `--metric`, and models that arrive quantised."""

import json
import tracemalloc

import numpy as np
import pytest

import onnx_inlay as inlay
from onnx_inlay.compiler.jobs import read_jobs
from onnx_inlay.compiler.quantize.moments import Moments
from onnx_inlay.compiler.quantize.rounding import rounded
from onnx_inlay.report import text
from tests.support import stock
from tests.support.compiling import CHIP, artifact_of, command
from tests.support.free_graphs import STEPS, feed_of, free_model, ints
from tests.support.nets import Net, dense_model
from tests.support.quantising import quantise

pytestmark = [pytest.mark.plugin, pytest.mark.usefixtures("in_process")]
NO_FLOATS = inlay.Qnn("QCM6490")
METRIC = """
import numpy as np
def closeness(feed, expected, actual):
    return -max(np.abs(expected[name] - actual[name]).max() for name in expected)
"""


def feeds_like(feed, count=20, seed=0):
    generator = np.random.default_rng(seed)
    noise = (generator.standard_normal(feed["x"].shape, np.float32) for _ in range(count))
    return [feed | {"x": x} for x in noise]


def masked_attention(folder, fill):
    """With Gelu and LayerNorm spelt out, as opset 13 has them."""
    net = Net(opset=13)
    x = net.input((1, 8, 64))
    mask = net.input(name="mask", value=np.int64([[1] * 5 + [0] * 3]))
    scores = net.Mul(net.MatMul(net.dense(x), net.Transpose(x, perm=[0, 2, 1])), 0.125)
    if np.isinf(fill):
        scores = net.Where(net.Cast(mask, to=9), scores, fill)
    else:
        scores = net.Add(scores, net.Mul(net.Sub(1.0, net.Cast(mask, to=1)), fill))
    mixed = net.gelu(net.dense(net.MatMul(net.Softmax(scores), x)))
    return net.save(folder, net.layer_norm(net.Add(mixed, x))), net.feed


def boxes_and_scores(folder):
    net = Net()
    x = net.input((16, 64))
    boxes, scores = net.Mul(net.Sigmoid(net.dense(x)), 640.0), net.Sigmoid(net.dense(x))
    return net.save(folder, net.Concat(boxes, scores, axis=1)), net.feed


def outputs_on_a_new_feed(model, feed):
    (unseen,) = feeds_like(feed, 1, seed=7)
    return stock.on_cpu(model, unseen), stock.with_plugin(artifact_of(model), unseen)


@pytest.mark.parametrize("fill", [-3.4e38, -np.inf])
def test_a_masked_transformer_runs_whole_on_a_chip_without_floats(tmp_path, fill):
    model, feed = masked_attention(tmp_path, fill)
    flags = {"inputs": feeds_like(feed), "quantize": "w8a16", "speed": "off"}
    plan = inlay.compile(model, artifact_of(model), NO_FLOATS, **flags)
    assert (plan.npu_share, len(plan.npu_partitions)) == (1, 1)
    assert {"one_gelu", "one_layer_norm"} <= {rewrite.rule for rewrite in plan.rewrites}
    assert (plan.precision.calibration_feeds, plan.precision.held_out_feeds) == (16, 4)
    assert stock.snr(*outputs_on_a_new_feed(model, feed)) > 36


@pytest.mark.with_children
def test_scores_survive_beside_boxes_and_the_bytes_repeat(tmp_path):
    model, feed = boxes_and_scores(tmp_path)
    flags = {"inputs": feeds_like(feed), "quantize": "w8a8", "speed": "off", "cache": False}
    plan = inlay.compile(model, artifact_of(model), NO_FLOATS, **flags)
    (expected,), (actual,) = outputs_on_a_new_feed(model, feed)
    assert stock.snr([expected[:, 64:]], [actual[:, 64:]]) > 30
    assert "very different sizes" in text.overview(plan)
    inlay.compile(model, tmp_path / "again/model.onnx", NO_FLOATS, jobs=1, **flags)
    first, second = (
        {f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in ("out", "again")
    )
    assert first == second


def convolutions(folder):
    """Only the first layer's result has outliers."""
    net = Net()
    x = net.input((1, 32, 48, 48))
    gains = np.float32([30] + [1] * 31)[:, None, None, None]
    x = net.Conv(x, net.normal(32, 32, 1, 1, scale=0.18) * gains)
    x = net.Conv(net.Tanh(net.Div(x, gains[:, 0])), net.normal(32, 32, 1, 1, scale=0.18))
    for _ in range(3):
        x = net.Relu(net.Conv(x, net.normal(32, 32, 5, 5, scale=0.05), pads=[2] * 4))
    return net.save(folder, x), net.feed


def test_auto_widens_only_what_needs_it_and_shows_the_trade(tmp_path):
    model, feed = convolutions(tmp_path)
    flags = {"inputs": feeds_like(feed, 5), "quantize": "auto", "min_snr": 26}
    graph = tmp_path / "graph.onnx"
    plan = inlay.compile(model, artifact_of(model), NO_FLOATS, save_graph=graph, **flags)
    trials = {trial.name: trial for trial in plan.precision.trials}
    assert (plan.precision.chosen, trials["w8a8"].meets_demand) == ("w8a8 with w8a16", False)
    assert "conv0" in plan.precision.kept_wide[0].nodes
    assert stock.estimate(graph)["us"] < 0.9 * trials["w8a16"].estimate_us
    assert stock.snr(*outputs_on_a_new_feed(model, feed)) > 26
    assert "w8a8 with w8a16. The fastest that meets --min-snr 26" in text.overview(plan)
    assert "4 feeds to calibrate on may miss" in text.overview(plan)


def test_auto_keeps_floats_where_nothing_else_meets_the_demand(tmp_path):
    model, feed = dense_model(tmp_path, layers=1)
    flags = {"inputs": feeds_like(feed, 5), "quantize": "auto", "speed": "off", "min_snr": 55}
    plan = inlay.compile(model, artifact_of(model), CHIP, **flags)
    assert "fp16. Quantising would not meet --min-snr 55" in text.overview(plan)
    with pytest.raises(inlay.VerificationError, match="out of reach with --quantize auto"):
        inlay.compile(model, artifact_of(model), NO_FLOATS, **flags)


def test_four_bit_weights_on_a_free_length(tmp_path):
    model, _ = free_model(tmp_path, [STEPS["ReduceMean"], STEPS["convolution"]])
    samples = [feed_of(3 + seed % 6, seed) for seed in range(2, 12)]
    flags = {"quantize": "w4a16", "up_to": {"length": 12}, "speed": "off"}
    plan = inlay.compile(model, artifact_of(model), CHIP, inputs=samples, **flags)
    assert len(plan.npu_partitions) == 1
    actual = stock.with_plugin(artifact_of(model), feed := feed_of(11))
    assert 12 < stock.snr(stock.on_cpu(model, feed), actual) < 35


def test_the_users_metric_is_a_demand_of_compile_and_verify(tmp_path):
    model, feed = dense_model(tmp_path, layers=1)
    (tmp_path / "scores.py").write_text(METRIC)
    (samples := tmp_path / "samples").mkdir()
    for number, each in enumerate(feeds_like(feed, 5)):
        np.savez(samples / f"{number}.npz", **each)
    (config := tmp_path / "inlay.toml").write_text(
        'quantize = "auto"\ninputs = "samples"\nmetric = "scores.py:closeness"\nmin_metric = -0.03'
    )
    artifact = artifact_of(model)
    printed = command(
        "compile", model, "-o", artifact, "--soc", "QCM6490", "--config", config, "--json"
    )
    plan = json.loads(printed.stdout)
    assert plan["precision"]["chosen"] == "w8a16"
    assert -0.03 <= plan["verification"]["metric"] < 0
    metric = {"metric": f"{tmp_path / 'scores.py'}:closeness", "min_metric": -1e-6}
    found = inlay.verify(artifact, model, inputs=feed, **metric)
    assert (found.status, found.metric < -1e-6) == ("failed", True)
    assert inlay.verify(artifact, model, inputs={"x": 30 * feed["x"]}).status == "failed"
    with pytest.raises(inlay.VerificationError, match="--min-metric -1e-06 is out of reach"):
        inlay.compile(model, artifact, CHIP, inputs=feed, speed="off", **metric)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"quantize": "auto"}, "needs real inputs"),
        ({"quantize": "int8"}, "Give auto, w8a8"),
        ({"min_metric": 1}, "needs a number, and --metric"),
        ({"metric": "missing.py:score"}, "Give a file and a function"),
        ({"metric": lambda *_: "high"}, "must return a number"),
    ],
)
def test_a_bad_flag_is_named(tmp_path, keywords, message):
    model, _ = dense_model(tmp_path, layers=1)
    with pytest.raises(inlay.InputError, match=message):
        inlay.compile(model, artifact_of(model), CHIP, speed="off", **keywords)


def test_feeds_to_calibrate_on_are_not_held(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.Relu(net.input((512, 512))))
    (samples := tmp_path / "samples").mkdir()
    for number in range(40):
        np.savez_compressed(samples / f"{number:02}.npz", x=np.full((512, 512), number, np.float32))
    tracemalloc.start()
    (job,) = read_jobs(model, None, None, samples, calibrates=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (peak < 16 << 20, job.samples[-1].read()["x"].min()) == (True, 38)


def test_weights_are_rounded_better_than_to_the_nearest_step():
    generator = np.random.default_rng(0)
    mixing, weight = (
        generator.standard_normal(shape, np.float32) for shape in ((8, 32), (1, 32, 16))
    )
    seen, unseen = (generator.standard_normal((2, 500, 8), np.float32) @ mixing) + 1
    moments = Moments(500, seen.sum(0)[None], (seen.T @ seen)[None])

    def error(moments):
        steps, scales, _ = rounded(weight, 8, 0, moments, by_channel=True)
        return np.square(unseen @ (steps * scales - weight)[0]).mean()

    assert error(moments) < error(None) / 4


def test_a_ruinous_scale_is_named_and_refused(tmp_path):
    net = Net(opset=17)
    scores = net.dense(net.input((8, 64)))
    masked = net.Add(scores, np.float32([0] * 60 + [-3e38] * 4))
    model = net.save(tmp_path, net.Softmax(masked))
    quantised = quantise(model, tmp_path / "qdq.onnx", feeds_like(net.feed, 4), 16)
    with pytest.raises(inlay.VerificationError, match=r"Add 'add1' has the scale 4\.\d+e\+33"):
        inlay.compile(quantised, artifact_of(model), CHIP, speed="off")
    with pytest.raises(inlay.ModelError, match="quantised already"):
        inlay.plan(quantised, CHIP, inputs=net.feed, quantize="auto")


def test_the_reference_shows_a_ruined_slice_and_blames_no_dropped_relu(tmp_path):
    net = Net(opset=17)
    hidden = net.Relu(net.dense(net.input((16, 64))), name="relu")
    boxes, scores = net.Mul(net.Sigmoid(net.dense(hidden)), 640.0), net.Sigmoid(net.dense(hidden))
    model = net.save(
        tmp_path,
        net.Concat(boxes, net.Slice(scores, ints(0), ints(4), ints(1)), axis=1, name="join"),
    )
    quantised = quantise(model, tmp_path / "qdq.onnx", feeds_like(net.feed, 4), 8)
    flags = {"inputs": net.feed, "reference": model, "speed": "off", "min_snr": 10}
    found = inlay.compile(quantised, artifact_of(model), CHIP, **flags).verification
    assert (found.status, "Concat 'join' has one scale" in found.reason) == ("verified", True)
    (loss,) = found.quantisation.outputs
    assert loss.source_db > 30 > 3 > loss.source_slice_db
    blamed = [place.node for place in found.quantisation.growth]
    assert (blamed[0], "relu" in blamed) == ("join", False)
