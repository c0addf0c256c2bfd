"""Give a decoder a cache of fixed length, and one number in place of its mask and positions."""

from pathlib import Path

import numpy as np

from onnx_inlay.errors import ModelError
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import INT32
from onnx_inlay.formats.schema import GraphProto, make_node, make_tensor, tensor_info
from onnx_inlay.formats.source import Source
from onnx_inlay.formats.writer import write_weights
from onnx_inlay.llm.config import CONTEXT, LAST_POSITION, Decoder
from onnx_inlay.llm.length_switches import refuse_length_switches
from onnx_inlay.llm.pruned_head import score_every_token

TOKENS = "tokens"
"""The one free dimension that is left."""
_LAST_INPUT, _CONTEXT_INPUT = 5, 6  # of GroupQueryAttention


def write_static(decoder: Decoder, path: Path) -> None:
    source = Source.from_file(decoder.model)
    model = schema.parse(write_weights(source, path.parent, path.stem)[0], source.name)
    graph, ids = model.graph, decoder.inputs["input_ids"]
    attentions = [node for node in graph.node if node.op_type == "GroupQueryAttention"]
    types = {
        value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)
    }
    derived = {role: decoder.inputs.get(role, role) for role in ("attention_mask", "position_ids")}
    unknown = {value.name for value in graph.input} - {ids, *derived.values(), *decoder.caches}
    if (
        unknown
        or 2 * len(attentions) != len(decoder.caches)
        or not types.keys() >= {ids, *decoder.caches}
    ):
        raise ModelError(
            f"{source.name} is not a decoder with one GroupQueryAttention and one cache for each "
            "layer. Build it with genai's model builder, with `-e cpu`."
        )
    refuse_length_switches(graph, decoder)
    for node in attentions:
        node.input[_LAST_INPUT], node.input[_CONTEXT_INPUT] = "inlay/last", "inlay/context"
    keep_every_position(graph)
    score_every_token(graph, attentions)
    _derive(
        graph,
        decoder,
        {role: (name, types[name]) for role, name in derived.items() if name in types},
    )
    del graph.input[:], graph.output[:], graph.value_info[:]
    graph.input.append(tensor_info(ids, types[ids], (1, TOKENS)))
    graph.input.extend(
        [tensor_info(LAST_POSITION, INT32, (1, 1)), tensor_info(CONTEXT, INT32, (1,))]
    )
    logits = decoder.outputs["logits"]
    graph.output.append(tensor_info(logits, types[logits], (1, None, decoder.vocabulary)))
    for past, present in decoder.caches.items():
        graph.input.append(tensor_info(past, types[past], decoder.cache_shape))
        graph.output.append(tensor_info(present, types[past], decoder.cache_shape))
    path.write_bytes(model.SerializeToString())


def keep_every_position(graph: GraphProto) -> None:
    """A layer with a local window then masks its cache, where it would have slid it."""
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.name == "sliding_window_cache":
            attribute.i = 0


def _derive(graph: GraphProto, decoder: Decoder, wanted: dict[str, tuple[str, int]]) -> None:
    """Compute from the last token's position whatever else the graph took."""
    constants = {
        "inlay/context": np.int32(decoder.context),
        "inlay/flat": np.ones(1, np.int64),
        "inlay/places": np.arange(decoder.context, dtype=np.int32)[None],
        "inlay/axis": np.int64(1),
        "inlay/one": np.int64(1),
    }
    graph.initializer.extend(
        make_tensor(name, np.asarray(value)) for name, value in constants.items()
    )
    nodes = [make_node("Reshape", [LAST_POSITION, "inlay/flat"], ["inlay/last"])]
    if "attention_mask" in wanted:
        name, element = wanted["attention_mask"]
        nodes.append(make_node("LessOrEqual", ["inlay/places", LAST_POSITION], ["inlay/seen"]))
        nodes.append(make_node("Cast", ["inlay/seen"], [name], to=element))
    if "position_ids" in wanted:
        name, element = wanted["position_ids"]
        nodes += [
            make_node("Shape", [decoder.inputs["input_ids"]], ["inlay/shape"]),
            make_node("Gather", ["inlay/shape", "inlay/axis"], ["inlay/count"]),
            make_node("Sub", ["inlay/one", "inlay/count"], ["inlay/first"]),
            make_node("Range", ["inlay/first", "inlay/one", "inlay/one"], ["inlay/back"]),
            make_node("Cast", ["inlay/back"], ["inlay/offsets"], to=INT32),
            make_node("Add", [LAST_POSITION, "inlay/offsets"], ["inlay/positions"]),
            make_node("Cast", ["inlay/positions"], [name], to=element),
        ]
    for node in nodes:
        node.name = f"{node.output[0]}/{node.op_type}"
    nodes += graph.node
    del graph.node[:]
    graph.node.extend(nodes)
