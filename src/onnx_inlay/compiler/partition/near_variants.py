"""Find why a quantised unit is refused, by asking the target about forms that are near it."""

import contextlib
from collections.abc import Sequence

from onnx_inlay.compiler.execution.npu import Npu
from onnx_inlay.compiler.ir.graph import DEQUANTISE, Graph
from onnx_inlay.compiler.ir.pieces import cut_out
from onnx_inlay.compiler.recipe import Reason, Remedy
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import byte_size
from onnx_inlay.formats.schema import ModelProto, TensorProto
from onnx_inlay.isolation import ChildError
from onnx_inlay.storage.stamps import digest

_HALVED: dict[int, int] = {
    TensorProto.UINT16: TensorProto.UINT8,
    TensorProto.INT16: TensorProto.INT8,
}


def explained(graph: Graph, unit: Sequence[int], reason: Reason, npu: Npu) -> Reason:
    """The same reason, with the nearest form that the target takes, if there is one."""
    piece = cut_out(graph, unit)
    for change, what, precision in (
        (_narrow_weights, "8-bit weights", "w8a16"),
        (_one_scale, "one scale for each weight", "w8a16"),
        (_narrow_all, "8 bits throughout", "w8a8"),
    ):
        change(model := schema.parse(piece.skeleton.model))
        if (changed := model.SerializeToString()) == piece.skeleton.model:
            continue
        skeleton = piece.skeleton._replace(model=changed)
        with contextlib.suppress(ChildError):
            groups = npu.survey(piece._replace(skeleton=skeleton, digest=digest(changed)))
            if groups and not any(group.refusal for group in groups):
                return reason._replace(
                    cause=f"{npu.target.soc} takes it with {what}, but as it is {reason.cause}",
                    remedies=(
                        Remedy("quantise again", (precision, f"quantise it again with {what}")),
                    ),
                )
    return reason


def _narrow_weights(model: ModelProto) -> None:
    for weight, _, *zero_point in _weights(model):
        if weight.data_type in _HALVED:
            for tensor in (weight, *zero_point):
                _halve(tensor)


def _one_scale(model: ModelProto) -> None:
    for _, *settings in _weights(model):
        for tensor in settings if settings[0].dims else ():
            del tensor.dims[:]
            _blank(tensor, 0x3C if tensor is settings[0] else 0)


def _narrow_all(model: ModelProto) -> None:
    graph = model.graph
    for tensor in (tensor for tensor in graph.initializer if tensor.data_type in _HALVED):
        _halve(tensor)
    for value in (*graph.input, *graph.output, *graph.value_info):
        declared = value.type.tensor_type
        declared.elem_type = _HALVED.get(declared.elem_type, declared.elem_type)


def _weights(model: ModelProto) -> list[list[TensorProto]]:
    """The inputs of each DQ node that reads only constants."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    constant = (node for node in model.graph.node if tensors.keys() >= {*node.input})
    return [[tensors[n] for n in node.input] for node in constant if node.op_type == DEQUANTISE]


def _halve(tensor: TensorProto) -> None:
    tensor.data_type = _HALVED.get(tensor.data_type, tensor.data_type)
    _blank(tensor, 0)


def _blank(tensor: TensorProto, byte: int) -> None:
    """A survey looks at types and shapes, so any contents will do."""
    data = bytes([byte]) * byte_size(tensor.data_type, tensor.dims)
    tensor.CopyFrom(
        TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=data)
    )
