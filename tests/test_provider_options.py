"""The plugin ignores an option that it cannot read, so each is checked and passed on when due."""

import pytest

import onnx_inlay as inlay
from onnx_inlay.isolation import call_in_child
from onnx_inlay.targets import target_named
from onnx_inlay.targets.qnn import plugin, provider_options

FOR_LOADING = {
    "enable_vtcm_backup_buffer_sharing": "1",
    "htp_share_resource_optimization": "1",
    "disable_file_mapped_weights": "1",
    "htp_reused_io_limit_mb": "64",
    "device_id": "0",
}
PACKAGES = {"op_packages": "Mine:libMine.so:MineInterface"}


@pytest.fixture
def attached(monkeypatch):
    """The settings that a session would give the plugin."""
    settings = {}
    monkeypatch.setattr(plugin, "add_provider", lambda _options, given: settings.update(given))
    monkeypatch.setattr(plugin, "on_a_device", lambda: True)
    return settings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vtcm_mb": "eight"}, "whole number from 0 to 1,024"),
        ({"vtcm_mb": -1}, "whole number"),
        ({"vtcm_mb": 8.5}, "whole number"),
        ({"htp_performance_mode": "brust"}, "Give one of burst"),
        ({"enable_htp_fp16_precision": "true"}, "Give one of 0, 1"),
        ({"htp_perfomance_mode": "burst"}, "Did you mean htp_performance_mode"),
        ({"colour": "red"}, "no option 'colour'"),
    ],
)
def test_a_slip_is_refused(options, message):
    with pytest.raises(inlay.InputError, match=message):
        inlay.Qnn("SM8750", options)


@pytest.mark.plugin
def test_the_plugin_holds_the_name_of_every_known_option():
    assert [name for name in provider_options.KNOWN if not plugin.may_read(name)] == []


@pytest.mark.plugin
def test_a_newer_plugin_may_have_options_that_are_not_listed(monkeypatch):
    monkeypatch.setattr(provider_options, "KNOWN", [])
    monkeypatch.setattr(plugin, "NEWEST_TESTED", "1.0")
    assert inlay.Qnn("SM8750", {"vtcm_mb": 8}).options["vtcm_mb"] == "8"
    with pytest.raises(inlay.InputError, match="no option"):
        inlay.Qnn("SM8750", {"vtcm_megabytes": 8})


def test_options_that_act_at_load_are_repeated_there(attached):
    built_with = inlay.Qnn("SM8750", FOR_LOADING | {"dump_json_qnn_graph": 1})
    target_named("qnn", "SM8750", built_with.options).attach(None, {})
    assert attached == FOR_LOADING | {"soc_model": "69"}
    assert built_with.genai_provider()["QNN"].items() >= FOR_LOADING.items()


def test_a_library_is_loaded_only_if_the_caller_names_it(attached):
    recorded = target_named("qnn", "SM8750", PACKAGES)
    with pytest.raises(inlay.InputError, match=r"libMine\.so.*provider option op_packages"):
        recorded.attach(None, {})
    assert not attached
    recorded.attach(None, {plugin.PROVIDER: {"op_packages": "moved"}})
    assert attached["op_packages"] == "moved"
    inlay.Qnn("SM8750", PACKAGES).attach(None, {})
    assert attached.items() >= PACKAGES.items()


@pytest.mark.plugin
def test_options_for_a_device_do_not_stop_the_emulator_from_verifying():
    assert call_in_child(inlay.Qnn("SM8750", FOR_LOADING).check) == "emulator"


@pytest.mark.plugin
def test_an_option_that_stops_every_run_is_an_error_and_not_a_skipped_check():
    with pytest.raises(inlay.TargetError, match=r"runs nothing.*Drop or correct"):
        call_in_child(check_with_an_option_that_the_emulator_lacks)


def check_with_an_option_that_the_emulator_lacks():
    provider_options.emulated = dict
    return inlay.Qnn("SM8750", {"enable_vtcm_backup_buffer_sharing": 1}).check()
