"""What a later feed can bring that the sample lacks."""

import shlex

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx_inlay as inlay
from benchmarks.bad_regions import differences
from onnx_inlay.compiler.analysis.intervals import intervals
from onnx_inlay.feeds.seeded import candidate_feeds
from tests.support import harsh_feeds
from tests.support.compiling import CHIP, artifact_of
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


def test_an_overflow_is_listed_with_flags_that_cure_it_and_a_plain_network_has_none(tmp_path):
    net = Net()
    side = net.input(name="side", value=np.float32([[30], [100], [60], [90]]))
    scale = net.Sqrt(net.Mul(side, net.Add(side, 1.0), name="the area"))
    model = net.save(tmp_path, net.dense(net.Div(net.input(), scale)))
    plan = compiled(model, net.feed, CpuTarget(), inputs=net.feed)
    (hazard,) = plan.verification.hazards
    assert (hazard.nodes, "'side'" in hazard.condition) == (["the area", "sqrt2"], True)
    assert hazard.next_step in plan.notes[0]
    pins = shlex.split(hazard.next_step.partition("pass ")[2])[1::2]
    later = net.feed | {"side": 10 * net.feed["side"]}
    assert not compiled(model, later, CpuTarget(), inputs=net.feed, cpu=pins).verification.hazards
    assert not compiled(*dense_model(tmp_path), CpuTarget()).verification.hazards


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
@pytest.mark.parametrize("seed", [0, 1, 13])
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
