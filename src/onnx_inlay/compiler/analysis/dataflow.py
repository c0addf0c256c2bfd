"""The one solver of the analyses. A graph has no cycles, so one pass reaches the fixed point."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from onnx_inlay.compiler.ir.graph import Graph

_Fact = TypeVar("_Fact")


def forward(
    graph: Graph,
    known: Mapping[str, _Fact],
    transfer: Callable[[int, int, Mapping[str, _Fact]], _Fact],
) -> dict[str, _Fact]:
    """Give each value the fact that `transfer` makes for its node and output slot."""
    facts = dict(known)
    for index, node in enumerate(graph.nodes):
        for slot, name in enumerate(node.output):
            if name:
                facts[name] = transfer(index, slot, facts)
    return facts


def backward(
    graph: Graph,
    at_outputs: Mapping[str, _Fact],
    transfer: Callable[[int, int, Mapping[str, _Fact]], _Fact],
    join: Callable[[_Fact, _Fact], _Fact],
) -> dict[str, _Fact]:
    """Give each value the join of the facts that `transfer` makes for its readers' input slots."""
    facts = dict(at_outputs)
    for index in reversed(graph.live):
        for slot, name in enumerate(graph.nodes[index].input):
            if name and not graph.is_constant(name):
                fact = transfer(index, slot, facts)
                facts[name] = join(facts[name], fact) if name in facts else fact
    return facts
