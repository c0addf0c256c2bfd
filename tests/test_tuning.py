"""What tuning keeps and what it takes back, on a target whose times are made up."""

import numpy as np
import pytest

import onnx_inlay as inlay
from onnx_inlay.compiler.rewrite import library
from onnx_inlay.compiler.rewrite.builder import Budget
from onnx_inlay.compiler.rewrite.rule import rule
from onnx_inlay.report import text
from tests.support.compiling import cpu_ops
from tests.support.cpu_target import TimedTarget, compiled, swapping
from tests.support.nets import Net

pytestmark = pytest.mark.usefixtures("in_process")


def layers(folder, activation, count=3):
    net = Net()
    x = net.input()
    for _ in range(count):
        x = activation(net, net.dense(x))
    return net.save(folder, net.dense(x)), net.feed


def squared(net, x):
    return net.Pow(net.Cos(x), 2.0)


def rules(plan):
    return [rewrite.rule for rewrite in plan.rewrites]


def test_a_faster_form_is_kept_in_every_copy_and_the_report_gives_its_gain(tmp_path):
    plan = compiled(*layers(tmp_path, squared), TimedTarget({"Pow": 500, "Mul": 20}))
    assert [(each.rule, each.saved_us) for each in plan.rewrites] == [("plain_power", 3 * 480)]
    assert (plan.speed.untuned_us, plan.speed.estimate_us) == (1507, 67)
    assert (plan.verification.status, plan.repairs) == ("verified", [])
    assert "1,507 us" in text.overview(plan)


@pytest.mark.parametrize(
    ("product", "options"),
    [(490, {}), (900, {}), (20, {"speed": "estimate"}), (20, {"rewrite": False})],
    ids=["within the noise", "slower", "not asked for", "no rewrites"],
)
def test_a_form_is_not_taken(tmp_path, product, options):
    target = TimedTarget({"Pow": 500, "Mul": product})
    plan = compiled(*layers(tmp_path, squared), target, **options)
    assert (plan.rewrites, plan.speed.estimate_us) == ([], 1507)


@pytest.mark.parametrize("flaw", [{"refuses": {"Mul"}}, {"tamper": swapping("Mul", "Add")}])
def test_a_faster_form_that_is_refused_or_wrong_is_taken_back(tmp_path, flaw):
    plan = compiled(*layers(tmp_path, squared), TimedTarget({"Pow": 500}, **flaw))
    assert (plan.rewrites, cpu_ops(plan), plan.verification.status) == ([], set(), "verified")


def test_accuracy_is_not_traded_for_speed(tmp_path, monkeypatch):
    @rule("Tanh", exact=False, for_speed=True)
    def roughly(node, op):
        return op.Sigmoid(node.x * 2.02) * 2.0 - 1.0

    monkeypatch.setattr(library, "RULES", (roughly,))
    model, feed = layers(tmp_path, lambda net, x: net.Tanh(x))
    target = TimedTarget({"Tanh": 500})
    assert rules(inlay.plan(model, target, speed="tune")) == ["roughly"]
    assert not compiled(model, feed, target, least_snr=55).rewrites


def test_of_two_cures_the_faster_is_taken_and_priced(tmp_path, monkeypatch):
    @rule("Neg")
    def by_product(node, op):
        return node.x * -1.0

    @rule("Neg")
    def by_difference(node, op):
        return 0.0 - node.x

    monkeypatch.setattr(library, "RULES", (by_product, by_difference))
    model, feed = layers(tmp_path, lambda net, x: net.Neg(x), count=1)
    for slow, expected in ("Mul", "by_difference"), ("Sub", "by_product"):
        target = TimedTarget({"Mul": 40, "Sub": 40, slow: 90}, tamper=swapping("Neg", "Abs"))
        (found,) = compiled(model, feed, target).rewrites
        assert (found.rule, found.saved_us) == (expected, -39)


def test_repeated_blocks_are_estimated_once_and_ranked(tmp_path):
    def estimates_for(count):
        target = TimedTarget({"MatMul": 10, "Pow": 500, "Mul": 600})
        plan = compiled(*layers(tmp_path, squared, count), target, cache=False)
        return target.estimates, plan.speed.slowest[0]

    (few, _), (many, slowest) = estimates_for(4), estimates_for(12)
    assert (many, slowest.estimate_us) == (few, 511)
    assert slowest.copies >= 11


def test_all_rules_share_one_budget_of_nodes(tmp_path, monkeypatch):
    @rule("Neg")
    def lengthy(node, op):
        x = node.x
        for _ in range(41):
            x = 0.0 - x
        return x

    monkeypatch.setattr(library, "RULES", (lengthy,))
    monkeypatch.setattr(Budget.__new__, "__defaults__", (100, 1 << 20))
    model, _ = layers(tmp_path, lambda net, x: net.Neg(x))
    plan = inlay.plan(model, TimedTarget({}, refuses={"Neg"}))
    assert [len(each.nodes) for each in plan.rewrites] == [2]
    assert "it would add over" in plan.blockers[0].next_step


def test_an_op_with_no_cost_is_priced_by_its_relative_or_by_its_bytes(tmp_path):
    def saved_us(activation, times, uncosted):
        net = Net()
        model = net.save(tmp_path, activation(net, net.input((450, 500))))
        target = TimedTarget(times | {uncosted: 0}, uncosted={uncosted})
        return sum(each.saved_us for each in inlay.plan(model, target, speed="tune").rewrites)

    def rms_norm(net, x):
        return net.Div(x, net.Sqrt(net.ReduceMean(net.Mul(x, x), np.array([1]))))

    times = {"Div": 500, "LayerNormalization": 200}
    assert saved_us(rms_norm, times, "SimplifiedLayerNormalization") == 503 - 200
    # It reads 450,000 bytes of fp16 and writes as many, at 45,000 a microsecond.
    assert saved_us(squared, {"Pow": 500}, "Mul") == 500 - 20
