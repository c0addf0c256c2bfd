"""Hand a skeleton to ONNX Runtime."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import onnxruntime as ort

from onnx_inlay.formats.source import Skeleton

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
DISABLE_PREPACKING = "session.disable_prepacking"
CONTEXT_PATH = "ep.context_file_path"
NO_OPTIMISATION = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
ONLY_FATAL = 4


def literal_options(skeleton: Skeleton) -> Any:
    """Options that run a graph just as it is written, and log nothing: errors are raised."""
    options = ort.SessionOptions()
    options.graph_optimization_level = NO_OPTIMISATION
    options.log_severity_level = ONLY_FATAL
    options.add_session_config_entry(DISABLE_PREPACKING, "1")
    # Planned reuse trusts declared shapes, and an arena would hold on to every temporary.
    options.enable_mem_reuse = options.enable_cpu_mem_arena = False
    options.add_session_config_entry(WEIGHTS_FOLDER, str(skeleton.folder))
    return options


def open_literally(skeleton: Skeleton) -> Any:
    return ort.InferenceSession(skeleton.model, literal_options(skeleton), enable_fallback=False)


def run_feeds(session: Any, feeds: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Each feed's outputs by name. Values that the model does not take are left out."""
    inputs = {v.name for v in (*session.get_inputs(), *session.get_overridable_initializers())}
    outputs = [value.name for value in session.get_outputs()]
    results = (session.run(None, {k: feed[k] for k in inputs & feed.keys()}) for feed in feeds)
    return [dict(zip(outputs, result, strict=True)) for result in results]


def is_ort_error(error: BaseException) -> bool:
    """ONNX Runtime's exceptions share no base class."""
    return type(error).__module__.startswith("onnxruntime.")


def plain_message(error: object) -> str:
    """An error from ONNX Runtime on one line, without its code or C++ source position."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    text = re.sub(r"\S+\.(?:cc|h|cpp):\d+ (?:[\w:<>&*, ]+\([^()]*\)(?: const)? |\w+ )?", "", text)
    return text.rstrip(". ")


def wants_custom_ops(error: object) -> bool:
    return bool(re.search("is not a registered function/op|No Op registered for", str(error)))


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


def explain_refusal(name: str, error: object) -> str:
    """Why ONNX Runtime will not load a model, and the way out."""
    cause = plain_message(error)
    if re.search(r"under development|Unsupported model IR version|official support", cause):
        cause = re.sub(
            r"^.*(Opset \d+) is under development.*(Current official .*)",
            r"\1 is too new. \2",
            cause,
        )
        cure = "Upgrade onnxruntime, or export the model for an older opset"
    elif re.search("cycle|acyclic|topologically sorted", cause):
        cause, cure = f"its graph has a cycle ({cause})", "Export it again"
    elif wants_custom_ops(cause):
        cure = "A custom op needs its library registered in the SessionOptions"
    else:
        cure = "Check it with onnx.checker, or export it again"
    return f"ONNX Runtime {ort.__version__} cannot load {name}: {cause}. {cure}."
