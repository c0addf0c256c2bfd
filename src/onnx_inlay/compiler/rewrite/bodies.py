"""Build the nodes of a function's or a subgraph's body, folding all that the shapes decide."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.shapes import cast, reshape
from onnx_inlay.compiler.rewrite.views import Tensor
from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import AttributeProto, GraphProto, NodeProto

_Values = dict[str, Tensor]


def interpret(nodes: Iterable[NodeProto], values: _Values, op: Builder) -> None:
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
        return call(settings["then_branch" if inputs[0].value else "else_branch"].g, [], values, op)
    if node.op_type == "Scan":
        return scanned(node, inputs, values, op)
    require(not any(schema.subgraphs(node)), "a body without loops")
    if node.op_type == "Range":  # some bodies give it lists of one number
        inputs = [op.constant(bound.value.reshape(())) for bound in inputs]
    bare = NodeProto(op_type=node.op_type, domain=node.domain, attribute=node.attribute)
    results = op.add(bare, inputs, len(node.output))
    unchanged = node.op_type in ("Cast", "Expand", "Reshape") and results[0].info == inputs[0].info
    return inputs[:1] if unchanged else results


def scanned(scan: NodeProto, inputs: list[Tensor], outer: _Values, op: Builder) -> list[Tensor]:
    settings = {attribute.name: attribute for attribute in scan.attribute}
    require(not any(any(setting.ints) for setting in settings.values()), "a plain Scan")
    count = settings["num_scan_inputs"].i
    sequences = inputs[-count:]

    def step(index: int, state: list[Tensor]) -> list[Tensor]:
        items = [op.Gather(sequence, index, axis=0) for sequence in sequences]
        return call(settings["body"].g, [*state, *items], outer, op)

    return _unrolled(step, sequences[0].shape[0], inputs[:-count], op)


def looped(
    loop: NodeProto, steps: int, initial: list[Tensor], outer: _Values, op: Builder
) -> list[Tensor]:
    (body,) = schema.subgraphs(loop)

    def step(index: int, state: list[Tensor]) -> list[Tensor]:
        return call(body, [op.constant(index, np.int64), op.constant(True), *state], outer, op)[1:]

    return _unrolled(step, steps, initial, op)


def _unrolled(
    step: Callable[[int, list[Tensor]], list[Tensor]], count: int, state: list[Tensor], op: Builder
) -> list[Tensor]:
    require(0 < count <= op.context.budget.nodes, "fewer steps")
    steps = []
    for index in range(count):
        results = step(index, state)
        state = results[: len(state)]
        steps.append([reshape(op, item, [1, *item.shape]) for item in results[len(state) :]])
    return [*state, *(op.Concat(*items, axis=0) for items in zip(*steps, strict=True))]


def call(body: GraphProto, inputs: Sequence[Tensor], outer: _Values, op: Builder) -> list[Tensor]:
    pairs = zip(body.input, inputs, strict=True)
    values = outer | {formal.name: actual for formal, actual in pairs}
    for tensor in body.initializer:
        value = AttributeProto(name="value", type=AttributeProto.TENSOR, t=tensor)
        (values[tensor.name],) = op.add(NodeProto(op_type="Constant", attribute=[value]), [], 1)
    interpret(body.node, values, op)
    return [values[output.name] for output in body.output]
