"""The guards that a model's author expected to be reached, and that the target's floats lack."""

from collections.abc import Iterator

from onnx_inlay.compiler.diagnose import hazards
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.issue import Issue, Price, unchanged


def lost_infinities(evaluation: Evaluation) -> Iterator[Issue]:
    graph = evaluation.graph
    tests = hazards.tests_of_infinities(graph, evaluation.cut.on_npu)
    if places := [graph.names([test, *graph.successors(test)]) for test in tests]:
        why = "a row is all masked, and its guard finds no infinity or NaN on the NPU"
        yield Issue(
            "hazardous", places, why, unchanged(places), worth=Price.NOTHING, is_listed=True
        )


def lost_floors(evaluation: Evaluation) -> Iterator[Issue]:
    graph, arithmetic = evaluation.graph, evaluation.target.arithmetic
    if not any(node.op_type == "Log" for node in graph.nodes):
        return
    on_npu, exact, rounded = (
        evaluation.cut.on_npu,
        evaluation.intervals,
        evaluation.rounded_intervals,
    )
    for node, floor in hazards.lost_floors(graph, on_npu, exact, rounded, arithmetic.dtype).items():
        made_by = evaluation.prepared.makers.get(graph.nodes[node].name)
        why = (
            f"the input of its Log falls to its floor of {floor:.3g}, which {arithmetic.name} lacks"
        )
        if not (made_by and made_by.rule == "log_with_its_floor"):
            places = [graph.names([node])]
            yield Issue(
                "hazardous", places, why, unchanged(places), worth=Price.NOTHING, is_listed=True
            )
