"""Rewrite any model as an `.onnx` whose weights stock ONNX Runtime maps."""

import stat
from pathlib import Path

from onnx_inlay.artifact.manifest import MANIFEST_KEY
from onnx_inlay.artifact.overwriting import refuse_overwriting
from onnx_inlay.artifact.publishing import files_of, staged_model
from onnx_inlay.errors import ModelError
from onnx_inlay.formats import schema
from onnx_inlay.formats.source import Source
from onnx_inlay.formats.writer import write_weights
from onnx_inlay.isolation import ChildError, call_in_child
from onnx_inlay.ort.errors import explain_refusal, wants_custom_ops
from onnx_inlay.ort.sessions import open_stock

_CPU_SPECIFIC = ("com.microsoft.nchwc", "com.ms.internal.nhwc")


def convert(model: Path, output: Path) -> list[str]:
    """Write the model to `output` with aligned external weights, and return any warnings."""
    source = Source.from_file(model)
    inputs = files_of(source)
    refuse_overwriting(output, inputs)
    _require_portable(source)
    warnings = []
    with staged_model(output) as path:
        path.parent.chmod(stat.S_IRWXU)  # the staging folder, until the files have their modes
        path.write_bytes(write_weights(source, path.parent, path.stem)[0])
        _keep_as_private(list(path.parent.iterdir()), inputs)
        try:
            call_in_child(_load, path)
        except ChildError as error:
            if not wants_custom_ops(error):
                raise ModelError(explain_refusal(source.name, error)) from None
            warnings.append("the result was not checked, as it needs a library of custom ops.")
    return warnings


def _require_portable(source: Source) -> None:
    model = schema.parse(source.skeleton().model, source.name)
    nodes = [node for graph in schema.all_graphs(model.graph) for node in graph.node]
    nodes += (node for function in model.functions for node in function.node)
    is_artifact = MANIFEST_KEY in source.outline.metadata
    if is_artifact or any(node.op_type == "EPContext" for node in nodes):
        raise ModelError(
            f"{source.name} is compiled for an NPU. Convert the model it was made from."
        )
    if any(node.domain in _CPU_SPECIFIC for node in nodes):
        raise ModelError(
            f"{source.name} is laid out for one kind of CPU (NCHWc or NHWC), and would give wrong "
            "answers on another without an error. Convert the model it was made from, or save "
            "that again with optimisation level `extended` or lower."
        )


def _keep_as_private(results: list[Path], inputs: list[Path]) -> None:
    """Give other users no access to a result that they lack to an input, as `cp` does."""
    allowed = stat.S_IRWXU | stat.S_IRWXG | stat.S_IRWXO
    for file in inputs:
        allowed &= file.stat().st_mode | stat.S_IRWXU
    for file in results:
        file.chmod(file.stat().st_mode & allowed)


def _load(path: Path) -> None:
    open_stock(path)
