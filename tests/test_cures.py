"""Verification and cures, on a target that the CPU backs."""

from collections import Counter

import numpy as np
import pytest
from onnx import TensorProto

import onnx_inlay as inlay
from onnx_inlay.compiler.diagnose import probes
from onnx_inlay.compiler.prepare import passes, prepared
from onnx_inlay.compiler.search import loop
from tests.support import injection, stock
from tests.support.compiling import artifact_of, cpu_ops
from tests.support.cpu_target import CpuTarget, compiled, swapping
from tests.support.nets import Net, dense_model

pytestmark = pytest.mark.usefixtures("in_process")
WRONG_SIN = CpuTarget(tamper=swapping("Sin", "Cos"))


def compile_only(net, folder, outputs, target=None, **options):
    model = net.save(folder, *outputs)
    return inlay.compile(model, artifact_of(model), target or CpuTarget(), **options)


@pytest.mark.slow
def test_injected_faults_are_caught_and_right_runs_are_left_alone(tmp_path):
    faulty = Counter(injection.try_a_fault(seed, tmp_path, CpuTarget) for seed in range(36))
    assert faulty.keys() == {None, "float caught", "quantised caught"}
    assert faulty[None] <= 18
    right = {injection.try_a_right_run(seed, tmp_path, CpuTarget) for seed in range(12)}
    assert right == {"float verified", "quantised verified", "quantised with a ruinous scale"}


def test_a_wrong_kernel_on_a_branch_that_adds_little_is_found(tmp_path):
    net = Net()
    x = net.dense(net.input())
    y = net.dense(net.Add(x, net.Mul(net.Sin(x), 1e-3)))
    assert cpu_ops(compiled(net.save(tmp_path, y), net.feed, WRONG_SIN)) == {"Sin"}


def test_a_chain_from_an_input_follows_a_guilty_node_if_that_saves_a_partition(tmp_path):
    net = Net()
    x = net.dense(net.dense(net.Sin(net.Tanh(net.Neg(net.input())))))
    plan = compiled(net.save(tmp_path, x), net.feed, WRONG_SIN)
    assert (len(plan.npu_partitions), cpu_ops(plan)) == (1, {"Neg", "Tanh", "Sin"})
    assert plan.repairs[0].nodes == ["sin2"]


def test_real_work_does_not_follow_it(tmp_path):
    net = Net()
    plan = compiled(
        net.save(tmp_path, net.dense(net.Sin(net.dense(net.input())))), net.feed, WRONG_SIN
    )
    assert (len(plan.npu_partitions), cpu_ops(plan)) == (2, {"Sin"})


def test_a_build_failure_is_bisected_unless_the_budget_is_spent(tmp_path, monkeypatch):
    net = Net()
    model = net.save(tmp_path, net.dense(net.Sin(net.dense(net.input()))))
    assert cpu_ops(compiled(model, net.feed, CpuTarget(unbuildable={"Sin"}))) == {"Sin"}
    monkeypatch.setattr(loop, "_MOST_BISECTIONS", 0)
    assert cpu_ops(compiled(model, net.feed, CpuTarget(unbuildable={"Sin"}))) == {"MatMul", "Sin"}


def coarse_sin(model):
    """Off by 4%."""
    for node in [node for node in model.graph.node if node.op_type == "Sin"]:
        factor = np.full((4, 64), 1.04, np.float32)
        fault = injection.Fault(node.output[0], factor, "zeros", 0)
        fault._factor = factor
        fault(model)


@pytest.mark.parametrize(("weight", "moves"), [(1.0, True), (0.01, False)])
def test_a_coarse_kernel_costs_a_partition_only_where_it_shows(tmp_path, weight, moves):
    net = Net()
    x = net.dense(net.input())
    y = net.dense(net.Add(x, net.Mul(net.Sin(x), weight)))
    plan = compiled(net.save(tmp_path, y), net.feed, CpuTarget(tamper=coarse_sin))
    assert (bool(plan.repairs), "barely shows" in " ".join(plan.notes)) == (moves, not moves)


def rotary(net, positions):
    angles = net.Mul(
        net.Cast(net.input(name="at", value=positions), to=TensorProto.FLOAT), net.normal(64)
    )
    return net.Mul(net.dense(net.input()), net.Sin(angles))


@pytest.mark.parametrize("start", [2, 8000])
def test_far_positions_are_right_whichever_the_feed_had(tmp_path, start):
    net = Net()
    model = net.save(tmp_path, rotary(net, np.arange(start, start + 4)[:, None]))
    plan = compiled(model, net.feed | {"at": net.feed["at"] + 9000}, CpuTarget(), inputs=net.feed)
    assert (len(plan.npu_partitions), cpu_ops(plan)) == (1, {"Cast", "Mul", "Sin"})


