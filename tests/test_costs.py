"""The numbers in a report, against counts that share no code with them."""

import re

import numpy as np
import pytest

import onnx_inlay as inlay
from onnx_inlay.report import text
from tests.support import cpu_target
from tests.support.compiling import CHIP
from tests.support.cpu_target import CpuTarget
from tests.support.nets import Net

in_process = pytest.mark.usefixtures("in_process")
CONTRIB = {"domain": "com.microsoft"}


def macs(folder, net, output):
    plan = inlay.plan(net.save(folder, output), CpuTarget(), rewrite=False)
    assert sum(node.macs for node in plan.nodes) == sum(part.macs for part in plan.partitions)
    return plan.nodes[-1].macs


def inputs(net, *shapes):
    return [net.input(shape, f"x{index}") for index, shape in enumerate(shapes)]


@in_process
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bij,bjk->bik", [(2, 3, 5), (2, 5, 7)]),
        ("bhwc,hkc->bhwk", [(2, 3, 5, 7), (3, 11, 7)]),
        ("...ij,...kj", [(2, 1, 3, 5), (1, 4, 7, 5)]),
        ("i,j->ij", [(3,), (5,)]),
    ],
)
def test_einsum_costs_as_many_products_as_it_sums(tmp_path, equation, shapes):
    net = Net()
    products = np.einsum(equation, *map(np.ones, shapes)).sum()
    assert macs(tmp_path, net, net.Einsum(*inputs(net, *shapes), equation=equation)) == products


def four_bits(net):
    weights = np.zeros((48, 2, 16), np.uint8), np.ones(96, "f")
    return net.MatMulNBits(net.input((3, 64)), *weights, K=64, N=48, block_size=32, **CONTRIB)


def recurrent(op_type, gates):
    def build(net):
        weights = net.normal(2, gates * 8, 6), net.normal(2, gates * 8, 8)
        x, settings = net.input((5, 3, 6)), {"hidden_size": 8, "direction": "bidirectional"}
        return getattr(net, op_type)(x, *weights, **settings)

    return build, 2 * 5 * 3 * gates * 8 * (6 + 8)


def cross_attention(net):
    values = inputs(net, (2, 5, 32), (2, 7, 32), (2, 7, 32))
    return net.MultiHeadAttention(*values, num_heads=4, **CONTRIB)


def projecting_attention(net):
    weights = net.normal(32, 96), net.normal(96)
    return net.Attention(net.input((2, 5, 32)), *weights, num_heads=4, **CONTRIB)


def standard_attention(net):
    net.opset = 23
    return net.Attention(*inputs(net, (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)))


def branches(net):
    x, small, large = net.input(), Net(prefix="small"), Net(prefix="large")
    bodies = small.graph(small.dense(x)), large.graph(large.dense(large.dense(x)))
    flag = net.input(name="flag", value=np.array(True))
    return net.If(flag, then_branch=bodies[0], else_branch=bodies[1])


def loop(net):
    body = Net(prefix="body")
    body.input(name="trip", value=np.array(0))
    going = body.Identity(body.input(name="going", value=np.array(True)))
    graph = body.graph(going, body.dense(body.input(name="state")))
    return net.Loop(np.array(6), np.array(True), net.input(), body=graph)


SCORES_AND_SUM = 2 * (2 * 4 * 5 * 7 * 8)  # batch, heads, queries, keys, head size


@in_process
@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (four_bits, 3 * 64 * 48),
        recurrent("RNN", 1),
        recurrent("GRU", 3),
        recurrent("LSTM", 4),
        # These two are spelt out, so the queries' scale and the Softmax count too.
        (cross_attention, SCORES_AND_SUM + 2 * 5 * 32 + 2 * 4 * 5 * 7),
        (projecting_attention, 2 * 5 * 32 * (96 + 1) + 2 * 4 * 5 * 5 * (2 * 8 + 1)),
        (standard_attention, SCORES_AND_SUM),
        (branches, 2 * 4 * 64 * 64),
        (loop, 6 * 4 * 64 * 64),
    ],
)
def test_a_contraction_costs_what_its_definition_says(tmp_path, build, expected):
    net = Net()
    assert macs(tmp_path, net, build(net)) == expected


@in_process
def test_a_share_that_rests_on_a_free_size_states_it(tmp_path):
    net = Net()
    free = net.dense(net.input((300, 64), "free", declared=("length", 64)))
    model, dims = net.save(tmp_path, net.dense(net.input()), free), {"length": "dynamic"}
    assert "which is a guess" in inlay.plan(model, CpuTarget(), dims=dims).notes[0]
    plan = inlay.plan(model, CpuTarget(), dims=dims, inputs=net.feed)
    assert "'free' at [300, 64]" in plan.notes[0]
    assert plan.to_dict()["npu_share"] == pytest.approx(4 / 304)


@in_process
def test_a_quantised_unit_that_ran_in_float_is_in_the_summary_with_the_bytes_that_it_adds(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.qdq(net.Tanh(net.qdq(net.dense(net.input())))))
    plans = [
        cpu_target.compiled(model, net.feed, CpuTarget(refuses_quantised=ops))
        for ops in ((), {"Tanh"})
    ]
    assert "1 quantised node in float" in text.overview(plans[1], short=True)
    assert plans[1].partitions[0].output_bytes - plans[0].partitions[0].output_bytes == 4 * 64 * 4


@pytest.mark.plugin
def test_counts_agree_everywhere(tmp_path):
    net = Net()
    x = net.input()
    for _ in range(3):
        between = net.Transpose(net.Transpose(net.Cosh(net.Tanh(net.dense(x)))))
        x = net.Sinh(net.Concat(between, net.Identity(between), axis=0))
    plan = inlay.plan(net.save(tmp_path, x), CHIP, rewrite=False)
    on_cpu = sorted(node.name for node in plan.nodes if node.device == "cpu")
    listed = (name for group in (*plan.blockers, *plan.left_on_cpu) for name in group.nodes)
    assert sorted(listed) == on_cpu
    shown = " ".join(text.overview(plan).split())
    counts = [int(count) for count in re.findall(r"in (\d+) partition", shown)[:2]]
    assert (counts[0], sum(counts)) == (len(plan.npu_partitions), len(plan.partitions))
    assert f"The CPU runs {len(on_cpu)} of {len(plan.nodes)} nodes" in shown
