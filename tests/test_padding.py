"""`--up-to`: one artifact for every size up to a bound."""

import json

import numpy as np
import onnx
import pytest

import onnx_inlay as inlay
from onnx_inlay.compiler.analysis import size_domain, size_rules
from onnx_inlay.compiler.execution.cache import open_store
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.jobs import read_jobs
from onnx_inlay.compiler.padding import extents
from onnx_inlay.compiler.padding.lengths import at_several_lengths, within_bounds
from onnx_inlay.compiler.prepare.prepared import Preparer
from onnx_inlay.compiler.recipe import Recipe
from tests.support import stock
from tests.support.compiling import CHIP, artifact_of, command
from tests.support.cpu_target import without_children
from tests.support.free_graphs import (
    END,
    STEPS,
    WIDTH,
    assert_same,
    check_every_length,
    feed_of,
    free_model,
    ints,
    length,
    outcome,
    padded,
    positions,
    random_model,
)
from tests.support.nets import Net
from tests.support.size_cases import CASES


@pytest.mark.parametrize("name", STEPS)
def test_padding_is_followed_and_changes_nothing(tmp_path, name):
    assert check_every_length(*free_model(tmp_path, [STEPS[name]])).causes == []


@pytest.mark.parametrize("seed", range(10))
def test_a_random_graph_gives_the_same_at_every_length(tmp_path, seed):
    _, model, feed = random_model(tmp_path, seed)
    assert check_every_length(model, feed).heavy == []


@pytest.mark.parametrize("name", CASES)
def test_a_size_that_no_sample_had_is_right(tmp_path, name):
    case = CASES[name]
    model, sample = case.save(tmp_path)
    session, causes, heavy = padded(model, sample, **case.up_to)
    assert (causes, heavy) == ([], [])
    for feed in map(case.feed, case.sizes):
        assert stock.snr(stock.on_cpu(model, feed), session.run(None, feed)) > 80


@pytest.mark.parametrize("offset", [10, -1])
def test_a_window_that_leaves_its_axis_is_an_error(tmp_path, offset):
    name = "block_chosen_by_an_input"
    session, *_ = padded(*CASES[name].save(tmp_path))
    with pytest.raises(Exception, match="runs past an end of its axis"):
        session.run(None, CASES[name].feed({"offset": 0}) | {"offset": np.array(offset)})


def test_a_slice_from_an_offset_to_the_end_keeps_its_varying_size(tmp_path):
    net = Net()
    x, start = net.input((9, WIDTH)), net.input(name="start", value=ints(2))
    model = net.save(tmp_path, net.Slice(x, start, net.Add(start, ints(1000))))
    assert padded(model, net.feed).session.run(None, net.feed)[0].shape == (7, WIDTH)


def test_positions_in_a_table_limit_the_sum_of_two_dimensions(tmp_path):
    net = Net()
    past, x = (net.input((1, 2, WIDTH), n, declared=(1, n, WIDTH)) for n in ("past", "new"))
    keys = net.Concat(past, x, axis=1)
    model = net.save(
        tmp_path, net.Add(keys, net.Gather(net.normal(40, WIDTH), positions(net, keys)))
    )
    session, *_ = padded(model, net.feed, past=39, new=32)
    feed = {"past": net.normal(1, 8, WIDTH), "new": net.normal(1, 32, WIDTH)}
    assert stock.snr(stock.on_cpu(model, feed), session.run(None, feed)) > 100
    with pytest.raises(Exception, match="the source's Gather does not take these sizes"):
        session.run(None, feed | {"past": net.normal(1, 9, WIDTH)})


def test_a_sampled_size_may_lead_to_one_that_the_data_decide(tmp_path, monkeypatch):
    monkeypatch.delitem(size_rules.RULES, "Tanh")
    net = Net()
    x = net.Tanh(net.input((5, WIDTH), declared=("length", WIDTH)))
    kept = net.Compress(
        x, net.Greater(net.ReduceMax(x, ints(1), keepdims=0), 0.7), axis=0, name="kept"
    )
    model = net.save(tmp_path, net.ReduceMean(net.dense(kept, WIDTH), ints(0)))
    session, _, heavy = padded(model, net.feed, length=9, kept=9)
    feed = {"x": net.normal(8, WIDTH)}
    assert stock.snr(stock.on_cpu(model, feed), session.run(None, feed)) > 100
    assert heavy == []


