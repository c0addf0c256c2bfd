"""The plugin's options: what each takes, our defaults, and those that a load needs."""

import re
from collections.abc import Mapping
from difflib import get_close_matches

from onnx_inlay.errors import InputError
from onnx_inlay.targets.qnn import plugin

SPILL_FILL = "enable_htp_spill_fill_buffer"
SHARED_MEMORY = "enable_htp_shared_memory_allocator"
BLOCKS = "enable_block_quant_weight_optimization"
DEFAULTS = {"htp_graph_finalization_optimization_mode": "3", SPILL_FILL: "1"}
OP_PACKAGES = "op_packages"
_ONLY_AT_LOAD = "enable_vtcm_backup_buffer_sharing", "htp_share_resource_optimization"
"""They create a context from its binary, and there is none before it is built."""
_NOT_EMULATED = (*_ONLY_AT_LOAD, "htp_reused_io_limit_mb")
_AT_LOAD = (
    *_NOT_EMULATED,
    "device_id",
    "disable_file_mapped_weights",
    "enable_dx12_shared_memory_allocator",
    "htp_performance_mode",
    "qnn_context_priority",
    "rpc_control_latency",
    "skip_qnn_version_check",
    "vtcm_mb",
    OP_PACKAGES,
    SHARED_MEMORY,
)
_HTP_ONLY, _TRACED = "Artifacts are for the HTP back end", "The compiler reads the trace itself"
_CONTROLLED = {
    "backend_path": _HTP_ONLY,
    "backend_type": _HTP_ONLY,
    "soc_model": "Use --soc",
    "htp_arch": "Use --soc",
    "op_affinity": "Use --attention or --cpu",
    "offload_graph_io_quantization": "The compiler places Q and DQ nodes itself",
    "enable_framework_op_trace": _TRACED,
    "framework_op_trace_dir": _TRACED,
    "enable_htp_prepare_only": "Use --no-verify",
    "skip_backend_op_validation": "The survey depends on that validation",
    "qnn_saver_path": "It builds no context",
}
_SWITCH = "0", "1"
_CHOICES = {
    "htp_graph_finalization_optimization_mode": ("0", "1", "2", "3"),
    "htp_performance_mode": (
        *("burst", "sustained_high_performance", "high_performance", "balanced", "low_balanced"),
        *("high_power_saver", "power_saver", "low_power_saver", "extreme_power_saver", "default"),
    ),
    "qnn_context_priority": (
        *("low", "normal_low", "normal", "normal_high"),
        *("high", "high_plus", "critical", "critical_plus"),
    ),
    "profiling_level": ("off", "basic", "detailed", "optrace"),
    "genie_log_level": ("error", "warn", "info", "verbose"),
    "htp_share_resource_optimization": ("1",),
    "disable_file_mapped_weights": _SWITCH,
    "dump_json_qnn_graph": _SWITCH,
    "dump_qnn_ep_input_graph": _SWITCH,
    "dump_qnn_ir_dlc": _SWITCH,
    BLOCKS: _SWITCH,
    "enable_dx12_shared_memory_allocator": _SWITCH,
    "enable_htp_fp16_clamp_overflow": _SWITCH,
    "enable_htp_fp16_precision": _SWITCH,
    "enable_htp_graph_splitting": _SWITCH,
    "enable_htp_monolithic_lstm": _SWITCH,
    "enable_htp_prepare_and_load": _SWITCH,
    "enable_vtcm_backup_buffer_sharing": _SWITCH,
    "extended_udma": _SWITCH,
    "htp_bf16_enable": _SWITCH,
    "skip_qnn_version_check": _SWITCH,
    SHARED_MEMORY: _SWITCH,
    SPILL_FILL: _SWITCH,
}
_LARGEST_INTEGER = 2**31 - 1
_NUMBERS = {
    "device_id": _LARGEST_INTEGER,
    "htp_graph_splitting_num_prepare_threads": 2**32 - 1,  # which means "choose for me"
    "htp_reused_io_limit_mb": _LARGEST_INTEGER,
    "num_graph_prepare_threads": 255,
    "rpc_control_latency": _LARGEST_INTEGER,
    "vtcm_mb": 1024,
}
"""The most that each takes."""
_TEXTS = (
    "dump_qnn_ep_input_graph_dir",
    "dump_qnn_ir_dlc_dir",
    "json_qnn_graph_dir",
    OP_PACKAGES,
    "profiling_file_path",
    "qnn_ir_backend_path",
)
KNOWN = sorted([*_CHOICES, *_NUMBERS, *_TEXTS])


def checked(given: Mapping[str, object]) -> dict[str, str]:
    """Return the defaults and the given options as text, or refuse one that the plugin ignores."""
    texts = {name: str(int(v) if isinstance(v, bool) else v) for name, v in given.items()}
    for name, value in texts.items():
        _check_name(name)
        _check_value(name, value)
    return with_defaults(texts)


def with_defaults(options: Mapping[str, str]) -> dict[str, str]:
    """Add the defaults, and put all in a fixed order."""
    return dict(sorted({**DEFAULTS, **options}.items()))


def _check_name(name: str) -> None:
    if name in _CONTROLLED:
        raise InputError(f"the option {name} is the compiler's to set. {_CONTROLLED[name]}.")
    if name in KNOWN or (plugin.is_newer_than_tested() and plugin.may_read(name)):
        return
    nearest = get_close_matches(str(name), KNOWN, 1)
    hint = f"Did you mean {nearest[0]}?" if nearest else f"It has {', '.join(KNOWN)}."
    raise InputError(f"the QNN plugin has no option {name!r}, and would ignore it. {hint}")


def _check_value(name: str, value: str) -> None:
    if name in _CHOICES and value not in _CHOICES[name]:
        raise InputError(
            f"the option {name} is {value!r}. Give one of {', '.join(_CHOICES[name])}."
        )
    if name in _NUMBERS and not (
        re.fullmatch("[0-9]{1,10}", value) and int(value) <= _NUMBERS[name]
    ):
        raise InputError(
            f"the option {name} is {value!r}. Give a whole number from 0 to {_NUMBERS[name]:,}."
        )


def at_build(options: Mapping[str, str]) -> dict[str, str]:
    """Leave out the options with which nothing can be built."""
    return {name: value for name, value in options.items() if name not in _ONLY_AT_LOAD}


def emulated(options: Mapping[str, str]) -> dict[str, str]:
    """Leave out the options with which the emulator loads nothing."""
    return {name: value for name, value in options.items() if name not in _NOT_EMULATED}


def at_load(options: Mapping[str, str]) -> dict[str, str]:
    """Pick the options that act when a context is loaded, and so are not built into it."""
    return {name: value for name, value in options.items() if name in _AT_LOAD}


def require_libraries(recorded: Mapping[str, str], given: Mapping[str, str]) -> None:
    """Raise unless the caller names the op packages: a file must not choose a library to load."""
    if recorded.get(OP_PACKAGES) and OP_PACKAGES not in given:
        raise InputError(
            f"the artifact was built with the libraries {recorded[OP_PACKAGES]!r}, which are "
            f"loaded only if you name them. Give the session the provider option {OP_PACKAGES}."
        )
