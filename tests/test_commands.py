"""The command line, as a user runs it."""

import json
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_equal

import onnx_inlay as inlay
from tests.support import stock
from tests.support.compiling import command
from tests.support.nets import Net, branching_model, dense_model, split_model

COMMANDS = ["demo", "compile", "explain", "run", "bench", "convert", "doctor", "cache", "verify"]
plugin = pytest.mark.plugin


@pytest.mark.parametrize("name", [*COMMANDS, "cache list", "cache clear", "cache warm"])
def test_each_help_has_an_example(name):
    assert f"Example: inlay {name}" in command(*name.split(), "--help").stdout


def test_help_imports_no_onnx_library():
    arguments = [sys.executable, "-X", "importtime", "-m", "onnx_inlay", "--help"]
    imported = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    assert "onnx_inlay.cli" in imported
    assert not re.search(r"\| +(onnx|onnxruntime\w*|onnx_ir|numpy)$", imported, re.MULTILINE)


@pytest.mark.parametrize(
    "flags", [[], ["--soc", "69", "--dim", "batch"], ["--soc", "69", "--shape", "x=1xq"]]
)
def test_wrong_usage_exits_2(tmp_path, flags):
    assert "Usage:" in command("explain", dense_model(tmp_path)[0], *flags, status=2).stderr


@plugin
def test_compile_run_and_explain_in_a_folder_with_an_awkward_name(tmp_path):
    (folder := tmp_path / "mon modèle 模型").mkdir()
    model, feed = split_model(folder, name="Ü b.ONNX", format="protobuf")
    np.savez(inputs := folder / "in put.npz", **feed)
    artifact, saved = folder / "new" / "é a.ONNX", folder / "new too" / "out.npz"
    printed = command(
        "compile", model, "-o", artifact, "--soc", "sm8750", "--inputs", inputs, "--json"
    )
    assert json.loads(printed.stdout)["verification"]["inputs"] == "in put.npz"
    assert command("explain", artifact, "--json").stdout == printed.stdout
    shown = command("run", artifact, "--inputs", inputs, "-o", saved).stdout
    assert re.fullmatch(r"matmul2_out: float32 \[4, 64\] from -\S+ to \S+\n", shown)
    assert stock.snr(stock.on_cpu(model, feed), np.load(saved).values()) > 35


@plugin
def test_an_artifact_is_explained_without_the_plugin(tmp_path):
    command(
        "compile",
        split_model(tmp_path)[0],
        "-o",
        out := tmp_path / "out.onnx",
        "--soc",
        "69",
        "--no-rewrite",
    )
    script = (
        "import sys; sys.modules['onnxruntime_qnn'] = None; from onnx_inlay.cli import main; main()"
    )
    shown = subprocess.check_output([sys.executable, "-c", script, "explain", out], text=True)
    assert "Verified: fit to ship" in shown
    assert "Softsign holds back 1 node: costs 1 partition" in shown


@plugin
@pytest.mark.slow
def test_the_report_gives_the_flag_that_drops_slight_partitions(tmp_path):
    net = Net()
    large = net.dense(net.input((1, 2048)), 2048)
    model = net.save(tmp_path, net.Tanh(net.blocker(large)))
    explain = "explain", model, "--soc", "69", "--no-rewrite"
    assert "--max-partitions 1 would drop 1 partition" in command(*explain).stdout
    shown = command(*explain, "--max-partitions", "1").stdout
    assert "in 1 partition." in shown
    assert "would drop" not in shown


@plugin
def test_a_model_with_nothing_for_the_npu_says_so_and_still_runs(tmp_path):
    net = Net()
    model, out = net.save(tmp_path, net.Sinh(net.input())), tmp_path / "out.onnx"
    shown = command("compile", model, "-o", out, "--soc", "69", "--no-rewrite").stdout
    assert "nothing can run on the NPU" in shown
    assert_equal(stock.on_cpu(out, net.feed), stock.on_cpu(model, net.feed))


@plugin
@pytest.mark.slow
def test_five_thousand_nodes_fit_one_screen(tmp_path):
    net = Net()
    x = net.input()
    for index in range(1000):
        x = net.Mul(net.Relu(net.Add(net.Tanh(x), net.normal(64))), net.normal(64))
        x = getattr(net, ["Sinh", "Cosh", "Asin", "Acos", "Softsign", "Erf"][index % 6])(x)
    lines = command(
        "explain", net.save(tmp_path, x), "--soc", "69", "--no-rewrite"
    ).stdout.splitlines()
    assert "of 5,000 nodes" in " ".join(lines[:6])
    assert len(lines) <= 32
    assert max(map(len, lines)) <= 100


