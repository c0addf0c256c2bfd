"""Divide a graph into layers, each of which takes one precision."""

from collections.abc import Sequence

from onnx_inlay.compiler.ir.costs import contracts, total_macs
from onnx_inlay.compiler.ir.graph import Graph

_MOST_LAYERS = 32
"""Each costs a simulation, so a deep model's neighbours are taken together."""


def layers(graph: Graph, nodes: Sequence[int]) -> list[list[int]]:
    """A product with the light nodes that follow it."""
    layer_of: dict[int, int] = {}
    count = 1
    for node in graph.live:
        earlier = (layer_of[each] for each in graph.predecessors(node) if each in layer_of)
        layer_of[node] = count if contracts(graph, node) else max(earlier, default=0)
        count += layer_of[node] == count
    found: dict[int, list[int]] = {}
    for node in nodes:
        found.setdefault(layer_of[node] * min(count, _MOST_LAYERS) // count, []).append(node)
    return list(found.values())


def shares_of_time(graph: Graph, parts: Sequence[Sequence[int]]) -> list[float]:
    """Roughly: half by the products, and half by the elements that are written."""
    work = [total_macs(graph, part) for part in parts]
    sizes = [sum(graph.values[v].elements for n in part for v in graph.writes[n]) for part in parts]
    pairs = zip(work, sizes, strict=True)
    return [macs / (sum(work) or 1) + size / sum(sizes) for macs, size in pairs]
