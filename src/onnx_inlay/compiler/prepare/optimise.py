"""Apply ONNX Runtime's basic optimisations, which a target's fusions count on."""

from collections.abc import Sequence
from pathlib import Path

import onnxruntime as ort

from onnx_inlay.formats import schema
from onnx_inlay.formats.outline import SMALLEST_WEIGHT
from onnx_inlay.formats.schema import ModelProto, NodeProto
from onnx_inlay.formats.source import Source
from onnx_inlay.ort.sessions import literal_options

_INLINED = "_inlfunc_"


def optimised(model: ModelProto, weights_folder: Path, folder: Path) -> ModelProto:
    """The result's weights are in `folder`."""
    options = literal_options(weights_folder)
    if not model.functions:
        options.add_session_config_entry("session.disable_aot_function_inlining", "1")
    # A session's own saving would keep the Casts that the CPU puts around fp16 nodes.
    ort.ModelCompiler(
        options,
        model.SerializeToString(),
        graph_optimization_level=ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
        external_initializers_file_path="weights",
        external_initializers_size_threshold=SMALLEST_WEIGHT,
    ).compile_to_file(str(saved := folder / "optimised.onnx"))
    result = schema.parse(Source.from_file(saved).skeleton().model)
    if not any(_in_file(tensor, saved.name) for tensor in schema.all_tensors(result.graph)):
        saved.unlink()
    local = {(function.domain, function.name) for function in model.functions}
    _restore_inlined(result, [n for n in model.graph.node if (n.domain, n.op_type) not in local])
    return result


def _in_file(tensor: schema.TensorProto, name: str) -> bool:
    return any(entry.key == "location" and entry.value == name for entry in tensor.external_data)


def _restore_inlined(model: ModelProto, originals: Sequence[NodeProto]) -> None:
    """Put back standard ops that were expanded only because the CPU has no kernel for them."""
    graph = model.graph
    producer = {name: node for node in graph.node for name in node.output}
    present = {*producer, *schema.initializer_names(graph), *(v.name for v in graph.input), ""}
    for original in originals:
        last = [producer.get(name) for name in original.output if name]
        pending = [name for node in last if node for name in node.input]
        if not all(last) or not any(n.startswith(_INLINED + original.op_type) for n in pending):
            continue
        outer = set()
        while pending:
            if not (name := pending.pop()).startswith(_INLINED):
                outer.add(name)
            elif name in producer:
                pending += producer[name].input
        restored = NodeProto()
        restored.CopyFrom(original)
        if len(original.input) == len(outer) == 1:  # optimisation may have renamed it
            restored.input[:] = outer
        if present.issuperset(restored.input):
            for node in filter(None, last):  # the expansion is now unused, and is pruned later
                node.output[:] = [_INLINED + name for name in node.output]
            graph.node.append(restored)
