"""Read a folder's network, and settle where its attention and its pinned nodes go."""

from collections.abc import Sequence

from onnx_inlay.compiler.partition.pins import matching
from onnx_inlay.errors import InputError
from onnx_inlay.llm import attention, plain_forms, tokens
from onnx_inlay.llm.config import Decoder
from onnx_inlay.llm.models import Design
from onnx_inlay.llm.network import read_network


def first_design(
    decoder: Decoder, place: str | None, pins: Sequence[str]
) -> tuple[Design, list[str]]:
    """Give a design that has no precision yet, and notes. `place` is that of `--attention`."""
    padding, network = tokens.padding_id(decoder), read_network(decoder)
    nodes = list(network.source_nodes.items())
    pinned = {nodes[index][0]: pin for pin in pins for index in matching(pin, nodes)}
    attentions = [layer.attention for layer in network.layers]
    # genai gives every layer the same kind of cache, so one obstacle holds for all.
    obstacle = next(filter(None, map(attention.obstacle, attentions)), None)
    if obstacle and place == "npu":
        raise InputError(
            f"the attention of {decoder.model} has {obstacle}, which the NPU's form lacks. "
            "Drop --attention npu."
        )
    is_pinned = any(plain_forms.origin(node) in pinned for node in attentions)
    spells = place != "cpu" and not obstacle and not is_pinned
    notes = [f"Attention stays on the CPU, as it has {obstacle}."] if obstacle and not place else []
    return Design(network, padding, spells, pinned), notes
