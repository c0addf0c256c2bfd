"""Shrink a fault to the groups that are to blame, and find the other places that have it."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import chain

from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.patterns import Copy, copies_of, likeness, shrink
from onnx_inlay.compiler.partition.placement import Placement
from onnx_inlay.compiler.verify.trials import Fault
from onnx_inlay.targets.protocol import Group


def culprit_of(graph: Graph, placement: Placement, fault: Fault) -> list[int]:
    def fails(groups: Sequence[Group]) -> bool:
        symptom = fault.test(_live(graph, groups), placement.exposed)
        return symptom is not None and symptom.kind == fault.symptom.kind

    return _live(graph, shrink(placement.groups(fault.nodes), fails))


def guilty_copies(
    graph: Graph, placement: Placement, fault: Fault, culprit: list[int]
) -> list[Copy]:
    """The culprit itself comes first."""
    copies = [
        copy
        for copy in copies_of(graph, culprit, placement.accepted)
        if _live(graph, placement.groups(copy.values())) == sorted(copy.values())
    ]
    parts = [[copy[node] for node in culprit] for copy in copies]
    if fault.among:  # values decide, so each is run
        guilty = fault.among([sorted(part) for part in parts])
    elif fault.symptom.kind == "values":
        guilty = [False] * len(parts)
    else:
        verdicts: dict[Hashable, bool] = {likeness(graph, culprit): True}
        for part in parts:
            if likeness(graph, part) not in verdicts:
                verdicts[likeness(graph, part)] = fault.test(part, placement.exposed) is not None
        guilty = [verdicts[likeness(graph, part)] for part in parts]
    itself = {node: node for node in culprit}
    return [itself, *(copy for copy, fails in zip(copies, guilty, strict=True) if fails)]


def _live(graph: Graph, groups: Iterable[Group]) -> list[int]:
    return sorted(graph.only_live(chain(*(group.nodes for group in groups))))
