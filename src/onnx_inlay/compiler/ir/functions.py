"""Put a function's body in the place of a call."""

from collections.abc import Callable, Mapping

from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import AttributeProto, FunctionProto, NodeProto


def expand(call: NodeProto, function: FunctionProto, prefix: str) -> list[NodeProto]:
    """The body's own values get `prefix`. Its nodes keep their names."""
    bound = dict.fromkeys(["", *function.input], "")
    bound |= dict(zip(function.input, call.input, strict=False))
    results = zip(function.output, call.output, strict=False)
    bound |= {formal: actual for formal, actual in results if actual}
    settings = {given.name: given for given in (*function.attribute_proto, *call.attribute)}
    nodes = [NodeProto.FromString(node.SerializeToString()) for node in function.node]
    for node in nodes:
        _bind(node, lambda name: bound.get(name, prefix + name), settings)
    return nodes


def _bind(
    node: NodeProto, rename: Callable[[str], str], settings: Mapping[str, AttributeProto]
) -> None:
    node.input[:] = [rename(name) for name in node.input]
    node.output[:] = [rename(name) for name in node.output]
    for body in schema.subgraphs(node):
        for value in (*body.input, *body.output, *body.value_info):
            value.name = rename(value.name)
        for tensor in body.initializer:
            tensor.name = rename(tensor.name)
        for inner in body.node:
            _bind(inner, rename, settings)
    for attribute in [attribute for attribute in node.attribute if attribute.ref_attr_name]:
        name, given = attribute.name, settings.get(attribute.ref_attr_name)
        if given is None:
            node.attribute.remove(attribute)
        else:
            attribute.CopyFrom(given)
            attribute.name = name
