"""An op's own definition: the function body that ONNX gives it."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from onnx_inlay.compiler.ir.functions import expand
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import UnfitError, require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.shapes import cast, reshape
from onnx_inlay.compiler.rewrite.views import Node, Tensor
from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import FunctionProto, GraphProto, NodeProto

_Values = dict[str, Tensor]


@rule()
def definition(node: Node, op: Builder) -> Replacement:
    """With every shape known, the parts of a body that compute shapes fold away."""
    require(not node.proto.domain, "a standard op")
    values = {tensor.name: tensor for tensor in node.inputs}
    _interpret(expand(node.proto, _body(node, op), "inner/"), values, op)
    return {old: values[old.name] for old in node.outputs if old.name in values}


def _body(node: Node, op: Builder) -> FunctionProto:
    from onnx import defs  # only here, as importing it takes longer than most compiles

    try:
        known = defs.get_schema(node.op_type, op.opsets[""])
    except defs.SchemaError:
        raise UnfitError("ONNX does not know the op") from None
    op_schema: Any = known
    versions = op_schema.function_opset_versions
    # Some ops are older than their first body, which describes them all the same.
    fixed = [v for v in versions if v <= op.opsets[""]] or versions[:1]
    tailored = [
        v for v in op_schema.context_dependent_function_opset_versions if v <= op.opsets[""]
    ]
    require(fixed or tailored, "a function body")
    if tailored:
        types = [
            op.graph.info(name).type if name else schema.TypeProto() for name in node.proto.input
        ]
        given = node.proto.SerializeToString(), [kind.SerializeToString() for kind in types]
        try:
            body = op_schema.get_context_dependent_function_with_opset_version(
                max(tailored), *given
            )
        except (RuntimeError, ValueError) as error:
            raise UnfitError(str(error)) from None
    else:
        body = op_schema.get_function_with_opset_version(max(fixed))
    function = FunctionProto.FromString(body)
    require(function.node, "a function body")
    defaults = (attribute.default_value for attribute in known.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function


def _interpret(nodes: Iterable[NodeProto], values: _Values, op: Builder) -> None:
    for node in nodes:
        require(values.keys() >= {*filter(None, node.input)}, "all that its body reads")
        inputs = [values[name] if name else None for name in node.input]
        values |= zip(node.output, _results(node, inputs, values, op), strict=False)


def _results(node: NodeProto, inputs: list[Any], values: _Values, op: Builder) -> Sequence[Tensor]:
    settings = {attribute.name: attribute for attribute in node.attribute}
    if node.op_type == "Shape":
        start, end = (settings[key].i if key in settings else None for key in ("start", "end"))
        return [op.constant(inputs[0].shape[start:end], np.int64)]
    if node.op_type == "Size":
        return [op.constant(inputs[0].size, np.int64)]
    if node.op_type == "Constant" and "value_float" in settings:  # which old opsets lack
        return [op.constant(settings["value_float"].f, np.float32)]
    if node.op_type == "Identity":
        return inputs
    if node.op_type == "CastLike":
        return [cast(op, inputs[0], inputs[1].dtype)]
    if node.op_type == "If":
        return _call(
            settings["then_branch" if inputs[0].value else "else_branch"].g, [], values, op
        )
    if node.op_type == "Scan":
        require(settings.keys() == {"body", "num_scan_inputs"}, "a plain Scan")
        return _unrolled(settings["body"].g, inputs, settings["num_scan_inputs"].i, values, op)
    require(not any(schema.subgraphs(node)), "a body without loops")
    if node.op_type == "Range":  # some bodies give it lists of one number
        inputs = [op.constant(bound.value.reshape(())) for bound in inputs]
    bare = NodeProto(op_type=node.op_type, domain=node.domain, attribute=node.attribute)
    results = op.add(bare, inputs, len(node.output))
    unchanged = node.op_type in ("Cast", "Expand", "Reshape") and results[0].info == inputs[0].info
    return inputs[:1] if unchanged else results


def _call(body: GraphProto, inputs: Sequence[Tensor], outer: _Values, op: Builder) -> list[Tensor]:
    require(not body.initializer, "a body without weights")
    values = outer | {
        formal.name: actual for formal, actual in zip(body.input, inputs, strict=True)
    }
    _interpret(body.node, values, op)
    return [values[output.name] for output in body.output]


def _unrolled(
    body: GraphProto, inputs: list[Tensor], scanned: int, values: _Values, op: Builder
) -> list[Tensor]:
    state, sequences = inputs[:-scanned], inputs[-scanned:]
    steps = []
    for step in range(sequences[0].shape[0]):
        items = [op.Gather(sequence, step, axis=0) for sequence in sequences]
        results = _call(body, [*state, *items], values, op)
        state = results[: len(state)]
        steps.append([reshape(op, item, [1, *item.shape]) for item in results[len(state) :]])
    return [*state, *(op.Concat(*items, axis=0) for items in zip(*steps, strict=True))]