def test_a_counter_too_large_for_fp16_still_counts(tmp_path):
    net = Net()
    count = net.Add(net.input(name="count", value=np.float32([4097, 5001])), 1.0)
    plan = compile_only(net, tmp_path, [count, net.dense(net.input())], inputs=net.feed)
    assert (cpu_ops(plan), plan.verification.status) == ({"Add"}, "verified")


def test_a_feed_of_zeros_is_no_evidence(tmp_path):
    net = Net()
    y = net.Relu(net.dense(net.input()))
    plan = compile_only(
        net,
        tmp_path,
        [y],
        CpuTarget(tamper=swapping("Relu", "Abs")),
        inputs={"x": 0 * net.feed["x"]},
        rewrite=False,
    )
    assert cpu_ops(plan) == {"Relu"}
    assert "seeded values for x" in plan.verification.inputs


@pytest.mark.parametrize(("noise", "status"), [(0.0, "verified"), (1.0, "inconclusive")])
def test_an_output_is_random_only_if_two_runs_differ(tmp_path, noise, status):
    net = Net()
    x, scale = net.input(), net.input(name="scale", value=np.float32([noise]))
    y = net.dense(net.Add(x, net.Mul(net.RandomNormalLike(x), scale)))
    assert compile_only(net, tmp_path, [y], inputs=net.feed).verification.status == status


def best_rows(net):
    table = net.dense(net.input((4000, 64)))
    _, best = net.TopK(net.ReduceMax(table, np.array([1]), keepdims=0), np.array([200]), outputs=2)
    return [best, net.Gather(table, best)]


def test_a_top_k_that_rounding_reorders_needs_no_repair(tmp_path):
    plan = compile_only(net := Net(), tmp_path, best_rows(net), strict=True)
    assert [check.metric for check in plan.verification.outputs] == ["labels", "rows"]


def test_a_demand_binds_rows_that_rounding_reorders(tmp_path):
    with pytest.raises(inlay.VerificationError, match=r"The best was [67]\d\.\d dB"):
        compile_only(net := Net(), tmp_path, best_rows(net), min_snr=90)


def test_a_demand_out_of_reach_fails_with_the_best_that_was_reached(tmp_path):
    model, _ = dense_model(tmp_path)
    with pytest.raises(inlay.VerificationError, match=r"The best was 6\d\.\d dB"):
        inlay.compile(model, artifact_of(model), CpuTarget(), min_snr=90)
    assert not artifact_of(model).exists()


def test_a_demand_moves_the_worst_group_if_no_rule_helps(tmp_path):
    net = Net()
    x = net.dense(net.input())
    model = net.save(tmp_path, net.dense(net.Add(x, net.Mul(net.Sin(x), 0.01))))
    target = CpuTarget(tamper=coarse_sin)
    reached = compiled(model, net.feed, target).verification.snr_db
    plan = compiled(model, net.feed, target, min_snr=reached + 0.7)
    assert cpu_ops(plan) == {"Sin"}


class Unsteady(CpuTarget):
    """Fails the first time that one method is called."""

    def __init__(self, method):
        super().__init__()
        self._pending = {method}

    def check(self):
        return "compile-only" if self._first("check") else "emulator"

    def survey(self, piece):
        assert not self._first("survey")
        return super().survey(piece)

    def run(self, model, feeds):
        assert not self._first("run")
        return super().run(model, feeds)

    def _first(self, method):
        first, self._pending = method in self._pending, self._pending - {method}
        return first


@pytest.mark.parametrize("method", ["check", "survey", "run"])
def test_a_failure_that_does_not_repeat_is_blamed_on_nothing(tmp_path, method):
    model, _ = dense_model(tmp_path)
    plan = inlay.compile(model, artifact_of(model), Unsteady(method))
    assert (plan.verification.status, plan.repairs) == ("verified", [])


class Elsewhere(CpuTarget):
    host, wrong = "emulator", False

    def check(self):
        return self.host

    def run(self, model, feeds):
        outputs = super().run(model, feeds)
        is_wrong = self.wrong and model.name != "model.onnx"
        return [{name: -x if is_wrong else x for name, x in feed.items()} for feed in outputs]


def test_a_host_that_could_not_run_is_asked_again_and_a_demand_fails_on_it(tmp_path):
    model, target = dense_model(tmp_path)[0], Elsewhere()
    target.host = "compile-only"
    for demand in ({"strict": True}, {"min_snr": 20}):
        with pytest.raises(inlay.VerificationError, match="cannot be met"):
            inlay.compile(model, artifact_of(model), target, **demand)
    target.host = "emulator"
    assert inlay.compile(model, artifact_of(model), target).verification.status == "verified"


