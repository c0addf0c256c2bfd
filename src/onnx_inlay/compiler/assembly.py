"""Splice built pieces and CPU nodes into one model, with side files for contexts and weights."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from onnx_inlay.artifact.manifest import MANIFEST_KEY, PLAN_KEY, Manifest
from onnx_inlay.artifact.plan import Plan
from onnx_inlay.compiler.execution.built import Built
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.execution.devices import Devices
from onnx_inlay.compiler.ir.functions import expand
from onnx_inlay.compiler.ir.order import drop_unused
from onnx_inlay.compiler.ir.pieces import cut_out
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.prepare import kernels
from onnx_inlay.formats import schema
from onnx_inlay.formats.names import name_uniquely
from onnx_inlay.formats.schema import GraphProto, ModelProto, NodeProto
from onnx_inlay.formats.source import Source
from onnx_inlay.formats.writer import side_file_name, write_weights
from onnx_inlay.storage.store import Store

_CONTEXT_DOMAIN = "com.microsoft"


def assemble(cut: Cut, built: Sequence[Built], path: Path, devices: Devices) -> None:
    """Write all but the plan, which is known only once this has been verified.

    `path` is in a staging folder of its own.
    """
    store, target = devices.store, devices.npu.target
    for leftover in path.parent.iterdir():  # from a round that failed at the end
        leftover.unlink()
    graph, model, pieces = cut.prepared.graph, ModelProto(), iter(built)
    model.CopyFrom(graph.model)
    del model.graph.node[:], model.graph.value_info[:]
    files: dict[str, tuple[int, str]] = {}
    expansions = _expansions(cut, path.parent, devices.cpu) if built else {}
    for index, (on_npu, nodes) in enumerate(cut.partitions):
        if on_npu:
            contexts = _contexts(next(pieces).model, path, files, store)
            for context in contexts:
                context.name = f"npu_partition_{index}"
                inner = (name for name in context.output if name not in graph.outputs)
                model.graph.value_info.extend(graph.info(name) for name in inner)
            model.graph.node.extend(contexts)
            continue
        for node in graph.with_constants(nodes):
            parts = [graph.nodes[node]]
            if node in expansions:
                parts = _spliced(expansions[node], f"{graph.nodes[node].name}/", model.graph)
            for part in parts:
                model.graph.node.append(part)
                model.graph.node[-1].name = next(iter(cut.prepared.user_nodes([node])), "")
    _keep_outputs_alive(model.graph)
    name_uniquely(model.graph)
    drop_unused(model.graph)
    if built and all(opset.domain != _CONTEXT_DOMAIN for opset in model.opset_import):
        model.opset_import.add(domain=_CONTEXT_DOMAIN, version=1)
    source = Source.from_buffer(model.SerializeToString(), graph.folder)
    written, weights = write_weights(source, path.parent, path.stem)
    if weights:
        files[weights.name] = weights.stat().st_size, store.fingerprint(weights)
    manifest = Manifest(target.name, target.soc, target.sdk_version, files, len(built))
    path.write_bytes(written + _metadata(MANIFEST_KEY, manifest.dumps()))


def store_plan(path: Path, plan: Plan) -> None:
    with path.open("ab") as file:
        file.write(_metadata(PLAN_KEY, json.dumps(plan.to_dict(), separators=(",", ":"))))


def _expansions(cut: Cut, folder: Path, cpu: Cpu) -> dict[int, GraphProto]:
    """For the CPU's nodes that have no kernel."""
    graph = cut.prepared.graph
    typed = [n for n in sorted(cut.on_cpu) if all(graph.values[v].element for v in graph.reads[n])]
    if not typed or cpu.call(kernels.has_kernels, cut_out(graph, typed).skeleton):
        return {}
    models = cpu.call(kernels.expanded, [cut_out(graph, [n]).skeleton for n in typed], folder)
    return {n: schema.parse(model).graph for n, model in zip(typed, models, strict=True) if model}


def _spliced(body: GraphProto, prefix: str, into: GraphProto) -> list[NodeProto]:
    """The body's nodes, with values of their own. Its constants are added to `into`."""
    inputs, outputs = ([value.name for value in side] for side in (body.input, body.output))
    for tensor in body.initializer:
        into.initializer.append(tensor)
        into.initializer[-1].name = prefix + tensor.name
    function = schema.FunctionProto(input=inputs, output=outputs, node=body.node)
    return expand(NodeProto(input=inputs, output=outputs), function, prefix)


def _keep_outputs_alive(graph: GraphProto) -> None:
    """ONNX Runtime drops a context's output that nothing reads, and the context then fails."""
    read = {name for node in graph.node for name in schema.reads(node)}
    read.update(value.name for value in graph.output)
    contexts = [node for node in graph.node if node.op_type == "EPContext"]
    for name in (name for node in contexts for name in node.output if name not in read):
        graph.node.append(schema.make_node("Size", [name], [f"{name}/inlay_unused"]))


def _metadata(key: str, value: str) -> bytes:
    """Protobuf merges concatenated messages, so this adds an entry to a serialised model."""
    return ModelProto(metadata_props=[{"key": key, "value": value}]).SerializeToString()


def _contexts(
    piece: Path, artifact: Path, files: dict[str, tuple[int, str]], store: Store
) -> list[NodeProto]:
    """A piece's EPContext nodes. Their files are copied beside the artifact, and listed."""
    nodes = list(schema.parse(piece.read_bytes()).graph.node)
    for node in nodes:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        in_file = "embed_mode" in attributes and not attributes["embed_mode"].i
        if in_file and (context := attributes.get("ep_cache_context")) and context.s:
            original = piece.with_name(context.s.decode())
            content = store.fingerprint(original)
            name = side_file_name(artifact.stem, content, "bin")
            shutil.copyfile(original, artifact.with_name(name))
            files[name], context.s = (original.stat().st_size, content), name.encode()
    return nodes
