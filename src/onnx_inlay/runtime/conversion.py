"""Rewrite any model as an `.onnx` whose weights stock ONNX Runtime maps."""

from pathlib import Path

from onnx_inlay.artifact.publishing import files_of, refuse_overwriting, staged_model
from onnx_inlay.errors import ModelError
from onnx_inlay.formats import schema
from onnx_inlay.formats.source import Source
from onnx_inlay.formats.writer import write_weights
from onnx_inlay.isolation import ChildError, call_in_child
from onnx_inlay.ort.errors import explain_refusal, wants_custom_ops
from onnx_inlay.ort.sessions import open_stock

_CPU_SPECIFIC = ("com.microsoft.nchwc", "com.ms.internal.nhwc")


def convert(model: Path, output: Path) -> list[str]:
    """Returns warnings."""
    source = Source.from_file(model)
    refuse_overwriting(output, files_of(source))
    graphs = schema.all_graphs(schema.parse(source.skeleton().model, source.name).graph)
    nodes = [node for graph in graphs for node in graph.node]
    if any(node.op_type == "EPContext" for node in nodes):
        raise ModelError(f"{model} is compiled for an NPU. Convert the model it was made from.")
    warnings = []
    if laid_out := sum(node.domain in _CPU_SPECIFIC for node in nodes):
        warnings.append(
            f"{laid_out} nodes use a layout made for one kind of CPU (NCHWc or NHWC), and can give "
            "wrong answers on another without an error. For a portable model, make the .ort "
            "with optimisation level `extended` or lower."
        )
    with staged_model(output) as path:
        path.write_bytes(write_weights(source, path.parent, path.stem)[0])
        try:
            call_in_child(_load, path)
        except ChildError as error:
            if not wants_custom_ops(error):
                raise ModelError(explain_refusal(source.name, error)) from None
            warnings.append("the result was not checked, as it needs a library of custom ops.")
    return warnings


def _load(path: Path) -> None:
    open_stock(path)