def test_an_emulators_pass_does_not_stand_in_for_a_devices(tmp_path, monkeypatch):
    model, target = dense_model(tmp_path)[0], Elsewhere()
    assert not inlay.compile(model, artifact_of(model), target).repairs
    monkeypatch.setattr("platform.node", lambda: "a phone")
    target.host, target.wrong = "npu", True
    assert inlay.compile(model, artifact_of(model), target).repairs


class RunsOnlyWhole(CpuTarget):
    def run(self, model, feeds):
        outputs = super().run(model, feeds)
        has_both_ends = all(op in model.read_bytes() for op in (b"Relu", b"Sigmoid"))
        assert has_both_ends
        assert len(outputs[0]) == 1
        return outputs


def test_groups_that_cannot_run_alone_make_the_result_inconclusive(tmp_path):
    net = Net()
    y = net.Sigmoid(net.dense(net.Tanh(net.dense(net.Relu(net.input())))))
    found = compile_only(net, tmp_path, [y], RunsOnlyWhole()).verification
    assert (found.status, "could not be checked alone" in found.reason) == ("inconclusive", True)


def test_a_model_swapped_while_it_is_prepared_never_enters_the_cache(tmp_path, monkeypatch):
    model, feed = dense_model(tmp_path)

    def swapped(*arguments):
        dense_model(tmp_path, seed=1)
        return passes.write_prepared(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(prepared, "write_prepared", swapped)
        with pytest.raises(inlay.ModelError, match="changed while"):
            inlay.plan(model, CpuTarget())
    compiled(dense_model(tmp_path)[0], feed, CpuTarget(), verify=False)


def test_a_fault_in_preparation_does_not_excuse_itself(tmp_path, monkeypatch):
    real = passes.optimised

    def spoiling(*arguments):
        model = real(*arguments)
        model.graph.node[-1].op_type = "Sin"
        return model

    monkeypatch.setattr(passes, "optimised", spoiling)
    assert "changed its answers" in compiled(*dense_model(tmp_path), CpuTarget()).notes[0]


def test_the_score_is_against_the_source_with_its_accuracy_level(tmp_path):
    net = Net()
    packed, scales = net.random.integers(0, 255, (64, 2, 16), np.uint8), net.normal(128, scale=0.1)
    settings = {"K": 64, "N": 64, "bits": 4, "block_size": 32, "domain": "com.microsoft"}
    model = net.model(net.MatMulNBits(net.input(), packed, scales, accuracy_level=4, **settings))
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())

    def exactly(piece):
        next(a for a in piece.graph.node[0].attribute if a.name == "accuracy_level").i = 0

    found = inlay.compile(
        path, out := artifact_of(path), CpuTarget(tamper=exactly), inputs=net.feed
    ).verification
    actual = CpuTarget().run(out, [net.feed])[0].values()
    assert found.snr_db == pytest.approx(stock.snr(stock.on_cpu(path, net.feed), actual), abs=0.1)
    assert "without its accuracy_level" in found.reason


def test_an_overflow_is_cured_in_every_copy_though_only_one_ran_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(probes, "_MOST_BYTES_ALONE", 0)
    net = Net()
    x = net.input()
    for gain in (1.0, 900.0, 2000.0, 3000.0):
        x = net.Mul(net.dense(x), gain)
        mean = net.ReduceMean(net.Pow(x, 2.0), np.int64([1]))
        x = net.Div(x, net.Sqrt(mean))
    plan = compiled(net.save(tmp_path, x), net.feed, CpuTarget(), rewrite=False)
    assert (plan.verification.status, len(plan.blockers)) == ("verified", 1)
    assert "overflow fp16" in plan.repairs[0].fault


def test_a_comparison_that_an_old_opset_gives_no_shape_stays_on_the_npu(tmp_path):
    net = Net(opset=15)
    x = net.dense(net.input())
    model = net.save(tmp_path, net.dense(net.Where(net.GreaterOrEqual(x, 0.0), x, net.Tanh(x))))
    assert not cpu_ops(compiled(model, net.feed, CpuTarget()))


def test_a_long_signal_after_a_selection_is_not_compared_as_a_set(tmp_path):
    """Rounding ruins each sample, and leaves the set of them much as it was."""
    net = Net()
    wave = net.Sin(net.MatMul(net.input((1, 64)), net.normal(64, 4000, scale=300)))
    kept = net.Greater(net.input((4000,), "gate"), 0.0)
    model = net.save(tmp_path, net.Compress(wave, kept))
    plan = inlay.compile(model, artifact_of(model), CpuTarget(), inputs=net.feed)
    assert (plan.verification.outputs[0].metric, "Sin" in cpu_ops(plan)) == ("snr", True)