def test_a_size_that_the_source_refuses_names_the_op(tmp_path):
    session, *_ = padded(*free_model(tmp_path, [STEPS["pairs"]]), length=12)
    with pytest.raises(Exception, match="the source's Reshape does not take these sizes"):
        session.run(None, feed_of(7))


def test_inputs_that_share_a_dimension_must_agree_on_it(tmp_path):
    net = Net()
    x, y = (net.input((1, 3, WIDTH), name, declared=(1, "length", WIDTH)) for name in "xy")
    model = net.save(tmp_path, net.Div(x, net.Cast(length(net, y), to=onnx.TensorProto.FLOAT)))
    session, *_ = padded(model, net.feed, length=6)
    with pytest.raises(Exception, match="inputs that name one dimension differ"):
        session.run(None, feed_of(3) | {"y": feed_of(4)["x"]})


def test_a_node_with_no_rule_runs_at_the_true_size_and_its_size_is_sampled(tmp_path, monkeypatch):
    monkeypatch.delitem(size_rules.RULES, "Conv")
    found = check_every_length(*free_model(tmp_path, [STEPS["strided"]]))
    assert found.causes == ["padding cannot be followed through Conv, as there is no rule for it"]
    assert found.heavy == ["Conv"]


def test_a_sampled_size_that_misses_is_an_error(tmp_path, monkeypatch):
    def one_more_at_ten(net, x):
        more = net.Cast(net.Equal(length(net, x), ints(10)), to=onnx.TensorProto.INT64)
        return net.Pad(x, net.Concat(ints(0, 0, 0, 0), more, ints(0), axis=0))

    monkeypatch.delitem(size_rules.RULES, "Pad")
    model, feed = free_model(tmp_path, [one_more_at_ten])
    session, *_ = padded(model, feed, length=13)
    assert_same(stock.on_cpu(model, feed_of(9))[0], outcome(session, feed_of(9)), "length 9")
    with pytest.raises(Exception, match="Pad has a size that the compile did not foresee"):
        session.run(None, feed_of(10))


def test_what_a_sample_of_the_sizes_suggests_is_checked_in_each_run(tmp_path, monkeypatch):
    def one_less_at_ten(net, x):
        less = net.Cast(net.Equal(length(net, x), ints(10)), to=onnx.TensorProto.INT64)
        return net.Slice(x, less, ints(END), ints(1))

    monkeypatch.setattr(size_domain, "MOST_POINTS", 1)
    monkeypatch.setattr(size_domain, "_sample", lambda *_: np.array([[1], [2], [7], [12]]))
    model, feed = free_model(tmp_path, [one_less_at_ten, STEPS["ReduceMean"]])
    session, *_ = padded(model, feed, length=13)
    assert_same(stock.on_cpu(model, feed_of(9))[0], outcome(session, feed_of(9)), "length 9")
    with pytest.raises(Exception, match="unlike any that the compile tried"):
        session.run(None, feed_of(10))


def test_a_fault_in_the_padding_at_one_size_is_found_on_the_cpu(tmp_path, monkeypatch):
    def misses_one_at_three(draft, extent):
        is_three = draft.cpu("Cast", draft.cpu("Equal", extent.size, 3), to=onnx.TensorProto.INT64)
        return draft.cpu("Less", np.arange(extent.bound), draft.cpu("Sub", extent.size, is_three))

    monkeypatch.setattr(extents, "mask_of", misses_one_at_three)
    model, feed = free_model(tmp_path, [STEPS["ReduceMean"]])
    (job,) = read_jobs(model, None, None, feed, up_to={"length": 13})
    with without_children(), open_store(False) as store:
        job = at_several_lengths(job, cpu := Cpu(60))
        graph = Preparer(job, store, cpu).prepare(Recipe(job.sizes)).graph
        labels = within_bounds(job, graph, cpu).feed_labels
    assert labels == ["the given feed", "length=1", "length=7", "length=3", "length=13"]


