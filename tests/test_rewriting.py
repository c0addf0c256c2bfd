"""The engine, planning and provenance, on a target that the CPU backs."""

import logging

import numpy as np
import onnx
import pytest
from onnx import helper

import onnx_inlay as inlay
from onnx_inlay.compiler.rewrite import library
from onnx_inlay.compiler.rewrite.rule import rule
from tests.support import stock
from tests.support.compiling import cpu_ops
from tests.support.cpu_target import CpuTarget, compiled, swapping
from tests.support.nets import Net, branching_model, split_model

pytestmark = pytest.mark.usefixtures("in_process")


def rules_of(plan):
    return [rewrite.rule for rewrite in plan.rewrites]


def test_a_refused_op_is_rewritten_and_reported_under_the_users_name(tmp_path):
    model, feed = split_model(tmp_path)
    plan = compiled(model, feed, CpuTarget(refuses={"Softsign"}))
    assert (len(plan.npu_partitions), cpu_ops(plan), plan.repairs) == (1, set(), [])
    (rewrite,) = plan.to_dict()["rewrites"]
    why = "the plugin refuses it: no such op"
    expected = {"rule": "closed_form", "nodes": ["softsign1"], "why": why, "exact": True}
    assert rewrite == expected | {"saved_us": None}


def test_a_plan_applies_the_rules_unless_told_not_to(tmp_path):
    model, target = split_model(tmp_path)[0], CpuTarget(refuses={"Softsign"})
    assert rules_of(inlay.plan(model, target)) == ["closed_form"]
    for options in ({"rewrite": False}, {"cpu": "Softsign"}):
        plan = inlay.plan(model, target, **options)
        assert (plan.rewrites, cpu_ops(plan)) == ([], {"Softsign"})


def test_a_rule_is_idle_where_the_target_runs_the_op(tmp_path):
    assert compiled(*split_model(tmp_path), CpuTarget()).rewrites == []


def test_thirty_copies_cost_the_target_one_trial(tmp_path):
    surveys = []
    for copies in (1, 30):
        target = CpuTarget(refuses={"Softsign"})
        plan = inlay.plan(split_model(tmp_path, copies + 1)[0], target)
        assert [len(rewrite.nodes) for rewrite in plan.rewrites] == [copies]
        surveys.append(target.surveys)
    assert surveys == [2, 2]


def test_the_parts_of_a_rewrite_are_rewritten_in_turn(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.dense(net.ReduceL1(net.Sinh(net.input()), np.array([0]))))
    plan = compiled(model, net.feed, CpuTarget(refuses={"Sinh", "ReduceL1", "Tanh"}))
    assert cpu_ops(plan) == {"Sinh"}  # its form needs Tanh, which no rule gives
    model = net.save(tmp_path, net.Gelu(net.dense("x")))
    plan = compiled(model, net.feed, CpuTarget(refuses={"Gelu", "Max", "Sigmoid"}))
    assert (cpu_ops(plan), rules_of(plan)) == (set(), ["definition"])


def test_a_rewrite_that_leaves_a_part_on_the_cpu_is_undone_and_the_report_says_why(tmp_path):
    plan = compiled(*split_model(tmp_path), CpuTarget(refuses={"Softsign", "Abs"}))
    assert (plan.rewrites, cpu_ops(plan)) == ([], {"Softsign"})
    assert "was tried, but its Abs would run on the CPU" in plan.blockers[0].next_step


def test_a_rewrite_that_would_only_add_a_partition_is_undone(tmp_path):
    net = Net()
    x = net.Sin(net.Softsign(net.Sin(net.dense(net.input()))))
    plan = compiled(net.save(tmp_path, x), net.feed, CpuTarget(refuses={"Softsign", "Sin"}))
    assert (len(plan.npu_partitions), plan.rewrites) == (1, [])


def test_a_rewrite_that_the_target_gets_wrong_is_undone(tmp_path):
    target = CpuTarget(refuses={"Softsign"}, tamper=swapping("Abs", "Relu"))
    plan = compiled(*split_model(tmp_path), target)
    assert (plan.rewrites, plan.repairs, cpu_ops(plan)) == ([], [], {"Softsign"})


