"""When a rule is called for, and when one has not paid."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from onnx_inlay.compiler.ir.costs import contracts
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.patterns import kind_of
from onnx_inlay.compiler.numerics import ranges
from onnx_inlay.compiler.numerics.ranges import Range
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.partition.placement import Placement
from onnx_inlay.compiler.recipe import Recipe, Rewrite
from onnx_inlay.targets.protocol import Arithmetic


class Trouble(NamedTuple):
    """Nodes that would be better in another form. Rewriting any one of them may do."""

    kind: Literal["refusal", "fault", "range", "accuracy"]
    nodes: Sequence[int]
    why: str
    rule: str | None = None
    """The only one to try, if it is known."""


def refusals(graph: Graph, placement: Placement, pinned: Collection[str]) -> list[Trouble]:
    refused = [node for node, reason in placement.on_cpu.items() if reason.refused]
    centres = (graph.centre(unit) for unit in graph.units(refused))
    free = (node for node in centres if graph.nodes[node].name not in pinned)
    return [Trouble("refusal", [node], placement.on_cpu[node].cause) for node in free]


def float_results(graph: Graph, placement: Placement) -> list[str]:
    """The values that the target holds as floats. Those inside a fusion never exist."""
    results = (name for group in placement.groups() for name in graph.boundary(group.nodes)[1])
    floats = (name for name in results if graph.values[name].is_float)
    return [name for name in floats if not graph.is_qdq(graph.producer[name])]


def strains(
    graph: Graph, nodes: Iterable[int], found: Mapping[str, Range], arithmetic: Arithmetic
) -> list[Trouble]:
    """Where one layer's squares strain the floats, another's will on other inputs."""
    whys = {node: ranges.strain(graph, node, found, arithmetic) for node in sorted(nodes)}
    squares = {node: kind_of(graph, node) for node in whys if ranges.power_of_squares(graph, node)}
    strained = {kind for node, kind in squares.items() if whys[node]}
    for node in (node for node, kind in squares.items() if kind in strained and not whys[node]):
        whys[node] = f"the same squares strain {arithmetic.name} elsewhere in the model"
    return [Trouble("range", [node], why) for node, why in whys.items() if why]


def unpaid(recipe: Recipe, cut: Cut) -> Iterator[tuple[Rewrite, str]]:
    """The rewrites that did not make this cut better, and why."""
    graph, makers = cut.prepared.graph, recipe.makers()
    for node, reason in sorted(cut.on_cpu.items(), key=lambda item: not item[1].blocks):
        rewrite = makers.get(graph.nodes[node].name)
        if rewrite and (reason.blocks or not (graph.is_qdq(node) or node in graph.constant_nodes)):
            op_type = graph.nodes[node].op_type
            yield rewrite, f"its {op_type} would run on the CPU all the same: {reason.cause}"
    for nodes in cut.npu_partitions if len(cut.npu_partitions) > 1 else ():
        parts = [makers.get(graph.nodes[node].name) for node in nodes if not graph.is_qdq(node)]
        if all(parts) and not any(contracts(graph, node) for node in nodes):
            why = "it would add a partition that does nothing else"
            yield from ((rewrite, why) for rewrite in parts if rewrite)
