"""Fusions stay whole behind a CPU op. "built" comes from the plugin's own trace."""

import subprocess

import numpy as np
import pytest

from onnx_inlay.compiler.partition import batches
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.isolation import call_in_child
from onnx_inlay.targets.protocol import node_name
from tests.support import stock
from tests.support.compiling import (
    CHIP,
    compiled_as_written,
    cpu_ops,
    fusions,
    planned_as_written,
)
from tests.support.nets import Net

pytestmark = pytest.mark.plugin
LPBQ_MATMUL, LPBQ_GEMM = "LowPowerBlockQuantizedMatMulFusion", "LowPowerBlockQuantizedGemmFusion"


def rearranged(net, x, split, order, merged):
    return net.Reshape(net.Transpose(net.Reshape(x, np.array(split)), perm=order), np.array(merged))


def space_to_depth(net, x):
    packed = rearranged(net, x, [1, 8, 4, 2, 4, 2], [0, 3, 5, 1, 2, 4], [1, 32, 4, 4])
    return net.conv(packed, 32, 8)


def channel_shuffle(net, x):
    first = net.Transpose(x, perm=[0, 3, 1, 2])
    shuffled = rearranged(net, first, [1, 2, 4, 8, 8], [0, 2, 1, 3, 4], [1, 8, 8, 8])
    return net.Tanh(net.Transpose(shuffled, perm=[0, 2, 3, 1]))


PATTERNS = {
    LPBQ_MATMUL: ((4, 64), Net.lpbq_matmul),
    LPBQ_GEMM: ((4, 64), Net.lpbq_gemm),
    "LayerNormFusion": ((1, 4, 64), Net.layer_norm),
    "GeluFusion": ((4, 64), Net.gelu),
    "ReshapeGemmFusionGroup": ((1, 4, 64), lambda net, x: net.Add(net.dense(x), net.normal(64))),
    "SpaceToDepthFusion": ((1, 8, 8, 8), space_to_depth),
}


@pytest.mark.parametrize("kind", PATTERNS)
@pytest.mark.usefixtures("in_process")
def test_a_fusion_after_a_cpu_op_is_built_whole(tmp_path, kind):
    shape, pattern = PATTERNS[kind]
    net = Net(opset=21 if kind in (LPBQ_MATMUL, LPBQ_GEMM) else 14)
    model = net.save(tmp_path, pattern(net, net.blocker(net.Tanh(net.input(shape)))))
    plan = compiled_as_written(model, net.feed)
    assert fusions(plan, "built")[kind] == 1
    assert (len(plan.npu_partitions), cpu_ops(plan), plan.repairs) == (2, {"Softsign"}, [])


@pytest.mark.slow
def test_channel_shuffle_stays_whole_although_the_plugin_never_builds_it(tmp_path):
    net = Net()
    model = net.model(channel_shuffle(net, net.Tanh(net.input((1, 8, 8, 8)))))
    for position, node in enumerate(model.graph.node):
        node.name = node_name(position)
    all_npu = Skeleton(model.SerializeToString(), tmp_path)
    assert "ChannelShuffleFusion" in {g.fusion for g in call_in_child(CHIP.survey, all_npu)}
    assert call_in_child(CHIP.build, all_npu, tmp_path / "built.onnx") == []

    net = Net()
    shuffled = channel_shuffle(net, net.blocker(net.Tanh(net.input((1, 8, 8, 8)))))
    plan = compiled_as_written(net.save(tmp_path, shuffled), net.feed)
    assert {(node.device, node.partition) for node in plan.nodes[2:]} == {("npu", 2)}


def test_the_stock_plugin_cannot_compile_lpbq_after_a_cpu_op(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.lpbq_matmul(net.blocker(net.Tanh(net.input()))))
    with pytest.raises(subprocess.CalledProcessError):
        stock.with_plugin(model, net.feed)


@pytest.mark.usefixtures("in_process")
def test_mixed_fusions_between_several_blockers_are_all_built(tmp_path):
    net = Net()
    x = net.lpbq_gemm(net.input(), from_float=True)
    x = net.lpbq_matmul(net.Sinh(net.Tanh(x)), from_float=True)
    x = net.Add(net.lpbq_gemm(net.Trilu(x)), net.lpbq_matmul(x))
    plan = compiled_as_written(net.save(tmp_path, x), net.feed)
    assert fusions(plan, "built") == {LPBQ_MATMUL: 2, LPBQ_GEMM: 2}
    assert (len(plan.npu_partitions), cpu_ops(plan)) == (3, {"Sinh", "Trilu"})
    assert any(fusion.split_by_units for fusion in plan.fusions)


@pytest.mark.slow
def test_one_lpbq_weight_serves_two_matmuls(tmp_path):
    net = Net()
    weight = net.lpbq_weight()
    x = net.lpbq_matmul(net.Tanh(net.lpbq_matmul(net.input(), weight)), weight)
    plan = compiled_as_written(net.save(tmp_path, x), net.feed)
    assert fusions(plan, "built") == {LPBQ_MATMUL: 2}
    assert (len(plan.npu_partitions), cpu_ops(plan)) == (1, set())


@pytest.mark.slow
def test_a_fusion_in_a_cycle_is_demoted_and_its_units_are_placed_alone(tmp_path):
    net = Net()
    x = net.Tanh(net.input())
    scaled = net.Div(x, 2**0.5)
    product = net.Mul(x, net.Add(net.Erf(scaled), 1.0))
    result = net.Mul(product, net.Sinh(net.ReduceMax(scaled, keepdims=0)))
    plan = compiled_as_written(net.save(tmp_path, result), net.feed)
    assert ["cycle" in fusion.reason for fusion in plan.fusions] == [True]
    assert (len(plan.npu_partitions), cpu_ops(plan)) == (2, {"Sinh", "Erf"})


@pytest.mark.usefixtures("in_process")
def test_pinning_one_member_demotes_the_fusion_and_keeps_the_rest_on_the_npu(tmp_path):
    net = Net(opset=14)
    plan = compiled_as_written(
        net.save(tmp_path, net.layer_norm(net.input((1, 4, 64)))), net.feed, cpu="Sqrt"
    )
    assert fusions(plan, "demoted") == {"LayerNormFusion": 1}
    assert cpu_ops(plan) == {"Sqrt"}


@pytest.mark.slow
def test_a_weight_that_the_plugin_cannot_dequantise_is_baked_and_never_crosses(tmp_path):
    net = Net()
    plan = compiled_as_written(
        net.save(tmp_path, net.Add(net.input((64, 64)), net.lpbq_weight())), net.feed
    )
    assert [(part.device, part.input_bytes) for part in plan.partitions] == [("npu", 64 * 64 * 4)]


@pytest.mark.usefixtures("in_process")
def test_surveying_in_batches_splits_no_fusion(tmp_path, monkeypatch):
    net = Net()
    x = net.input((1, 4, 64))
    for _ in range(4):
        x = net.Add(net.dense(net.blocker(net.lpbq_matmul(x))), net.normal(64))
    model = net.save(tmp_path, x)
    at_once = planned_as_written(model, CHIP)
    monkeypatch.setattr(batches, "_BATCH_BYTES", 1)
    monkeypatch.setattr(batches, "_HEAVY_BYTES", 1000)
    assert planned_as_written(model, CHIP) == at_once
    assert fusions(at_once, "planned")[LPBQ_MATMUL] == 4
