"""The `Target` protocol on the real plugin."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from onnx_inlay.errors import TargetError
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import CONTEXT_PATH, ONLY_FATAL, Feed, literal_options, run_feeds
from onnx_inlay.targets.protocol import Arithmetic, Group, Host, Objection, node_name
from onnx_inlay.targets.qnn import log_parser, plugin
from onnx_inlay.targets.qnn.chips import KNOWN_CHIPS, find_chip

_VERBOSE, _ERROR = 0, 3


class Qnn:
    """A Qualcomm NPU. `soc` is a chip's number, or its name in any case, such as "SM8750"."""

    name = "qnn"
    arithmetic = Arithmetic("fp16", "float16", largest_integer=2**31 - 1, weight_bits=8)
    highest_rank = 5

    def __init__(self, soc: str | int) -> None:
        self.soc, self._number = find_chip(soc)

    def __repr__(self) -> str:
        return f"Qnn(soc={self.soc!r})"

    @property
    def sdk_version(self) -> str:
        return str(plugin.package().build_and_package_info.qnn_version)

    @property
    def cache_key(self) -> str:
        return f"onnxruntime-qnn {plugin.package().__version__}"

    def objection(self, refusal: str) -> Objection:
        return log_parser.objection(refusal)

    def check(self) -> Host:
        # Given a chip that it doesn't know, the plugin raises nothing and takes no node.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            trial, built = Skeleton(_trial_model(), Path(folder)), Path(folder, "trial.onnx")
            if not any(group.refusal is None for group in self.survey(trial)):
                raise TargetError(self._cannot_start("it refuses even a quantised Add"))
            self.build(trial, built)
            try:
                self.run(built, [{"x": np.zeros((1, 8), np.uint8)}])
            except Exception:
                return "compile-only"
        on_npu = plugin.devices()[0].device.type == ort.OrtHardwareDeviceType.NPU
        return "npu" if on_npu else "emulator"

    def survey(self, piece: Skeleton) -> list[Group]:
        options = self._options(piece)
        options.add_session_config_entry("session.disable_model_compile", "1")
        options.log_severity_level = _VERBOSE
        messages: list[str] = []
        errors: list[str] = []

        def listen(severity: int, _category: str, _id: str, _place: str, message: str) -> None:
            if log_parser.is_relevant(message):
                messages.append(message)
            elif severity >= _ERROR:
                errors.append(message)

        ort.set_default_logger_callback(listen, _VERBOSE)
        try:
            ort.InferenceSession(piece.model, options, enable_fallback=False)
        except Exception as error:
            # It ends with "requires compilation" as soon as the plugin has taken any node.
            if not log_parser.groups_in_log(messages):
                raise RuntimeError(plain_message(error)) from None
        finally:
            ort.set_default_logger_callback(None)
            ort.set_default_logger_severity(_ERROR)
        if not (groups := log_parser.groups_in_log(messages)) and errors:
            raise TargetError(self._cannot_start(plain_message(errors[-1])))
        return groups

    def build(self, piece: Skeleton, output: Path) -> list[Group]:
        trace = output.with_name("qnn_op_trace.json")
        options = self._options(
            piece, enable_framework_op_trace="1", framework_op_trace_dir=str(trace.parent)
        )
        options.add_session_config_entry("ep.context_enable", "1")
        options.add_session_config_entry(CONTEXT_PATH, str(output))
        options.add_session_config_entry("ep.context_model_external_initializers_file_name", "cpu")
        ort.InferenceSession(piece.model, options, enable_fallback=False)
        if not trace.exists():  # the plugin took nothing
            return []
        fusions = log_parser.fusions_in_trace(json.loads(trace.read_bytes()))
        trace.unlink()
        return fusions

    def run(self, model: Path, feeds: Sequence[Feed]) -> list[Feed]:
        options = ort.SessionOptions()
        options.log_severity_level = ONLY_FATAL
        self.attach(options, {})
        return run_feeds(ort.InferenceSession(model, options, enable_fallback=False), feeds)

    def attach(self, options: Any, provider_options: Mapping[str, Mapping[str, str]]) -> None:
        chosen = provider_options.get(plugin.PROVIDER, {})
        plugin.add_provider(options, {"soc_model": str(self._number), **chosen})

    def _options(self, piece: Skeleton, **settings: str) -> Any:
        options = literal_options(piece)
        # By default the plugin hands a graph's outer Q and DQ nodes back, which splits units.
        self.attach(options, {plugin.PROVIDER: {"offload_graph_io_quantization": "0", **settings}})
        return options

    def _cannot_start(self, cause: str) -> str:
        return (
            f"the QNN plugin cannot start for chip {self.soc}: {cause}. {KNOWN_CHIPS}. "
            "If yours is one, run `pip install --force-reinstall onnxruntime-qnn`."
        )


def _trial_model() -> bytes:
    """A quantised Add, which every chip can run: older ones have no float arithmetic."""
    from onnx_inlay.formats.schema import ModelProto, TensorProto, make_node, tensor_info

    model = ModelProto(ir_version=8, opset_import=[{"version": 17}])
    model.graph.input.append(tensor_info("x", TensorProto.UINT8, (1, 8)))
    model.graph.output.append(tensor_info("y", TensorProto.UINT8, (1, 8)))
    model.graph.initializer.add(name="scale", data_type=TensorProto.FLOAT, float_data=[1])
    model.graph.initializer.add(name="zero", data_type=TensorProto.UINT8, int32_data=[0])
    model.graph.node.extend(
        [
            make_node("DequantizeLinear", ["x", "scale", "zero"], ["a"]),
            make_node("DequantizeLinear", ["x", "scale", "zero"], ["b"]),
            make_node("Add", ["a", "b"], ["sum"]),
            make_node("QuantizeLinear", ["sum", "scale", "zero"], ["y"]),
        ]
    )
    for position, node in enumerate(model.graph.node):
        node.name = node_name(position)
    return model.SerializeToString()