def test_two_free_sizes_with_one_bound_are_told_apart(tmp_path):
    net = Net()
    x = net.input((1, 4, 5, 5), declared=(1, 4, "height", "width"))
    rows = net.Reshape(net.Conv(x, net.normal(4, 4, 3, 3), pads=[1] * 4), ints(1, 4, -1))
    model = net.save(tmp_path, net.Reshape(net.Softmax(rows), net.Shape(x)))
    session, causes, _ = padded(model, net.feed, height=8, width=8)
    for shape in ((1, 4, 2, 7), (1, 4, 8, 3)):
        feed = {"x": net.normal(*shape)}
        assert stock.snr(stock.on_cpu(model, feed), session.run(None, feed)) > 100
    assert causes == []


def decoder_step(folder):
    """Its mask is one longer than its cache, which only the feeds show."""
    net = Net()
    x = net.input((1, 1, WIDTH))
    past = net.input((1, 3, WIDTH), "past", declared=(1, "past", WIDTH))
    mask = net.input(name="mask", value=np.ones((1, 4), bool), declared=(1, "total"))
    keys = net.Concat(past, net.dense(x, WIDTH), axis=1)
    scores = net.Where(mask, net.MatMul(x, net.Transpose(keys, perm=[0, 2, 1])), -100.0)
    model = net.save(folder, net.dense(net.MatMul(net.Softmax(scores), keys), WIDTH), keys)

    def feed(past):
        mask = np.arange(past + 1)[None] != 1
        return {"x": net.normal(1, 1, WIDTH), "past": net.normal(1, past, WIDTH), "mask": mask}

    return model, feed


@pytest.mark.plugin
@pytest.mark.usefixtures("in_process")
def test_a_growing_cache_is_one_partition_at_every_position(tmp_path):
    model, feed = decoder_step(tmp_path)
    (advice,) = inlay.plan(model, CHIP, inputs=feed(3)).notes
    assert "Pass --up-to past=N --up-to total=N" in advice
    with pytest.raises(inlay.InputError, match="--up-to total=N"):
        inlay.plan(model, CHIP, inputs=feed(3), up_to={"past": 8})
    artifact, samples = artifact_of(model), [feed(3), feed(6)]
    plan = inlay.compile(model, artifact, CHIP, inputs=samples, up_to={"past": 8}, speed="off")
    assert (len(plan.npu_partitions), plan.blockers) == (1, [])
    assert (plan.bounds, plan.verification.status) == ({"past": 8, "total": 9}, "verified")
    assert "past=0" in plan.verification.inputs
    feeds = [feed(past) for past in range(9)]
    for each, actual in zip(feeds, stock.each_with_plugin(artifact, feeds), strict=True):
        assert stock.snr(stock.on_cpu(model, each), actual) > 40
    with pytest.raises(inlay.InputError, match="past is over its bound of 8, as 'past' has 9"):
        inlay.InferenceSession(artifact).run(None, feed(9))


def test_an_output_that_an_exporter_left_symbolic_gets_its_fixed_shape(tmp_path):
    net = Net()
    x = net.input((1, 5, WIDTH), declared=(1, "length", WIDTH))
    rows = net.Reshape(x, net.Shape(x))
    model = net.model(pooled := net.ReduceMean(rows, ints(1), keepdims=0))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(pooled, 1, ["a", "b"]))
    onnx.save(model, tmp_path / "model.onnx")
    session, *_ = padded(tmp_path / "model.onnx", net.feed, length=6)
    assert session.get_outputs()[0].shape == [1, WIDTH]


def test_stock_fails_beyond_the_bound(tmp_path):
    session, *_ = padded(*free_model(tmp_path, [STEPS["ReduceMean"]]), length=6)
    with pytest.raises(Exception, match="length is over its bound of 6"):
        session.run(None, feed_of(7))


