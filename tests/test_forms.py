"""Models as people ship them: optimised, in fp16, with five axes, or with scatters."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import onnx_inlay as inlay
from tests.support import cpu_target, stock
from tests.support.compiling import CHIP, artifact_of
from tests.support.cpu_target import CpuTarget, TimedTarget
from tests.support.nets import Net
from tests.support.rewriting import untyped
from tests.support.rule_cases import MS, integers, ints

slow, in_process = pytest.mark.slow, pytest.mark.usefixtures("in_process")
WITHOUT_FLOATS = inlay.Qnn("QCS6490")


def conv(net, x, inputs, outputs, axes=2, dtype=np.float32):
    weight = net.normal(outputs, inputs, *[3] * axes, scale=(inputs * 3**axes) ** -0.5)
    return net.Conv(x, weight.astype(dtype), pads=[1] * 2 * axes)


def encoder(net, length=None):
    declared = length and (1, length)
    ids = net.input(name="ids", value=np.zeros((1, 12), np.int32), declared=declared)
    mask = net.input(name="mask", value=np.int32([[1] * 9 + [0] * 3]), declared=declared)
    net.feed[ids] += net.random.integers(0, 50, 12, np.int32)
    tables = net.normal(50, 32), net.normal(16, 32), "", 1 + net.normal(32) / 9, net.normal(32)
    x, lengths = net.EmbedLayerNormalization(ids, "", *tables, mask, outputs=2, **MS)
    weights = net.normal(32, 96, scale=0.15), net.normal(96, scale=0.1)
    attended = net.Attention(x, *weights, lengths, num_heads=2, **MS)
    x = net.SkipLayerNormalization(attended, x, 1 + net.normal(32) / 9, net.normal(32), **MS)
    return net.BiasGelu(
        net.FusedMatMul(x, net.normal(32, 32), alpha=0.2, **MS), net.normal(32), **MS
    )


def causal_step(net):
    weights = net.normal(32, 96, scale=0.15), net.normal(96, scale=0.1)
    mask = net.input(name="mask", value=np.int32([[0, 0, 1, 1, 1, 1, 1, 1]]))
    given = net.input((1, 3, 32)), *weights, mask, net.input((2, 1, 2, 5, 16), "past")
    return net.Attention(*given, num_heads=2, unidirectional=1, outputs=2, **MS)


def fused_convolutions(net):
    x = net.input((1, 8, 8, 8))
    settings = {"activation": "Clip", "activation_params": [0.0, 6.0], "pads": [1] * 4}
    y = net.FusedConv(x, net.normal(8, 8, 3, 3, scale=0.1), net.normal(8), x, **settings, **MS)
    weights = net.normal(512, 16, scale=0.05), net.normal(16)
    y = net.FusedGemm(net.Flatten(y), *weights, activation="Relu", **MS)
    return net.dense(net.QuickGelu(y, **MS), 16)


def volume_with_norms(net):
    x = conv(net, net.input((1, 4, 4, 6, 6)), 4, 8, axes=3)
    x = net.GroupNormalization(x, 1 + net.normal(8) / 9, net.normal(8), num_groups=2)
    x = net.Pad(net.Relu(x), ints(0, 0, 1, 1, 1, 0, 0, 1, 1, 1), mode="reflect")
    x = net.InstanceNormalization(conv(net, x, 8, 4, axes=3), net.normal(4), net.normal(4))
    return conv(net, net.Resize(x, "", np.float32([1, 1, 1, 2, 2])), 4, 2, axes=3)


def deep_warp(net):
    grid = np.float32(net.random.uniform(-1.1, 1.1, (1, 6, 6, 6, 3)))
    volume = conv(net, net.input((1, 2, 24, 6, 6)), 2, 8, axes=3)
    settings = {"padding_mode": "border", "align_corners": 1}
    warped = net.GridSample(volume, net.input(name="grid", value=grid), **settings)
    return conv(net, warped, 8, 2, axes=3)


def messages(net, points=96, cells=24):
    """A graph network sums its edges' messages by node."""
    edges = net.Relu(net.dense(net.input((points, 16)), 16))
    targets = integers(net, (points, 1), 0, cells)
    summed = net.ScatterND(net.input((cells, 16), "nodes"), targets, edges, reduction="add")
    return net.dense(summed, 16)


