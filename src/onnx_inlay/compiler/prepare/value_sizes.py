"""Refuse sizes at which some value of the model is too large, before anything runs at them."""

import contextlib
from collections.abc import Mapping, Sequence

from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.prepare.shapes import forget_output_shapes, infer_values
from onnx_inlay.compiler.request import Job
from onnx_inlay.feeds.limits import check_value_size
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import bits
from onnx_inlay.formats.schema import GraphProto, NodeProto, Shape, TypeProto
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.isolation import ChildError

_FEW_ELEMENTS = 1 << 10
"""In all the inputs. Their square in each of a thousand heads would still be within the limit."""


def refuse_large_values(jobs: Sequence[Job], cpu: Cpu) -> None:
    """Raise if a node's output is past the limit in any variant, as far as shapes tell."""
    for job in jobs:
        with contextlib.suppress(ChildError):  # preparing says why a model cannot be typed
            cpu.call(_check, job.skeleton, job.sizes.at(job.sizes.bounded_dims).shapes)


def _check(skeleton: Skeleton, shapes: Mapping[str, Shape | None]) -> None:
    model = schema.parse(skeleton.model)
    _declare(model.graph, shapes)
    values = infer_values(model, skeleton.folder)
    types = {
        name: schema.tensor_info(name, value.element, value.shape).type
        for name, value in values.items()
        if value.element
    }
    for node in model.graph.node:
        for name in (name for name in node.output if name in types):
            _check_output(node, name, types[name])
    is_small = sum(values[each.name].elements for each in model.graph.input) <= _FEW_ELEMENTS
    if not (is_small or all(_is_fixed(values[name].shape) for name in types)):
        from onnx_inlay.compiler.prepare.computed_shapes import computed_types  # slow to import

        for node, name, kind in computed_types(model, types):
            _check_output(node, name, kind)


def _check_output(node: NodeProto, name: str, kind: TypeProto) -> None:
    if element := kind.tensor_type.elem_type:
        shape = schema.shape_of(schema.ValueInfoProto(type=kind))
        check_value_size(f"the output {name!r} of {node.op_type}", shape, bits(element))


def _is_fixed(shape: Shape | None) -> bool:
    return shape is not None and all(isinstance(size, int) for size in shape)


def _declare(graph: GraphProto, shapes: Mapping[str, Shape | None]) -> None:
    """Give the inputs these shapes, and forget those that the exporter saw further on."""
    for value in graph.input:
        if shape := shapes.get(value.name):
            value.CopyFrom(schema.tensor_info(value.name, value.type.tensor_type.elem_type, shape))
    del graph.value_info[:]
    forget_output_shapes(graph)
