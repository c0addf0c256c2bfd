"""The table of chips, and one artifact for several of them."""

import json
import re

import numpy as np
import onnx
import pytest

import onnx_inlay as inlay
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.isolation import call_in_child
from onnx_inlay.report import text
from onnx_inlay.report.page import page
from onnx_inlay.targets import target_named
from onnx_inlay.targets.qnn import chips, plugin, trial_models
from onnx_inlay.targets.qnn.chip_table import CHIPS
from tests.support import chip_table, stock
from tests.support.compiling import CHIP, artifact_of, command
from tests.support.nets import Net, dense_model

needs_plugin = pytest.mark.plugin


def metadata(artifact):
    return {each.key: each.value for each in onnx.load(artifact).metadata_props}


def compatibility(artifact):
    """Give the numbers of the chips, and their VTCM, from the plugin's own record."""
    return metadata(artifact)[f"ep_compatibility_info.{plugin.PROVIDER}"].split(":")[5:7]


def test_the_manuals_table_is_the_codes():
    assert chip_table.PAGE.read_text(encoding="utf-8") == chip_table.page()


def test_no_two_chips_share_a_name_or_a_number():
    for chip in CHIPS:
        assert {chips.find_chip(name) for name in (chip.name, chip.number, *chip.sold_as)} == {chip}


@pytest.mark.parametrize(
    ("spelling", "number"),
    [
        ("SA8295P", 39),
        ("sm8845p", 97),
        ("QCM6690", 78),
        ("QCS9100", 77),
        ("SM8750-3-AB", 69),
        ("SM8550P-AC", 43),
        ("QCM8550LA", 66),
        ("SXR2230", 53),
        ("SM8850L", 92),
    ],
)
def test_a_chip_is_found_as_android_spells_it(spelling, number):
    assert chips.find_chip(spelling).number == number


def as_built(number, folder):
    target = inlay.Qnn(number)
    target._for_building = lambda _chips: {}  # so that the plugin chooses the VTCM
    target.build(Skeleton(trial_models.quantised_add(), folder), folder / "trial.onnx")
    (context,) = folder.glob("*.bin")
    found = re.search(rb";arch=(\d+).*?;vtcm_size=(\d+)", context.read_bytes())
    return int(found[1]), int(found[2]) >> 20, target.computes_floats()


@needs_plugin
@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.name)
def test_a_row_is_what_the_plugin_builds(tmp_path, chip):
    architecture, *rest = call_in_child(as_built, chip.number, tmp_path)
    assert rest == [chip.vtcm_mb, chip.has_fp16]
    assert architecture == chip.architecture or (architecture, chip.architecture <= 73) == (
        68,
        True,
    )


@needs_plugin
@pytest.mark.slow
def test_one_artifact_is_verified_and_timed_for_each_chip(tmp_path):
    model, _ = dense_model(tmp_path)
    plan = inlay.compile(model, artifact := artifact_of(model), inlay.Qnn("8 Elite, SM8550"))
    socs, found = ["SM8750", "SM8550"], plan.verification
    assert (plan.target.soc, plan.target.socs, found.status) == ("SM8750", socs, "verified")
    assert [(each.soc, each.snr_db > 50) for each in found.chips] == [(soc, True) for soc in socs]
    assert "stood in" in found.reason
    newer, older = (each.device_ms for each in plan.speed.chips)
    assert newer == plan.speed.device_ms
    assert newer.typical < older.typical
    assert re.search(r"SM8550 +verified at .* estimated at", text.overview(plan))
    assert re.search(r"SM8550</td><td>verified at .* estimated at", page(plan))
    assert compatibility(artifact) == ["69,43", "8,8"]
    assert json.loads(metadata(artifact)["onnx_inlay.artifact"])["target"]["socs"] == socs
    for load in (inlay.InferenceSession, lambda path: inlay.verify(path, model)):
        with pytest.raises(inlay.ArtifactError, match="SM8750, SM8550, and the emulator cannot"):
            load(artifact)


@needs_plugin
@pytest.mark.slow
def test_the_emulator_still_cannot_load_a_binary_for_several_chips(tmp_path):
    model, feed = dense_model(tmp_path)
    inlay.compile(model, artifact_of(model), inlay.Qnn([69, 57]), verify=False, speed="off")
    with pytest.raises(Exception, match="non-zero exit"):
        stock.with_plugin(artifact_of(model), feed)


@needs_plugin
@pytest.mark.slow
def test_a_quantised_artifact_serves_a_chip_without_floats_too(tmp_path):
    model, _ = dense_model(tmp_path)
    both, samples = inlay.Qnn("SM8750,SM7325"), [{"x": Net(n).normal(4, 64)} for n in range(6)]
    flags = {"inputs": samples, "quantize": "w8a16", "speed": "off"}
    plan = inlay.compile(model, artifact_of(model), both, **flags)
    assert (plan.verification.status, plan.npu_share) == ("verified", 1)
    assert compatibility(artifact_of(model)) == ["69,35", "8,2"]


