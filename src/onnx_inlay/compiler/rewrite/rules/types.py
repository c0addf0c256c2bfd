"""Ops that are refused only for the type of their data."""

import numpy as np

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.shapes import cast
from onnx_inlay.compiler.rewrite.views import Node

_STAND_INS = dict.fromkeys(("bool", "int8", "uint8", "float64"), "float32")
_STAND_INS |= dict.fromkeys(("int16", "uint16", "uint32", "int64", "uint64"), "int32")
"""Every 8-bit value is a float of the target's, which computes 64-bit types in 32 anyway."""
_CANNOT_WRAP = ops.MOVES_DATA | ops.COMPARISONS | ops.RANKINGS | ops.INDEXES
_CANNOT_WRAP |= ops.family("Clip Max MaxPool Min ReduceMax ReduceMin Trilu Where")


@rule()
def other_type(node: Node, op: Builder) -> Replacement:
    """Cast the data, apply the same op, and cast back."""
    require(node.op_type not in ("Cast", "QuantizeLinear", "DequantizeLinear"), "another op")
    data = node.inputs[1] if node.op_type == "Where" else node.x
    require(data.dtype.name in _STAND_INS, "data of an unusual type")
    narrows = data.dtype.itemsize == 8 and not data.is_float
    require(op.context.refused or not narrows, "a refusal, as fewer bits cure no wrong value")
    require(data.dtype.itemsize >= 4 or node.op_type in _CANNOT_WRAP, "an op that cannot wrap")
    inputs = {x: cast(op, x, np.dtype(_STAND_INS[data.dtype.name])) for x in node.typed_as(data)}
    results = zip(op.copy(node, inputs), node.outputs, strict=True)
    return [cast(op, new, old.dtype) for new, old in results]
