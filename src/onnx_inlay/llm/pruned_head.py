"""Have a decoder that scores only its last token score them all.

genai pads a prompt's last chunk, so the last token of a pass is often padding.
"""

from onnx_inlay.formats.schema import GraphProto, NodeProto, attribute
from onnx_inlay.llm.dataflow import ancestors, small_integers

_TOKEN_AXIS = 1


def score_every_token(graph: GraphProto, attentions: list[NodeProto]) -> None:
    """Bypass each Gather of the last token, with its Unsqueeze, that no attention depends on."""
    before_attention = ancestors(graph, [name for node in attentions for name in node.input])
    integers = small_integers(graph)
    last_of = {
        node.output[0]: node.input[0]
        for node in graph.node
        if node.op_type == "Gather"
        and attribute(node, "axis") == _TOKEN_AXIS
        and integers.get(node.input[1]) == -1
        and node.output[0] not in before_attention
    }
    for node in graph.node:
        if node.op_type != "Unsqueeze" or node.input[0] not in last_of:
            continue
        axes = integers.get(node.input[1]) if len(node.input) > 1 else attribute(node, "axes")
        if axes == [_TOKEN_AXIS]:
            node.op_type = "Identity"
            node.input[:] = [last_of[node.input[0]]]
            del node.attribute[:]
