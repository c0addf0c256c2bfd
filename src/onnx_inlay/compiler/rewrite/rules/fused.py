"""Spelt-out functions as one op. Quantised, each value between their nodes would be rounded."""

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.rules.activations import gelu_at
from onnx_inlay.compiler.rewrite.shapes import reduced_axes
from onnx_inlay.compiler.rewrite.views import Node

_FIRST_WITH_GELU = 20


@rule("BiasGelu Erf FastGelu Tanh", exact=False)
def one_gelu(node: Node, op: Builder) -> Replacement:
    x, y, _ = gelu_at(node, op)
    return {y: op.Gelu(x, domain="" if op.opsets[""] >= _FIRST_WITH_GELU else "com.microsoft")}


@rule("SimplifiedLayerNormalization")
def one_layer_norm(node: Node, op: Builder) -> Replacement:
    """It finishes what `normalisation` began."""
    (centred, scale), result = node.inputs, node.y
    centring = centred.producer
    mean = centring.inputs[1].producer if centring and centring.op_type == "Sub" else None
    require(mean and mean.op_type == "ReduceMean", "values from which their mean is taken")
    assert centring is not None
    assert mean is not None
    x, last = centring.x, [centred.rank - 1]
    is_own_mean = mean.x is x and mean.y.rank == x.rank
    require(is_own_mean and reduced_axes(mean) == [x.axis(node.get("axis"))] == last, "one axis")
    bias = op.constant(0 * scale.value)
    if not result.is_output and [reader.op_type for reader in result.readers] == ["Add"]:
        (adding,) = result.readers
        if terms := [
            term for term in adding.inputs if term.is_constant and term.shape == bias.shape
        ]:
            result, bias = adding.y, terms[0]
    return {result: op.LayerNormalization(x, scale, bias, axis=-1, epsilon=node.get("epsilon"))}
