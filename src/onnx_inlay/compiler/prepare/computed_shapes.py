"""Work out shapes that a model computes from other shapes, without running it.

Exporters spell a Reshape's target as Shape, Gather and Concat nodes, where plain inference stops.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from onnx_inlay.formats.schema import ModelProto, NodeProto, Shape, TypeProto, shape_of

_MOST_ELEMENTS = 64
"""Of a value that is worth computing. No shape has more."""


def computed_types(
    model: ModelProto, otherwise: Mapping[str, TypeProto]
) -> Iterator[tuple[NodeProto, str, TypeProto]]:
    """Yield each node's outputs with their types. `otherwise` serves for ops that ONNX lacks."""
    graph = model.graph
    opsets = {opset.domain.replace("ai.onnx", ""): opset.version for opset in model.opset_import}
    types = {
        t.name: onnx.helper.make_tensor_type_proto(t.data_type, t.dims) for t in graph.initializer
    }
    types |= {value.name: value.type for value in graph.input}
    known = {
        tensor.name: onnx.numpy_helper.to_array(tensor)
        for tensor in graph.initializer
        if _is_small(tuple(tensor.dims)) and not tensor.external_data
    }
    for node in graph.node:
        inferred: dict[str, TypeProto] = {}
        # ONNX raises many kinds of error, and a shape that stays unknown does no harm.
        with contextlib.suppress(Exception):
            inferred = _inferred(node, types, known, opsets)
            if all(_is_small(_shape(inferred[name])) for name in node.output):
                known.update(zip(node.output, _evaluated(node, types, known, opsets), strict=True))
        for name in filter(None, node.output):
            if kind := inferred.get(name) or otherwise.get(name):
                types[name] = kind
                yield node, name, kind


def _inferred(
    node: NodeProto,
    types: Mapping[str, TypeProto],
    known: Mapping[str, Any],
    opsets: dict[str, int],
) -> dict[str, TypeProto]:
    inputs = [name for name in node.input if name]
    return onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain),
        node,
        {name: types[name] for name in inputs},
        {name: onnx.numpy_helper.from_array(known[name]) for name in inputs if name in known},
    )


def _evaluated(
    node: NodeProto,
    types: Mapping[str, TypeProto],
    known: Mapping[str, Any],
    opsets: dict[str, int],
) -> list[Any]:
    """Compute a node's outputs. It raises if they depend on a value that is not known."""
    if any(attribute.HasField("g") for attribute in node.attribute):
        raise ValueError("a loop may never end")
    if node.op_type in ("Shape", "Size"):
        shape: Any = _shape(types[node.input[0]])
        feed = {node.input[0]: np.broadcast_to(False, shape)}
    else:
        feed = {name: known[name] for name in node.input if name}
    # Given a lone node, the evaluator would take it to be of the newest opset.
    evaluator = ReferenceEvaluator(onnx.GraphProto(node=[node]), opsets)
    return [np.asarray(value) for value in evaluator.run(list(node.output), feed)]


def _shape(kind: TypeProto) -> Shape | None:
    return shape_of(onnx.ValueInfoProto(type=kind))


def _is_small(shape: Shape | None) -> bool:
    sizes = [size for size in shape or () if isinstance(size, int)]
    return shape is not None and len(sizes) == len(shape) and math.prod(sizes) <= _MOST_ELEMENTS
