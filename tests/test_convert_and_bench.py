"""`inlay convert`, `run` and `bench` write nothing wrong, lose nothing and claim nothing unseen."""

import stat
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import psutil
import pytest
from click.testing import CliRunner
from numpy.testing import assert_equal

import onnx_inlay as inlay
from onnx_inlay.cli import inlay as cli
from onnx_inlay.measure import comparison
from onnx_inlay.measure.probe import checksum
from onnx_inlay.runtime import conversion
from tests.support import stock
from tests.support.nets import Net, dense_model
from tests.test_safe_loading import artifact_with_its_weights_inside


@pytest.fixture(autouse=True)
def checks_in_this_process(monkeypatch):
    monkeypatch.setattr(conversion, "call_in_child", lambda function, path: function(path))


def invoke(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("suffix", [".ort", ".onnx"])
def test_convert_refuses_a_layout_for_one_kind_of_cpu_and_its_advice_works(tmp_path, suffix):
    net, options = Net(), ort.SessionOptions()
    model = net.save(tmp_path, net.conv(net.input((1, 32, 8, 8)), 32, 32))
    laid_out, out = tmp_path / f"optimised{suffix}", tmp_path / "out.onnx"
    options.optimized_model_filepath, options.log_severity_level = str(laid_out), 4
    ort.InferenceSession(model, options)
    if b"ReorderOutput" not in laid_out.read_bytes():
        pytest.skip("ONNX Runtime has no NCHWc kernels for this CPU")
    out.write_text("kept")
    with pytest.raises(inlay.ModelError, match=r"one kind of CPU.*`extended`"):
        conversion.convert(laid_out, out)
    assert out.read_text() == "kept"
    conversion.convert(stock.as_ort(model, level=2), out)
    assert_equal(stock.on_cpu(out, net.feed), stock.on_cpu(model, net.feed))


def test_convert_refuses_an_artifact_that_runs_on_the_cpu_alone(tmp_path):
    artifact = artifact_with_its_weights_inside(dense_model(tmp_path)[0])
    with pytest.raises(inlay.ModelError, match="the model it was made from"):
        conversion.convert(artifact, tmp_path / "out.onnx")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
@pytest.mark.parametrize("private", ["model.onnx", "weights"])
def test_convert_keeps_a_private_model_private(tmp_path, private):
    model, _ = dense_model(tmp_path, save_as_external_data=True, location="weights")
    (tmp_path / private).chmod(0o600)
    conversion.convert(model, tmp_path / "out/model.onnx")
    modes = [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("out/model*")]
    assert modes == [0o600, 0o600]


@pytest.mark.parametrize(
    ("command", "target"),
    [("convert", "model.onnx"), ("convert", "weights"), ("run", "model.onnx"), ("run", "feed.npz")],
)
def test_an_output_that_reaches_an_input_through_a_new_folder_is_refused(tmp_path, command, target):
    model, feed = dense_model(tmp_path, save_as_external_data=True, location="weights")
    np.savez(tmp_path / "feed.npz", **feed)
    flags = ["--inputs", tmp_path / "feed.npz"] if command == "run" else []
    before = (tmp_path / target).read_bytes()
    with pytest.raises(inlay.OutputError, match="also an input"):
        invoke(command, model, *flags, "-o", tmp_path / "new" / ".." / target)
    assert (tmp_path / target).read_bytes() == before


def test_bench_refuses_too_many_workers_before_it_reads_the_model():
    result = invoke("bench", "absent.onnx", "--workers", 257)
    assert (result.exit_code, "past the limit of 256" in result.output) == (2, True)


def test_bench_refuses_workers_that_do_not_fit_in_memory(tmp_path, monkeypatch):
    model, feed = dense_model(tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1 << 20))
    with pytest.raises(inlay.InputError, match="do not fit in the 1 MiB"):
        comparison.measure(model, feed, {"stock": comparison.Loading()}, workers=2, loads=0)


@pytest.mark.parametrize(
    "output",
    [
        lambda value: np.array([str(value)], object),
        lambda value: [{"label": value}],
        lambda value: [np.float32([0] * 2000 + [value] + [0] * 2000)],
    ],
)
def test_bench_compares_strings_maps_and_sequences_too(output):
    assert checksum(output(0.5)) == checksum(output(0.5)) != checksum(output(0.25))
