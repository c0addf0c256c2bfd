"""What a real device needs. Where the emulator cannot show it, a target stands in for one."""

import json
import re

import onnx
import onnxruntime as ort
import pytest

import onnx_inlay as inlay
from onnx_inlay.isolation import call_in_child
from onnx_inlay.targets.qnn import chips, plugin, workarounds
from tests.support import stock
from tests.support.compiling import CHIP, artifact_of, command, compiled, compiled_as_written
from tests.support.cpu_target import CpuTarget
from tests.support.nets import Net, dense_model, split_model

needs_plugin = pytest.mark.plugin
MODE = "htp_graph_finalization_optimization_mode"


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """A model of two partitions, its artifact and a feed."""
    folder = tmp_path_factory.mktemp("compiled")
    model, feed = split_model(folder)
    inlay.compile(model, artifact_of(model), CHIP, rewrite=False, verify=False, cache=folder)
    return model, artifact_of(model), feed


def asking(**options):
    return [(plugin.PROVIDER, options)]


@needs_plugin
def test_an_option_reaches_the_build_the_cache_key_and_the_plan(tmp_path):
    model, feed = dense_model(tmp_path)
    contexts = []
    for options in ({}, {"vtcm_mb": 2}):
        plan = compiled(model, feed, inlay.Qnn("SM8750", options=options), verify=False)
        contexts += (file.read_bytes() for file in tmp_path.glob("out/*.bin"))
    assert plan.target.options["vtcm_mb"] == "2"
    assert len(set(contexts)) == 2


@needs_plugin
def test_the_option_flag_overrides_a_default(tmp_path):
    flags = "--soc", "8 Gen 3", "--option", f"{MODE}=1", "--json"
    target = json.loads(command("explain", dense_model(tmp_path)[0], *flags).stdout)["target"]
    assert (target["soc"], target["options"][MODE]) == ("SM8650", "1")


@pytest.mark.parametrize("name", ["soc_model", "backend_path", "offload_graph_io_quantization"])
def test_an_option_that_the_compiler_controls_is_refused(name):
    with pytest.raises(inlay.InputError, match=f"{name} is the compiler's to set"):
        inlay.Qnn("SM8750", options={name: "1"})


@needs_plugin
def test_the_compatibility_record_is_kept_and_another_architecture_is_refused(case):
    _, artifact, _ = case
    metadata = {entry.key: entry.value for entry in onnx.load(artifact).metadata_props}
    assert ":69:" in metadata["ep_compatibility_info.QNNExecutionProvider"]
    with pytest.raises(inlay.ArtifactError, match=r"built for SM8750 .* run on SM8650"):
        inlay.InferenceSession(artifact, providers=asking(soc_model="57"))


class Device(CpuTarget):
    context_path = NotImplemented
    attach = loadable = open = on_a_device = misfit = start_failure = read_profile = NotImplemented

    def check(self):
        return "npu"

    def own_chip(self):
        return "SM8650"


@pytest.mark.usefixtures("in_process")
def test_a_device_builds_only_for_its_own_chip(tmp_path):
    (model, _), device = dense_model(tmp_path), Device()
    with pytest.raises(inlay.TargetError, match="Pass --soc SM8650"):
        inlay.compile(model, artifact_of(model), device)
    device.soc = "SM8650"
    assert inlay.compile(model, artifact_of(model), device).verification.host == "npu"


def test_on_a_device_the_chip_is_its_own_by_default(monkeypatch):
    from onnx_inlay import isolation
    from onnx_inlay.cli import options

    monkeypatch.setattr(isolation, "call_in_child", lambda *_, **__: chips.find_chip("X Elite"))
    assert options.chip_or_own(None, "SM8750") == "SC8380XP"
    assert options.chip_or_own("69") == "69"


@pytest.mark.parametrize(
    ("description", "name"),
    [
        ("Snapdragon(R) X Elite - X1E78100 - Qualcomm(R) Hexagon(TM) NPU", "SC8380XP"),
        ("SM8750P\n", "SM8750"),
        ("AMD EPYC 888", None),
    ],
)
def test_a_systems_own_words_name_its_chip(description, name):
    assert getattr(chips.described_chip(description), "name", None) == name


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("8 Gen 3", "SM8650"),
        ("snapdragon 8+ gen 1", "SM8475"),
        ("X Elite", "SC8380XP"),
        ("Snapdragon X2 Elite", "SC8480XP"),
        (77, "QCS9075"),
    ],
)
def test_a_chip_is_found_by_the_name_that_people_type(typed, name):
    assert inlay.Qnn(typed).soc == name


def test_the_nearest_chip_is_suggested():
    with pytest.raises(inlay.TargetError, match="Did you mean SM8750"):
        inlay.Qnn("8750")


@needs_plugin
def test_a_chip_without_floats_says_once_that_the_model_must_be_quantised(tmp_path):
    plan = inlay.plan(dense_model(tmp_path)[0], inlay.Qnn("QCM6490"))
    (blocker,) = plan.blockers
    assert ("must be quantised" in blocker.cause, len(blocker.nodes)) == (True, 4)
    assert not plan.rewrites