@pytest.mark.plugin
@pytest.mark.usefixtures("in_process")
@pytest.mark.slow
def test_the_session_takes_the_smallest_variant_that_fits(tmp_path, monkeypatch):
    net = Net()
    x = net.dense(net.input((1, 5, WIDTH), declared=(1, "length", WIDTH)), WIDTH)
    model = net.save(tmp_path, mean := net.ReduceMean(x, ints(1)), net.Tanh(x))
    np.savez(tmp_path / "sample.npz", **net.feed)
    flags = "--up-to", "length=16,4", "--keep-output", mean, "--inputs", tmp_path / "sample.npz"
    artifact = artifact_of(model)
    printed = command("compile", model, "-o", artifact, "--soc", "SM8750", *flags, "--json").stdout
    files = [variant["file"] for variant in json.loads(printed)["variants"]]
    assert files == ["model.onnx", "model.length-4.onnx"]
    assert [value.name for value in onnx.load(artifact).graph.output] == [mean]
    assert inlay.verify(artifact, model, inputs=[feed_of(3), feed_of(9)]).status == "verified"
    used, run = [], inlay.InferenceSession._run
    monkeypatch.setattr(
        inlay.InferenceSession, "_run", lambda *args: used.append(args[0]._bounds) or run(*args)
    )
    session = inlay.InferenceSession(artifact)
    for size in (4, 5):
        expected = stock.on_cpu(model, feed_of(size))[:1]
        assert stock.snr(expected, session.run(None, feed_of(size))) > 40
    assert used == [{"length": 4}, {"length": 16}]


def speech(folder):
    """Durations that are rounded up decide the length, and noise is added to each frame."""
    net = Net()
    x = net.input((1, 4, WIDTH))
    durations = net.Ceil(net.Abs(net.ReduceMean(net.dense(x, WIDTH), ints(2), keepdims=0)))
    places = net.Range(0.0, net.ReduceSum(durations, keepdims=0), 1.0, name="frames")
    has_ended = net.Less(net.CumSum(durations, np.int64(1)), net.Unsqueeze(places, ints(1)))
    frames = net.MatMul(net.Cast(has_ended, to=onnx.TensorProto.FLOAT), x)
    frames = net.Transpose(
        net.Add(frames, net.RandomNormalLike(frames, scale=0.001)), perm=[0, 2, 1]
    )
    sound = net.ConvTranspose(frames, net.normal(WIDTH, 2, 4), net.normal(2), strides=[2])
    return net.save(folder, sound), net.feed


@pytest.mark.plugin
@pytest.mark.usefixtures("in_process")
def test_a_size_that_the_data_decide_is_bounded_by_the_flag_that_is_advised(tmp_path):
    model, feed = speech(tmp_path)
    assert "Pass --up-to frames=N" in inlay.plan(model, CHIP, inputs=feed).blockers[0].next_step
    artifact = artifact_of(model)
    plan = inlay.compile(model, artifact, CHIP, inputs=feed, up_to={"frames": 24}, speed="off")
    devices = {node.op_type: node.device for node in plan.nodes}
    assert (devices["Ceil"], devices["ConvTranspose"]) == ("cpu", "npu")
    assert (len(plan.npu_partitions), plan.verification.status) == (1, "verified")
    longer = {"x": 8 * feed["x"]}
    assert stock.snr(stock.on_cpu(model, longer), stock.with_plugin(artifact, longer)) > 40
    with pytest.raises(inlay.InputError, match="frames is over its bound of 24"):
        inlay.InferenceSession(artifact).run(None, {"x": 100 * feed["x"]})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"up_to": {"lenght": 8}}, "no free dimension or node 'lenght'. Its inputs have 'length'"),
        ({"up_to": {"length": 0}}, "whole numbers above zero"),
        ({"up_to": {"length": 4}}, "length=6, beyond every bound"),
        ({"up_to": {"length": 8}, "dims": {"length": 6}}, "both give 'length'"),
        ({"keep_output": "y"}, "no output 'y'"),
    ],
)
def test_a_bad_flag_is_named(tmp_path, keywords, message):
    model, feed = free_model(tmp_path, [])
    with pytest.raises(inlay.InputError, match=message):
        inlay.plan(model, CHIP, inputs=feed, **keywords)
