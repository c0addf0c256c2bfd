"""What the readers of a value make of a small error in it, worked out from the outputs back."""

from collections.abc import Iterable, Mapping
from enum import Flag, auto
from functools import partial
from typing import NamedTuple

from onnx_inlay.compiler.analysis import dataflow
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import contracts
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.feeds.roles import scalar


class Use(Flag):
    """How a value is read."""

    SIGNAL = auto()
    """As floats, of which a small share may be wrong."""
    ANGLE = auto()
    """By a periodic op, so that its absolute error counts, however large it is."""
    INDEX = auto()
    DIVISOR = auto()
    NEAR_ZERO = auto()
    """By an op that is steep at zero, so that its smallest elements count most."""


UNUSED = Use(0)
ANY_SIZE = Use.ANGLE | Use.INDEX | Use.DIVISOR
"""No weights were fitted to such a value, so its samples say nothing of its size."""


class Sensitivity(NamedTuple):
    direct: Use = UNUSED
    """With no weights between, and no op that bounds it."""
    anywhere: Use = UNUSED

    def joined(self, other: "Sensitivity") -> "Sensitivity":
        return Sensitivity(self.direct | other.direct, self.anywhere | other.anywhere)


def sensitivities(graph: Graph) -> dict[str, Sensitivity]:
    """Give that of each value which some output depends on."""
    signal = Sensitivity(Use.SIGNAL, Use.SIGNAL)
    outputs = {name: signal for name in graph.outputs if graph.values[name].is_float}
    return dataflow.backward(graph, outputs, partial(_of_input, graph), Sensitivity.joined)


def own_use(graph: Graph, node: int, slot: int) -> Use:
    """Say how this node itself amplifies an error in one of its inputs."""
    op_type, inputs = graph.nodes[node].op_type, graph.nodes[node].input
    if op_type in ops.INDEXES:
        return Use.INDEX if slot == 1 else UNUSED
    if op_type in ops.PERIODIC:
        return Use.ANGLE if slot == 0 else Use.DIVISOR
    exponent = scalar(graph.initializers.get(inputs[1])) if (op_type, slot) == ("Pow", 0) else None
    if (op_type, slot) in (("Div", 1), ("Reciprocal", 0)) or (exponent or 0) < 0:
        return Use.DIVISOR | Use.NEAR_ZERO
    is_root = op_type == "Sqrt" or 0 < (exponent or 0) < 1
    is_steep = is_root or op_type == "Log" or op_type in ops.NORMALISATIONS
    return Use.NEAR_ZERO if is_steep and slot == 0 else UNUSED


def passes_on(graph: Graph, node: int, slot: int) -> bool:
    """Does this node's result grow with that input, with no weights in between?"""
    op_type = graph.nodes[node].op_type
    if own_use(graph, node, slot) & ANY_SIZE or contracts(graph, node):
        return False
    bounding = ops.APPROXIMATED, ops.NORMALISATIONS, ops.COMPARISONS, ops.RANKINGS, ops.MEASURES
    return not (graph.is_qdq(node) or any(op_type in family for family in bounding))


def reached_directly(graph: Graph, names: Iterable[str]) -> set[str]:
    """Give these values, and all that they are passed on to."""
    found = set(names)
    for node in graph.live:
        slots = (slot for slot, name in enumerate(graph.nodes[node].input) if name in found)
        is_statistic = graph.nodes[node].op_type in ops.REDUCTIONS
        if not is_statistic and any(passes_on(graph, node, slot) for slot in slots):
            found.update(graph.writes[node])
    return found


def _of_input(graph: Graph, node: int, slot: int, facts: Mapping[str, Sensitivity]) -> Sensitivity:
    after, own = Sensitivity(), own_use(graph, node, slot)
    for name in graph.writes[node]:
        after = after.joined(facts.get(name, Sensitivity()))
    proto = graph.nodes[node]
    if passes_on(graph, node, slot):
        direct = after.direct
        if proto.op_type in ops.REDUCTIONS:  # a statistic of a signal is as large as the signal
            direct &= ~ANY_SIZE
    elif (
        own & ANY_SIZE
        or proto.op_type in ops.COMPARISONS
        or not graph.values[proto.input[slot]].is_float
    ):
        direct = UNUSED
    else:
        direct = Use.SIGNAL
    return Sensitivity(direct | own, after.anywhere | direct | own)
