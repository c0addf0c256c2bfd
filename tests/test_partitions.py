"""Which partitions are kept, where the cuts land, and what is built again."""

import numpy as np
import pytest

import onnx_inlay as inlay
from tests.support.compiling import (
    CHIP,
    artifact_of,
    compiled_as_written,
    cpu_ops,
    planned_as_written,
)
from tests.support.faulty import Faulty
from tests.support.nets import Net, split_model

pytestmark = [pytest.mark.plugin, pytest.mark.usefixtures("in_process")]


def test_a_partition_that_only_moves_data_goes_back_to_the_cpu(tmp_path):
    net = Net()
    x = net.blocker(net.Transpose(net.blocker(net.dense(net.input()))))
    model = net.save(tmp_path, x)
    assert cpu_ops(planned_as_written(model, CHIP)) == {"Softsign", "Transpose"}
    assert len(planned_as_written(model, CHIP, keep_idle=True).npu_partitions) == 2


def test_max_partitions_keeps_those_with_the_most_compute(tmp_path):
    net = Net()
    x = net.dense(net.blocker(net.Tanh(net.input())))
    plan = compiled_as_written(
        net.save(tmp_path, net.Relu(net.blocker(x))), net.feed, max_partitions=1
    )
    assert [node.op_type for node in plan.nodes if node.device == "npu"] == ["MatMul"]


def test_max_partitions_refuses_to_strand_what_only_the_npu_can_run(tmp_path):
    net = Net()
    x = net.input(value=np.ones((4, 4), np.uint32))
    model = net.save(tmp_path, net.ArgMax(x))  # the CPU has no kernel for this type
    with pytest.raises(inlay.CompileError, match="would strand"):
        planned_as_written(model, CHIP, max_partitions=0)


def test_cuts_land_on_quantised_tensors(tmp_path):
    net = Net()
    x = net.lpbq_matmul(net.blocker(net.lpbq_matmul(net.input())))
    plan = planned_as_written(net.save(tmp_path, x), CHIP)
    uint16 = 4 * 64 * 2
    assert [(p.input_bytes, p.output_bytes) for p in plan.npu_partitions] == [(uint16, uint16)] * 2


def test_a_cut_lands_after_a_reduction_and_before_a_broadcast(tmp_path):
    net = Net()
    x = net.dense(net.input())
    small = net.ReduceMean(x, np.array([1]))
    wide = net.Mul(small, net.normal(4, 512))
    plan = planned_as_written(net.save(tmp_path, net.Add(wide, net.blocker(small))), CHIP)
    assert plan.npu_partitions[0].output_bytes == 4 * 4


@pytest.mark.usefixtures("cache_folder")
def test_a_second_compile_builds_only_what_changed(tmp_path):
    net, log = Net(), tmp_path / "builds"
    x = net.dense(net.blocker(net.dense(net.blocker(net.dense(net.input())))))
    model = net.save(tmp_path, net.Tanh(x))

    def builds(**options):
        log.write_text("")
        inlay.compile(
            model, artifact_of(model), Faulty(log=log), rewrite=False, verify=False, **options
        )
        return len(log.read_text().split())

    assert [builds(), builds(), builds(cpu="Tanh")] == [
        1 + 3,
        0,
        1,
    ]  # the first is the chip's check


@pytest.mark.usefixtures("cache_folder")
def test_pieces_are_not_shared_between_chips_or_weights(tmp_path):
    contexts = set()
    for seed, chip in ((0, "SM8750"), (0, "SM8650"), (1, "SM8750")):
        net = Net(seed)
        model = net.save(tmp_path, net.dense(net.input()))
        inlay.compile(model, artifact_of(model), inlay.Qnn(chip), verify=False)
        contexts.update(path.name for path in artifact_of(model).parent.glob("*.bin"))
    assert len(contexts) == 3


def test_blockers_are_ranked_by_the_partitions_that_they_cost(tmp_path):
    net = Net()
    x = net.dense(net.Asin(net.Tanh(net.dense(net.input()))))
    x = net.dense(net.blocker(net.dense(net.blocker(x))))
    plan = planned_as_written(net.save(tmp_path, net.Sinh(x)), CHIP)
    ranking = [(blocker.op_type, blocker.partitions_saved) for blocker in plan.blockers]
    assert ranking == [("Softsign", 2), ("Asin", 1), ("Sinh", 0)]


def test_progress_counts_the_pieces(tmp_path):
    model, _ = split_model(tmp_path, partitions=3)
    heard = []
    inlay.compile(
        model,
        artifact_of(model),
        CHIP,
        rewrite=False,
        jobs=2,
        progress=lambda *step: heard.append(step),
    )
    assert [step[1:] for step in heard if step[0] == "building"] == [(n, 3) for n in range(4)]
