"""Wrong answers, crashes and hangs end in a right artifact and an account of what moved."""

import numpy as np
import onnx
import pytest

import onnx_inlay as inlay
from tests.support import stock
from tests.support.compiling import (
    CHIP,
    artifact_of,
    compiled,
    compiled_as_written,
    cpu_ops,
    fusions,
)
from tests.support.faulty import Boastful, CannotRun, Faulty, WrongWhenWhole
from tests.support.nets import Net, dense_model

pytestmark = pytest.mark.plugin


def around(folder, pattern, layers=3, **options):
    """The pattern in the middle of innocent layers."""
    net = Net()
    x = net.input(**options)
    for index in range(2 * layers):
        x = net.dense(pattern(net, x) if index == layers else net.Relu(x) if index else x)
    return net.save(folder, x), net.feed


@pytest.mark.usefixtures("in_process")
def test_hard_swish_is_wrong_on_the_stock_plugin_and_right_once_kept_apart(tmp_path):
    model, feed = around(tmp_path, Net.hard_swish)
    assert stock.snr(stock.on_cpu(model, feed), stock.with_plugin(model, feed)) < 10
    plan = compiled_as_written(model, feed)
    assert [len(repair.nodes) for repair in plan.repairs] == [2]
    assert (len(plan.npu_partitions), cpu_ops(plan)) == (1, set())


@pytest.mark.usefixtures("in_process")
def test_a_rule_is_tried_before_nodes_are_kept_apart_or_moved(tmp_path):
    net = Net()
    x = net.dense(net.gelu(net.dense(net.hard_swish(net.dense(net.input()))), 0.6))
    plan = compiled(net.save(tmp_path, x), net.feed)
    assert {rewrite.rule for rewrite in plan.rewrites} == {"min_and_max", "erf_as_tanh"}
    assert (len(plan.repairs), len(plan.npu_partitions), cpu_ops(plan)) == (2, 1, set())


@pytest.mark.slow
def test_a_product_between_reshapes_that_does_not_build_is_rewritten(tmp_path):
    net = Net()
    y = net.MatMul(net.Reshape(net.input((2, 5, 15)), np.int64([2, 75])), net.normal(75, 25))
    plan = compiled(net.save(tmp_path, net.Reshape(y, np.int64([2, 5, 5]))), net.feed)
    assert [node.device for node in plan.nodes] == ["npu"] * 3
    assert "product_as_convolution" in plan.repairs[0].cure


@pytest.mark.slow
def test_a_reshape_that_aborts_the_survey_is_rewritten(tmp_path):
    net = Net()
    pooled = net.ReduceMean(net.conv(net.input((1, 8, 7, 7)), 8, 8), np.array([2, 3]))
    spread = net.Gather(net.Reshape(pooled, np.array([-1])), np.arange(8).reshape(1, 8, 1, 1))
    plan = compiled(net.save(tmp_path, net.Transpose(spread, perm=[0, 2, 3, 1])), net.feed)
    assert ([rewrite.rule for rewrite in plan.rewrites], cpu_ops(plan)) == (
        ["reshape_as_squeeze"],
        set(),
    )


@pytest.mark.usefixtures("in_process")
def test_a_demand_buys_accuracy_with_a_rule_and_no_partition(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.dense(net.Softplus(net.dense(net.input()))))
    assert compiled(model, net.feed).verification.snr_db < 50
    plan = compiled(model, net.feed, min_snr=55, least_snr=55)
    assert ([rewrite.rule for rewrite in plan.rewrites], cpu_ops(plan)) == (["closed_form"], set())


@pytest.mark.parametrize(
    "multiplier", [0.52, *(pytest.param(m, marks=pytest.mark.slow) for m in (0.6, 0.9))]
)
@pytest.mark.usefixtures("in_process")
def test_a_gelu_lookalike_loses_its_fusion_and_only_erf_moves(tmp_path, multiplier):
    plan = compiled_as_written(*around(tmp_path, lambda net, x: net.gelu(x, multiplier)))
    assert fusions(plan, "demoted") == {"GeluFusion": 1}
    assert cpu_ops(plan) == {"Erf"}


