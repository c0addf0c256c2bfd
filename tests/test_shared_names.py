"""The plugin keeps one pool of shared graphs for each process, and finds them by name."""

import onnx
import pytest

import onnx_inlay as inlay
from tests.support.compiling import CHIP, artifact_of
from tests.support.nets import Net


def graph_names(folder, seed):
    folder.mkdir()
    net = Net(seed)
    model = net.save(folder, net.dense(net.input(declared=("batch", 64))))
    flags = {"dims": {"batch": [1, 2]}, "share_weights": True, "verify": False, "speed": "off"}
    inlay.compile(model, artifact_of(model), CHIP, **flags)
    models = map(onnx.load, artifact_of(model).parent.glob("*.onnx"))
    return {node.name for one in models for node in one.graph.node if node.op_type == "EPContext"}


@pytest.mark.plugin
@pytest.mark.slow
def test_graphs_have_the_same_name_only_if_they_have_the_same_weights(tmp_path):
    first = graph_names(tmp_path / "first", seed=0)
    assert len(first) == 2
    assert graph_names(tmp_path / "again", seed=0) == first
    assert graph_names(tmp_path / "retrained", seed=1).isdisjoint(first)
