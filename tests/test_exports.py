"""Models as people export them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import onnx_inlay as inlay
from tests.support import stock
from tests.support.compiling import (
    CHIP,
    artifact_of,
    compiled,
    compiled_as_written,
    cpu_ops,
    planned_as_written,
)
from tests.support.nets import Net, branching_model, dense_model

pytestmark = [pytest.mark.plugin, pytest.mark.usefixtures("in_process")]


def test_values_that_bodies_capture_are_dependencies(tmp_path):
    plan = compiled(*branching_model(tmp_path))
    assert [part.device for part in plan.partitions] == ["npu", "cpu", "npu"]
    assert "control flow" in plan.blockers[0].cause


def test_a_local_function_is_placed_under_its_own_name(tmp_path):
    body = [helper.make_node("Tanh", ["a"], ["b"]), helper.make_node("Mul", ["a", "b"], ["c"])]
    net = Net()
    x = net.Gate(net.dense(net.input()), domain="mine", name="gate")
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("mine", 1)]
    function = helper.make_function("mine", "Gate", ["a"], ["c"], body, opsets[:1])
    model = helper.make_model(
        net.graph(x), opset_imports=opsets, functions=[function], ir_version=10
    )
    onnx.save(onnx.shape_inference.infer_shapes(model), path := tmp_path / "model.onnx")
    plan = compiled(path, net.feed)
    assert [(node.name, node.device) for node in plan.nodes] == [
        ("matmul0", "npu"),
        ("gate", "npu"),
        ("gate/Tanh_0", "npu"),
        ("gate/Mul_1", "npu"),
    ]


def test_hard_swish_as_one_op_reaches_the_plugin_as_one_op(tmp_path):
    net = Net()
    plan = compiled(net.save(tmp_path, net.HardSwish(net.dense(net.input()))), net.feed)
    assert (cpu_ops(plan), plan.repairs) == (set(), [])


@pytest.mark.parametrize("options", [{"rewrite": False}, {"cpu": "Mish"}])
def test_an_op_with_no_cpu_kernel_stays_on_the_cpu_at_load(tmp_path, options):
    net = Net()
    model = net.save(tmp_path, net.dense(net.Mish(net.dense(net.Mish(net.input())))))
    assert cpu_ops(compiled(model, net.feed, **options)) == {"Mish"}


def test_shapes_are_known_beyond_a_contrib_op(tmp_path):
    net = Net()
    x = net.BiasGelu(net.dense(net.input()), net.normal(64), domain="com.microsoft")
    model = net.model(net.dense(x))
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    onnx.save(model, path := tmp_path / "model.onnx")
    assert compiled(path, net.feed).nodes[-1].device == "npu"


def test_unnamed_and_repeated_names_are_told_apart(tmp_path):
    net = Net()
    x = net.Sinh(net.Tanh(net.Relu(net.input(), name=""), name="same"), name="same")
    plan = planned_as_written(net.save(tmp_path, x), CHIP)
    assert [(n.name, n.device) for n in plan.nodes] == [
        ("Relu_0", "npu"),
        ("same", "npu"),
        ("same#2", "cpu"),
    ]


def test_every_node_is_listed_once_when_optimisation_merges_and_folds(tmp_path):
    net = Net()
    x = net.Identity(net.input((1, 4, 64)))
    x = net.Reshape(net.Add(net.dense(x), net.normal(64)), net.Shape(x))
    net.Cos(x)  # nothing reads it
    plan = planned_as_written(net.save(tmp_path, net.Sinh(x)), CHIP)
    names = [node.name for node in net.nodes]
    assert [node.name for node in plan.nodes] == names
    assert sorted(name for part in plan.partitions for name in part.nodes) == sorted(names)
    assert sum(node.macs for node in plan.nodes) == 4 * 64 * 64 + 4 * 64


@pytest.mark.parametrize(("ir_version", "opset"), [(3, 7), (8, 13)])
def test_weights_listed_as_inputs_still_reach_the_npu(tmp_path, ir_version, opset):
    net = Net(opset=opset)
    model = net.model(net.Relu(net.dense(net.input())))
    model.ir_version = ir_version
    model.graph.input.append(helper.make_tensor_value_info("w0", TensorProto.FLOAT, (64, 64)))
    onnx.save(model, path := tmp_path / "model.onnx")
    assert [part.input_bytes for part in compiled(path, net.feed).partitions] == [4 * 64 * 4]
    with pytest.raises(inlay.InputError, match="overrides the initializer 'w0'"):
        inlay.compile(path, artifact_of(path), CHIP, inputs=net.feed | {"w0": net.normal(64, 64)})


def test_a_small_initializer_listed_as_an_input_stays_overridable(tmp_path):
    net = Net()
    model = net.model(net.Mul(net.input(), net.normal(64)))
    model.graph.input.append(helper.make_tensor_value_info("w0", TensorProto.FLOAT, (64,)))
    onnx.save(model, path := tmp_path / "model.onnx")
    assert compiled(path, net.feed | {"w0": net.normal(64)}).npu_partitions


def test_outputs_may_be_inputs_constants_and_inner_values(tmp_path):
    net = Net()
    inner, weight = net.dense(net.input()), net.lpbq_weight()
    outputs = net.MatMul(inner, weight), "x", net.constant(net.normal(3)), weight, inner
    model = net.model(*outputs)
    model.graph.output[1].CopyFrom(model.graph.input[0])
    model.graph.output[2].CopyFrom(
        helper.make_tensor_value_info(outputs[2], TensorProto.FLOAT, [3])
    )
    onnx.save(model, path := tmp_path / "model.onnx")
    assert len(compiled(path, net.feed).npu_partitions) == 1


def test_sequences_stay_on_the_cpu(tmp_path):
    net = Net()
    row = net.SequenceAt(net.SplitToSequence(net.dense(net.input())), np.array(1))
    plan = compiled(net.save(tmp_path, net.Tanh(row)), net.feed)
    assert {"SplitToSequence", "SequenceAt"} <= cpu_ops(plan)
    assert plan.nodes[0].device == "npu"


def test_an_fp16_model_gains_no_casts(tmp_path):
    net = Net()
    x = net.input(value=np.float16(net.normal(4, 64)))
    x = net.Tanh(net.MatMul(x, np.float16(net.normal(64, 64, scale=0.1))))
    plan = compiled(net.save(tmp_path, x), net.feed)
    assert [(part.device, part.input_bytes) for part in plan.partitions] == [("npu", 4 * 64 * 2)]


def test_convolutions_on_both_sides_of_a_blocker(tmp_path):
    net = Net()
    x = net.MaxPool(net.Relu(net.conv(net.input((1, 3, 16, 16)), 3, 8)), kernel_shape=[2, 2])
    plan = compiled_as_written(
        net.save(tmp_path, net.GlobalAveragePool(net.conv(net.blocker(x), 8, 4))), net.feed
    )
    assert (len(plan.npu_partitions), cpu_ops(plan)) == (2, {"Softsign"})


def test_a_data_dependent_shape_goes_to_the_cpu_and_names_its_source(tmp_path):
    net = Net()
    found = net.NonZero(net.Relu(net.dense(net.input())), name="finder")
    plan = planned_as_written(
        net.save(tmp_path, net.Sqrt(net.Cast(found, to=TensorProto.FLOAT))), CHIP
    )
    assert cpu_ops(plan) == {"NonZero", "Cast", "Sqrt"}
    assert "depends on the data, from NonZero 'finder'" in plan.nodes[-1].reason
    assert plan.nodes[-1].macs > 100  # observed, not counted as one


def test_random_ops_stay_on_the_cpu_and_what_follows_is_still_verified(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.dense(net.RandomNormalLike(net.input())))
    plan = inlay.compile(model, artifact_of(model), CHIP)
    assert (cpu_ops(plan), plan.repairs) == ({"RandomNormalLike"}, [])
    assert plan.npu_partitions[0].snr_db > 50


def test_seeded_indices_are_in_range(tmp_path):
    net = Net()
    ids = net.input(name="ids", value=np.array([[0, 1, 1, 0]]))
    model = net.save(tmp_path, net.dense(net.Gather(net.normal(2, 64), ids)))
    assert compiled(model, net.feed).verification.inputs == "seeded inputs"


def test_a_dot_ort_model_compiles(tmp_path):
    model, feed = dense_model(tmp_path)
    plan = compiled(stock.as_ort(model), feed, artifact=artifact_of(model))
    assert (len(plan.npu_partitions), cpu_ops(plan)) == (1, set())


def test_a_stale_output_shape_gives_way_to_the_real_one(tmp_path):
    net = Net()
    model = net.model(net.dense(net.input(declared=("batch", 64))))
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(model, path := tmp_path / "model.onnx")
    assert not cpu_ops(compiled(path, net.feed, dims={"batch": np.int64(4)}, verify=False))


def free(folder, declared):
    net = Net()
    fixed = net.dense(net.input(name="y"))
    return net.save(folder, net.dense(net.input(declared=declared)), fixed), net.feed


@pytest.mark.parametrize(
    ("declared", "flag", "cure"),
    [
        (("batch", 64), "--dim batch=N", {"dims": {"batch": 4}}),
        ((None, 64), "--shape x=Nx64", {"shapes": {"x": (4, 64)}}),
    ],
)
def test_a_free_dimension_is_named_with_the_flag_that_fixes_it(tmp_path, declared, flag, cure):
    model, feed = free(tmp_path, declared)
    with pytest.raises(inlay.InputError, match=flag):
        planned_as_written(model, CHIP)
    assert not cpu_ops(compiled(model, feed, **cure))
    assert not cpu_ops(planned_as_written(model, CHIP, inputs=feed))


def test_a_dimension_kept_dynamic_works_at_any_size(tmp_path):
    model, feed = free(tmp_path, ("batch", 64))
    plan = compiled(model, feed | {"x": feed["x"][:3]}, dims={"batch": "dynamic"})
    assert [node.device for node in plan.nodes] == ["npu", "cpu"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"bach": 1}}, "no free dimension 'bach'. Its inputs have 'batch'"),
        ({"dims": {"batch": -1}}, "not a size"),
        ({"shapes": {"x": (4, 65)}}, "fits no input"),
        ({"dims": {"batch": 4}, "cpu": "nothing*"}, "matches no node"),
    ],
)
def test_a_choice_that_does_not_fit_the_model_is_refused(tmp_path, options, message):
    with pytest.raises(inlay.InputError, match=message):
        planned_as_written(free(tmp_path, ("batch", 64))[0], CHIP, **options)
