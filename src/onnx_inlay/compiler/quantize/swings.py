"""Find the values whose size changes with the number of real positions.

A mean over padding is a sum over the real positions times a factor. On a short feed the sum is a
small part of its range, and on a long one the factor is, so both need more bits than the rest.
"""

from collections.abc import Collection, Mapping

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import contracts
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.quantize.spreads import Spread

_LEAST_SWING = 4
"""A value that shrinks by more than this loses over two bits."""


def swings(
    graph: Graph, spreads: Mapping[str, Spread], structural: Collection[str]
) -> dict[str, float]:
    """Give the ratio of each value that swings, among sums, factors and what is made of them.

    Any value is small on a feed that happens to be quiet, so the ratio alone does not decide.
    """
    found: dict[str, float] = {}
    summed = set[str]()
    for node in graph.live:
        computed = [name for name in graph.reads[node] if not graph.is_constant(name)]
        factors = [name for name in computed if name in structural]
        is_masked_product = bool(factors) and contracts(graph, node)
        is_sum = graph.nodes[node].op_type in ops.REDUCTIONS or is_masked_product
        signals = {*computed} - {*factors}
        # A row of a table is a signal, though only integers lead to it.
        follows = summed >= signals if signals else graph.writes[node][0] in structural
        if not (is_sum or follows):
            continue
        summed.update(graph.writes[node])
        for name in (name for name in graph.writes[node] if name in spreads):
            if spreads[name].swing > _LEAST_SWING:
                found[name] = spreads[name].swing
        # A variance is zero on the shortest feed, so only its factor shows how it shrinks.
        swing = max((found.get(name, 0) for name in factors), default=0)
        if swing and graph.nodes[node].op_type in ("Div", "Mul"):
            found |= {name: max(found.get(name, 0), swing) for name in computed}
    return found