@pytest.mark.parametrize("branch_weight", [1.0, 1e-3])
@pytest.mark.parametrize("error", [0.0, 1.01])
def test_a_wrong_rule_is_caught_however_little_its_branch_adds(
    tmp_path, monkeypatch, branch_weight, error
):
    @rule("Softmax")
    def mistaken(node, op):
        return op.Exp(op.LogSoftmax(node.x)) * error

    monkeypatch.setattr(library, "RULES", (mistaken,))
    net = Net()
    x = net.dense(net.input())
    model = net.save(tmp_path, net.Add(x, net.Mul(net.Softmax(x), branch_weight)))
    plan = inlay.plan(model, CpuTarget(refuses={"Softmax"}))
    assert (plan.rewrites, cpu_ops(plan)) == ([], {"Softmax"})
    assert "on the CPU it differs from the original" in plan.blockers[0].next_step


def test_a_costly_rewrite_is_refused_and_the_report_says_so(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.DFT(net.Tanh(net.input((1, 8192, 1))), "", np.array(1)))
    (blocker,) = inlay.plan(model, CpuTarget(refuses={"DFT"})).blockers
    assert "would need a constant of 134,217,728 elements" in blocker.next_step


def rms_norm(net, x):
    return net.Div(x, net.Sqrt(net.Add(net.ReduceMean(net.Mul(x, x), np.array([1])), 1e-6)))


def mean_and_variance(net, x):
    mean = net.ReduceMean(x, np.array([1]))
    variance = net.Sub(
        net.Div(net.ReduceSum(net.Pow(x, 2.0), np.array([1])), 64.0), net.Mul(mean, mean)
    )
    return net.Mul(net.Sub(x, mean), net.Reciprocal(net.Sqrt(variance)))


@pytest.mark.parametrize("norm", [rms_norm, mean_and_variance])
@pytest.mark.parametrize("size", [1e-4, 3e3, 1e6])
def test_values_beyond_either_end_of_fp16_stay_whole_and_right(tmp_path, norm, size):
    net = Net()
    stream = net.MatMul(net.input(), net.normal(64, 64, scale=size / 8))
    plan = compiled(
        net.save(tmp_path, net.dense(norm(net, stream))), net.feed, CpuTarget(), least_snr=45
    )
    assert (len(plan.npu_partitions), cpu_ops(plan), plan.repairs) == (1, set(), [])


def test_a_value_near_the_limit_is_cured_before_another_feed_passes_it(tmp_path):
    net = Net()
    model = net.save(tmp_path, mean_and_variance(net, net.input(value=net.normal(4, 64, scale=20))))
    louder = {"x": 4 * net.feed["x"]}
    assert not cpu_ops(compiled(model, louder, CpuTarget(), inputs=net.feed))
    assert "Pow" in cpu_ops(compiled(model, louder, CpuTarget(), inputs=net.feed, rewrite=False))


def test_a_row_that_is_all_masked_comes_out_as_on_the_cpu(tmp_path):
    net = Net()
    keep = net.input(name="keep", value=np.arange(4)[:, None] * 9 > np.arange(64))
    scores = net.Add(net.dense(net.input()), net.Where(keep, 0.0, float(np.finfo("f").min)))
    plan = compiled(net.save(tmp_path, net.Softmax(scores)), net.feed, CpuTarget(), inputs=net.feed)
    assert (rules_of(plan), cpu_ops(plan)) == (["mask_fill"], set())


def with_function(folder, net, *bodies):
    body = [helper.make_node(op, [f"v{n}"], [f"v{n + 1}"]) for n, op in enumerate(bodies)]
    x = net.Block(
        net.Block(net.dense(net.input()), domain="mine", name="first"), domain="mine", name="second"
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("mine", 1)]
    function = helper.make_function("mine", "Block", ["v0"], [f"v{len(body)}"], body, opsets[:1])
    model = helper.make_model(
        net.graph(x), opset_imports=opsets, functions=[function], ir_version=10
    )
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "model.onnx")
    return folder / "model.onnx"


