"""Refuse a context in which a decoder would change its weights.

Phi's long-context models take another rotary table once the text passes some length. They read that
length from the mask, which always spans the whole context here. Nor could a compiled model change
over midway, since every key in its cache was rotated by the first table.
"""

from collections.abc import Iterator

from onnx_inlay.errors import InputError
from onnx_inlay.formats.schema import GraphProto
from onnx_inlay.llm.config import Decoder
from onnx_inlay.llm.dataflow import ancestors, small_integers


def refuse_length_switches(graph: GraphProto, decoder: Decoder) -> None:
    """Raise if some branch is taken for long texts within the context, and not for short ones."""
    mask = decoder.inputs.get("attention_mask", "attention_mask")
    longest = min(_longest_short_texts(graph, mask), default=decoder.context)
    if longest < decoder.context:
        raise InputError(
            f"{decoder.model} changes its weights once a text passes {longest:,} tokens, as Phi "
            f"does its rotary table, and a compiled model cannot. Pass --context {longest} or less."
        )


def _longest_short_texts(graph: GraphProto, mask: str) -> Iterator[int]:
    """Yield, for each If on the mask's length, the last length before its answer changes."""
    integers = small_integers(graph)
    deciding = ancestors(graph, [node.input[0] for node in graph.node if node.op_type == "If"])
    for node in graph.node:
        if node.op_type not in ("Greater", "GreaterOrEqual", "Less", "LessOrEqual"):
            continue
        left, right = node.input
        if node.output[0] not in deciding or mask not in ancestors(graph, node.input):
            continue
        equal_is_short = node.op_type in ("Greater", "LessOrEqual")
        if isinstance(threshold := integers.get(right), int):
            yield threshold if equal_is_short else threshold - 1
        elif isinstance(threshold := integers.get(left), int):
            yield threshold - 1 if equal_is_short else threshold
