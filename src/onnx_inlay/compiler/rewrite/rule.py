"""What a rule is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.views import Node, Tensor

Replacement = Tensor | Sequence[Tensor] | Mapping[Tensor, Tensor]
"""New values for the node's outputs, in order, or for any old values."""
Propose = Callable[[Node, Builder], Replacement]


@dataclass(frozen=True, slots=True)
class Rule:
    name: str
    op_types: frozenset[str]
    """Those that it is tried on. Empty for any."""
    exact: bool
    """Is it the same function, rounding apart?"""
    for_range: bool
    """Is it also tried where values strain the target's floats?"""
    for_speed: bool
    """Is it also tried wherever it fits, to see if it is faster?"""
    for_quantised: bool
    """May it take an op that works on quantised integers themselves?"""
    grows: bool
    """Can its cost grow much faster than the op's? It is then kept only where it pays."""
    propose: Propose

    def takes(self, graph: Graph, node: int) -> bool:
        ends = (*graph.reads[node][:1], *graph.writes[node][:1])
        are_narrow = all(
            not (v := graph.values[n]).is_float and v.dtype.itemsize <= 2 for n in ends
        )
        if are_narrow and any(map(graph.is_quantised, ends)) and not self.for_quantised:
            return False
        return graph.nodes[node].op_type in self.op_types or not self.op_types


def rule(
    op_types: str = "",
    *,
    exact: bool = True,
    for_range: bool = False,
    for_speed: bool = False,
    for_quantised: bool = False,
    grows: bool = False,
) -> Callable[[Propose], Rule]:
    """Make a function a rule of the same name. It raises `UnfitError` where it does not apply."""

    def make(propose: Propose) -> Rule:
        return Rule(
            propose.__name__,
            frozenset(op_types.split()),
            exact,
            for_range,
            for_speed,
            for_quantised,
            grows,
            propose,
        )

    return make
