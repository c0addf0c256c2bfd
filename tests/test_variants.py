"""Several sizes from one compile: the files, the choice among them, and their shared weights."""

import subprocess
import sys
import time
from itertools import pairwise

import numpy as np
import pytest

import onnx_inlay as inlay
from onnx_inlay.artifact.manifest import VariantFile
from onnx_inlay.runtime.variants import variants_for
from tests.support import cpu_target, stock
from tests.support.compiling import CHIP, artifact_of, command
from tests.support.cpu_target import CpuTarget
from tests.support.nets import Net

plugin = pytest.mark.plugin
HANGING_COMPILE = """
import sys, time, onnx_inlay
def progress(step, done, total):
    if step.startswith("variant 2"):
        print(flush=True)
        time.sleep(600)
target = onnx_inlay.Qnn("SM8750")
onnx_inlay.compile(*sys.argv[1:], target, dims={"batch": [3, 5]}, verify=False, progress=progress)
"""


def batched_model(folder, width=64, layers=2, activation="Tanh"):
    net = Net()
    x = net.input((1, width), declared=("batch", width))
    for _ in range(layers):
        x = getattr(net, activation)(net.dense(x, width))
    return net.save(folder, x)


def feed_of(batch, width=64):
    return {"x": np.random.default_rng(batch).standard_normal((batch, width), np.float32)}


def total_bytes(folder, pattern="*"):
    return sum(file.stat().st_size for file in folder.glob(pattern) if file.is_file())


@plugin
def test_each_variant_runs_on_stock_and_one_session_serves_them_all(tmp_path):
    out = artifact_of(model := batched_model(tmp_path))
    shown = command("compile", model, "-o", out, "--soc", "69", "--dim", "batch=1,8").stdout
    assert "batch 8  model.batch-8.onnx  100% in 1 partition  verified" in shown
    session = inlay.InferenceSession(out)
    for batch, file in ((1, out), (8, out.with_name("model.batch-8.onnx"))):
        expected = stock.on_cpu(model, feed := feed_of(batch))
        assert stock.snr(expected, stock.with_plugin(file, feed)) > 35
        assert stock.snr(expected, session.run(None, feed)) > 35
    with pytest.raises(inlay.InputError, match=r"'x' \[2, 64\]. There are: 'x' \[1, 64\]; 'x' \[8"):
        session.run(None, feed_of(2))
    found = inlay.verify(out, model, inputs=[feed_of(8), feed_of(1)])
    assert (found.status, len(found.outputs)) == ("verified", 2)


@pytest.mark.usefixtures("in_process")
class TestChoosingSizes:
    def test_lists_of_equal_length_go_together(self, tmp_path):
        net = Net()
        model = net.save(tmp_path, net.Tanh(net.input((2, 2), declared=("h", "w"))))
        plan = inlay.plan(model, CpuTarget(), dims={"h": np.array([2, 4]), "w": [3, 6]})
        assert [variant.dims for variant in plan.variants] == [{"h": 2, "w": 3}, {"h": 4, "w": 6}]
        with pytest.raises(inlay.InputError, match="2 for h, 3 for w"):
            inlay.plan(model, CpuTarget(), dims={"h": [2, 4], "w": [3, 6, 9]})

    def test_a_size_given_by_both_flags_gets_a_note(self, tmp_path):
        sizes = {"dims": {"batch": 1}, "shapes": {"x": [8, 64]}}
        plan = inlay.plan(batched_model(tmp_path), CpuTarget(), **sizes)
        assert (plan.dims, "--shape wins" in plan.notes[0]) == ({"batch": 8}, True)

    def test_feeds_of_different_sizes_make_variants(self, tmp_path):
        feeds = [feed_of(2), feed_of(5), feed_of(2)]
        plan = inlay.plan(batched_model(tmp_path), CpuTarget(), inputs=feeds)
        assert [variant.dims["batch"] for variant in plan.variants] == [2, 5]

    def test_a_fault_is_searched_for_once(self, tmp_path):
        model, steps = batched_model(tmp_path), []
        target = CpuTarget(tamper=cpu_target.swapping("Tanh", "Sigmoid"))
        options = {"rewrite": False, "progress": lambda step, *_: steps.append(step)}
        cpu_target.compiled(model, feed_of(2), target, dims={"batch": [2, 5]}, **options)
        second = steps.index("variant 2 of 2")
        searches = [any("finding the cause" in s for s in part) for part in (steps, steps[second:])]
        assert searches == [True, False]
        (outputs,) = CpuTarget().run(tmp_path / "out/model.batch-5.onnx", [feed_of(5)])
        assert stock.snr(stock.on_cpu(model, feed_of(5)), outputs.values()) > 35

    def test_weights_are_stored_once_for_all_variants_and_readers(self, tmp_path, cache_folder):
        net = Net()
        table = net.normal(256, 256)
        x = net.input((1, 256), declared=("batch", 256))
        model = net.save(tmp_path, net.MatMul(net.Tanh(net.MatMul(x, table)), table.copy()))
        options = {"dims": {"batch": [1, 2, 3]}, "cpu": "MatMul"}
        inlay.compile(model, artifact_of(model), CpuTarget(), **options)
        assert total_bytes(tmp_path / "out", "*.weights") == table.nbytes
        assert total_bytes(cache_folder, "*/entries/prepared-*/*") < 1.2 * table.nbytes

    def test_a_compile_with_fewer_sizes_removes_the_other_variants(self, tmp_path):
        out = artifact_of(model := batched_model(tmp_path))
        for sizes in ([1, 2, 3], [1, 3]):
            inlay.compile(model, out, CpuTarget(), dims={"batch": sizes}, verify=False)
        assert {file.name for file in out.parent.iterdir()} == {"model.onnx", "model.batch-3.onnx"}


