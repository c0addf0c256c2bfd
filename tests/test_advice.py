"""What a report says to do. Advice that names a flag is followed, and must work."""

import re
from pathlib import Path

import numpy as np
import pytest

import onnx_inlay as inlay
from onnx_inlay.report import advice, text
from tests.support import cpu_target
from tests.support.compiling import CHIP, artifact_of
from tests.support.cpu_target import CpuTarget, swapping
from tests.support.nets import Net, split_model

plugin, in_process = pytest.mark.plugin, pytest.mark.usefixtures("in_process")


def step_for(plan):
    return next(node.next_step for node in plan.nodes if node.device == "cpu")


def is_whole(plan):
    return [partition.device for partition in plan.partitions] == ["npu"]


@plugin
def test_a_rule_that_was_off_is_named_and_dropping_the_flag_applies_it(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.Pad(net.dense(net.input()), np.int64([0, 2, 0, 2]), mode="wrap"))
    (blocker,) = inlay.plan(model, CHIP, rewrite=False).blockers
    rule = re.match(
        r"Drop --no-rewrite, so that the rule (\w+) is tried on it\.", blocker.next_step
    )
    plan = inlay.plan(model, CHIP)
    assert (is_whole(plan), plan.rewrites[0].rule) == (True, rule[1])


def dense(net):
    return net.dense(net.input())


@plugin
def test_a_chip_without_floats_is_said_to_be_no_use_until_the_model_is_quantised(tmp_path):
    net = Net()
    model = net.save(tmp_path, dense(net))
    chip, flags = inlay.Qnn("SM7325"), {"inputs": net.feed, "speed": "off"}
    plan = inlay.compile(model, artifact_of(model), chip, **flags)
    first_line = text.overview(plan, short=True).partition("\n")[0]
    assert ("no use on SM7325" in first_line, "--quantize" in first_line) == (True, True)
    assert "Verified" not in text.overview(plan)
    assert inlay.plan(model, chip, quantize="auto", **flags).npu_share == 1


@plugin
def test_weights_too_wide_for_an_old_chip_are_found_by_asking_about_narrower_ones(tmp_path):
    def quantised(dtype):
        net = Net()
        steps = net.random.integers(-100, 100, (64, 64)).astype(dtype)
        weight = net.DequantizeLinear(steps, 1e-3, dtype(0))
        return net.save(tmp_path, net.qdq(net.MatMul(net.qdq(net.input()), weight)))

    (blocker,) = inlay.plan(quantised(np.int16), chip := inlay.Qnn("QCM6490")).blockers
    assert "takes it with 8-bit weights" in blocker.cause
    assert "--quantize w8a16" in blocker.next_step
    plan = inlay.plan(quantised(np.int8), chip)
    assert plan.npu_share == 1
    assert "uint16[4, 64], constant int8[64, 64]" in " ".join(
        text.stories(plan, ["MatMul"]).split()
    )


@plugin
def test_a_float_node_in_a_quantised_model_is_not_told_to_quantise_the_model(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.Tanh(net.dense(net.lpbq_matmul(net.input()))))
    causes = " ".join(each.cause for each in inlay.plan(model, inlay.Qnn("QCM6490")).blockers)
    assert ("left this node in float" in causes, "must be quantised" in causes) == (True, False)


@in_process
def test_the_report_says_what_an_unverified_or_an_older_plan_risks(tmp_path):
    net = Net()
    model = net.save(tmp_path, dense(net))
    plan = inlay.compile(model, artifact_of(model), CpuTarget(), verify=False)
    assert "may be wrong with no sign" in text.overview(plan)
    assert "earlier release" not in text.overview(plan)
    stored = Path(__file__).with_name("plan_format_1.json").read_text()
    assert "verified by an earlier release" in text.overview(inlay.Plan.from_json(stored))


@in_process
def test_one_cause_is_one_blocker_and_its_repair_names_what_moved(tmp_path):
    net = Net()
    x = net.input()
    for width in (64, 32, 16):
        x = net.MatMul(net.Tanh(net.dense(x, width)), net.normal(width, width // 2, scale=0.2))
    model, target = net.save(tmp_path, x), CpuTarget(tamper=swapping("Tanh", "Sigmoid"))
    plan = cpu_target.compiled(model, net.feed, target, rewrite=False)
    (blocker,) = plan.blockers
    assert (blocker.nodes, blocker.partitions_saved) == (["tanh1", "tanh4", "tanh7"], 3)
    assert sorted(name for repair in plan.repairs for name in repair.changed) == blocker.nodes

    assert "Pass --save-failures DIR" in blocker.next_step
    inlay.compile(model, artifact_of(model), target, save_failures=tmp_path / "failures")
    assert any(tmp_path.glob("failures/**/*.onnx"))


@in_process
def test_the_blocker_with_the_compute_comes_first_and_the_cpu_alone_is_advised(tmp_path):
    net = Net()
    x = net.Tanh(net.Sinh(net.Tanh(net.Sinh(net.Tanh(net.input((4, 256)))))))
    model, target = net.save(tmp_path, net.dense(x, 256)), CpuTarget(refuses={"Sinh", "MatMul"})
    plan = inlay.plan(model, target, rewrite=False)
    assert [blocker.op_type for blocker in plan.blockers] == ["MatMul", "Sinh"]
    (note,) = advice.notes(plan)
    assert ("CPU alone is probably the better" in note, "--max-partitions 0" in note) == (
        True,
        True,
    )
    assert not inlay.plan(model, target, rewrite=False, max_partitions=0).npu_partitions


@in_process
def test_a_rule_that_was_undone_says_why(tmp_path):
    plan = inlay.plan(split_model(tmp_path)[0], CpuTarget(refuses={"Softsign", "Div", "Abs"}))
    assert re.match(r"The rule \w+ was tried, but .*(Abs|Div)", plan.blockers[0].next_step)


@in_process
def test_the_text_says_how_to_see_what_it_cut_short(tmp_path):
    net, ops = Net(), ["Sinh", "Cosh", "Asin", "Acos", "Softsign"]
    x = net.input()
    for op_type in ops * 2:
        x = getattr(net, op_type)(net.dense(x))
    plan = inlay.plan(net.save(tmp_path, x), CpuTarget(refuses=set(ops)), rewrite=False)
    assert "--all shows the rest" in text.overview(plan)
    whole = text.overview(plan, whole=True)
    assert all(name in whole for blocker in plan.blockers for name in blocker.nodes)
    assert ("--all" in whole, " more" in whole) == (False, False)
