"""Learn every value's type and shape from ONNX Runtime. ONNX's inference stops at contrib ops."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxruntime.capi import _pybind_state as native

from onnx_inlay.compiler.ir import loops
from onnx_inlay.compiler.ir.graph import Value
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import ELEMENTS
from onnx_inlay.formats.schema import GraphProto, ModelProto, Shape
from onnx_inlay.ort.sessions import literal_options

_RANK = "/inlay_rank"
_SHAPED_LIKE = {
    "GreaterOrEqual": "Greater",
    "GroupNormalization": "Identity",
    "LessOrEqual": "Less",
    "MeanVarianceNormalization": "Identity",
}
"""In some opsets these have no shape inference of their own."""


def resolve(model: ModelProto, folder: Path) -> Any:
    """Have ONNX Runtime check and type the graph. It looks for no kernel and reads no weight."""
    return native.InferenceSession(literal_options(folder), model.SerializeToString(), False, False)


def infer_values(model: ModelProto, folder: Path) -> dict[str, Value]:
    probe = ModelProto()
    probe.CopyFrom(model)
    graph = probe.graph
    inputs, outputs = ({value.name for value in side} for side in (graph.input, graph.output))
    constants = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in inputs}
    for node in (node for node in graph.node if not node.domain):
        if node.op_type in _SHAPED_LIKE:
            node.op_type = _SHAPED_LIKE[node.op_type]
            del node.attribute[:], node.input[1 if node.op_type == "Identity" else 2 :]
        elif node.op_type == "MaxUnpool" and any(node.input[2:]):  # its inference gives up there
            node.op_type = "Reshape"
            del node.attribute[:], node.input[1]
        elif steps := loops.trip_count(node, constants):
            results = loops.declared_results(node, steps)
            kept = [value for value in graph.output if value.name not in {r.name for r in results}]
            del graph.output[:]
            graph.output.extend([*kept, *results])
            outputs.update(result.name for result in results)
    written = [name for node in graph.node for name in node.output if name]
    for name in (name for name in written if name not in outputs):
        graph.output.add(name=name)
    session = resolve(probe, folder)
    found = (*session.inputs_meta, *session.overridable_initializers, *session.outputs_meta)
    values = {value.name: Value(value.type, _shape(value.shape)) for value in found}
    # A scalar and a tensor of unknown rank both show as []. Their own shapes' shapes differ.
    if unclear := [name for name, value in values.items() if value.element and not value.shape]:
        for name in unclear:
            graph.node.append(schema.make_node("Shape", [name], [name + _RANK]))
            graph.output.add(name=name + _RANK)
        if all(opset.domain not in ("", "ai.onnx") for opset in probe.opset_import):
            probe.opset_import.add(domain="", version=13)
        ranks = {value.name: value.shape for value in resolve(probe, folder).outputs_meta}
        values |= {n: values[n]._replace(shape=None) for n in unclear if ranks[n + _RANK] != [0]}
    for tensor in graph.initializer:
        element = ELEMENTS[tensor.data_type].name if tensor.data_type in ELEMENTS else "unknown"
        values[tensor.name] = Value(f"tensor({element})", tuple(tensor.dims))
    return values


def forget_output_shapes(graph: GraphProto) -> list[Shape | None]:
    """Clear the outputs' shapes, and return them. Exporters often leave their sample's there."""
    declared = [schema.shape_of(value) for value in graph.output]
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    return declared


def declare_outputs(
    model: ModelProto, folder: Path, declared: Sequence[Shape | None]
) -> dict[str, Value]:
    """Give each output its inferred sizes, and declared ones for the rest. Return all values."""
    values = infer_values(model, folder)
    for output, shape in zip(model.graph.output, declared, strict=True):
        value = values[output.name]
        if value.shape is not None and (shape is None or len(shape) != len(value.shape)):
            shape = value.shape
        elif value.shape is not None and shape is not None:
            pairs = zip(value.shape, shape, strict=True)
            shape = tuple(found if isinstance(found, int) else said for found, said in pairs)
        if value.element:
            output.type.CopyFrom(schema.tensor_info(output.name, value.element, shape).type)
    if all(values[output.name].fixed for output in model.graph.output):
        return values
    return infer_values(model, folder)


def _shape(sizes: list[int | str | None]) -> Shape:
    return tuple(None if size in (-1, "") else size for size in sizes)