@pytest.mark.usefixtures("in_process")
def test_a_variant_from_another_compile_is_neither_served_nor_deleted(tmp_path):
    out, options = tmp_path / "out/model.onnx", {"cpu": "*", "verify": False}
    inlay.compile(batched_model(tmp_path), out, CpuTarget(), dims={"batch": [1, 2]}, **options)
    other = batched_model(tmp_path, activation="Relu"), out.with_name("model.batch-2.onnx")
    inlay.compile(*other, CpuTarget(), dims={"batch": 2}, **options)
    with pytest.raises(inlay.ArtifactError, match="from another compile"):
        inlay.InferenceSession(out)
    inlay.compile(other[0], out, CpuTarget(), dims={"batch": 1}, **options)
    assert other[1].exists()


def test_a_fixed_variant_is_chosen_before_a_free_one():
    listed = [VariantFile("free", {"x": [None, 64]}), VariantFile("one", {"x": [1, 64]})]
    assert [variants_for(feed_of(batch), listed)[0] for batch in (1, 2)] == [1, 0]


@pytest.mark.usefixtures("in_process")
def test_a_partition_past_the_size_limit_is_split_where_it_is_narrowest(tmp_path):
    net, widths = Net(), [256, 256, 8, 256, 256]
    x = net.input((4, 256))
    for rows, columns in pairwise(widths):
        x = net.Tanh(net.MatMul(x, net.normal(rows, columns, scale=rows**-0.5)))
    target = CpuTarget()
    target.largest_context = 3 * 256 * 256  # room for one large weight in fp16, and not for two
    plan = cpu_target.compiled(net.save(tmp_path, x), net.feed, target)
    assert [partition.output_bytes for partition in plan.partitions] == [4 * 8 * 4, 4 * 256 * 4]


@plugin
@pytest.mark.slow
def test_shared_weights_take_little_more_than_one_shape_and_never_crash_the_emulator(tmp_path):
    model, sizes = batched_model(tmp_path, width=768), {"batch": [1, 8, 32]}
    one, shared = tmp_path / "one/model.onnx", tmp_path / "shared/model.onnx"
    inlay.compile(model, one, CHIP, dims={"batch": 1}, verify=False)
    plan = inlay.compile(model, shared, CHIP, dims=sizes, share_weights=True)
    assert total_bytes(shared.parent) <= 1.25 * total_bytes(one.parent)
    assert plan.verification.status == "verified"
    assert "reloading them was not checked" in plan.verification.reason
    for arguments in (["run", shared], ["verify", shared, "--source", model]):
        assert "emulator crashes" in command(*arguments, status=1).stderr


@plugin
def test_a_compile_killed_between_variants_leaves_the_earlier_ones_whole(tmp_path):
    out = artifact_of(model := batched_model(tmp_path))
    inlay.compile(model, out, CHIP, dims={"batch": [1, 2]}, verify=False)
    before = {file: file.read_bytes() for file in out.parent.iterdir()}
    arguments = [sys.executable, "-c", HANGING_COMPILE, model, out]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as compiler:
        assert compiler.stdout.readline()
        compiler.kill()
    time.sleep(0.3)
    assert {file: file.read_bytes() for file in out.parent.glob("[!.]*")} == before