@pytest.mark.usefixtures("in_process")
def test_a_true_gelu_beside_lookalikes_keeps_its_fusion(tmp_path):
    net = Net(opset=14)
    x = net.input()
    for multiplier in (0.9, 0.5, 0.6):
        x = net.gelu(net.dense(x), multiplier)
    plan = compiled_as_written(net.save(tmp_path, x), net.feed)
    assert (fusions(plan, "built"), fusions(plan, "demoted")) == (
        {"GeluFusion": 1},
        {"GeluFusion": 2},
    )


def segfaulting_gemm(net, x):
    return net.lpbq_gemm(x, bias=net.Sinh(net.input((64,), "bias", net.normal(64, scale=0.1))))


def test_the_plugins_segfault_is_a_finding(tmp_path):
    plan = compiled_as_written(*around(tmp_path, segfaulting_gemm, layers=1))
    assert ["crashed" in repair.fault for repair in plan.repairs] == [True]
    assert cpu_ops(plan) == {"Sinh", "Gemm"}


@pytest.mark.usefixtures("in_process")
def test_an_lpbq_gemm_whose_bias_the_plugin_ignores_is_caught(tmp_path):
    plan = compiled_as_written(
        *around(tmp_path, lambda net, x: net.lpbq_gemm(x, net.normal(64)), layers=1)
    )
    assert cpu_ops(plan) == {"Gemm"}


@pytest.mark.slow
def test_several_faults_in_one_model_are_all_cured(tmp_path):
    net = Net()
    x = net.dense(net.gelu(net.dense(net.hard_swish(net.dense(net.input()))), 0.6))
    plan = compiled_as_written(net.save(tmp_path, net.dense(segfaulting_gemm(net, x))), net.feed)
    assert len(plan.repairs) == 3
    assert cpu_ops(plan) == {"Erf", "Sinh", "Gemm"}


@pytest.mark.parametrize(
    "method", ["survey", *(pytest.param(m, marks=pytest.mark.slow) for m in ("build", "run"))]
)
def test_a_crash_in_any_method_moves_only_the_guilty_node(tmp_path, method):
    plan = compiled_as_written(
        *around(tmp_path, lambda n, x: n.Sin(x), 1), Faulty("Sin", method, "crash")
    )
    assert cpu_ops(plan) == {"Sin"}
    assert "crashed" in plan.repairs[0].fault


@pytest.mark.slow
def test_a_hang_is_cut_off_and_its_node_moved(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.Sin(net.dense(net.input())))
    plan = compiled_as_written(model, net.feed, Faulty("Sin", "build", "hang"), timeout=6)
    assert cpu_ops(plan) == {"Sin"}
    assert "no answer within 6 s" in plan.repairs[0].fault


@pytest.mark.usefixtures("in_process")
@pytest.mark.slow
def test_thirty_copies_of_a_fault_cost_about_one_search(tmp_path):
    builds = []
    for copies in (1, 30):
        net, log = Net(), tmp_path / f"builds{copies}"
        x = net.input()
        for index in range(30):
            inner = net.MatMul(x, net.normal(64, 64, scale=0.02))
            x = net.Add(x, net.hard_swish(inner) if index < copies else net.Relu(inner))
        plan = compiled_as_written(net.save(tmp_path, x), net.feed, Faulty(log=log), cache=False)
        assert [repair.copies for repair in plan.repairs] == [copies]
        builds.append(len(log.read_text().split()))
    assert builds[1] <= builds[0] + 3


@pytest.mark.usefixtures("in_process")
def test_fp16_overflow_is_a_fault(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.Log(net.Exp(net.Add(net.dense(net.input()), 14.0))))
    plan = compiled_as_written(model, net.feed)
    assert cpu_ops(plan) == {"Exp", "Log"}
    assert plan.repairs[0].nodes == ["exp2", "log3"]
    assert sorted(name for repair in plan.repairs for name in repair.moved) == ["exp2", "log3"]


@pytest.mark.usefixtures("in_process")
def test_strict_fails_writes_nothing_and_saves_a_model_that_shows_the_fault(tmp_path):
    model, _ = around(tmp_path, Net.hard_swish)
    with pytest.raises(inlay.VerificationError, match="hardsigmoid"):
        inlay.compile(model, artifact_of(model), CHIP, strict=True, save_failures=tmp_path / "bugs")
    assert not any(artifact_of(model).parent.iterdir())
    (minimal,) = (tmp_path / "bugs").glob("*.onnx")
    assert [node.op_type for node in onnx.load(minimal).graph.node] == ["HardSigmoid", "Mul"]
    feed = dict(np.load(minimal.with_suffix(".npz")))
    assert stock.snr(stock.on_cpu(minimal, feed), stock.with_plugin(minimal, feed)) < 10


