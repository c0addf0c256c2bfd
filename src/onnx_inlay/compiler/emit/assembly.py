"""Splice built pieces and CPU nodes into one model, with side files for contexts and weights."""

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from onnx_inlay.artifact.interface import Conversion
from onnx_inlay.artifact.manifest import MANIFEST_KEY, PLAN_KEY, Manifest, VariantFile
from onnx_inlay.artifact.plan import Plan
from onnx_inlay.compiler.emit.edges import as_shipped, interface_of
from onnx_inlay.compiler.emit.narrow_tables import narrow_shared_tables
from onnx_inlay.compiler.execution.built import Built
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.execution.devices import Devices
from onnx_inlay.compiler.interface.integers import give_integer_edges, new_names
from onnx_inlay.compiler.ir.functions import expand
from onnx_inlay.compiler.ir.graph import PICTURES_KEY
from onnx_inlay.compiler.ir.order import drop_unused, rename_values
from onnx_inlay.compiler.ir.pieces import cut_out
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.prepare import kernels
from onnx_inlay.compiler.request import Packaging
from onnx_inlay.errors import CompileError
from onnx_inlay.formats import schema
from onnx_inlay.formats.names import name_uniquely
from onnx_inlay.formats.schema import GraphProto, ModelProto, NodeProto
from onnx_inlay.formats.source import Source
from onnx_inlay.formats.writer import side_file_name, write_shared_weights
from onnx_inlay.storage.stamps import digest
from onnx_inlay.storage.store import Store
from onnx_inlay.targets.abilities import AdjustsArtifacts, GuidesApps, chips_of
from onnx_inlay.targets.protocol import Target

_CONTEXT_DOMAIN = "com.microsoft"
_LARGEST_FILE = (1 << 31) - (1 << 24)
"""With room for the plan."""
_Files = dict[str, tuple[int, str]]


class Part(NamedTuple):
    """One variant, and where its model goes."""

    cut: Cut
    built: Sequence[Built]
    path: Path
    bounds: Sequence[tuple[str, int]] = ()
    conversion: Conversion = Conversion()


def assemble(
    parts: Sequence[Part], devices: Devices, packaging: Packaging | None = None
) -> list[str | None]:
    """Write all but the plans, which are known only once these have been verified.

    The paths are in a staging folder of their own. Side files are named after the first.
    Returns a note for each, if the target has one.
    """
    first, target, packaging = parts[0].path, devices.npu.target, packaging or Packaging()
    for leftover in first.parent.iterdir():  # from a check of the same parts
        leftover.unlink()
    files: list[_Files] = [{} for _ in parts]
    models = [
        _model(part, first, own, devices, packaging) for part, own in zip(parts, files, strict=True)
    ]
    notes = [_adjusted(model, part, target) for model, part in zip(models, parts, strict=True)]
    folders = (part.cut.prepared.graph.folder for part in parts)
    sources = [
        Source.from_buffer(m.SerializeToString(), f) for m, f in zip(models, folders, strict=True)
    ]
    if packaging.embed:
        written, weights = [_whole(source) for source in sources], None
    else:
        written, weights = write_shared_weights(sources, first.parent, first.stem)
    variants = [
        VariantFile(
            part.path.name,
            _input_shapes(model),
            dict(part.bounds),
            interface_of(part.cut, part.conversion),
        )
        for part, model in zip(parts, models, strict=True)
    ]
    family = digest(" ".join(map(digest, written)).encode()) if parts[1:] else None
    for part, model, source, own in zip(parts, written, sources, files, strict=True):
        if weights and any(weight.depth is not None for weight in source.outline.weights):
            own[weights.name] = weights.stat().st_size, devices.store.fingerprint(weights)
        listed = variants if parts[1:] and part is parts[0] else []
        shared = packaging.share_weights and bool(part.built)
        software = target.name, target.soc, target.sdk_version
        manifest = Manifest(*software, own, len(part.built), listed, shared, target.options, family)
        manifest = manifest._replace(bounds=dict(part.bounds), uses_floats=part.cut.uses_floats)
        manifest = manifest._replace(interface=interface_of(part.cut, part.conversion))
        manifest = _with_chips(manifest, target)
        part.path.write_bytes(model + _metadata(MANIFEST_KEY, manifest.dumps()))
    return notes


