"""What each value's content and shape depend on, by dataflow alone."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import Graph, is_random
from onnx_inlay.compiler.padding.observation import Decided
from onnx_inlay.formats import schema

_FIRST_SETTING = dict.fromkeys(("ConstantOfShape", "Range"), 0) | dict.fromkeys(
    ("Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK", "Upsample"), 1
)
"""From this input on, their contents decide the result's shape."""
_CHOOSING = ops.SELECTIONS - {"TopK"}


class Dependence(NamedTuple):
    of_sizes: set[str]
    """Values that follow from constants and bounded sizes alone, such as positions."""
    unbounded: dict[str, int | None]
    """Values whose shape has no bound, with the node where that starts. None for an input."""


def dependence(graph: Graph, decided: Sequence[Decided], unbounded: Collection[str]) -> Dependence:
    makers = (graph.producer[each.value] for each in decided)
    deciding = graph.reach(makers, graph.predecessors)
    found = Dependence(
        {*graph.initializers, *(each.value for each in decided if each.axis is None)},
        {name: graph.producer.get(name) for name in unbounded},
    )
    for index, node in enumerate(graph.nodes):
        reads, writes = graph.reads[index], graph.writes[index]
        shaping = reads[:1] if node.op_type.startswith("Scatter") else reads
        starts = [found.unbounded[name] for name in shaping if name in found.unbounded]
        settings = node.input[_FIRST_SETTING.get(node.op_type, len(node.input)) :]
        is_open = node.op_type in _CHOOSING or any(schema.subgraphs(node))
        if index in graph.constant_nodes:
            found.of_sizes.update(writes)
        elif starts or is_open or not found.of_sizes.issuperset(filter(None, settings)):
            unfixed = (n for n in writes if not graph.values[n].fixed and index not in deciding)
            found.unbounded.update(dict.fromkeys(unfixed, starts[0] if starts else index))
        elif node.op_type in ("Shape", "Size") or (
            found.of_sizes.issuperset(reads) and not is_random(node)
        ):
            found.of_sizes.update(writes)
    return found
