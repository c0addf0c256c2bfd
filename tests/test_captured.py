"""`--save-feeds` and `--captured`. Stock ONNX Runtime on the CPU plays the device."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import onnx_inlay as inlay
from onnx_inlay.report import text
from tests.support import stock
from tests.support.compiling import CHIP, artifact_of, command
from tests.support.nets import Net

pytestmark = pytest.mark.plugin
PROGRAM = Path(__file__).parents[1] / "examples/device/run_feeds.cpp"


def two_outputs(folder):
    net = Net()
    hidden = net.dense(net.input(name='x "é"\t', declared=("batch", 64)))
    return net.save(folder, net.Tanh(hidden), hidden)


def feeds_of(*batches):
    return [{'x "é"\t': Net(seed).normal(batch, 64)} for seed, batch in enumerate(batches)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its artifact has two variants, for two chips, so the emulator cannot load it."""
    model = two_outputs(folder := tmp_path_factory.mktemp("captured"))
    flags = {"dims": {"batch": [2, 4]}, "verify": False, "speed": "estimate", "cache": folder}
    inlay.compile(model, artifact_of(model), inlay.Qnn("SM8750,SM8650"), **flags)
    return model


def play_the_device(model, folder, change=lambda output: output):
    """By docs/formats.md alone."""
    for number, feed in enumerate(json.loads((folder / "feeds.json").read_bytes())["feeds"]):
        inputs = {
            each["name"]: np.fromfile(folder / each["file"], each["dtype"]).reshape(each["shape"])
            for each in feed["inputs"]
        }
        for position, output in enumerate(stock.on_cpu(model, inputs)):
            change(output).tofile(folder / f"{number}/output_{position}.raw")


@pytest.fixture
def folder(model, tmp_path, in_process):
    saved = inlay.verify(
        artifact_of(model), model, inputs=feeds_of(4, 2), save_feeds=tmp_path / "f"
    )
    assert saved.status == "not verified"
    play_the_device(model, tmp_path / "f")
    return tmp_path / "f"


def judged(model, folder):
    return inlay.verify(artifact_of(model), model, captured=folder)


def test_right_outputs_pass_with_their_time_beside_the_estimate(model, folder):
    feeds = json.loads((folder / "feeds.json").read_bytes())["feeds"]
    assert [feed["model"] for feed in feeds] == ["model.onnx", "model.batch-4.onnx"]
    found = judged(model, folder)
    assert (found.status, found.host, len(found.outputs)) == ("verified", "device", 4)
    run = {"host": "npu", "chip": "SM8650-AB", "latencies_ms": [9, 0.5, 0.25]}
    (folder / "0/run.json").write_text(json.dumps(run))
    (measured,) = (found := judged(model, folder)).measured
    plan = json.loads(command("explain", artifact_of(model), "--json").stdout)
    assert measured.device_ms.typical == plan["speed"]["chips"][1]["device_ms"]["typical"]
    assert "Measured 0.5 ms on SM8650-AB" in text.verification(found)


def test_shifted_outputs_fail_with_a_page(model, folder):
    play_the_device(model, folder, lambda output: np.roll(output, 1))
    flags = "--source", model, "--captured", folder, "--html", folder / "page.html"
    assert "FAILED" in command("verify", artifact_of(model), *flags, status=1).stdout
    assert 'class="failed"' in (folder / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("1/output_1.raw", None, "is missing"),
        ("0/output_0.raw", bytes(500), r"has 500 bytes, and float32 \[2, 64\] takes 512"),
        ("0/input_0.raw", b"", "has 0 bytes"),
        ("0/run.json", b"{", "is damaged"),
        ("feeds.json", b'{"feeds": []}', "is damaged"),
        ("feeds.json", None, "is missing"),
    ],
)
def test_a_missing_or_short_file_is_named(model, folder, file, content, cause):
    (folder / file).unlink() if content is None else (folder / file).write_bytes(content)
    with pytest.raises(inlay.InputError, match=f"{Path(file).name} {cause}"):
        judged(model, folder)


def test_outputs_of_an_earlier_run_or_of_another_artifact_do_not_count(model, folder):
    inlay.verify(artifact_of(model), model, save_feeds=folder)
    with pytest.raises(inlay.InputError, match="is missing"):
        judged(model, folder)
    with pytest.raises(inlay.InputError, match="saved for another artifact"):
        inlay.verify(artifact_of(model).with_name("model.batch-4.onnx"), model, captured=folder)


def test_a_file_of_the_users_is_not_replaced(model, folder, tmp_path):
    (tmp_path / "feeds.json").write_text("mine")
    with pytest.raises(inlay.OutputError, match="another folder"):
        inlay.verify(artifact_of(model), model, save_feeds=tmp_path)
    flags = "--source", model, "--captured", folder, "--html", folder / "0/output_0.raw"
    assert "also an input" in command("verify", artifact_of(model), *flags, status=1).stderr


@pytest.mark.slow
@pytest.mark.skipif(
    not (os.environ.get("INLAY_ORT_INCLUDE") and shutil.which("g++")),
    reason="needs g++, and ONNX Runtime's headers in INLAY_ORT_INCLUDE",
)
def test_the_cpp_program_runs_the_feeds_on_the_emulator(tmp_path):
    import onnxruntime_qnn as qnn

    (library,) = Path(ort.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(library)
    build = [PROGRAM, library, f"-I{os.environ['INLAY_ORT_INCLUDE']}", f"-Wl,-rpath,{tmp_path}"]
    subprocess.run(["g++", "-std=c++17", *build, "-o", tmp_path / "run_feeds"], check=True)
    artifact, folder = artifact_of(model := two_outputs(tmp_path)), tmp_path / "feeds"
    flags = {"up_to": {"batch": [2, 4]}, "quantize": "w8a16", "integer_io": True}
    inlay.compile(model, artifact, CHIP, inputs=feeds_of(*[2] * 10), **flags)
    inlay.verify(artifact, model, inputs=feeds_of(1, 3), save_feeds=folder)
    run = [
        artifact.parent,
        folder,
        qnn.get_library_path(),
        f"backend_path={qnn.get_qnn_htp_path()}",
    ]
    subprocess.run([tmp_path / "run_feeds", *run], check=True)
    found = judged(model, folder)
    assert (found.status, found.host, len(found.measured)) == ("verified", "emulator", 2)
    assert found.snr_db > 35
