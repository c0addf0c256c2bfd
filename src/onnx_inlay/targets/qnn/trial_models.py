"""The smallest models that show what the plugin can do for a chip."""

from onnx_inlay.formats.schema import ModelProto, NodeProto, TensorProto, make_node, tensor_info
from onnx_inlay.targets.protocol import node_name

SHAPE = 1, 8


def quantised_add() -> bytes:
    """Every chip runs this."""
    nodes = [
        make_node("DequantizeLinear", ["x", "scale", "zero"], ["a"]),
        make_node("DequantizeLinear", ["x", "scale", "zero"], ["b"]),
        make_node("Add", ["a", "b"], ["sum"]),
        make_node("QuantizeLinear", ["sum", "scale", "zero"], ["y"]),
    ]
    model = _model(TensorProto.UINT8, nodes)
    model.graph.initializer.add(name="scale", data_type=TensorProto.FLOAT, float_data=[1])
    model.graph.initializer.add(name="zero", data_type=TensorProto.UINT8, int32_data=[0])
    return model.SerializeToString()


def float_add() -> bytes:
    return _model(TensorProto.FLOAT, [make_node("Add", ["x", "x"], ["y"])]).SerializeToString()


def _model(element: int, nodes: list[NodeProto]) -> ModelProto:
    model = ModelProto(ir_version=8, opset_import=[{"version": 17}])
    model.graph.input.append(tensor_info("x", element, SHAPE))
    model.graph.output.append(tensor_info("y", element, SHAPE))
    for position, node in enumerate(nodes):
        node.name = node_name(position)
    model.graph.node.extend(nodes)
    return model
