"""Gelu from one Sigmoid, whether it is an op or is spelt out.

A spelt-out activation is known by its values, so any exporter's spelling will do.
"""

from collections.abc import Callable, Iterator

import numpy as np

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import UnfitError
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.rules.gelu import CLOSER_FIT, SATURATED, TANH_FORM
from onnx_inlay.compiler.rewrite.views import Node, Tensor

_LONGEST_SPELLING = 16
_GRID = np.concatenate([np.linspace(-8, 8, 257), [-1000, -100, -20, 20, 100, 1000]])
_TOLERANCE = 2e-4
"""The erf and tanh forms of Gelu are 5e-4 apart."""
_Fit = tuple[float, ...]
_ANCHORS = "BiasGelu Erf FastGelu Gelu Mul Pow Tanh"


@rule(_ANCHORS, exact=False, for_range=True, for_speed=True)
def gelu_by_sigmoid(node: Node, op: Builder) -> Replacement:
    return _rebuilt(node, op, lambda x, clipped, slope: x * op.Sigmoid(clipped * slope))


@rule(_ANCHORS, exact=False, for_range=True, for_speed=True)
def gelu_by_swish(node: Node, op: Builder) -> Replacement:
    """A target may have one kernel for a value times its own Sigmoid."""

    def form(x: Tensor, clipped: Tensor, slope: Tensor) -> Tensor:
        u = clipped * slope
        return u * op.Sigmoid(u) / slope + op.Relu(x - SATURATED)

    return _rebuilt(node, op, form)


def _rebuilt(
    node: Node, op: Builder, form: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Replacement:
    x, y, fit = gelu_at(node, op)
    clipped = op.Clip(x, min=-SATURATED, max=SATURATED)
    square = clipped * clipped
    slope = square * (2 * fit[-1])
    for factor in reversed(fit[1:-1]):
        slope = (slope + 2 * factor) * square
    return {y: form(x, clipped, slope + 2 * fit[0])}


def gelu_at(node: Node, op: Builder) -> tuple[Tensor, Tensor, _Fit]:
    """The input and the result of the Gelu that this node is, or is part of."""
    if node.op_type.endswith("Gelu"):
        is_tanh_form = node.op_type == "FastGelu" or node.get("approximate") == "tanh"
        x = node.x + node.inputs[1] if node.inputs[1:] else node.x
        return x, node.y, TANH_FORM if is_tanh_form else CLOSER_FIT
    for last in _onward(node):
        for x, nodes in _spellings(last):
            if node.index in nodes and (fit := _fit_of(op, x, last.y, nodes)):
                return x, last.y, fit
    raise UnfitError("it needs to be part of a Gelu")


def _onward(node: Node) -> Iterator[Node]:
    """The nodes that might end its activation."""
    for _ in range(_LONGEST_SPELLING):
        yield node
        readers = {reader.index: reader for reader in node.y.readers}
        if not readers or readers[max(readers)].op_type not in ops.ELEMENTWISE:
            return
        node = readers[max(readers)]


def _spellings(last: Node) -> Iterator[tuple[Tensor, dict[int, Node]]]:
    """Each run of nodes up to this one that is a function of one value, with a curve in it."""
    nodes: dict[int, Node] = {}
    sources, node = {last.y}, last
    while len(nodes) < _LONGEST_SPELLING and node.op_type in ops.ELEMENTWISE:
        nodes[node.index] = node
        if "uantize" in node.op_type or any(x.is_constant and x.size > 1 for x in node.inputs):
            return
        sources = (sources - {node.y}) | {x for x in node.inputs if not x.is_constant}
        if len(sources) == 1 and any(each.op_type in ("Erf", "Tanh") for each in nodes.values()):
            yield next(iter(sources)), dict(nodes)
        if not (makers := [x.producer for x in sources if x.producer]):
            return
        node = max(makers, key=lambda maker: maker.index)


def _fit_of(op: Builder, x: Tensor, y: Tensor, nodes: dict[int, Node]) -> _Fit | None:
    if not (x.is_float and x.info == y.info):
        return None
    values = {x: op.constant(_GRID, x.dtype)}
    for _, node in sorted(nodes.items()):
        (values[node.y],) = op.copy(node, values)
    found, inside = values[y].value.ravel(), np.clip(_GRID, -SATURATED, SATURATED)
    for fit in (TANH_FORM, CLOSER_FIT):
        odd = sum(factor * inside ** (2 * power + 1) for power, factor in enumerate(fit))
        expected = _GRID * (1 + np.tanh(odd)) / 2
        if np.allclose(found, expected, rtol=1e-5, atol=_TOLERANCE):
            return fit
    return None
