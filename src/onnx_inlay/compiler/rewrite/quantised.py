"""Keep a quantised graph quantised: what a rule adds inside a unit gets that unit's scales."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import DEQUANTISE, QUANTISE
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.views import Node, Tensor
from onnx_inlay.formats.schema import NodeProto

KEEPS_SCALE = ops.REARRANGES | ops.family("Concat MaxPool Pad ReduceMax ReduceMin")
"""Their results are among their inputs' values, so the same scale holds them exactly."""
_Scale = tuple[str, ...]
"""The names of a scale and its zero point."""


def like_weight(op: Builder, weight: Tensor, array: Any) -> Tensor:
    """A constant that is quantised as `weight` is. It must have the same channels."""
    index = op.graph.producer.get(weight.name)
    maker = None if index is None else Node(op, index)
    is_dequantised = maker and maker.op_type == DEQUANTISE and maker.x.info.is_array
    if maker is None or not is_dequantised or maker.get("block_size"):
        return op.constant(array)
    scale, *zero = maker.inputs[1:]
    axis = weight.axis(maker.get("axis") or 0)
    spread = [scale.size if other == axis else 1 for other in range(weight.rank)]
    steps = np.rint(array / scale.value.reshape(spread)) + (
        zero[0].value.reshape(spread) if zero else 0
    )
    return op.copy(maker, {maker.x: op.constant(steps, maker.x.dtype)})[0]


def keep_quantised(op: Builder, redefined: Mapping[Tensor, Tensor]) -> None:
    """Put Q and DQ nodes on each new value that a scale of the old graph holds exactly."""
    nodes, results = list(op.nodes), {new.name for new in redefined.values()}
    scales: dict[str, _Scale | None] = {}
    for node in (node for node in nodes if node.op_type in KEEPS_SCALE):
        found = {scales.get(name) or _from_a_dq(op, name) for name in _data(node)}
        if len(found) == 1:
            scales |= dict.fromkeys(node.output, found.pop())
    for old, new in redefined.items():
        scales[new.name] = scales.get(new.name) or _into_a_q(old)
    for node in reversed(nodes):
        sole = [n for n in _data(node) if sum(n in other.input for other in nodes) == 1]
        picks_all = node.op_type in KEEPS_SCALE and scales.get(node.output[0])
        for name in sole if picks_all else ():
            scales[name] = scales.get(name) or scales[node.output[0]]
    op.nodes.clear()
    requantised: dict[str, str] = {}
    for node in nodes:
        node.input[:] = [requantised.get(name, name) for name in node.input]
        op.nodes.append(node)
        op.standing_for = Node(op, op.stands_for[node.name]) if node.name in op.stands_for else None
        for name in node.output:
            if (scale := scales.get(name)) and name not in results and op.tensors[name].is_float:
                requantised[name] = _rounded(op, op.tensors[name], scale).name


def _rounded(op: Builder, x: Tensor, scale: _Scale) -> Tensor:
    domain, *names = scale
    settings = [op.tensor(name) for name in names]
    return op.DequantizeLinear(
        op.QuantizeLinear(x, *settings, domain=domain), *settings, domain=domain
    )


def _data(node: NodeProto) -> list[str]:
    return list(node.input if node.op_type == "Concat" else node.input[:1])


def _from_a_dq(op: Builder, name: str) -> _Scale | None:
    maker = op.tensor(name).producer
    return _scale_of(maker) if maker and maker.op_type == DEQUANTISE else None


def _into_a_q(old: Tensor) -> _Scale | None:
    is_unit = [reader.op_type for reader in old.readers] == [QUANTISE] and not old.is_output
    return _scale_of(old.readers[0]) if is_unit else None


def _scale_of(node: Node) -> _Scale | None:
    settings = node.inputs[1:]
    if len(settings) == 2 and all(x.is_constant and x.size == 1 for x in settings):
        return node.proto.domain, *(x.name for x in settings)
    return None
