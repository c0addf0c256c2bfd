"""Loops whose number of steps is known."""

from collections.abc import Mapping

from onnx_inlay.feeds.roles import scalar
from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import NodeProto, TensorProto, ValueInfoProto


def trip_count(loop: NodeProto, constants: Mapping[str, TensorProto]) -> int:
    """Zero unless it is a Loop that always takes so many steps."""
    if loop.op_type != "Loop" or (loop.input[1] and not scalar(constants.get(loop.input[1]))):
        return 0
    (body,) = schema.subgraphs(loop)
    copied = {node.output[0]: node.input[0] for node in body.node if node.op_type == "Identity"}
    going_on = body.output[0].name
    while going_on in copied:
        going_on = copied[going_on]
    known = {**constants, **{tensor.name: tensor for tensor in body.initializer}}
    never_stops = going_on == body.input[1].name or scalar(known.get(going_on))
    return max(int(scalar(constants.get(loop.input[0])) or 0), 0) if never_stops else 0


def declared_results(loop: NodeProto, steps: int) -> list[ValueInfoProto]:
    """Those whose shape follows from the body's own declarations. Inference leaves them open."""
    (body,), found = schema.subgraphs(loop), []
    for slot, (name, result) in enumerate(zip(loop.output, body.output[1:], strict=False)):
        shape, is_state = schema.shape_of(result), slot < len(loop.input) - 2
        if name and shape is not None and all(isinstance(size, int) for size in shape):
            whole = shape if is_state else (steps, *shape)
            found.append(schema.tensor_info(name, result.type.tensor_type.elem_type, whole))
    return found
