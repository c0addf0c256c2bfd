"""What a later feed can bring that the sample lacks."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx_inlay as inlay
from benchmarks.bad_regions import differences
from onnx_inlay.compiler.analysis.intervals import intervals
from onnx_inlay.feeds.seeded import candidate_feeds
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.report import answers
from tests.support import harsh_feeds, stock
from tests.support.compiling import CHIP, artifact_of, cpu_ops
from tests.support.cpu_target import CpuTarget, compiled
from tests.support.nets import Net, dense_model
from tests.support.rewriting import graph_of, values_in

pytestmark = pytest.mark.usefixtures("in_process")

STEPS = [
    *(
        lambda net, x, y, op=op: getattr(net, op)(x)
        for op in ["Abs", "Neg", "Relu", "Round", "Sigmoid", "Sin"]
    ),
    *(
        lambda net, x, y, op=op: getattr(net, op)(x, y)
        for op in ["Add", "Max", "Min", "Mul", "Sub"]
    ),
    lambda net, x, y: net.Div(x, net.Add(net.Abs(y), 0.5)),
    lambda net, x, y: net.Clip(x, "", 0.25),
    lambda net, x, y: net.Clip(x, 0.5),
    lambda net, x, y: net.Log(net.Max(x, 1e-3)),
    lambda net, x, y: net.CumSum(x, np.int64(1)),
    lambda net, x, y: net.Add(y, net.ReduceSum(x, np.int64([1]))),
    lambda net, x, y: net.Where(net.Less(x, y), x, 3.0),
    lambda net, x, y: net.Cast(net.Mod(net.ArgMax(x, axis=1), np.int64(-3)), to=1),
]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9)), min_size=1, max_size=5))
def test_every_value_lies_in_its_interval(steps):
    net = Net()
    values = [net.Tanh(net.input(value=net.normal(16, 8, scale=3)))]
    for step, other in steps:
        values.append(step(net, values[-1], values[other % len(values)]))
    graph = graph_of(net, *dict.fromkeys(values))
    found = intervals(graph, {})
    for name, array in values_in(graph, net.feed).items():
        slack = 1e-5 * (1 + found[name].peak)
        assert found[name].low - slack <= array.min() <= array.max() <= found[name].high + slack
    assert found[values[-1]].peak < np.inf


def an_area(net):
    side = net.input(name="side", value=np.float32([[30], [100], [60], [90]]))
    return net.dense(net.Div(net.input(), net.Sqrt(net.Mul(side, net.Add(side, 1.0)))))


def an_angle(net):
    time = net.input(name="time", value=np.float32([[0], [0.5], [1], [2]]))
    return net.Mul(net.dense(net.input()), net.Cos(net.Mul(time, net.normal(64))))


def a_huge_divisor(net):
    pixels = net.input(name="pixels", value=np.float32([[900], [-2000], [1500], [3000]]))
    return net.dense(net.Div(net.Mul(net.dense(net.input()), 3000.0), pixels))


def a_root_of_silence(net):
    power = net.ReduceSumSquare(net.dense(x := net.input()), np.int64([1]))
    return net.Add(net.dense(x), net.Pow(net.Add(power, 1e-9), -0.25))


def a_confident_logarithm(net):
    scores = net.LayerNormalization(net.dense(net.input()), np.ones(64, "f"))
    heat = net.input(name="heat", value=np.float32([1]))
    return net.Log(net.Softmax(net.Mul(scores, heat)))


def a_place_as_a_float(net):
    place = net.Cast(
        net.ArgMax(net.input(value=-np.tile(np.arange(9000, dtype="f"), (4, 1))), axis=1), to=1
    )
    return net.Sub(place, net.Mul(net.Floor(net.Div(place, 90.0)), 90.0))


LATER = {
    an_area: lambda feed: {"side": 12 * feed["side"]},
    an_angle: lambda feed: {"time": feed["time"] + 900.3},
    a_huge_divisor: lambda feed: {"pixels": 700 * feed["pixels"]},
    a_root_of_silence: lambda feed: {"x": feed["x"] * np.float32([[1], [0], [1], [1e-3]])},
    a_confident_logarithm: lambda feed: {"heat": np.float32([9])},
    a_place_as_a_float: lambda feed: {"x": np.roll(feed["x"], 8191, axis=1)},
}


@pytest.mark.parametrize("build", LATER)
def test_a_hazard_is_cured_before_a_later_feed_meets_it(tmp_path, build):
    model = (net := Net()).save(tmp_path, build(net))
    later = net.feed | LATER[build](net.feed)
    inlay.compile(model, artifact_of(model), CpuTarget(), inputs=net.feed, strict=True)
    (outputs,) = CpuTarget().run(artifact_of(model), [later])
    assert stock.snr(stock.on_cpu(model, later), outputs.values()) > 30
    as_fp16 = CpuTarget().run(in_one_piece(model, tmp_path), [later])[0]
    assert stock.snr(stock.on_cpu(model, later), as_fp16.values()) < 30


def in_one_piece(model, folder):
    inferred = onnx.shape_inference.infer_shapes(onnx.load(model))
    CpuTarget().build(Skeleton(inferred.SerializeToString(), folder), folder / "whole.onnx")
    return folder / "whole.onnx"


def test_a_huge_divisor_costs_no_partition(tmp_path):
    model = (net := Net()).save(tmp_path, a_huge_divisor(net))
    plan = compiled(model, net.feed, CpuTarget(), inputs=net.feed)
    assert [part.device for part in plan.partitions] == ["cpu", "npu"]


@pytest.mark.parametrize(
    ("build", "ranges"), [(an_area, {"side": (1, 120)}), (an_angle, {"time": (0, 2)})]
)
def test_a_range_spares_the_cure_and_the_hazard_beyond_it_is_listed(tmp_path, build, ranges):
    model = (net := Net()).save(tmp_path, build(net))
    plan = compiled(model, net.feed, CpuTarget(), inputs=net.feed, range=ranges, rewrite=False)
    assert (cpu_ops(plan), bool(plan.verification.hazards)) == (set(), True)
    given = [each for each in plan.verification.ranges if each.source == "given"]
    assert {each.name: (each.low, each.high) for each in given} == ranges
    (name,) = ranges
    assert (
        f"{name} from {ranges[name][0]} to {ranges[name][1]} (given)" in answers.answers(plan).scope
    )


def test_a_range_wider_than_the_usual_margin_is_made_right(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.Tanh(net.Mul(net.dense(net.input()), 1e-5)))
    later = {"x": 5e4 * net.feed["x"]}
    plan = compiled(model, later, CpuTarget(), inputs=net.feed, range={"x": (-3e5, 3e5)})
    assert not plan.verification.hazards


def test_a_plain_network_is_whole_and_holds_for_16_times_its_samples(tmp_path):
    model, feed = dense_model(tmp_path)
    plan = compiled(model, feed, CpuTarget(), inputs=feed)
    (checked,) = plan.verification.ranges
    assert (cpu_ops(plan), plan.verification.hazards, checked.source) == (set(), [], "samples")
    assert checked.high == pytest.approx(16 * abs(feed["x"]).max(), rel=1e-3)


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ({"y": (0, 1)}, "no such input"),
        ({"x": (1, 0)}, "the lower first"),
        ({"x": (0, np.inf)}, "two finite numbers"),
        ({"x": "01"}, "two finite numbers"),
        ({"x": (0, 1)}, "outside its --range of 0:1"),
    ],
)
def test_a_range_that_cannot_hold_is_refused(tmp_path, ranges, message):
    model, feed = dense_model(tmp_path)
    with pytest.raises(inlay.InputError, match=message):
        inlay.compile(model, artifact_of(model), CpuTarget(), inputs=feed, range=ranges)


def test_inputs_are_seeded_by_what_reads_them_and_not_by_their_names():
    net = Net()
    valid = net.input((2, 8), "a")
    places = net.input(name="mask", value=np.zeros((2, 8), np.int64))
    angles = net.Cos(net.Mul(net.Cast(places, to=1), net.normal(8)))
    scores = net.Add(
        net.Add(net.input((2, 8), "masked_image"), angles), net.Mul(net.Sub(1.0, valid), -1e9)
    )
    _, feed = next(candidate_feeds(net.model(scores), {}))
    assert (feed["a"][0].tolist(), feed["mask"][0].tolist()) == ([1] * 6 + [0] * 2, [*range(8)])
    assert len(np.unique(feed["masked_image"])) == 16


def test_a_variant_that_no_feed_fits_is_checked_on_the_others_feed(tmp_path):
    net = Net()
    x = net.dense(net.input(value=net.normal(1, 64, scale=300), declared=("batch", 64)))
    model = net.save(tmp_path, net.dense(net.Div(x, net.ReduceL2(x, np.int64([1])))))
    options = {"inputs": net.feed, "dims": {"batch": [8, 1]}}
    plan = inlay.compile(model, artifact_of(model), CpuTarget(), **options)
    assert (plan.dims, plan.verification.inputs.endswith("resized")) == ({"batch": 8}, True)
    assert [rewrite.rule for rewrite in plan.rewrites] == ["normalisation"]


@pytest.mark.plugin
def test_the_table_of_bad_regions_is_what_the_plugin_gives(tmp_path):
    assert not list(differences(tmp_path, stride=16))


@pytest.mark.plugin
@pytest.mark.parametrize("seed", [1, *(pytest.param(s, marks=pytest.mark.slow) for s in (0, 13))])
def test_a_random_graph_is_right_on_harsh_feeds(tmp_path, seed):
    assert harsh_feeds.try_a_graph(seed, tmp_path, lambda: CHIP) == "right"


@pytest.mark.usefixtures("in_process")
def test_a_node_may_leave_out_its_first_output(tmp_path):
    net = Net()
    weights = net.normal(1, 12, 4), net.normal(1, 12, 4)
    _, last = net.GRU(net.input((3, 2, 4)), *weights, hidden_size=4, outputs=2)
    net.nodes[-1].output[0] = ""
    model = net.save(tmp_path, last)
    plan = inlay.compile(model, tmp_path / "out.onnx", CpuTarget(), inputs=net.feed)
    assert plan.verification.status == "verified"
