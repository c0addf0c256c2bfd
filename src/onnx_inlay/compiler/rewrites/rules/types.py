"""Ops that are refused only for the type of their data."""

import numpy as np

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.rewrites.builder import Builder
from onnx_inlay.compiler.rewrites.errors import require
from onnx_inlay.compiler.rewrites.rule import Replacement, rule
from onnx_inlay.compiler.rewrites.shapes import cast
from onnx_inlay.compiler.rewrites.views import Node

_STAND_INS = {
    "bool": "float32",
    "int8": "float32",
    "uint8": "float32",
    "int16": "int32",
    "uint16": "int32",
    "uint32": "int32",
    "int64": "int32",
    "uint64": "int32",
    "float64": "float32",
}
"""Every 8-bit value is a float of the target's, which computes 64-bit types in 32 anyway."""


@rule()
def other_type(node: Node, op: Builder) -> Replacement:
    """Cast the data, apply the same op, and cast back."""
    require(node.op_type not in ("Cast", "QuantizeLinear", "DequantizeLinear"), "another op")
    formals = node.schema.inputs
    data = node.inputs[1] if node.op_type == "Where" else node.x
    require(data.dtype.name in _STAND_INS, "data of an unusual type")
    exact_in_any_type = (
        node.op_type in ops.MOVES_DATA | ops.COMPARISONS | ops.RANKINGS | ops.INDEXES
    )
    wraps = data.dtype.itemsize < 4 and node.op_type not in (
        "Where",
        "Max",
        "Min",
        "Clip",
        "ReduceMax",
        "ReduceMin",
        "MaxPool",
    )
    require(exact_in_any_type or not wraps, "an op that cannot wrap around")
    kinds = [formals[min(slot, len(formals) - 1)].typeStr for slot in range(len(node.proto.input))]
    data_kind = kinds[list(node.proto.input).index(data.name)]
    alike = [name for name, kind in zip(node.proto.input, kinds, strict=True) if kind == data_kind]
    stand_in = np.dtype(_STAND_INS[data.dtype.name])
    inputs = {op.tensor(name): cast(op, op.tensor(name), stand_in) for name in alike if name}
    results = zip(op.copy(node, inputs), node.outputs, strict=True)
    return [cast(op, new, old.dtype) for new, old in results]
