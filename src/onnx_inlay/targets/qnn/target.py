"""The `Target` protocol on the real plugin."""

import copy
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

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
    largest_context = 3 << 30  # a context must fit in about 3.5 GB, its own buffers included
    takes_attention = False

    def __init__(self, soc: str | int) -> None:
        self.soc, self._number = find_chip(soc)

    def __repr__(self) -> str:
        return f"Qnn(soc={self.soc!r})"

    @property
    def sdk_version(self) -> str:
        return str(plugin.package().build_and_package_info.qnn_version)

    @property
    def cache_key(self) -> str:
        return (
            f"onnxruntime-qnn {plugin.package().__version__}"
            + ", with attention" * self.takes_attention
        )

    def with_attention(self) -> Self:
        other = copy.copy(self)
        other.takes_attention = True
        return other

    def genai_provider(self) -> dict[str, dict[str, str]]:
        return {"QNN": {"backend_type": "htp", "soc_model": str(self._number)}}

    def on_a_device(self) -> bool:
        return bool(plugin.devices()[0].device.type == ort.OrtHardwareDeviceType.NPU)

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
        return "npu" if self.on_a_device() else "emulator"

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
        tracing = {"enable_framework_op_trace": "1", "framework_op_trace_dir": str(trace.parent)}
        options = _saving(self._options(piece, **tracing), output)
        ort.InferenceSession(piece.model, options, enable_fallback=False)
        if not trace.exists():  # the plugin took nothing
            return []
        fusions = log_parser.fusions_in_trace(json.loads(trace.read_bytes()))
        trace.unlink()
        return fusions

    def build_together(
        self, pieces: Sequence[Skeleton], outputs: Sequence[Path], feeds: Sequence[Sequence[Feed]]
    ) -> list[list[Feed]]:
        sessions = []
        for index, (piece, output) in enumerate(zip(pieces, outputs, strict=True)):
            options = _saving(self._options(piece), output)
            options.add_session_config_entry("ep.share_ep_contexts", "1")
            # The graphs in one context are found by their nodes' names.
            options.add_session_config_entry("ep.context_node_name_prefix", f"piece{index}")
            if index == len(pieces) - 1:
                options.add_session_config_entry("ep.stop_share_ep_contexts", "1")
            sessions.append(ort.InferenceSession(piece.model, options, enable_fallback=False))
        return [run_feeds(session, own) for session, own in zip(sessions, feeds, strict=True)]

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
        if self.takes_attention:
            settings["op_affinity"] = str(Path(__file__).with_name("attention_on_htp.json"))
        # By default the plugin hands a graph's outer Q and DQ nodes back, which splits units.
        self.attach(options, {plugin.PROVIDER: {"offload_graph_io_quantization": "0", **settings}})
        return options

    def _cannot_start(self, cause: str) -> str:
        return (
            f"the QNN plugin cannot start for chip {self.soc}: {cause}. {KNOWN_CHIPS}. "
            "If yours is one, run `pip install --force-reinstall onnxruntime-qnn`."
        )


def _saving(options: Any, output: Path) -> Any:
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_session_config_entry(CONTEXT_PATH, str(output))
    options.add_session_config_entry("ep.context_model_external_initializers_file_name", "cpu")
    return options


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
