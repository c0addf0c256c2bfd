"""Shrink a failing set of nodes to what is to blame, and find the other places where it occurs."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import TypeVar

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.ir.graph import Graph

_T = TypeVar("_T")
_Part = TypeVar("_Part", bound=Sequence[int])
Copy = dict[int, int]
"""The counterpart of each node of a pattern."""

_MOST_CHUNKS = 16
_SETTING = 16
"""Bytes. A constant that is no larger may change what a kernel does, and is no weight."""
_ARITHMETIC = ops.family("Add Div Mul Sub")


def shrink(items: Sequence[_T], fails: Callable[[Sequence[_T]], bool]) -> list[_T]:
    """A small part of `items` that still fails, given that the whole does."""
    kept = list(items)
    kept = kept[: 1 + bisect_left(range(1, len(kept)), True, key=lambda n: fails(kept[:n]))]
    kept = kept[-1 - bisect_left(range(1, len(kept)), True, key=lambda n: fails(kept[-n:])) :]
    # Both ends are needed. What lies between may be a bystander.
    size = len(kept) - 2
    while size > 0 and len(kept) - 2 <= _MOST_CHUNKS * size:
        start = 1
        while start < len(kept) - 1:
            end = min(start + size, len(kept) - 1)
            if fails(without := kept[:start] + kept[end:]):
                kept = without
            else:
                start = end
        size = min(size // 2, len(kept) - 2)
    return kept


def copies_of(graph: Graph, pattern: Collection[int], among: Iterable[int]) -> list[Copy]:
    """Other sets of the same ops, wired alike. No two share a node."""
    free = set(among) - set(pattern)
    copies = []
    for candidate in sorted(free):
        if (copy := _match(graph, set(pattern), candidate)) and free.issuperset(copy.values()):
            free.difference_update(copy.values())
            copies.append(copy)
    return copies


def likeness(graph: Graph, nodes: Iterable[int]) -> Hashable:
    """Equal for copies that differ only in their weights and scales, and so fail alike."""

    def described(node: int, name: str) -> Hashable:
        tensor = graph.initializers.get(name)
        telling = tensor is not None and not graph.is_qdq(node)
        return graph.values[name], (tensor.raw_data if tensor is not None and telling else None)

    return tuple(
        tuple(described(node, name) for name in (*graph.reads[node], *graph.writes[node]))
        for node in nodes
    )


def by_kind(graph: Graph, parts: Iterable[_Part]) -> list[list[_Part]]:
    """Sort parts into those that have the same ops, settings and shapes."""
    kinds: dict[Hashable, list[_Part]] = {}
    for part in parts:
        values = (graph.values[name] for node in part for name in graph.reads[node])
        settings = (graph.initializers.get(name) for node in part for name in graph.reads[node])
        scalars = tuple(
            t.raw_data for t in settings if t is not None and len(t.raw_data) <= _SETTING
        )
        plain = scalars if not any(map(graph.is_qdq, part)) else ()
        kind = *(kind_of(graph, node) for node in part), *values, plain
        kinds.setdefault(kind, []).append(part)
    return list(kinds.values())


def by_kernel(graph: Graph, parts: Iterable[_Part]) -> list[list[_Part]]:
    """Sort parts into those that the same kernels would run. The smallest of each is first.

    Their sizes may differ, and so may the constants of plain arithmetic.
    """

    def kernel(node: int, is_alone: bool) -> Hashable:
        is_plain = graph.is_qdq(node) or (is_alone and graph.nodes[node].op_type in _ARITHMETIC)
        settings = (graph.initializers.get(name) for name in graph.reads[node] if not is_plain)
        scalars = (t.raw_data for t in settings if t is not None and len(t.raw_data) <= _SETTING)
        axes = (tuple(n == 1 for n in graph.values[name].dims) for name in graph.reads[node])
        return kind_of(graph, node), *axes, *(() if _reshapes(graph, node) else scalars)

    def size(part: _Part) -> int:
        written = sum(graph.values[name].elements for node in part for name in graph.writes[node])
        return total_macs(graph, part) + written

    kinds: dict[Hashable, list[_Part]] = {}
    for part in parts:
        kinds.setdefault(tuple(kernel(node, len(part) == 1) for node in part), []).append(part)
    return [sorted(kind, key=size) for kind in kinds.values()]


def _reshapes(graph: Graph, node: int) -> bool:
    return graph.nodes[node].op_type in ops.RESHAPES


def _match(graph: Graph, pattern: set[int], candidate: int) -> Copy | None:
    """Grow a copy from the pattern's last node, along its edges in both directions."""
    copy: Copy = {}
    pending = [(max(pattern), candidate)]
    while pending:
        ours, theirs = pending.pop()
        if ours in copy:
            if copy[ours] != theirs:
                return None
            continue
        if kind_of(graph, ours) != kind_of(graph, theirs):
            return None
        copy[ours] = theirs
        for mine, other in zip(graph.nodes[ours].input, graph.nodes[theirs].input, strict=True):
            if (maker := graph.producer.get(mine)) in pattern and maker is not None:
                if other not in graph.producer:
                    return None
                pending.append((maker, graph.producer[other]))
        if not pending and len(copy) < len(pattern):
            pending += _next_reader(graph, pattern, copy)
    return copy if len(set(copy.values())) == len(pattern) else None


def _next_reader(graph: Graph, pattern: set[int], copy: Copy) -> list[tuple[int, int]]:
    for ours, theirs in copy.items():
        for reader in graph.successors(ours):
            if reader in pattern and reader not in copy:
                unused = (node for node in graph.successors(theirs) if node not in copy.values())
                alike = [n for n in unused if kind_of(graph, n) == kind_of(graph, reader)]
                return [(reader, n) for n in alike[:1]]
    return []


def kind_of(graph: Graph, index: int) -> Hashable:
    node = graph.nodes[index]
    operands = [name and (graph.values[name].type, graph.is_constant(name)) for name in node.input]
    attributes = sorted(attribute.SerializeToString() for attribute in node.attribute)
    return node.domain, node.op_type, tuple(operands), tuple(attributes)
