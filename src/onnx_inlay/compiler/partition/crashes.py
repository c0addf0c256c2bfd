"""Find what a survey fails on."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from onnx_inlay.compiler.execution.npu import Npu
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.patterns import Copy, copies_of, likeness, shrink
from onnx_inlay.compiler.ir.pieces import Piece, side_by_side
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.survey import SurveyError
from onnx_inlay.compiler.prepare.prepared import Prepared
from onnx_inlay.compiler.recipe import Finding, Move, Recipe
from onnx_inlay.isolation import ChildError


class Crash(NamedTuple):
    detail: str
    culprit: Piece
    copies: list[Copy]
    """Each place that fails alike, the culprit itself first."""


def find_crash(graph: Graph, error: SurveyError, npu: Npu) -> Crash:
    part_of = {node: index for index, part in enumerate(error.parts) for node in part}

    def piece(nodes: Iterable[int]) -> Piece:
        by_part: dict[int, list[int]] = {}
        for node in nodes:
            by_part.setdefault(part_of[node], []).append(node)
        return side_by_side(graph, list(by_part.values()))

    def fails(nodes: Iterable[int]) -> bool:
        try:
            npu.survey(piece(nodes))
        except ChildError:
            return True
        return False

    units = [unit for part in error.parts for unit in graph.units(part)]
    culprit = sorted(chain(*shrink(units, lambda some: fails(chain(*some)))))
    copies = [{node: node for node in culprit}]
    verdicts = {likeness(graph, culprit): True}
    for copy in copies_of(graph, culprit, part_of):
        nodes = [copy[node] for node in culprit]
        alike = likeness(graph, nodes)
        if alike not in verdicts:
            verdicts[alike] = fails(nodes)
        if verdicts[alike]:
            copies.append(copy)
    return Crash(str(error), piece(culprit), copies)


def avoid_crash(recipe: Recipe, crash: Crash, prepared: Prepared) -> Recipe:
    """Keep the cheapest unit that the crash needs out of the target's sight."""
    graph = prepared.graph

    def cost(unit: list[int]) -> tuple[bool, int]:
        return graph.is_qdq(graph.centre(unit)), total_macs(graph, unit)

    culprit = list(crash.copies[0])
    victim = min(graph.units(culprit), key=cost)
    moved = [copy[node] for copy in crash.copies for node in victim]
    move = Move(graph.names(moved), reasons.repaired(crash.detail), unasked=True)
    cure = f"moved {graph.nodes[graph.centre(victim)].op_type} to the CPU"
    names = prepared.user_nodes(culprit), prepared.user_nodes(moved)
    finding = Finding(crash.detail, cure, *names, len(crash.copies), crash.culprit)
    return recipe.deciding(move, finding)
