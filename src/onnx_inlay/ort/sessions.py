"""Hand a skeleton to ONNX Runtime."""

from collections.abc import Iterable, Mapping
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_inference_collection

from onnx_inlay.formats.source import Skeleton, StrPath

Feed = dict[str, Any]
"""Values by name: a model's inputs, or its outputs."""

StockSession = onnxruntime_inference_collection.InferenceSession
"""ONNX Runtime's own class. Programs may replace `onnxruntime.InferenceSession`, as we do."""

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
DISABLE_PREPACKING = "session.disable_prepacking"
CONTEXT_PATH = "ep.context_file_path"
NO_OPTIMISATION = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
ONLY_FATAL = 4


def literal_options(weights_folder: StrPath, *, prepack: bool = False) -> Any:
    """Options that run a graph just as it is written, and log nothing: errors are raised."""
    options = ort.SessionOptions()
    options.graph_optimization_level = NO_OPTIMISATION
    options.log_severity_level = ONLY_FATAL
    options.add_session_config_entry(DISABLE_PREPACKING, "0" if prepack else "1")
    # Planned reuse trusts declared shapes, and an arena would hold on to every temporary.
    options.enable_mem_reuse = options.enable_cpu_mem_arena = False
    options.add_session_config_entry(WEIGHTS_FOLDER, str(weights_folder))
    return options


def quiet_options() -> Any:
    """A user's defaults, but that errors are only raised."""
    options = ort.SessionOptions()
    options.log_severity_level = ONLY_FATAL
    return options


def open_stock(model: StrPath | bytes, options: Any = None) -> Any:
    """A failure is never retried on the CPU alone."""
    return StockSession(model, options or quiet_options(), enable_fallback=False)


def open_literally(skeleton: Skeleton) -> Any:
    return open_stock(skeleton.model, literal_options(skeleton.folder))


def run_feeds(session: Any, feeds: Iterable[Mapping[str, Any]]) -> list[Feed]:
    """Each feed's outputs by name. Values that the model does not take are left out."""
    inputs = {v.name for v in (*session.get_inputs(), *session.get_overridable_initializers())}
    outputs = [value.name for value in session.get_outputs()]
    results = (session.run(None, {k: feed[k] for k in inputs & feed.keys()}) for feed in feeds)
    return [dict(zip(outputs, result, strict=True)) for result in results]


def run_on_cpu(
    skeleton: Skeleton, feeds: Iterable[Feed], optimise: bool = False, prepack: bool = False
) -> list[Feed]:
    """With no feeds, this only checks that the CPU has every kernel."""
    return run_feeds(open_on_cpu(skeleton, optimise, prepack), feeds)


def open_on_cpu(skeleton: Skeleton, optimise: bool = False, prepack: bool = False) -> Any:
    options = literal_options(skeleton.folder, prepack=prepack)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # In its default order, ONNX Runtime may round or dequantise every weight before it uses one.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    if optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    return open_stock(skeleton.model, options)


def signature(session: Any) -> dict[str, list[tuple[Any, ...]]]:
    """All that a session tells its caller about the model."""
    values = {
        "inputs": session.get_inputs(),
        "overridable": session.get_overridable_initializers(),
        "outputs": session.get_outputs(),
    }
    told = {role: [(v.name, v.type, v.shape) for v in found] for role, found in values.items()}
    meta = session.get_modelmeta()
    return told | {"metadata": [(n, getattr(meta, n)) for n in dir(meta) if not n.startswith("_")]}
