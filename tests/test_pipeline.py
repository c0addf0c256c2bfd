"""`inlay compile` in a team's CI: the same bytes, gates, JSON, a config file and progress."""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_inlay as inlay
from onnx_inlay.cli import progress
from onnx_inlay.storage import location
from tests.support.compiling import artifact_of, command
from tests.support.cpu_target import CpuTarget
from tests.support.nets import Net, dense_model, split_model

plugin, in_process = pytest.mark.plugin, pytest.mark.usefixtures("in_process")
REFERENCE = (Path(__file__).parents[1] / "docs/reference.md").read_text(encoding="utf-8")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def batched_model(folder):
    net = Net()
    x = net.input((1, 64), declared=("batch_size", 64))
    return net.save(folder, net.dense(net.blocker(net.dense(x)))), net.feed


@plugin
@pytest.mark.slow
def test_the_same_inputs_give_the_same_bytes_wherever_the_cache_is(tmp_path):
    results = []
    for seed, name in enumerate(("a", "somewhere else")):
        (folder := tmp_path / name).mkdir()
        model, _ = split_model(folder, partitions=3)
        settings = {"INLAY_CACHE_DIR": str(folder / "cache"), "PYTHONHASHSEED": str(seed)}
        flags = "--soc", "69", "--cpu", "softsign1", "--jobs", seed + 1
        command("compile", model, "-o", artifact_of(model), *flags, env=os.environ | settings)
        results.append(contents(artifact_of(model).parent))
    assert len(results[0]) == 3
    assert results[0] == results[1]


@plugin
@pytest.mark.skipif(sys.platform == "win32", reason="the example is for a POSIX shell")
@pytest.mark.slow
def test_the_manuals_ci_example_passes_and_its_gate_can_fail(tmp_path):
    section = REFERENCE.partition("## In CI")[2]
    config, script = re.findall(r"^```(?:toml|sh)\n(.*?)^```", section, re.M | re.S)[:2]
    _, feed = batched_model(tmp_path)
    (tmp_path / "inlay.toml").write_text(config)
    (tmp_path / "samples").mkdir()
    np.savez(tmp_path / "samples/first.npz", **feed)
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def run():
        status = subprocess.call(["sh", "-ec", script], cwd=tmp_path, env=os.environ | path)
        return status, json.loads((tmp_path / "plan.json").read_bytes())

    status, plan = run()
    assert (status, plan["npu_share"], plan["verification"]["status"]) == (0, 1, "verified")
    before = contents(tmp_path / "out")
    (tmp_path / "inlay.toml").write_text(f'cpu = "matmul0"\n{config}')
    status, failure = run()
    assert (status, failure["error"]["type"]) == (1, "CompileError")
    assert "--min-share 0.99 is not met" in failure["error"]["message"]
    assert contents(tmp_path / "out") == before


@in_process
def test_require_verified_fails_on_an_inconclusive_result(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.Add(x := net.dense(net.input()), net.RandomNormalLike(x)))
    plan = inlay.compile(model, out := artifact_of(model), CpuTarget())
    before = contents(out.parent)
    with pytest.raises(inlay.VerificationError, match="--require-verified cannot be met"):
        inlay.compile(model, out, CpuTarget(), require_verified=True)
    assert (plan.verification.status, contents(out.parent)) == ("inconclusive", before)


@pytest.mark.parametrize(
    ("arguments", "status", "kind"),
    [
        (["explain", "absent.onnx", "--soc", "69"], 1, "ModelError"),
        (["compile", "absent.onnx", "-o", "out.onnx", "--soc", "8750"], 1, "TargetError"),
        (["verify", "absent.onnx"], 2, "UsageError"),
    ],
)
def test_a_failure_prints_one_json_document(tmp_path, arguments, status, kind):
    result = command(*arguments, "--json", status=status, cwd=tmp_path)
    error = json.loads(result.stdout)["error"]
    assert (error["type"], error["message"] in result.stderr) == (kind, True)


