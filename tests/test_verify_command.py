"""`inlay verify` and `--reference`, and the faults of the real plugin that one feed misses."""

import json

import numpy as np
import pytest

import onnx_inlay as inlay
from onnx_inlay.compiler.execution.npu import Npu
from tests.support import stock
from tests.support.compiling import CHIP, artifact_of, command, compiled, cpu_ops
from tests.support.nets import Net, dense_model

pytestmark = [pytest.mark.plugin, pytest.mark.usefixtures("in_process")]


def test_a_right_artifact_passes_and_a_wrong_one_exits_1(tmp_path):
    net = Net(opset=10)  # the plugin ignores Clip's attributes
    x = net.input()
    boxes = net.Mul(net.Sigmoid(net.dense(x)), 640.0)
    model = net.save(tmp_path, net.Concat(boxes, net.Clip(x, min=0.0, max=1.0), axis=1))
    np.savez(feed := tmp_path / "feed.npz", **net.feed)
    checking = "verify", artifact_of(model), "--source", model, "--inputs", feed
    inlay.compile(model, artifact_of(model), CHIP, verify=False)
    (check,) = json.loads(command(*checking, "--json", status=1).stdout)["outputs"]
    actual = stock.with_plugin(artifact_of(model), net.feed)
    assert check["score"] == pytest.approx(
        stock.snr(stock.on_cpu(model, net.feed), actual), abs=0.1
    )
    assert (check["score"] > 40, check["passed"]) == (True, False)
    inlay.compile(model, artifact_of(model), CHIP)
    assert "  ok      concat4_out: " in command(*checking).stdout


def test_only_a_real_npu_is_timed_and_the_source_must_match(tmp_path, monkeypatch):
    model, _ = dense_model(tmp_path)
    inlay.compile(model, artifact := artifact_of(model), CHIP, verify=False)
    assert inlay.verify(artifact, model).latency_seconds is None
    monkeypatch.setattr(Npu, "host", lambda _: "npu")
    assert inlay.verify(artifact, model).latency_seconds.keys() == {"npu", "cpu"}
    with pytest.raises(inlay.ArtifactError, match="not an artifact"):
        inlay.verify(model, model)
    with pytest.raises(inlay.InputError, match="different inputs or outputs"):
        inlay.verify(artifact, dense_model(tmp_path, layers=3)[0])


def test_the_loss_from_quantisation_is_told_apart_and_traced(tmp_path):
    models = []
    for name in ("float.onnx", "quantised.onnx"):
        net = Net()
        x = net.MatMul(net.input((25, 64)), net.normal(64, 64, scale=0.1), name="first")
        x = net.qdq(x, scale=4.0) if name != "float.onnx" else x  # far too coarse
        net.MatMul(x, net.normal(64, 10), name="second")
        net.nodes[-1].output[0] = "logits"
        models.append(net.save(tmp_path, "logits", name=name))
    plan = compiled(models[1], net.feed, inputs=net.feed, reference=models[0], least_snr=10)
    wanted, found = (stock.on_cpu(model, net.feed, level=0)[0] for model in models)
    (loss,) = plan.verification.quantisation.outputs
    assert loss.source_top1 == (wanted.argmax(1) == found.argmax(1)).mean()
    assert loss.source_db == pytest.approx(stock.snr([wanted], [found]), abs=0.1)
    assert plan.verification.quantisation.growth[0].node == "second"
    assert "quantisation hurt" in plan.verification.reason


def test_a_negative_index_is_right_although_the_feed_had_none(tmp_path):
    net = Net()
    at = net.input(name="at", value=np.array([[1], [3]]))
    model = net.save(
        tmp_path, net.dense(net.ScatterND(net.dense(net.input()), at, net.normal(2, 64)))
    )
    plan = compiled(model, net.feed | {"at": np.array([[-1], [0]])}, inputs=net.feed)
    assert (len(plan.npu_partitions), cpu_ops(plan), plan.repairs) == (1, set(), [])


def test_mod_is_right_far_from_the_feed(tmp_path):
    net = Net()
    rows = net.Mod(net.input(name="at", value=np.arange(100, 108)), np.array(4))
    model = net.save(tmp_path, net.dense(net.Gather(net.input(), rows)))
    plan = compiled(model, net.feed | {"at": np.arange(5001, 5009)}, inputs=net.feed)
    assert ([rewrite.rule for rewrite in plan.rewrites], cpu_ops(plan)) == (
        ["mod_by_division"],
        set(),
    )


def test_integers_that_could_pass_32_bits_move_unless_a_range_rules_that_out(tmp_path):
    net = Net()
    hashed = net.Mul(net.input(name="ids", value=np.arange(100, 108)), np.array(1009))
    model = net.save(tmp_path, hashed, net.dense(net.input()))
    plan = compiled(model, net.feed | {"ids": np.arange(8) + 3_000_000}, inputs=net.feed)
    assert (cpu_ops(plan), plan.verification.hazards) == ({"Mul"}, [])
    plan = compiled(model, net.feed, inputs=net.feed, range={"ids": (0, 50_000)})
    (hazard,) = plan.verification.hazards
    assert (cpu_ops(plan), "'ids' up to 16,777,216" in hazard.condition) == (set(), True)