def _with_chips(manifest: Manifest, target: Target) -> Manifest:
    manifest = manifest._replace(other_socs=[chip.soc for chip in chips_of(target)[1:]])
    if not isinstance(target, GuidesApps):
        return manifest
    return manifest._replace(part_names=target.part_names(), load_options=target.load_options())


def _model(
    part: Part, first: Path, files: _Files, devices: Devices, packaging: Packaging
) -> ModelProto:
    cut, pieces = as_shipped(part.cut), iter(part.built)
    graph, model = cut.prepared.graph, ModelProto()
    model.CopyFrom(graph.model)
    del model.graph.node[:], model.graph.value_info[:]
    kept = [entry for entry in model.metadata_props if entry.key != PICTURES_KEY]
    del model.metadata_props[:]
    model.metadata_props.extend(kept)
    old_names = {new: old for old, new in new_names(cut.integer_edges).items()}
    expansions = _expansions(cut, first.parent, devices.cpu) if part.built else {}
    for index, (on_npu, nodes) in enumerate(cut.partitions):
        if on_npu:
            piece = next(pieces).model
            built = schema.parse(piece.read_bytes())
            rename_values(built.graph, old_names)
            for context in built.graph.node:
                _bring_context(
                    context, piece, None if packaging.embed else first, files, devices.store
                )
                if not packaging.share_weights:  # there the name says which graph is meant
                    context.name = f"npu_partition_{index}"
                inner = (name for name in context.output if name not in graph.outputs)
                model.graph.value_info.extend(graph.info(name) for name in inner)
                model.graph.node.append(context)
            continue
        for node in graph.with_constants(nodes):
            own = [graph.nodes[node]]
            if node in expansions:
                own = _spliced(expansions[node], f"{graph.nodes[node].name}/", model.graph)
            for proto in own:
                model.graph.node.append(proto)
                model.graph.node[-1].name = cut.prepared.label(node) or proto.name
    narrow_shared_tables(model, cut, devices.npu.target.arithmetic)
    give_integer_edges(model, graph, cut.integer_edges)
    drop_unused(model.graph)
    if part.built and all(opset.domain != _CONTEXT_DOMAIN for opset in model.opset_import):
        model.opset_import.add(domain=_CONTEXT_DOMAIN, version=1)
    return model


def _adjusted(model: ModelProto, part: Part, target: Target) -> str | None:
    pieces = [schema.parse(built.model.read_bytes()) for built in part.built]
    note = target.adjust(model, pieces) if isinstance(target, AdjustsArtifacts) else None
    name_uniquely(model.graph)
    return note


def refuse_to_embed(size: int) -> None:
    """Raise if so many bytes do not fit into one file."""
    if size > _LARGEST_FILE:
        raise CompileError(
            f"--embed would write {size:,} bytes, and one file holds under 2 GiB. Drop the flag."
        )


def _whole(source: Source) -> bytes:
    refuse_to_embed(sum(weight.size for weight in source.outline.weights) + len(source.data))
    return source.outline.render(lambda weight: weight.holding(source.view(weight)))


def _input_shapes(model: ModelProto) -> dict[str, list[int | None]]:
    shapes = {value.name: schema.shape_of(value) for value in model.graph.input}
    return {
        name: [size if isinstance(size, int) else None for size in shape]
        for name, shape in shapes.items()
        if shape is not None
    }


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


def _metadata(key: str, value: str) -> bytes:
    """Protobuf merges concatenated messages, so this adds an entry to a serialised model."""
    return ModelProto(metadata_props=[{"key": key, "value": value}]).SerializeToString()


def _bring_context(
    node: NodeProto, piece: Path, beside: Path | None, files: _Files, store: Store
) -> None:
    """Copy a context's file beside the artifact and list it, or else put it in the node."""
    attributes = {attribute.name: attribute for attribute in node.attribute}
    context = attributes.get("ep_cache_context")
    if not (
        context and context.s and "embed_mode" in attributes and not attributes["embed_mode"].i
    ):
        return
    original = piece.with_name(context.s.decode())
    if beside is None:
        attributes["embed_mode"].i, context.s = 1, original.read_bytes()
        return
    content = store.fingerprint(original)
    # On Windows, a plugin may read this name in the local code page.
    name = side_file_name(re.sub(r"[^ -~]", "_", beside.stem), content, "bin")
    if not beside.with_name(name).exists():
        shutil.copyfile(original, beside.with_name(name))
    files[name], context.s = (original.stat().st_size, content), name.encode()
