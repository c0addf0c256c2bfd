"""The plugin's options: our defaults, those that only we may set, and those that a load needs."""

from collections.abc import Mapping

from onnx_inlay.errors import InputError

SPILL_FILL = "enable_htp_spill_fill_buffer"
SHARED_MEMORY = "enable_htp_shared_memory_allocator"
DEFAULTS = {"htp_graph_finalization_optimization_mode": "3", SPILL_FILL: "1"}
_AT_LOAD = (
    "htp_performance_mode",
    "qnn_context_priority",
    "rpc_control_latency",
    "vtcm_mb",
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


def checked(given: Mapping[str, object]) -> dict[str, str]:
    """The defaults and the given options, as text and in a fixed order."""
    for name in given.keys() & _CONTROLLED.keys():
        raise InputError(f"the option {name} is the compiler's to set. {_CONTROLLED[name]}.")
    texts = {name: str(int(v) if isinstance(v, bool) else v) for name, v in given.items()}
    return dict(sorted((DEFAULTS | texts).items()))


def at_load(options: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in options.items() if name in _AT_LOAD}
