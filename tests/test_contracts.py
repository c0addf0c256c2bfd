"""What the product assumes of ONNX Runtime and the plugin, so that an upgrade fails loudly."""

import re
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest

from onnx_inlay.formats import numbers
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.isolation import ChildError, call_in_child
from onnx_inlay.runtime import config_entries
from onnx_inlay.targets.protocol import node_name
from tests.support import stock
from tests.support.compiling import CHIP
from tests.support.nets import Net, dense_model


def test_every_session_entry_that_onnx_runtime_knows_is_classified():
    (library,) = Path(ort.__file__).parent.glob("capi/onnxruntime_pybind11_state.*[od]")
    pattern = rb"\0((?:session|optimization|mlas)\.[a-z0-9_.]+)(?=\0)"
    names = {name.decode() for name in re.findall(pattern, library.read_bytes())}
    assert len(names) > 30
    # These name properties in a model's own options, or only tune a switch that is classified.
    properties = {f"session.{name}" for name in [*dir(ort.SessionOptions), "log_id"]}
    tuning = {name for name in names if name.startswith("session.moe")}
    assert not names - properties - tuning - set(config_entries.KNOWN)


def run_from_borrowed_bytes(path, feed):
    options = ort.SessionOptions()
    options.add_session_config_entry(config_entries.USE_BYTES_DIRECTLY, "1")
    options.add_session_config_entry(config_entries.USE_BYTES_FOR_INITIALIZERS, "1")
    options.add_session_config_entry("session.disable_prepacking", "1")
    return ort.InferenceSession(path.read_bytes(), options).run(None, feed)


def test_stock_python_still_cannot_borrow_bytes(tmp_path):
    model, feed = dense_model(tmp_path, layers=10, width=1024)
    try:
        outputs = call_in_child(run_from_borrowed_bytes, stock.as_ort(model), feed)
    except ChildError as error:
        outputs = str(error)
    assert outputs == "crashed (Segmentation fault)"


def surveyed(net, output, folder):
    model = net.model(output)
    for position, node in enumerate(model.graph.node):
        node.name = node_name(position)
    return call_in_child(CHIP.survey, Skeleton(model.SerializeToString(), folder))


@pytest.mark.plugin
def test_the_plugins_log_gives_groups_members_and_reasons(tmp_path):
    net = Net()
    gelu, sinh = surveyed(net, net.Sinh(net.gelu(net.input())), tmp_path)
    assert (gelu.nodes, gelu.fusion, gelu.refusal) == ((0, 1, 2, 3, 4), "GeluFusion", None)
    assert (sinh.nodes, sinh.refusal) == (
        (5,),
        "Operators of type `Sinh` are not supported by QNN EP",
    )


@pytest.mark.plugin
def test_the_second_pass_overrules_the_first(tmp_path):
    net = Net()
    (group,) = surveyed(net, net.HardSigmoid(net.input()), tmp_path)
    assert group.refusal is None


def test_onnxs_field_numbers_are_the_ones_that_the_readers_use():
    for ours, theirs in (
        (numbers.Model, onnx.ModelProto),
        (numbers.Graph, onnx.GraphProto),
        (numbers.Node, onnx.NodeProto),
        (numbers.Attribute, onnx.AttributeProto),
        (numbers.Tensor, onnx.TensorProto),
    ):
        used = {name.lower(): number for name, number in vars(ours).items() if name.isupper()}
        used = {"i" if name == "int" else name: number for name, number in used.items()}
        assert used == {name: theirs.DESCRIPTOR.fields_by_name[name].number for name in used}
