"""Other systems, other chips, interrupts, and files as people write them.

`.ci/emulate` runs this under Wine too, where the folders' names matter.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import psutil
import pytest

import onnx_inlay as inlay
from onnx_inlay import isolation, memory
from onnx_inlay.artifact import publishing
from onnx_inlay.compiler.jobs import read_jobs
from onnx_inlay.formats import schema
from onnx_inlay.isolation import call_in_child
from onnx_inlay.llm.config import read_decoder
from onnx_inlay.llm.tokens import padding_id
from onnx_inlay.targets.qnn import chips, paths, plugin, workarounds
from tests.support import stock
from tests.support.compiling import CHIP, artifact_of, command
from tests.support.cpu_target import CpuTarget
from tests.support.nets import Net, dense_model, split_model

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="it is about Windows")


@pytest.mark.plugin
@pytest.mark.parametrize(
    "name", [pytest.param("李", marks=pytest.mark.slow), pytest.param("Zoë", marks=on_windows)]
)
def test_the_install_the_cache_and_the_output_may_have_any_name(tmp_path, name):
    (home := tmp_path / name).mkdir()
    model, feed = dense_model(home)
    np.savez(sample := home / "sample.npz", **feed)
    settings = {"INLAY_CACHE_DIR": home / "cache", "TMP": home, "PYTHONPATH": home / "site"}
    for package in (plugin.package(), inlay) if sys.platform == "win32" else ():
        shutil.copytree(folder := Path(package.__file__).parent, home / "site" / folder.name)
    there = {"env": os.environ | {key: str(value) for key, value in settings.items()}}
    artifact, flags = home / f"out/{name}.onnx", ("--soc", "SM8750", "--speed", "off")
    plan = json.loads(command("compile", model, "-o", artifact, *flags, "--json", **there).stdout)
    assert (plan["npu_share"], plan["verification"]["status"]) == (1, "verified")
    command("run", artifact, "--inputs", sample, "-o", home / "outputs.npz", **there)
    assert stock.snr(stock.on_cpu(model, feed), np.load(home / "outputs.npz").values()) > 40


@on_windows
def test_with_no_short_name_the_error_says_what_to_move(tmp_path):
    import ctypes

    no_short_names = mock.patch.object(ctypes.windll.kernel32, "GetShortPathNameW", return_value=0)
    with no_short_names, pytest.raises(inlay.TargetError, match="Move the artifact to a folder"):
        CHIP.context_path(tmp_path / "李")
    assert paths.plain_path(tmp_path) == str(tmp_path)


def test_a_refusal_to_measure_memory_fails_no_load(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_PROC", tmp_path / "absent")
    monkeypatch.setattr(
        psutil.Process, "memory_full_info", mock.Mock(side_effect=psutil.AccessDenied)
    )
    model, feed = dense_model(tmp_path)
    session = inlay.InferenceSession(model, cache=False)
    np.testing.assert_equal(session.run(None, feed), stock.on_cpu(model, feed))


def test_the_doctor_says_when_mapped_bytes_are_unknown(tmp_path, monkeypatch):
    from onnx_inlay.diagnostics.doctor import diagnose

    monkeypatch.setattr(memory, "_PROC", tmp_path / "absent")
    loading = next(check for check in diagnose(CHIP) if check.subject == "loading")
    assert "does not show how much is mapped" in loading.finding


@on_windows
def test_a_child_opens_no_console(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", popen := mock.Mock(wraps=subprocess.Popen))
    isolation.call_in_child(os.getpid)
    assert popen.call_args.kwargs["creationflags"] == subprocess.CREATE_NO_WINDOW


@pytest.mark.plugin
def test_with_no_npu_and_no_emulator_the_advice_is_another_machine(monkeypatch):
    monkeypatch.setattr(ort, "get_ep_devices", list)
    monkeypatch.setattr(ort, "register_execution_provider_library", lambda *_: None)
    with pytest.raises(inlay.TargetError, match="Compile on an x86-64 machine"):
        plugin.devices()


def test_an_inexact_load_that_changes_nothing_shares_the_exact_entry(tmp_path, cache_folder):
    model, _ = dense_model(tmp_path)
    reports = [inlay.InferenceSession(model, exact=e).memory_report() for e in (True, False)]
    assert [report.cache for report in reports] == ["built", "hit"]
    assert len([*cache_folder.rglob("weights")]) == 1


def save_one_binary(model, output):
    CHIP.attach(options := ort.SessionOptions(), {})
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_session_config_entry("ep.context_file_path", str(output))
    ort.InferenceSession(model, options)


def count_loads(artifact):
    messages = []
    ort.set_default_logger_callback(lambda *entry: messages.append(entry[-1]), 0)
    CHIP.attach(options := ort.SessionOptions(), {})
    options.log_severity_level = 0
    ort.InferenceSession(artifact, options, enable_fallback=False)
    ort.set_default_logger_callback(None)
    return sum("Load from cached QNN Context completed" in message for message in messages)


@pytest.mark.plugin
@pytest.mark.slow
def test_a_shared_binary_is_loaded_once(tmp_path):
    """Stock's binary of three graphs stands in for ours, which the emulator cannot load."""
    call_in_child(save_one_binary, split_model(tmp_path, 3)[0], saved := tmp_path / "stock.onnx")
    model = onnx.load(saved)
    contexts = [node for node in model.graph.node if node.op_type == "EPContext"]
    main = next(n for n in contexts if onnx.helper.get_node_attr_value(n, "main_context"))
    own = [a for a in main.attribute if a.name in ("main_context", "ep_cache_context")]
    for node in (node for node in contexts if node is not main):
        kept = [a for a in node.attribute if a.name not in {each.name for each in own}]
        del node.attribute[:]
        node.attribute.extend([*kept, *own])
    onnx.save(model, tmp_path / "all_main.onnx")
    workarounds.adjust(model, [])
    onnx.save(model, tmp_path / "ours.onnx")
    loads = [call_in_child(count_loads, tmp_path / f"{name}.onnx") for name in ("all_main", "ours")]
    assert loads == [3, 1]