def pillars(net):
    cells = net.Expand(integers(net, (1, 1, 60), 0, 16), ints(1, 8, 60))
    points = net.Relu(net.MatMul(net.normal(8, 4), net.input((1, 4, 60))))
    zeros = np.zeros((1, 8, 16), np.float32)
    best = net.ScatterElements(zeros, cells, points, axis=2, reduction="max")
    return conv(net, net.Reshape(best, ints(1, 8, 4, 4)), 8, 8)


def two_levels_of_unpooling(net):
    """Its numbers are whole, so its ties are exact. Where fp16 breaks a near one, a value moves."""

    def whole_conv(x):
        return net.Conv(x, np.rint(net.normal(4, 4, 3, 3, scale=0.5)), pads=[1] * 4)

    x, levels = net.input(value=np.rint(net.normal(1, 4, 18, 18))), []
    windows = {"kernel_shape": [2, 2], "strides": [2, 2]}
    for _ in range(2):
        x = net.Relu(whole_conv(x))
        shape = net.Shape(x)
        x, indices = net.MaxPool(x, outputs=2, **windows)
        levels.append((indices, shape))
    for level in reversed(levels):
        x = net.MaxUnpool(conv(net, x, 4, 4), *level, **windows)
    return conv(net, x, 4, 4)


def interleaved_write(net):
    x = net.dense(net.input((8, 16)), 16)
    places = np.stack(np.meshgrid(range(8), range(1, 16, 2), indexing="ij"), axis=-1)
    return net.dense(net.ScatterND(x, places, net.MatMul(x, net.normal(16, 8, scale=0.2))), 16)


def half_throughout(net):
    x = net.input(value=np.float16(net.normal(1, 4, 8, 8)))
    x = net.Relu(conv(net, x, 4, 8, dtype=np.float16))
    return conv(net, net.Mul(x, np.float16(0.5)), 8, 4, dtype=np.float16)


def half_in_part(net):
    """As mixed precision leaves a model: float32 at its edges, and around a Softmax."""
    x = net.Cast(net.input((8, 32)), to=TensorProto.FLOAT16)
    x = net.MatMul(x, np.float16(net.normal(32, 32, scale=0.2)))
    x = net.Cast(net.Softmax(net.Cast(x, to=TensorProto.FLOAT), axis=0), to=TensorProto.FLOAT16)
    return net.Cast(net.MatMul(x, np.float16(net.normal(32, 32))), to=TensorProto.FLOAT)


def saved(folder, build, **settings):
    """The model, and eleven feeds. Only their floats, ids and indices differ."""
    net = Net()
    made = build(net, **settings)
    onnx.save(untyped(net, *[made] if isinstance(made, str) else made), folder / "model.onnx")

    def another(name, array):
        shuffled = net.random.permutation(array.ravel()).reshape(array.shape)
        return array if name == "mask" else shuffled

    feeds = [{name: another(name, array) for name, array in net.feed.items()} for _ in range(11)]
    return folder / "model.onnx", feeds


def assert_whole(model, plan, unseen, least_snr):
    assert (len(plan.npu_partitions), plan.blockers) == (1, [])
    expected = stock.on_cpu(model, unseen, level=0)
    assert stock.snr(expected, stock.with_plugin(artifact_of(model), unseen)) > least_snr


@pytest.mark.plugin
@pytest.mark.parametrize(
    "build",
    [
        messages,
        *(
            pytest.param(build, marks=slow)
            for build in (
                *(encoder, causal_step, fused_convolutions, volume_with_norms, deep_warp),
                *(pillars, two_levels_of_unpooling, interleaved_write),
            )
        ),
    ],
)
def test_a_form_is_whole_in_float(tmp_path, build):
    model, (unseen, feed, *_) = saved(tmp_path, build)
    plan = inlay.compile(model, artifact_of(model), CHIP, inputs=feed)
    assert_whole(model, plan, unseen, 40)


