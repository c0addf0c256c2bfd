"""What the plugin needs of a model that holds contexts which were built apart.

Each context's `max_size` says how much of a shared spill-fill buffer it needs. A device needs
those sizes, and the emulator refuses several contexts if any is not zero.
"""

from collections.abc import Sequence

from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import AttributeProto, GraphProto, ModelProto
from onnx_inlay.targets.qnn.provider_options import SPILL_FILL

_DISTINCT = "__inlay_value"
_COMPATIBILITY = "ep_compatibility_info."


def adjust(artifact: ModelProto, pieces: Sequence[ModelProto]) -> str | None:
    # The plugin's own check of the chip and the SDK reads this.
    present = {entry.key for entry in artifact.metadata_props}
    found = (entry for piece in pieces[:1] for entry in piece.metadata_props)
    wanted = (entry for entry in found if entry.key.startswith(_COMPATIBILITY))
    artifact.metadata_props.extend(entry for entry in wanted if entry.key not in present)
    _keep_outputs_alive(artifact.graph)
    _keep_inputs_apart(artifact.graph)
    _load_each_binary_once(artifact.graph)
    sizes = _spill_fill_sizes(artifact.graph)
    if len(sizes) > 1:
        return (
            f"{len(sizes)} partitions share one spill-fill buffer. Stock ONNX Runtime loads that "
            f"on a device, but on the emulator only with --option {SPILL_FILL}=0."
        )
    for size in sizes:  # there is nothing to share
        size.i = 0
    return None


def without_spill_fill(artifact: bytes) -> bytes:
    model = schema.parse(artifact)
    sizes = _spill_fill_sizes(model.graph)
    for size in sizes:
        size.i = 0
    return model.SerializeToString() if sizes else artifact


def _load_each_binary_once(graph: GraphProto) -> None:
    """Each main context loads its binary. The others only look up a graph in one that is loaded."""
    loaded = set()
    for node in (node for node in graph.node if node.op_type == "EPContext"):
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if "main_context" in attributes and not attributes["embed_mode"].i:
            file = attributes["ep_cache_context"].s
            attributes["main_context"].i = int(file not in loaded)
            loaded.add(file)


def _keep_outputs_alive(graph: GraphProto) -> None:
    """ONNX Runtime drops a context's output that nothing reads, and the context then fails."""
    read = {name for node in graph.node for name in schema.reads(node)}
    read.update(value.name for value in graph.output)
    contexts = [node for node in graph.node if node.op_type == "EPContext"]
    for name in (name for node in contexts for name in node.output if name not in read):
        graph.node.append(schema.make_node("Size", [name], [f"{name}/inlay_unused"]))


def _keep_inputs_apart(graph: GraphProto) -> None:
    """ONNX Runtime merges nodes that compute the same, and a context fails on a repeated input.

    It compares their attributes, and ONNX allows any whose name starts with two underscores.
    """
    makers = {name: node for node in graph.node for name in node.output}
    for context in (node for node in graph.node if node.op_type == "EPContext"):
        kinds = set[str]()
        for slot, maker in enumerate(map(makers.get, context.input)):
            if (
                maker
                and maker.op_type in kinds
                and all(a.name != _DISTINCT for a in maker.attribute)
            ):
                maker.attribute.add(
                    name=_DISTINCT, type=AttributeProto.STRING, s=context.input[slot].encode()
                )
            kinds |= {maker.op_type} - {"EPContext"} if maker else set()


def _spill_fill_sizes(graph: GraphProto) -> list[AttributeProto]:
    contexts = (node for node in graph.node if node.op_type == "EPContext")
    return [a for node in contexts for a in node.attribute if a.name == "max_size" and a.i]