@pytest.mark.usefixtures("in_process")
def test_sharing_weights_keeps_each_binary_within_the_limit(tmp_path):
    class Small(CpuTarget):
        largest_context = 20_000

        def build_together(self, pieces, outputs, _feeds, _content):
            together.append(len(pieces))
            return [self.build(*pair) for pair in zip(pieces, outputs, strict=True)]

    together, net = [], Net()
    x = net.input(declared=("batch", 64))
    model = net.save(tmp_path, net.dense(net.dense(net.dense(x))))
    flags = {"dims": {"batch": [1, 2]}, "share_weights": True, "verify": False}
    inlay.compile(model, artifact_of(model), Small(), **flags)
    assert together == [2, 2]


@pytest.mark.parametrize(
    ("built_for", "here", "uses_floats", "is_usable"),
    [
        ("SM8550", "SM8635", True, False),
        ("SM8550", "SM8635", False, None),
        ("SM8550", "SM8635", None, True),
        ("X Elite", "X2 Elite", True, True),
        ("X2 Elite", "X Elite", False, False),
    ],
)
def test_what_runs_on_another_chip(built_for, here, uses_floats, is_usable):
    misfit = chips.misfit(chips.find_chip(built_for), chips.find_chip(here), uses_floats)
    assert (misfit and misfit.is_usable) is is_usable


@pytest.mark.plugin
def test_a_session_refuses_floats_without_fp16_and_warns_on_a_newer_chip(tmp_path):
    model, _ = dense_model(tmp_path)
    inlay.compile(model, artifact_of(model), inlay.Qnn("X Elite"), verify=False, speed="off")

    def load_on(chip):
        asked = [(plugin.PROVIDER, {"soc_model": str(chips.find_chip(chip).number)})]
        return inlay.InferenceSession(artifact_of(model), providers=asked)

    with pytest.raises(inlay.ArtifactError, match="SM8635 has no fp16"):
        load_on("SM8635")
    with pytest.warns(RuntimeWarning, match="--soc SC8480XP"):
        load_on("X2 Elite")


def test_a_genai_folder_asks_for_speed_and_for_no_memory_that_forbids_a_second_turn():
    provider = inlay.Qnn("X Elite").genai_provider()["QNN"]
    assert provider["htp_performance_mode"] == "burst"
    assert "enable_htp_shared_memory_allocator" not in provider
    saving = inlay.Qnn("X Elite", {"htp_performance_mode": "power_saver"})
    assert saving.genai_provider()["QNN"]["htp_performance_mode"] == "power_saver"


