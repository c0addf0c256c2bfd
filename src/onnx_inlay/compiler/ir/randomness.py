"""Make random nodes repeat, so that two forms of a model can be compared."""

from onnx_inlay.compiler.ir.graph import is_random
from onnx_inlay.formats.schema import AttributeProto, ModelProto, all_graphs, subgraphs


def seeded(model: ModelProto) -> ModelProto:
    """A copy, each session of which draws the same values."""
    copy = ModelProto()
    copy.CopyFrom(model)
    for node in (n for body in all_graphs(copy.graph) for n in body.node if is_random(n)):
        if any(subgraphs(node)) or any(attribute.name == "seed" for attribute in node.attribute):
            continue
        if node.op_type == "Dropout":
            node.attribute.add(name="seed", i=1, type=AttributeProto.INT)
        else:
            node.attribute.add(name="seed", f=1, type=AttributeProto.FLOAT)
    return copy
