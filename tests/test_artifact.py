"""What an artifact keeps, how it is published, and how it is loaded."""

import json
import signal
import subprocess
import sys
import time

import onnx
import psutil
import pytest
from numpy.testing import assert_equal

import onnx_inlay as inlay
from tests.support import stock
from tests.support.compiling import CHIP, artifact_of, compiled
from tests.support.nets import Net, split_model

pytestmark = pytest.mark.plugin
HANGING_COMPILE = """
import pathlib, signal, sys, onnx_inlay
from tests.support.faulty import Faulty
signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs inherit it ignored
target = Faulty("Tanh", "build", "hang", log=pathlib.Path(sys.argv[3]))
onnx_inlay.compile(sys.argv[1], sys.argv[2], target)
"""


@pytest.fixture
def case(tmp_path):
    """The first MatMul is pinned, so there are both contexts and CPU weights."""
    model, feed = split_model(tmp_path, partitions=3)
    inlay.compile(model, artifact_of(model), CHIP, cpu=["matmul0", "Softsign"], verify=False)
    return model, artifact_of(model), feed


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name[0] != "."}


def edit_manifest(artifact, edit):
    model = onnx.load(artifact, load_external_data=False)
    (entry,) = (entry for entry in model.metadata_props if entry.key == "onnx_inlay.artifact")
    edit(record := json.loads(entry.value))
    entry.value = json.dumps(record)
    artifact.write_bytes(model.SerializeToString())


def test_names_order_types_and_metadata_are_the_sources(tmp_path):
    net = Net()
    late, unused, early = (net.input(name=name) for name in ("z", "unused", "a"))
    model = net.model(net.Sinh(net.Sub(early, late)), net.dense(late), net.Shape(unused))
    model.producer_name, model.model_version, model.doc_string = "exporter", 7, "about"
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    onnx.save(model, path := tmp_path / "model.onnx")
    compiled(path, net.feed)
    values, described = stock.signature(inlay.InferenceSession(artifact_of(path)))
    assert described[-1].pop("onnx_inlay.plan") != described[-1].pop("onnx_inlay.artifact")
    del described[-1]["ep_compatibility_info.QNNExecutionProvider"]
    assert (values, described) == stock.signature(stock.session(path))


def test_cpu_weights_are_aligned_in_a_side_file_and_mapped(case):
    _, artifact, _ = case
    (weight,) = onnx.load(artifact, load_external_data=False).graph.initializer
    assert int({e.key: e.value for e in weight.external_data}["offset"]) % 4096 == 0
    assert (
        inlay.InferenceSession(artifact, prepack=False).memory_report().mapped_bytes == 64 * 64 * 4
    )


def test_our_session_registers_the_plugin_for_a_path_or_a_buffer(case):
    _, artifact, feed = case
    expected = stock.with_plugin(artifact, feed)
    for given in (artifact, artifact.read_bytes()):
        assert_equal(
            inlay.InferenceSession(given, base_dir=artifact.parent).run(None, feed), expected
        )


def test_the_stored_plan_is_the_one_returned(tmp_path):
    model, _ = split_model(tmp_path)
    plan = inlay.compile(model, artifact_of(model), CHIP)
    stored = {e.key: e.value for e in onnx.load(artifact_of(model)).metadata_props}[
        "onnx_inlay.plan"
    ]
    assert inlay.Plan.from_json(stored) == plan


def test_a_new_compile_removes_old_side_files_unless_a_copy_needs_them(case):
    model, artifact, feed = case
    inlay.compile(model, artifact, CHIP, cpu="*")
    assert sorted(path.suffix for path in artifact.parent.iterdir()) == [".onnx", ".weights"]
    (kept := artifact.with_name("kept.onnx")).write_bytes(artifact.read_bytes())
    inlay.compile(model, artifact, CHIP)
    assert_equal(stock.on_cpu(kept, feed), stock.on_cpu(model, feed))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL"])
@pytest.mark.usefixtures("cache_folder")
def test_an_interrupted_compile_leaves_the_earlier_artifact_and_no_children(case, tmp_path, how):
    _, artifact, _ = case
    before, net, log = contents(artifact.parent), Net(), tmp_path / "builds"
    other = net.save(tmp_path, net.Tanh(net.input()), name="other.onnx")
    command = [sys.executable, "-c", HANGING_COMPILE, other, artifact, log]
    compiler = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    try:
        while not log.exists() or len(log.read_text().split()) < 2:
            assert compiler.poll() is None
            time.sleep(0.05)
        children = psutil.Process(compiler.pid).children()
        compiler.send_signal(getattr(signal, how))
        compiler.wait(60)
    finally:
        compiler.kill()
    _, alive = psutil.wait_procs(children, timeout=5)
    assert children
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    assert contents(artifact.parent) == before
    assert how == "SIGKILL" or len(list(artifact.parent.iterdir())) == len(before)


@pytest.mark.parametrize("suffix", [".bin", ".weights"])
def test_a_missing_or_damaged_side_file_is_named(case, suffix):
    _, artifact, _ = case
    file = next(artifact.parent.glob(f"*{suffix}"))
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(inlay.ArtifactError, match=f"damaged side files: '{file.name}'"):
        inlay.InferenceSession(artifact)
    file.unlink()
    with pytest.raises(inlay.ArtifactError, match=f"'{file.name}' is missing"):
        inlay.InferenceSession(artifact)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda record: record.update(format=2), "format 2.*Upgrade onnx-inlay"),
        (lambda record: record["target"].update(sdk_version="9.0.0"), "with SDK 9.0.0"),
        (lambda record: record.clear(), "damaged artifact record"),
    ],
)
def test_an_artifact_for_other_software_is_refused(case, edit, message):
    edit_manifest(case[1], edit)
    with pytest.raises(inlay.ArtifactError, match=message):
        inlay.InferenceSession(case[1])


def test_an_artifact_is_not_compiled_again(case, tmp_path):
    with pytest.raises(inlay.ModelError, match="compiled already"):
        inlay.compile(case[1], tmp_path / "again.onnx", CHIP)