@pytest.mark.usefixtures("in_process")
def test_variants_are_whole_at_every_moment_of_publishing(tmp_path, monkeypatch):
    def compile_with(seed):
        net = Net(seed)
        model = net.save(
            tmp_path, net.dense(net.input(declared=("batch", 64))), name=f"{seed}.onnx"
        )
        flags = {"dims": {"batch": [1, 2, 3]}, "max_partitions": 0, "verify": False}
        inlay.compile(model, tmp_path / "out/model.onnx", CpuTarget(), **flags)
        return model

    def move_then_copy(file, destination):
        move(file, destination)
        moments.append(shutil.copytree(tmp_path / "out", tmp_path / f"moment{len(moments)}"))
        if destination.name == "model.onnx":
            raise KeyboardInterrupt

    models, move, moments = [compile_with(0), tmp_path / "1.onnx"], publishing._move, []
    monkeypatch.setattr(publishing, "_move", move_then_copy)
    with contextlib.suppress(KeyboardInterrupt):
        compile_with(1)
    feeds = [{"x": np.ones((batch, 64), np.float32)} for batch in (1, 2, 3)]
    versions = []
    for folder in (*moments, tmp_path / "out"):
        session = inlay.InferenceSession(folder / "model.onnx")
        actual = [session.run(None, feed)[0] for feed in feeds]
        scores = [stock.snr([stock.on_cpu(m, f)[0] for f in feeds], actual) for m in models]
        versions.append([score > 100 for score in scores].index(True))
    assert versions == [0, 0, 0, 1, 1, 1, 1]
    assert not [*(tmp_path / "out").glob(".*")]


def test_a_gate_below_the_options_table_is_refused(tmp_path):
    (config := tmp_path / "inlay.toml").write_text("[options]\nvtcm_mb = 8\nmin_share = 0.99\n")
    result = command("explain", "model.onnx", "--config", config, status=1)
    assert "min_share is below [options]" in result.stderr


@pytest.mark.parametrize("path", [r"samples\s.npz", "~/samples/s.npz"])
def test_a_config_may_write_a_path_either_way(tmp_path, path):
    model, _ = dense_model(tmp_path)
    (tmp_path / "samples").mkdir()
    np.savez(tmp_path / "samples/s.npz", wrong=np.ones(1))
    (config := tmp_path / "inlay.toml").write_text(f"soc = 69\ninputs = '{path}'\n")
    at_home = os.environ | {"HOME": str(tmp_path), "USERPROFILE": str(tmp_path)}
    result = command("explain", model, "--config", config, status=1, env=at_home)
    assert "in s.npz, 'wrong' is not an input" in result.stderr


@pytest.mark.parametrize("name", ["Snapdragon® 8 Elite", "Snapdragon(R) 8 Elite", "SM8750-AB"])
def test_a_chip_is_found_as_its_data_sheet_names_it(name):
    assert inlay.Qnn(name).soc == "SM8750"


def test_a_constant_agrees_with_the_same_number_in_float64(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.Mul(net.input(), net.input(name="gain", value=np.float32([1]))))
    (job,) = read_jobs(model, None, None, net.feed | {"gain": np.array([0.1])}, {"gain": 0.1})
    assert list(job.feeds[0]) == ["x"]


def test_each_odd_file_gets_its_true_cause(tmp_path):
    with pytest.raises(inlay.ModelError, match="does not exist"):
        inlay.compile(tmp_path / "chat", tmp_path / "out", CHIP, context=128)
    with pytest.raises(inlay.ModelError, match=r"has no genai_config\.json"):
        inlay.compile(tmp_path, tmp_path / "out", CHIP, context=128)
    names = {
        f"{when}_{kind}_names": "%d" for when in ("past", "present") for kind in ("key", "value")
    }
    decoder = {"inputs": names, "outputs": names, "num_hidden_layers": 1, "filename": "model.onnx"}
    decoder |= {"num_key_value_heads": 1, "head_size": 8}
    for length, message in ((float("inf"), "context_length of Infinity"), (64, "is not UTF-8")):
        model = {"decoder": decoder, "context_length": length, "vocab_size": 8}
        (tmp_path / "genai_config.json").write_text(json.dumps({"model": model}))
        (tmp_path / "chat_template.jinja").write_bytes("Zoë".encode("cp1252"))
        with pytest.raises(inlay.ModelError, match=message):
            padding_id(read_decoder(tmp_path, None, None))


def test_subgraphs_too_deep_for_protobuf_are_not_called_damaged():
    model = onnx.ModelProto()
    graph = model.graph
    for _ in range(34):
        graph = graph.node.add().attribute.add(name="body").g
    with pytest.raises(inlay.ModelError, match="nested too deeply"):
        schema.parse(model.SerializeToString())
