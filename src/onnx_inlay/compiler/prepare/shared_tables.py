"""Keep the large tables that variants look rows up in on the CPU, where they are stored once.

Each variant's context would hold a copy. A lookup is no work for the CPU, and one that comes before
all of the NPU's adds no partition.
"""

from onnx_inlay.compiler.ir.costs import contracts
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.recipe import Reason

SHARED_TABLE = Reason(
    "it looks up a table that every variant has, which is stored once for the CPU",
    "Nothing to change. With --embed or --share-weights, the NPU holds the table.",
    blocks=False,
)
_SMALLEST_TABLE = 1 << 20
"""Bytes. A context takes a twentieth of this before it holds anything."""


def held_for_sharing(graph: Graph) -> dict[str, Reason]:
    """Give each such lookup, and the light nodes that work out its indices."""
    held: dict[str, Reason] = {}
    for node in (node for node in graph.live if graph.nodes[node].op_type == "Gather"):
        table = graph.nodes[node].input[0]
        if table not in graph.initializers or graph.values[table].size < _SMALLEST_TABLE:
            continue
        nodes = graph.only_live(graph.reach([node], graph.predecessors))
        if is_only_looked_up(graph, table) and not any(contracts(graph, n) for n in nodes):
            held |= dict.fromkeys(graph.names(nodes), SHARED_TABLE)
    return held


def is_only_looked_up(graph: Graph, table: str) -> bool:
    readers = (graph.nodes[node] for node in graph.consumers[table])
    is_read_so = all(node.op_type == "Gather" and node.input[0] == table for node in readers)
    return is_read_so and table not in graph.outputs