@needs_plugin
@pytest.mark.slow
def test_a_node_goes_to_the_npu_only_if_every_chip_takes_it(tmp_path):
    """One chip lacks fp16, and the other the products of two 16-bit values."""
    net, signed = Net(), (np.float32(2.5e-4), np.int16(0))
    y = net.DequantizeLinear(net.QuantizeLinear(net.input((64, 8), "y"), *signed), *signed)
    model = net.save(tmp_path, net.qdq(net.MatMul(net.qdq(net.input()), y)))
    assert inlay.plan(model, inlay.Qnn("SM8635"), rewrite=False).npu_share == 1
    plan = inlay.plan(model, inlay.Qnn("SM8635,SM8350"), rewrite=False)
    assert (plan.npu_share, "on SM8350" in plan.blockers[0].cause) == (0, True)


@needs_plugin
def test_floats_are_refused_for_a_chip_that_lacks_them(tmp_path):
    with pytest.raises(inlay.InputError, match=r"^SM7325 cannot .* --quantize"):
        inlay.plan(dense_model(tmp_path)[0], inlay.Qnn("SM8750,SM7325"))


def test_what_cannot_go_with_several_chips_is_refused_at_the_start(tmp_path):
    with pytest.raises(inlay.InputError, match="Drop --share-weights"):
        inlay.compile("absent.onnx", tmp_path / "m.onnx", inlay.Qnn([69, 57]), share_weights=True)
    with pytest.raises(inlay.InputError, match="vtcm_mb is 8, and QCM6490 has 2"):
        inlay.Qnn("SM8750,QCS6490", {"vtcm_mb": 8})
    with pytest.raises(inlay.TargetError, match="unknown chip ''"):
        inlay.Qnn("SM8750,")
    assert repr(inlay.Qnn("SM8750,69,8 Elite")) == "Qnn(soc='SM8750')"


@pytest.mark.parametrize(
    ("here", "is_usable"), [("SM8650", None), ("SM8850", True), ("SM8450", False)]
)
def test_a_session_on_a_device_looks_for_its_own_chip_among_them(monkeypatch, here, is_usable):
    monkeypatch.setattr(plugin, "own_chip", lambda: chips.find_chip(here))
    monkeypatch.setattr(plugin, "on_a_device", lambda: True)
    monkeypatch.setattr(plugin, "add_provider", lambda settings, given: settings.update(given))
    target = target_named("qnn", "SM8750,SM8650")
    misfit = target.misfit({}, True)
    assert (misfit and misfit.is_usable) is is_usable
    target.attach(settings := {}, {})
    assert settings["soc_model"] == str(chips.find_chip(here).number)


def test_a_chip_with_less_vtcm_gets_a_warning():
    misfit = chips.misfit(chips.find_chip("SM8735"), chips.find_chip("SM8635"), False, 8)
    assert (misfit.is_usable, "8 MB of VTCM, and SM8635 has 4" in misfit.why) == (True, True)


@needs_plugin
@pytest.mark.parametrize(("soc", "record"), [("SM8750", ["69", "8"]), ("QCS6490", ["93", "2"])])
def test_a_context_records_its_chips_own_vtcm(tmp_path, soc, record):
    net = Net()
    model = net.save(tmp_path, net.qdq(net.Sigmoid(net.qdq(net.input()))))
    inlay.compile(model, artifact_of(model), inlay.Qnn(soc), verify=False, speed="off")
    assert compatibility(artifact_of(model)) == record


@needs_plugin
@pytest.mark.slow
def test_a_config_lists_chips(tmp_path):
    (config := tmp_path / "inlay.toml").write_text('soc = ["SM8750", "SM8650"]')
    printed = command("explain", dense_model(tmp_path)[0], "--config", config, "--json").stdout
    assert json.loads(printed)["target"]["socs"] == ["SM8750", "SM8650"]


def lookup_model(folder, table):
    net = Net()
    ids = net.input(name="ids", value=np.zeros((1, 4), np.int64), declared=(1, "length"))
    return net.save(folder, net.Tanh(net.dense(net.Gather(table, ids))))


@needs_plugin
@pytest.mark.slow
def test_a_table_that_variants_share_is_stored_once_in_fp16(tmp_path):
    table = Net().normal(16384, 64)
    model, artifact = lookup_model(tmp_path, table), tmp_path / "out/model.onnx"
    plan = inlay.compile(model, artifact, CHIP, up_to={"length": [4, 8]}, speed="off")
    assert [each.status for each in plan.variants] == ["verified"] * 2
    assert sum(file.stat().st_size for file in artifact.parent.iterdir()) < 0.6 * table.nbytes
    feed = {"ids": np.array([[16383, 5, -1, 77, 9000]])}
    outputs = stock.with_plugin(artifact.with_name(plan.variants[1].file), feed)
    assert stock.snr(stock.on_cpu(model, feed), outputs) > 35
    listed = json.loads(metadata(artifact)["onnx_inlay.artifact"])["variants"]
    assert [each["bounds"] for each in listed] == [{"length": 4}, {"length": 8}]
    assert listed[1]["interface"]["inputs"][0]["shape"] == [1, "length"]


@needs_plugin
@pytest.mark.slow
def test_a_shared_table_with_a_row_that_fp16_would_lose_stays_as_it_is(tmp_path):
    table = Net().normal(8192, 64)
    table[4321] *= 1e6
    model = lookup_model(tmp_path, table)
    inlay.compile(model, artifact_of(model), CHIP, dims={"length": [4, 8]}, verify=False)
    (weights,) = artifact_of(model).parent.glob("*.weights")
    assert weights.read_bytes()[: table.nbytes] == table.tobytes()