@pytest.mark.usefixtures("in_process")
def test_a_fault_that_only_the_second_feed_shows_is_found(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.Exp(net.input()))
    large = {"x": net.feed["x"] + 14}
    assert not compiled_as_written(model, net.feed, inputs=net.feed).repairs
    assert cpu_ops(compiled_as_written(model, large, inputs=[net.feed, large])) == {"Exp"}


@pytest.mark.usefixtures("in_process")
def test_without_verification_the_plan_says_so_and_a_wrong_answer_stays(tmp_path):
    model, feed = around(tmp_path, Net.hard_swish)
    plan = inlay.compile(model, artifact_of(model), CHIP, verify=False)
    assert (plan.verification.status, plan.repairs) == ("not verified", [])
    wrong = stock.with_plugin(artifact_of(model), feed)
    assert stock.snr(stock.on_cpu(model, feed), wrong) < 10
    assert stock.snr(stock.with_plugin(model, feed), wrong) > 50


@pytest.mark.usefixtures("in_process")
def test_a_host_that_only_compiles_says_not_verified(tmp_path):
    plan = compiled_as_written(*dense_model(tmp_path), CannotRun("SM8750"))
    assert (plan.verification.status, plan.verification.host) == ("not verified", "compile-only")


@pytest.mark.usefixtures("in_process")
def test_a_planned_fusion_that_the_trace_lacks_is_marked_dropped(tmp_path):
    plan = compiled_as_written(*dense_model(tmp_path), Boastful("SM8750"))
    assert [(f.kind, f.status, bool(f.reason)) for f in plan.fusions] == [
        ("Imagined", "dropped", True)
    ]


@pytest.mark.usefixtures("in_process")
def test_an_artifact_that_is_wrong_only_as_a_whole_is_not_published(tmp_path):
    plan = compiled_as_written(*dense_model(tmp_path, layers=1), WrongWhenWhole("SM8750"))
    assert not plan.npu_partitions
    assert "spoils the model's answer" in plan.repairs[0].fault


@pytest.mark.usefixtures("in_process")
def test_an_intended_infinity_does_not_hide_a_fault(tmp_path):
    net = Net(opset=10)
    clipped = net.Clip(net.dense(net.input()), min=-1.0, max=1.5)
    masked = net.Where(net.input(name="keep", value=net.feed["x"] > 0), clipped, -np.inf)
    plan = inlay.compile(net.save(tmp_path, clipped, masked), tmp_path / "out.onnx", CHIP)
    assert [repair.nodes for repair in plan.repairs] == [["clip1"]]


@pytest.mark.usefixtures("in_process")
def test_a_small_number_where_the_cpu_has_infinity_is_a_fault(tmp_path):
    net = Net()
    plan = inlay.compile(
        net.save(tmp_path, net.Log(net.Relu(net.input()))), tmp_path / "out.onnx", CHIP
    )
    assert cpu_ops(plan) == {"Log"}


@pytest.mark.usefixtures("in_process")
def test_a_source_that_gives_only_nan_is_not_called_verified(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.Sqrt(net.Sub(-1.0, net.Abs(net.input()))))
    assert inlay.compile(model, tmp_path / "out.onnx", CHIP).verification.status == "not verified"


@pytest.mark.usefixtures("in_process")
def test_rounding_to_integers_is_no_false_alarm(tmp_path):
    net = Net()
    pixels = net.Cast(
        net.Mul(net.Sigmoid(net.dense(net.input())), 1000.0), to=onnx.TensorProto.INT32
    )
    assert not cpu_ops(compiled_as_written(net.save(tmp_path, pixels), net.feed, strict=True))


@pytest.mark.usefixtures("in_process")
def test_an_exp_that_larger_activations_would_break_is_rewritten(tmp_path):
    net = Net()
    x = net.input(value=np.linspace(-30, 0, 64, dtype="f")[None])
    model = net.save(tmp_path, net.dense(net.Exp(x)))
    plan = compiled(model, {"x": 20 * net.feed["x"]}, inputs=net.feed)
    assert (len(plan.partitions), plan.rewrites[0].rule) == (1, "exp_with_a_floor")