def test_a_function_whose_parts_go_apart_is_on_both_devices(tmp_path):
    net = Net()
    model = with_function(tmp_path, net, "Tanh", "Sinh", "Sigmoid")
    plan = compiled(model, net.feed, CpuTarget(refuses={"Sinh"}), rewrite=False)
    nodes = {node.name: node for node in plan.nodes}
    assert (nodes["first"].device, nodes["first"].devices) == ("cpu", ["npu", "cpu"])
    assert (nodes["first"].partitions, nodes["first/Sinh_1"].parent) == ([0, 1, 2], "first")
    assert plan.blockers[0].nodes == ["first/Sinh_1", "second/Sinh_1", "first", "second"]
    assert sum(node.macs for node in plan.nodes) == 4 * 64 * 64 + 6 * 4 * 64


@pytest.mark.parametrize(("pin", "count"), [("second/Tanh_0", 1), ("second", 2), ("Tanh", 2)])
def test_a_node_inside_a_function_can_be_pinned(tmp_path, pin, count):
    plan = inlay.plan(with_function(tmp_path, Net(), "Tanh", "Sigmoid"), CpuTarget(), cpu=pin)
    assert sum(node.device == "cpu" for node in plan.nodes if node.parent) == count


def test_the_advice_for_an_if_folds_it_away_and_its_nodes_are_named(tmp_path):
    model, feed = branching_model(tmp_path)
    assert "--const flag=VALUE" in inlay.plan(model, CpuTarget()).blockers[0].next_step
    plan = inlay.compile(model, out := tmp_path / "out.onnx", CpuTarget(), const={"flag": False})
    assert (len(plan.partitions), plan.constants) == (1, {"flag": False})
    assert [node.name for node in plan.nodes if node.parent] == ["else_branchmatmul0"]
    (outputs,) = CpuTarget().run(out, [{"x": feed["x"]}])
    expected = stock.on_cpu(model, feed | {"flag": np.array(False)})
    assert stock.snr(expected, outputs.values()) > 50
    assert inlay.plan(model, CpuTarget(), const={"flag": 0}, cpu="else_*").blockers


@pytest.mark.parametrize(
    ("const", "message"),
    [
        ({"flog": 1}, "not an input"),
        ({"flag": 2}, "does not fit"),
        ({"flag": 0}, "not the value"),
        ({"x": 1e40}, "finite"),
    ],
)
def test_a_constant_that_does_not_fit_is_refused(tmp_path, const, message):
    model, feed = branching_model(tmp_path)
    with pytest.raises(inlay.InputError, match=message):
        inlay.plan(model, CpuTarget(), const=const, inputs=feed)


def test_a_node_that_a_build_declines_goes_to_the_cpu_or_is_rewritten(tmp_path):
    model, feed = split_model(tmp_path)
    plan = compiled(model, feed, CpuTarget(declines={"Softsign"}), rewrite=False)
    assert "but not in its partition" in plan.blockers[0].cause
    assert rules_of(compiled(model, feed, CpuTarget(declines={"Softsign"}))) == ["closed_form"]


def test_a_unit_that_is_refused_quantised_runs_in_float(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.dense(net.qdq(net.Tanh(net.qdq(net.dense(net.input()))))))
    plan = compiled(model, net.feed, CpuTarget(refuses_quantised={"Tanh"}))
    (tanh,) = (node for node in plan.nodes if node.op_type == "Tanh")
    assert (tanh.device, tanh.note.split(".")[0]) == ("npu", "runs in float")


def test_each_decision_is_logged(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "onnx_inlay"):
        inlay.plan(split_model(tmp_path)[0], CpuTarget(refuses={"Softsign", "Abs"}))
    assert caplog.messages[0].startswith("rule closed_form rewrites softsign1")
    assert caplog.messages[1].startswith("rule closed_form is given up")
