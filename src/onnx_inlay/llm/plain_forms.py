"""Give the ops of genai's builder one plain form each, so that later steps know few of them."""

from onnx_inlay.compiler.ir.order import keep_nodes
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import FLOAT, FLOAT16
from onnx_inlay.formats.schema import GraphProto, NodeProto, make_node

ATTENTION = "GroupQueryAttention"
_PART = "#part"
"""It follows a node's name, in the names of the nodes that were split off it."""
_SKIP_EPSILON = 1e-12


def rewrite(graph: GraphProto, positions: str) -> None:
    """Change the graph in place. `positions` is the input that holds each token's, if any does."""
    producers = {name: node for node in graph.node for name in node.output}
    for node in (node for node in graph.node if node.op_type == ATTENTION):
        _absorb_rotation(node, [producers.get(name) for name in node.input[:2]], positions)
    for node in (node for node in graph.node if node.op_type == "Constant"):
        if node.attribute[0].HasField("t"):
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name, node.output[0] = node.output[0], ""
    kept = (node for node in graph.node if any(node.output))
    keep_nodes(graph, [part for node in kept for part in _parts(node)])


def origin(node: NodeProto) -> str:
    """Name the user's node that this one is, or is a part of."""
    return node.name.partition(_PART)[0]


def _parts(node: NodeProto) -> list[NodeProto]:
    if node.op_type in ("SkipSimplifiedLayerNormalization", "SkipLayerNormalization"):
        parts = _sum_and_norm(node)
    elif node.op_type == "SimplifiedLayerNormalization":
        settings = {name: schema.attribute(node, name) for name in ("axis", "epsilon")}
        given = {name: value for name, value in settings.items() if value is not None}
        parts = [make_node("RMSNormalization", node.input, node.output[:1], **given)]
    elif node.op_type == "Cast" and schema.attribute(node, "to") == FLOAT16:
        parts = [make_node("Cast", node.input, node.output, to=FLOAT)]
    else:
        return [node]
    for index, part in enumerate(parts):
        part.name = f"{node.name}{_PART}{index}"
    return parts


def _sum_and_norm(node: NodeProto) -> list[NodeProto]:
    """The sum is the residual stream, which must be a value of its own to pass between pieces."""
    is_simplified = "Simplified" in node.op_type
    x, skip, gamma, *others = *node.input, "", ""
    beta, bias = ("", others[0]) if is_simplified else others[:2]
    y, total = node.output[0], "".join(node.output[3:]) or f"{node.output[0]}/sum"
    parts = []
    if bias:
        parts.append(make_node("Add", [x, bias], [x := f"{y}/biased"]))
    parts.append(make_node("Add", [x, skip], [total]))
    norm = "RMSNormalization" if is_simplified else "LayerNormalization"
    epsilon = schema.attribute(node, "epsilon", _SKIP_EPSILON)
    normed = f"{y}/normed" if beta else y
    parts.append(make_node(norm, [total, gamma], [normed], axis=-1, epsilon=epsilon))
    if beta:
        parts.append(make_node("Add", [normed, beta], [y]))
    return parts


def _absorb_rotation(attention: NodeProto, before: list[NodeProto | None], positions: str) -> None:
    """Have attention rotate its own queries and keys, where two nodes do so just before it."""
    rotations = [node for node in before if node and node.op_type == "RotaryEmbedding"]
    if len(rotations) < 2 or schema.attribute(attention, "do_rotary"):
        return
    query, key = rotations
    if query.input[1:] != key.input[1:] or query.input[1] != positions:
        return
    inputs = [*attention.input, "", ""]
    inputs[:2], inputs[7:9] = [query.input[0], key.input[0]], query.input[2:]
    attention.input[:] = inputs
    settings = {"do_rotary": 1, "rotary_interleaved": schema.attribute(query, "interleaved", 0)}
    others = [each for each in attention.attribute if each.name not in settings]
    del attention.attribute[:]
    attention.attribute.extend([*others, *map(schema.make_attribute, settings, settings.values())])
