"""An op's own definition: the function body that ONNX gives it."""

from typing import Any

from onnx_inlay.compiler.ir.functions import expand
from onnx_inlay.compiler.rewrite.bodies import interpret
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import UnfitError, require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.views import Node
from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import FunctionProto


@rule()
def definition(node: Node, op: Builder) -> Replacement:
    """With every shape known, the parts of a body that compute shapes fold away."""
    require(not node.proto.domain, "a standard op")
    values = {tensor.name: tensor for tensor in node.inputs}
    interpret(expand(node.proto, _body(node, op), "inner/"), values, op)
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
