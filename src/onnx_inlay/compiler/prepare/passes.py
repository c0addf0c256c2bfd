"""Write the prepared model. This runs in a child process, as optimisers can crash."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx_inlay.artifact.interface import Conversion
from onnx_inlay.compiler.interface.converting import convert
from onnx_inlay.compiler.ir import order
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.prepare import constants, labels, shapes, weights
from onnx_inlay.compiler.prepare.fused_ops.expansion import spell_out
from onnx_inlay.compiler.prepare.offset_windows import fix_window_sizes
from onnx_inlay.compiler.prepare.optimise import optimised
from onnx_inlay.compiler.prepare.tracing import trace
from onnx_inlay.compiler.prepare.widening import widen
from onnx_inlay.errors import InputError, ModelError
from onnx_inlay.feeds.constants import freeze_inputs
from onnx_inlay.feeds.interface import Sizes, show_shape
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import byte_size
from onnx_inlay.formats.names import name_uniquely
from onnx_inlay.formats.outline import SMALLEST_WEIGHT
from onnx_inlay.formats.schema import GraphProto, ModelProto, TensorProto
from onnx_inlay.formats.source import Skeleton, Source
from onnx_inlay.formats.writer import write_weights
from onnx_inlay.ort.errors import explain_refusal, is_ort_error, plain_message
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.storage.stamps import digest

MODEL = "model.onnx"


def write_prepared(
    path: Path,
    base_dir: Path,
    name: str,
    constants_given: Feed,
    kept_outputs: Sequence[str],
    conversion: Conversion,
    sizes: Sizes,
    bake: Sequence[str],
    as_written: str | None,
    widens: bool,
    earlier: Mapping[str, weights.Place],
    folder: Path,
) -> dict[str, Any]:
    """Returns what is known about the result. `as_written` is a reason not to optimise.

    If it `widens`, fp16 becomes float32.
    `earlier` has the weights that another entry holds already.
    """
    source = Source.from_file(path, base_dir)
    source.name = name
    if as_written is None:
        skeleton = source.skeleton()
    else:
        skeleton = Skeleton(write_weights(source, folder, "model")[0], folder)
    model = schema.parse(skeleton.model, source.name)
    name_uniquely(model.graph)
    freeze_inputs(model, constants_given)
    if kept_outputs:
        order.keep_outputs(model.graph, kept_outputs)
    convert(model, conversion)
    as_given = model.SerializeToString()
    notes = _freeze_weights(model)
    _fix_sizes(model.graph, sizes)
    if refusal := _refusal(model, skeleton.folder):
        if _refusal(schema.parse(as_given), skeleton.folder):
            raise ModelError(explain_refusal(source.name, refusal))
        given = ", ".join(f"{name!r} {show_shape(shape)}" for name, shape in sizes.shapes.items())
        raise InputError(f"{source.name} cannot take {given}: {refusal}. Give other dimensions.")
    source_nodes = labels.label(model)
    labelled = GraphProto.FromString(model.graph.SerializeToString())
    declared = shapes.forget_output_shapes(model.graph)
    spell_out(model, skeleton.folder, every=as_written is None)
    if as_written is None:
        fix_window_sizes(model, skeleton.folder)
        _adopt(model, optimised(model, skeleton.folder, folder))
    else:
        notes.append(f"The graph is compiled as written, because {as_written}.")
        _hoist_constants(model.graph)
    order.tidy(model)
    constants.densify(model, folder)
    if widens and widen(model, folder):
        notes.append("Its fp16 parts were taken as float32, to be quantised.")
    constants.fold(model, folder)
    constants.give_each_reader_a_chain(model)
    labels.restore_in_bodies(model.graph, source_nodes)
    name_uniquely(model.graph)  # a recipe refers to nodes by name
    constants.fold(model, folder, bake)
    values = shapes.declare_outputs(model, folder, declared)
    tensors = model.graph.initializer
    contents = {t.name: weights.content_digest(t, folder) for t in tensors if t.external_data}
    digests = {tensor.name: _digest(tensor, contents.get(tensor.name)) for tensor in tensors}
    places = weights.compact(model, folder, contents, earlier)
    (folder / MODEL).write_bytes(model.SerializeToString())
    provenance = trace(source_nodes, labelled, Graph(model, folder, values, digests))
    traced = {"origins": provenance.origins, "folded": list(provenance.folded.items())}
    described = {"values": values, "digests": digests, "notes": notes, "places": places}
    return described | traced | {"source": source_nodes}


def _refusal(model: ModelProto, folder: Path) -> str | None:
    try:
        shapes.resolve(model, folder)
    except Exception as error:
        if not is_ort_error(error):
            raise
        return plain_message(error)
    return None


def _freeze_weights(model: ModelProto) -> list[str]:
    """Old exporters list every weight as an input. A target can only use weights that are fixed."""
    graph = model.graph
    sizes = {t.name: byte_size(t.data_type, t.dims) for t in graph.initializer}
    listed = [sizes[value.name] for value in graph.input if value.name in sizes]
    # Before IR 4 the listing was compulsory, and ONNX Runtime lets nobody override them.
    old, model.ir_version = model.ir_version < 4, max(model.ir_version, 4)
    if not old and max(listed, default=0) < SMALLEST_WEIGHT:
        return []
    inputs = [value for value in graph.input if value.name not in sizes]
    del graph.input[:]
    graph.input.extend(inputs)
    return [] if old else ["Initializers that were listed as inputs are now constants."]


def _fix_sizes(graph: GraphProto, sizes: Sizes) -> None:
    for value in graph.input:
        if (shape := sizes.shapes.get(value.name)) is not None:
            element = value.type.tensor_type.elem_type
            value.type.CopyFrom(schema.tensor_info(value.name, element, shape).type)
    for value in (*graph.output, *graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in sizes.named:
                dim.dim_value = sizes.named[dim.dim_param]
            elif dim.dim_value < 0:
                dim.ClearField("dim_value")


def _adopt(model: ModelProto, result: ModelProto) -> None:
    """Take the result's nodes and weights, and keep the model's interface and metadata."""
    graph = model.graph
    outputs = {value.name: value for value in result.graph.output}
    for value in graph.output:
        value.type.CopyFrom(outputs[value.name].type)
    for field in ("node", "initializer", "sparse_initializer", "value_info"):
        graph.ClearField(field)
        getattr(graph, field).extend(getattr(result.graph, field))
    used = {(node.domain, node.op_type) for body in schema.all_graphs(graph) for node in body.node}
    if all((function.domain, function.name) not in used for function in model.functions):
        del model.functions[:]
    imported = {opset.domain.replace("ai.onnx", "") for opset in model.opset_import}
    needed = {domain for domain, _ in used if domain.replace("ai.onnx", "") not in imported}
    model.opset_import.extend(opset for opset in result.opset_import if opset.domain in needed)


def _hoist_constants(graph: GraphProto) -> None:
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name, node.output[0] = node.output[0], ""


def _digest(tensor: TensorProto, content: str | None) -> str:
    if content is None:
        return digest(tensor.SerializeToString())
    return digest(f"{tensor.data_type} {tensor.dims} {content}".encode())