@plugin
def test_a_nodes_story_and_annotation_keep_its_name_as_text(tmp_path):
    net, name = Net(), "\x1b[31m[bold]red\n"
    model, noted = (
        net.save(tmp_path, net.Sinh(net.dense(net.input()), name=name)),
        tmp_path / "n.onnx",
    )
    story = command(
        "explain", model, "--soc", "69", "--cpu", "Sinh", "--node", "*red*", "--annotate", noted
    ).stdout
    assert story.startswith("\\x1b[31m[bold]red\\n (Sinh)")
    assert "Sinh(float[4, 64]) -> float[4, 64]" in " ".join(story.split())
    assert "\x1b" not in command("explain", model, "--soc", "69").stdout
    first, second = onnx.load(noted).graph.node
    assert (first.doc_string, second.name) == ("NPU, partition 0", name)
    assert second.doc_string.startswith("CPU, partition 1\nthe plugin refuses it")


@pytest.mark.parametrize(
    ("feed", "fault"),
    [
        ({"y": np.zeros((4, 64), "f")}, "'y' is not an input; 'x' is missing"),
        ({"x": np.zeros((4, 64), "i")}, "'x' is int32 [4, 64]"),
        ({"x": np.zeros((4, 6), "f")}, "'x' is float32 [4, 6]"),
    ],
)
def test_a_wrong_feed_shows_what_the_model_expects(tmp_path, feed, fault):
    np.savez(inputs := tmp_path / "feed.npz", **feed)
    message = command("run", dense_model(tmp_path)[0], "--inputs", inputs, status=1).stderr
    assert f"{fault}. The model expects 'x' float32 [4, 64]." in message


def test_convert_turns_an_ort_with_subgraphs_into_an_onnx_with_aligned_weights(tmp_path):
    model, feed = branching_model(tmp_path)
    out = tmp_path / "a/b.onnx"
    assert not command("convert", stock.as_ort(model), "-o", out).stderr
    assert_equal(stock.on_cpu(out, feed), stock.on_cpu(model, feed))
    tensors = onnx.load(out, load_external_data=False).graph.initializer
    offsets = [int(e.value) for t in tensors for e in t.external_data if e.key == "offset"]
    assert [offset % 4096 for offset in offsets] == [0, 0]


@pytest.mark.slow
def test_bench_reports_both_sides_at_each_stage(tmp_path):
    model, _ = dense_model(tmp_path, layers=8, width=1024)
    report = json.loads(command("bench", model, "--workers", "2", "--json").stdout)
    assert " ".join(report) == "format model inputs workers bit_equal emulated stock inlay"
    assert report["bit_equal"]
    stages = ["baseline", "model read or mapped", "session ready", "first run", "many runs"]
    for side in (report["stock"], report["inlay"]):
        assert list(side) == ["stages", "load_seconds", "latency_seconds", "workers_pss_bytes"]
        assert list(side["stages"]) == stages
        assert min(side["load_seconds"], side["latency_seconds"], side["workers_pss_bytes"]) > 0


def test_cache_lists_and_clears(tmp_path):
    model, _ = dense_model(tmp_path)
    inlay.InferenceSession(model)
    assert str(model) in command("cache", "list").stdout
    command("cache", "clear")
    assert command("cache", "list").stdout.startswith("0 B of")


@plugin
def test_doctor_passes_and_says_what_runs_the_models():
    shown = command("doctor").stdout
    assert "FAILED" not in shown
    assert re.search("runs on +(an emulator|a real NPU)", shown)


@plugin
def test_the_demo_shows_stock_failing_and_ours_running(tmp_path):
    shown = command("demo", cwd=tmp_path).stdout
    assert "The stock plugin: fails" in shown
    assert [float(db) > 35 for db in re.findall(r"runs, with (\S+) dB", shown)] == [True, True]
    assert re.search("in 2 partitions.*4 built.*in 1 partition.*Rewrites", shown, re.DOTALL)
    assert not any(tmp_path.iterdir())