def context(size):
    return onnx.helper.make_node("EPContext", [], [], max_size=size)


@pytest.mark.parametrize(("sizes", "kept"), [([8, 0], [0, 0]), ([8, 0, 4], [8, 0, 4])])
def test_spill_fill_sizes_are_kept_where_there_is_a_buffer_to_share(sizes, kept):
    model = onnx.ModelProto(graph={"node": [context(size) for size in sizes]})
    note = workarounds.adjust(model, [])
    assert [node.attribute[0].i for node in model.graph.node] == kept
    assert bool(note) == any(kept)


@needs_plugin
def test_our_session_loads_on_the_emulator_what_shares_a_spill_fill_buffer(case):
    source, artifact, feed = case
    model = onnx.load(artifact)
    sizes = [a for node in model.graph.node for a in node.attribute if a.name == "max_size"]
    for size in sizes:
        size.i = 1 << 20
    onnx.save(model, sharing := artifact.with_name("sharing.onnx"))
    with pytest.raises(Exception, match="non-zero exit"):  # the emulator's trap is still there
        stock.with_plugin(sharing, feed)
    outputs = inlay.InferenceSession(sharing).run(None, feed)
    assert (len(sizes), stock.snr(stock.on_cpu(source, feed), outputs) > 35) == (2, True)


@needs_plugin
def test_a_back_end_that_cannot_start_gives_its_own_cause(case, tmp_path):
    with pytest.raises(inlay.ArtifactError, match=r"cannot start.*absent\.so") as raised:
        inlay.InferenceSession(case[1], providers=asking(backend_path=str(tmp_path / "absent.so")))
    assert "Compile it again" not in str(raised.value)


def run_profiled(artifact, feed, path):
    settings = {"profiling_level": "detailed", "profiling_file_path": str(path)}
    inlay.InferenceSession(artifact, providers=asking(**settings)).run(None, feed)


@needs_plugin
@pytest.mark.slow
def test_a_profile_shows_time_by_the_users_nodes(tmp_path):
    net, names = Net(), ["/first layer/MatMul", "second, 100%|"]
    x = net.MatMul(net.input(), net.normal(64, 64, scale=0.1), name=names[0])
    model = net.save(tmp_path, net.MatMul(net.blocker(x), net.normal(64, 64), name=names[1]))
    compiled_as_written(model, net.feed, verify=False)
    call_in_child(run_profiled, artifact_of(model), net.feed, profile := tmp_path / "p.csv")
    explain = "explain", artifact_of(model), "--profile", profile
    rows = json.loads(command(*explain, "--json").stdout)["profile"]
    assert {(row["node"], row["partition"]) for row in rows} >= {(names[0], 0), (names[1], 2)}
    assert re.search(r"%.*first layer/MatMul \(MatMul, partition 0\)", command(*explain).stdout)
    assert "not a profile" in command(*explain[:-1], model, status=1).stderr


def run_from_bytes(data, feed):
    CHIP.attach(options := ort.SessionOptions(), {})
    return ort.InferenceSession(data, options, enable_fallback=False).run(None, feed)


@needs_plugin
def test_an_embedded_artifact_is_one_file_that_loads_from_bytes(tmp_path):
    model, feed = split_model(tmp_path, partitions=3)
    compiled_as_written(model, feed, cpu="matmul0", embed=True, verify=False)
    (only,) = artifact_of(model).parent.iterdir()
    outputs = call_in_child(run_from_bytes, only.read_bytes(), feed)
    assert stock.snr(stock.on_cpu(model, feed), outputs) > 35


def test_an_onnx_runtime_too_old_to_compile_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(ort, "__version__", "1.29.1")
    with pytest.raises(inlay.TargetError, match=r'pip install "onnxruntime>=1\.32"'):
        inlay.plan(dense_model(tmp_path)[0], CHIP)


def test_doctor_warns_of_an_onnx_runtime_newer_than_those_tested(monkeypatch):
    from onnx_inlay.diagnostics.doctor import diagnose

    monkeypatch.setattr(ort, "__version__", "1.100.0")
    checks = diagnose(CHIP)
    _, warning = next(checks), next(checks)
    assert (warning.outcome, "1.100.0 is newer" in warning.finding) == ("warning", True)


@needs_plugin
def test_stock_cannot_merge_two_inputs_of_a_context(tmp_path):
    net = Net()
    x = net.input()
    model = net.save(tmp_path, net.Mul(net.dense(net.blocker(x)), net.blocker(net.input(name="y"))))
    compiled_as_written(model, net.feed, verify=False)
    artifact = onnx.load(path := artifact_of(model))
    for node in (node for node in artifact.graph.node if node.op_type == "Softsign"):
        node.input[0] = x  # they now compute the same, as two do once stock has optimised them
    onnx.save(artifact, path)
    expected = stock.on_cpu(model, net.feed | {"y": net.feed[x]})
    assert stock.snr(expected, stock.with_plugin(path, net.feed)) > 40
