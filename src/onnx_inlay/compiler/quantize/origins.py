"""Where each value comes from, and which values an input's size is passed on to."""

from collections.abc import Callable, Collection, Mapping

from onnx_inlay.compiler.analysis import dataflow
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import Graph

_MEASURING = ops.family("Shape Size")
_ON_NUMBERS = ops.ELEMENTWISE | ops.REDUCTIONS | ops.family("Concat Range")
_ON_THE_FIRST = ops.REARRANGES | ops.family("CumSum Pad")
"""Their other inputs are settings."""


def input_origins(graph: Graph) -> dict[str, frozenset[str]]:
    """Give the inputs on whose elements each value depends. Their shapes do not count."""

    def of_result(node: int, _: int, found: Mapping[str, frozenset[str]]) -> frozenset[str]:
        reads = () if graph.nodes[node].op_type in _MEASURING else graph.reads[node]
        return frozenset().union(*(found.get(name, ()) for name in reads))

    return dataflow.forward(graph, {name: frozenset([name]) for name in graph.inputs}, of_result)


def structural_values(graph: Graph, masks: Collection[str]) -> set[str]:
    """Give the values that follow from sizes, masks and integers, and from no signal or table."""

    def of_result(node: int, slot: int, found: Mapping[str, bool]) -> bool:
        proto = graph.nodes[node]
        if proto.op_type in _MEASURING:
            return True
        if proto.op_type in ops.INDEXES and graph.is_constant(proto.input[0]):
            return not graph.values[proto.output[slot]].is_float and found[proto.input[1]]
        return all(found.get(name) for name in graph.reads[node])

    known = dict.fromkeys(graph.initializers, True)
    for name in graph.inputs:
        dtype = graph.values[name].dtype
        known[name] = name in masks or (dtype.kind == "i" and dtype.itemsize >= 4)
    return {name for name, holds in dataflow.forward(graph, known, of_result).items() if holds}


def passed_on(graph: Graph, name: str, passes: Callable[[int, int], bool]) -> set[str]:
    """Give this value, and all that it leads to through the nodes and slots that `passes` takes."""
    found, pending = {name}, [name]
    while pending:
        value = pending.pop()
        for node in graph.consumers.get(value, ()):
            slots = (slot for slot, read in enumerate(graph.nodes[node].input) if read == value)
            if any(passes(node, slot) for slot in slots):
                pending += set(graph.writes[node]) - found
                found.update(graph.writes[node])
    return found


def rearranged(graph: Graph, name: str) -> set[str]:
    """Give the values that hold this one's elements, in any arrangement or type."""
    moving = ops.REARRANGES | {"Cast", "Pad"}
    return passed_on(graph, name, lambda n, slot: not slot and graph.nodes[n].op_type in moving)


def as_numbers(graph: Graph, name: str, ends: Collection[str] = ()) -> set[str]:
    """Give the values that grow with this one. An index, a shape or a test does not pass it on.

    Nor do the ops in `ends`.
    """

    def passes(node: int, slot: int) -> bool:
        op_type = graph.nodes[node].op_type
        if op_type in ends or op_type in _MEASURING | ops.COMPARISONS:
            return False
        is_float = graph.values[graph.nodes[node].input[slot]].is_float
        return is_float or op_type in _ON_NUMBERS or (op_type in _ON_THE_FIRST and not slot)

    return passed_on(graph, name, passes)


def readers(graph: Graph, names: Collection[str], op_types: Collection[str]) -> list[int]:
    """Give the nodes of these types that read any of these values."""
    nodes = {node for name in names for node in graph.consumers.get(name, ())}
    return sorted(node for node in nodes if graph.nodes[node].op_type in op_types)
