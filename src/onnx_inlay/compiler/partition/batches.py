"""Take a large graph a batch at a time.

A plugin copies every weight that it is shown, and its time grows with the square of the nodes.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TypeVar

from onnx_inlay.compiler.ir.graph import Graph

_T = TypeVar("_T")
_BATCH_BYTES, _BATCH_NODES = 192 << 20, 2000
_LONGEST_FUSION = 16
_HEAVY_BYTES = 1 << 20


def batches(
    graph: Graph,
    items: Iterable[_T],
    nodes_of: Callable[[_T], Iterable[int]],
    *,
    activations_too: bool = False,
) -> Iterator[list[_T]]:
    batch: list[_T] = []
    held = count = 0
    for item in items:
        nodes = list(nodes_of(item))
        size = weight_bytes(graph, nodes)
        if activations_too:
            sides = graph.boundary(nodes)
            size += sum(graph.values[name].size for side in sides for name in side)
        is_full = (size and held + size > _BATCH_BYTES) or count >= _BATCH_NODES
        if batch and is_full:
            yield batch
            batch, held, count = [], 0, 0
        batch.append(item)
        held += size
        count += len(nodes)
    if batch:
        yield batch


def near_the_end(graph: Graph, shown: Collection[int], unseen: Collection[int]) -> set[int]:
    """The nodes that might fuse with one not yet shown. No fusion spans two heavy weights."""
    front = {(node, 0) for node in shown if any(r in unseen for r in graph.successors(node))}
    near: set[int] = set()
    for _ in range(_LONGEST_FUSION):
        weighed = {(n, heavy + (weight_bytes(graph, [n]) > _HEAVY_BYTES)) for n, heavy in front}
        reached = {(node, heavy) for node, heavy in weighed if heavy < 2 and node not in near}
        near.update(node for node, _ in reached)
        front = {
            (maker, heavy)
            for node, heavy in reached
            for name in graph.reads[node]
            if (maker := graph.producer.get(name)) is not None and maker in shown
        }
    return near


def weight_bytes(graph: Graph, nodes: Iterable[int]) -> int:
    read = {name for node in graph.with_constants(nodes) for name in graph.reads[node]}
    return sum(graph.values[name].size for name in read if name in graph.initializers)