@pytest.mark.plugin
@pytest.mark.parametrize(
    "build",
    [
        half_in_part,
        *(
            pytest.param(build, marks=slow)
            for build in (half_throughout, encoder, fused_convolutions, interleaved_write)
        ),
    ],
)
def test_a_form_is_whole_on_a_chip_without_floats(tmp_path, build):
    model, (unseen, *feeds) = saved(tmp_path, build)
    options = {"inputs": feeds, "quantize": "w8a16", "speed": "off"}
    plan = inlay.compile(model, artifact_of(model), WITHOUT_FLOATS, **options)
    products = [node for node in plan.nodes if node.macs > 4096 or node.op_type == "MatMul"]
    assert ({node.device for node in products}, len(plan.npu_partitions)) == ({"npu"}, 1)
    expected, actual = stock.on_cpu(model, unseen), stock.with_plugin(artifact_of(model), unseen)
    assert (stock.snr(expected, actual) > 25, actual[0].dtype) == (True, expected[0].dtype)


@in_process
def test_an_optimised_encoder_takes_any_length_and_keeps_its_own_names(tmp_path):
    model, feeds = saved(tmp_path, encoder, length="length")
    shorter = {name: array[:, :5] for name, array in feeds[0].items()}
    plan = cpu_target.compiled(model, shorter, CpuTarget(), inputs=feeds[1], up_to={"length": 16})
    (attention,) = (node for node in plan.nodes if node.op_type == "Attention")
    assert (attention.device, attention.note) == ("npu", "spelt out as plain ops")
    assert (len(plan.npu_partitions), attention.macs > 16 * 32 * 96) == (1, True)


@in_process
def test_an_op_that_the_cpu_lacks_is_checked_against_its_plain_form(tmp_path):
    def block(net):
        x = net.NhwcConv(net.input((1, 4, 4, 3)), net.normal(8, 1, 1, 3), **MS)
        return net.GroupNorm(x, net.normal(8), net.normal(8), groups=2, activation=0, **MS)

    model, feeds = saved(tmp_path, block)
    plan = inlay.compile(model, artifact_of(model), CpuTarget(), inputs=feeds[0])
    assert (plan.verification.status, {n.device for n in plan.nodes}) == ("verified", {"npu"})
    assert inlay.plan(model, CpuTarget(), cpu="GroupNorm").blockers[0].nodes == ["groupnorm1"]
    assert any("cannot run this model's GroupNorm or NhwcConv" in note for note in plan.notes)


@in_process
def test_fp16_that_a_branch_reads_keeps_its_type(tmp_path):
    def branching(net):
        x = net.MatMul(net.input(value=np.float16(net.normal(4, 8))), np.float16(net.normal(8, 8)))
        result = [helper.make_tensor_value_info("own", TensorProto.FLOAT16, [4, 8])]
        bodies = {
            role: helper.make_graph([helper.make_node(op_type, [x], ["own"])], role, [], result)
            for role, op_type in (("then_branch", "Neg"), ("else_branch", "Abs"))
        }
        chosen = net.If(net.input(name="mask", value=np.array(True)), **bodies)
        return net.MatMul(chosen, np.float16(net.normal(8, 8)))

    model, (unseen, *feeds) = saved(tmp_path, branching)
    plan = cpu_target.compiled(model, unseen, CpuTarget(), 25, inputs=feeds, quantize="w8a16")
    assert plan.precision.chosen == "w8a16"


@in_process
@pytest.mark.parametrize(("comparing_us", "is_kept"), [(10, True), (5000, False)])
def test_a_form_that_grows_is_kept_only_where_it_pays(tmp_path, comparing_us, is_kept):
    model, _ = saved(tmp_path, messages)
    plan = inlay.plan(model, TimedTarget({"Equal": comparing_us}, refuses={"ScatterND"}))
    assert [each.rule for each in plan.rewrites] == ["scatter_by_comparing"] * is_kept
    assert all("the CPU should take about" in each.next_step for each in plan.blockers)
    assert len(plan.blockers) == (not is_kept)