@plugin
def test_a_config_as_windows_saves_it_has_paths_of_its_own_and_yields_to_flags(tmp_path):
    model, _ = batched_model(tmp_path)
    (folder := tmp_path / "settings").mkdir()
    np.save(folder / "feed.npy", np.ones((3, 64), "f"))
    text = 'soc = "X Elite"\ninputs = ["feed.npy"]\nrewrite = false\nmin_share = 1\n'
    text += "[options]\nvtcm_mb = 4\nhtp_performance_mode = 'burst'\n"
    (config := folder / "inlay.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    flags = "--config", config, "--soc", "69", "--option", "vtcm_mb=2", "--json"
    plan = json.loads(command("explain", model, *flags).stdout)
    assert (plan["dims"], plan["rewrites"]) == ({"batch_size": 3}, [])
    assert plan["target"]["soc"] == "SM8750"
    assert (
        plan["target"]["options"].items()
        >= {"vtcm_mb": "2", "htp_performance_mode": "burst"}.items()
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("min_shar = 1", "Did you mean 'min_share'?"),
        ("dims = 1", "dims must be a table"),
        ("jobs = 'many'", "jobs is wrong"),
        ("soc = ", "is not TOML"),
    ],
)
def test_a_wrong_config_names_the_key(tmp_path, text, message):
    (config := tmp_path / "inlay.toml").write_text(text)
    assert message in command("explain", "m.onnx", "--config", config, status=1).stderr


@pytest.mark.parametrize(
    "flags",
    [
        ("explain", "--config", "--html"),
        ("explain", "--profile", "--annotate"),
        ("compile", "--config", "-o"),
    ],
)
def test_no_output_replaces_a_file_that_a_flag_reads(tmp_path, flags):
    name, reading, writing = flags
    (file := tmp_path / "settings").write_text("soc = '69'")
    result = command(name, dense_model(tmp_path)[0], reading, file, writing, file, status=1)
    assert "is also an input" in result.stderr
    assert file.read_text() == "soc = '69'"


def test_a_flag_given_twice_warns():
    flags = "--soc", "57", "--soc", "69", "--dim", "n=1", "--dim", "n=2"
    said = command("explain", "absent.onnx", *flags, status=1).stderr
    assert "--soc is given 2 times, and the last one wins: 69" in said
    assert "--dim n is given 2 times, and the last one wins: 2" in said


@plugin
@pytest.mark.parametrize(
    ("shape", "message"),
    [([1] * 70, "70 dimensions"), ([1 << 20] * 2, "too many to seed|limit for one value")],
)
@pytest.mark.parametrize("verb", [["run"], ["compile", "-o", "out.onnx", "--soc", "69"]])
def test_an_input_that_cannot_be_seeded_is_named(tmp_path, shape, message, verb):
    net = Net()
    model = net.save(tmp_path, net.Relu(net.input((1,), declared=shape)))
    assert re.search(message, command(*verb, model, status=1, cwd=tmp_path).stderr)


@in_process
def test_a_compile_needs_no_home_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("INLAY_CACHE_DIR")
    monkeypatch.setattr(location, "_usual_folder", lambda: "~no-such-user/cache")
    model, _ = dense_model(tmp_path)
    assert inlay.compile(model, artifact_of(model), CpuTarget()).npu_share == 1


@in_process
def test_concurrent_compiles_to_one_output_leave_no_stray_file(tmp_path):
    models = [dense_model(tmp_path, seed=n, name=f"{n}.onnx")[0] for n in range(4)]
    out = tmp_path / "out/model.onnx"
    with ThreadPoolExecutor(len(models)) as pool:
        list(pool.map(lambda model: inlay.compile(model, out, CpuTarget(), cpu="MatMul"), models))
    weights = onnx.load(out, load_external_data=False).graph.initializer
    used = {weight.external_data[0].value for weight in weights}
    assert contents(out.parent).keys() == {out.name, *used}


@in_process
def test_a_long_chain_is_surveyed_in_parts_as_the_plugins_time_is_quadratic(tmp_path):
    net, target = Net(), CpuTarget()
    x = net.input()
    for _ in range(2200):
        x = net.Tanh(x)
    plan = inlay.plan(net.save(tmp_path, x), target)
    assert (target.surveys, len(plan.partitions), plan.npu_share) == (2, 1, 1)


def test_a_long_step_repeats_its_line_with_the_time(monkeypatch, capsys):
    monkeypatch.setattr(progress, "HEARTBEAT_SECONDS", 0.05)
    said = ""
    with progress.progress() as report:
        report("verifying each group", 1, 3)
        for _ in range(1000):
            if "still verifying" not in (said := said + capsys.readouterr().err):
                time.sleep(0.01)
    assert re.search(r"^\[0:\d\d\] still verifying each group 1/3", said, re.M)
