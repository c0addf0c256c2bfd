"""Give the nodes to the CPU, alone or with the neighbours that would be left stranded."""

from collections.abc import Iterator, Sequence

from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.recipe import Move, Names, Recipe
from onnx_inlay.compiler.search.evaluation import PARTITION_PRICE, Evaluation
from onnx_inlay.compiler.search.issue import Issue

_MOST_UNITS = 12
"""A bisected culprit has a few. One with more is a whole partition that would not shrink."""


def propose_one_unit(issue: Issue, current: Evaluation) -> Iterator[Recipe]:
    """A failure that needs several units together goes with any one of them."""
    graph, first = current.graph, issue.places[0] if issue.failure else ()
    units = sorted(graph.units(graph.named(first)), key=lambda unit: total_macs(graph, unit))
    for unit in units[:_MOST_UNITS] if units[1:] else ():
        slots = [first.index(name) for name in graph.names(unit)]
        yield from _moves(issue, current, [place[n] for place in issue.places for n in slots])


def propose(issue: Issue, current: Evaluation) -> Iterator[Recipe]:
    yield from _moves(issue, current, issue.nodes)


def _moves(issue: Issue, current: Evaluation, names: Sequence[str]) -> Iterator[Recipe]:
    if issue.reason is None:
        return
    unasked = issue.failure is not None and issue.failure.step == "surveying"
    moved = current.recipe.deciding(
        Move(_with_their_originals(current, names), issue.reason, unasked)
    )
    yield moved
    graph, on_npu = current.graph, current.cut.on_npu
    guilty = set(graph.named(names))
    before, after = (graph.reach(guilty, step) for step in (graph.predecessors, graph.successors))
    wider = (before & after, before, after, before | after)
    for followers in dict.fromkeys(frozenset(more & on_npu - guilty) for more in wider):
        staying = total_macs(graph, on_npu - guilty - followers)
        if followers and staying and total_macs(graph, followers) <= PARTITION_PRICE * staying:
            yield moved.deciding(Move(graph.names(sorted(followers)), reasons.FOLLOWS_A_REPAIR))


def _with_their_originals(current: Evaluation, names: Sequence[str]) -> Names:
    """A rewrite whose nodes move is taken back, and what it had replaced must stay moved."""
    prepared, found = current.prepared, list(names)
    for name in found:
        if rewrite := prepared.makers.get(name):
            found += (old for old in prepared.edits[rewrite].stands_for[name] if old not in found)
    return tuple(found)
