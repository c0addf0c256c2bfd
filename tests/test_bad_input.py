"""Bad input ends in one of our errors, which names the file and the cause and harms nothing."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import onnx_inlay as inlay
from onnx_inlay.formats import limits, wire
from tests.support import stock
from tests.support.compiling import CHIP, command
from tests.support.nets import Net, dense_model

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")


def rewritten(change):
    def make(model):
        proto = onnx.load(model)
        change(proto)
        return proto.SerializeToString()

    return make


def newer_ort(model):
    data = stock.as_ort(model).read_bytes()
    return data.replace(b"\x01\x00\x00\x006\x00", b"\x01\x00\x00\x009\x00")


def cyclic(proto):
    proto.graph.node[0].input[0] = proto.graph.node[1].output[0]


def pointing_at(location):
    def change(proto):
        for index, tensor in enumerate(proto.graph.initializer):
            onnx.external_data_helper.set_external_data(tensor, location.format(index))
            tensor.ClearField("raw_data")

    return rewritten(change)


BAD_MODELS = {
    "is empty": lambda _: b"",
    "truncated": lambda model: model.read_bytes()[:20_000],
    "damaged": lambda model: stock.as_ort(model).read_bytes()[:20_000],
    "Git LFS pointer": lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "HTML": lambda _: b"\n<!DOCTYPE html><html></html>",
    "format 9.*Upgrade": newer_ort,
    "Upgrade onnxruntime": rewritten(lambda proto: setattr(proto.opset_import[0], "version", 99)),
    "cycle": rewritten(cyclic),
    "'part0' is missing; 'part1' is missing": pointing_at("part{}"),
    "has .* of 16,384 bytes": pointing_at("short"),
    "outside the model's folder": pointing_at("../secret"),
}


@pytest.mark.parametrize("message", BAD_MODELS)
@pytest.mark.parametrize(
    "use",
    [
        pytest.param(inlay.InferenceSession, id="load"),
        pytest.param(lambda path: inlay.plan(path, CHIP), id="plan", marks=pytest.mark.plugin),
    ],
)
def test_a_bad_model_is_refused_by_name(tmp_path, message, use):
    (bad := tmp_path / "inner" / "bad.onnx").parent.mkdir()
    bad.write_bytes(BAD_MODELS[message](dense_model(tmp_path)[0]))
    bad.with_name("short").write_bytes(bytes(100))
    (tmp_path / "secret").write_bytes(bytes(1 << 16))
    with pytest.raises(inlay.ModelError, match=message) as failure:
        use(bad)
    assert "bad.onnx" in str(failure.value)


@pytest.mark.parametrize("name", ["run", "bench", "convert", "explain", "compile"])
def test_each_command_exits_1_on_a_missing_file_or_a_folder(tmp_path, name):
    (earlier := tmp_path / "earlier.onnx").write_text("kept")
    flags = {"convert": ["-o", earlier], "compile": ["-o", earlier, "--soc", "SM8750"]}.get(
        name, []
    )
    for path, cause in ((tmp_path / "no.onnx", "does not exist"), (tmp_path, "is a folder")):
        assert f"error: {path} {cause}" in command(name, path, *flags, status=1).stderr
    assert earlier.read_text() == "kept"


@pytest.mark.parametrize("arguments", [["convert"], ["run"], ["compile", "--soc", "69"]])
def test_the_input_is_never_overwritten(tmp_path, arguments):
    model, _ = dense_model(tmp_path, save_as_external_data=True, location="weights")
    for file in (model, tmp_path / "weights"):
        before = file.read_bytes()
        assert "also an input" in command(*arguments, model, "-o", file, status=1).stderr
        assert file.read_bytes() == before


def test_a_pickled_feed_is_refused_unread(tmp_path):
    model, _ = dense_model(tmp_path)
    np.savez(feed := tmp_path / "feed.npz", x=np.array([{}], object))
    assert (
        "not an .npz or .npy file of plain arrays"
        in command("run", model, "--inputs", feed, status=1).stderr
    )


def capped(**caps):
    import resource

    return lambda: [resource.setrlimit(getattr(resource, k), (v, v)) for k, v in caps.items()]


@posix_only
@pytest.mark.parametrize(
    "arguments", [["convert"], pytest.param(["compile", "--soc", "69"], marks=pytest.mark.plugin)]
)
def test_a_write_that_runs_out_of_room_keeps_the_earlier_output(tmp_path, arguments):
    model, _ = dense_model(tmp_path, width=1024)
    (earlier := tmp_path / "out" / "model.onnx").parent.mkdir()
    earlier.write_text("kept")
    result = command(
        *arguments, model, "-o", earlier, status=1, preexec_fn=capped(RLIMIT_FSIZE=1 << 20)
    )
    assert "cannot write" in result.stderr
    assert [path.read_text() for path in earlier.parent.iterdir()] == ["kept"]


def model_around(graph):
    return wire.encode(1, 10) + wire.encode(7, graph) + wire.encode(8, wire.encode(2, 21))


def nested_too_deep():
    graph = wire.encode(2, "x" * 2000)
    for _ in range(5000):
        graph = wire.encode(1, wire.encode(5, wire.encode(6, graph)))
    return model_around(graph)


def too_many_nodes():
    return model_around(wire.encode(1, b"") * (limits.MOST_NODES + 1))


def too_large_a_tensor():
    return model_around(
        wire.encode(5, TensorProto(data_type=1, dims=[1 << 40] * 2).SerializeToString())
    )


def too_large_once_dense():
    net = Net()
    model = net.model(net.Identity("sparse"))
    parts = helper.make_tensor("sparse", 1, [1], [1]), helper.make_tensor("", 7, [1], [0])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [1 << 34]))
    return model.SerializeToString()


@posix_only
@pytest.mark.parametrize(
    "make", [nested_too_deep, too_many_nodes, too_large_a_tensor, too_large_once_dense]
)
def test_input_past_a_limit_is_refused_within_a_cap_on_memory_and_time(tmp_path, make):
    (model := tmp_path / "model.onnx").write_bytes(make())
    caps = capped(RLIMIT_DATA=1 << 30, RLIMIT_CPU=20)
    assert "past the limit" in command("run", model, status=1, preexec_fn=caps).stderr


@pytest.mark.parametrize("soc", ["SM9999", "", "-3", "0"])
def test_an_unknown_chip_lists_the_known_ones(soc):
    with pytest.raises(inlay.TargetError, match=r"Known chips: .*SM8750"):
        inlay.Qnn(soc)


def test_chips_go_by_any_letter_case_or_by_number():
    assert {inlay.Qnn(soc).soc for soc in ("sm8750", "SM8750", "69", 69)} == {"SM8750"}


@pytest.mark.plugin
def test_a_number_that_the_plugin_rejects_is_an_error_not_an_all_cpu_plan(tmp_path):
    with pytest.raises(inlay.TargetError, match="Known chips"):
        inlay.plan(dense_model(tmp_path)[0], inlay.Qnn(999))


def test_a_missing_plugin_names_the_cure(tmp_path):
    script = (
        "import sys; sys.modules['onnxruntime_qnn'] = None; from onnx_inlay.cli import main; main()"
    )
    model, _ = dense_model(tmp_path)
    for arguments, status in (
        (["explain", model, "--soc", "69"], 1),
        (["doctor"], 1),
        (["demo"], 0),
    ):
        result = subprocess.run(
            [sys.executable, "-c", script, *arguments], capture_output=True, text=True
        )
        assert result.returncode == status
        assert "pip install onnxruntime-qnn" in result.stdout + result.stderr
    assert "bit-equal" in result.stdout
