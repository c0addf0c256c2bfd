"""The issues that take no build to find."""

from collections.abc import Iterator, Sequence

from onnx_inlay.compiler.diagnose.piece_runner import PieceError
from onnx_inlay.compiler.ir.costs import contracts, total_macs
from onnx_inlay.compiler.ir.pieces import side_by_side
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.survey import SurveyError
from onnx_inlay.compiler.recipe import Names, Rewrite
from onnx_inlay.compiler.search.bisection import failing
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.issue import Issue, unchanged
from onnx_inlay.isolation import ChildError


def survey_crashes(evaluation: Evaluation) -> Iterator[Issue]:
    if not isinstance(error := evaluation.survey, SurveyError):
        return
    names = evaluation.graph.names
    part_of = {name: index for index, part in enumerate(error.parts) for name in names(part)}

    def test(other: Evaluation, nodes: Sequence[int]) -> PieceError | None:
        parts: dict[int, list[int]] = {}
        for node in nodes:
            parts.setdefault(part_of.get(other.graph.nodes[node].name, 0), []).append(node)
        try:
            other.devices.npu.survey(side_by_side(other.graph, list(parts.values())))
        except ChildError as again:
            return PieceError.at("surveying", again)
        return None

    shown = sorted(evaluation.cut.placement.accepted)
    yield failing(evaluation, shown, PieceError.at("surveying", error), test)


def refused_constants(evaluation: Evaluation) -> Iterator[Issue]:
    """These have no place: the cure is in how the graph is prepared."""
    recipe = evaluation.recipe
    if evaluation.cut.placement.refused_constants and not (recipe.baked or recipe.rewrites):
        yield Issue("refused", [], "the plugin refuses constants", lambda e: not e.recipe.baked)


def refused_nodes(evaluation: Evaluation) -> Iterator[Issue]:
    graph, on_cpu = evaluation.graph, evaluation.cut.placement.on_cpu
    alike: dict[tuple[str, str], list[int]] = {}
    for unit in graph.units(node for node, reason in on_cpu.items() if reason.refused):
        node = graph.centre(unit)
        alike.setdefault((graph.nodes[node].op_type, reasons.gist(on_cpu[node])), []).append(node)
    # A rule for heavy nodes often takes the light ones beside them too.
    for nodes in sorted(alike.values(), key=lambda nodes: -total_macs(graph, nodes)):
        places = [graph.names([node]) for node in nodes]
        yield Issue("refused", places, on_cpu[nodes[0]].cause, unchanged(places))


def futile_rewrites(evaluation: Evaluation) -> Iterator[Issue]:
    """Those whose nodes end on the CPU all the same, or in a light partition of their own."""
    graph, cut, makers = evaluation.graph, evaluation.cut, evaluation.prepared.makers
    futile: dict[Rewrite, tuple[Names, str]] = {}
    for node, reason in sorted(cut.on_cpu.items(), key=lambda item: not item[1].blocks):
        rewrite = makers.get(graph.nodes[node].name)
        if rewrite and reason.family == reasons.REPAIRED and _holds_a_range(evaluation, rewrite):
            continue
        if rewrite and (reason.blocks or not (graph.is_qdq(node) or node in graph.constant_nodes)):
            why = f"its {graph.nodes[node].op_type} would run on the CPU all the same"
            futile.setdefault(rewrite, (graph.names([node]), f"{why}: {reason.cause}"))
    for nodes in cut.npu_partitions if cut.npu_partitions[1:] else ():
        names = graph.names(node for node in nodes if not graph.is_qdq(node))
        if all(name in makers for name in names) and not any(contracts(graph, n) for n in nodes):
            for name in names:
                why = "it would add a partition that does nothing else"
                futile.setdefault(makers[name], ((name,), why))
    for why in dict.fromkeys(why for _, why in futile.values()):
        places = [place for place, own in futile.values() if own == why]
        yield Issue("refused", places, why, unchanged(places), futile=True)


def _holds_a_range(evaluation: Evaluation, rewrite: Rewrite) -> bool:
    """Do some of its nodes keep values within the NPU's floats, wherever the others went?"""
    made = evaluation.graph.named(evaluation.prepared.edits[rewrite].stands_for)
    return rewrite.cures == "hazardous" and not evaluation.cut.on_npu.isdisjoint(made)
