"""Make issues of the nodes whose rounding the simulation blames for a lost answer."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain

from onnx_inlay.compiler.compare.end_to_end import EndToEnd
from onnx_inlay.compiler.compare.marks import SAME_SCORE
from onnx_inlay.compiler.diagnose import blame
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.issue import Issue, successors

QualityOf = Callable[[EndToEnd], blame.Quality]


def rounding_issues(
    evaluation: Evaluation,
    quality_of: QualityOf,
    suspects: Iterable[Collection[int]],
    least: float,
    wanted: float,
    loss: str,
) -> list[Issue]:
    """Give one for each kind of place. `loss` says what happens to the answer."""
    graph, quality = evaluation.graph, quality_of(evaluation.end_to_end)
    guilty, aim = blame.guilty(evaluation.cut, quality, suspects, least, wanted)
    issues = []
    for kind in blame.places_by_ops(graph, guilty):
        places = [graph.names(place) for place in kind]
        others = graph.names(guilty.difference(*kind))
        severity = partial(_shortfall, evaluation, quality_of, aim, others)
        why = f"{loss}, as {_how(evaluation, chain(*kind))}"
        reason = reasons.imprecise(why)
        issues.append(Issue("imprecise", places, why, severity, math.inf, reason=reason))
    return issues


def _shortfall(
    found_in: Evaluation,
    quality_of: QualityOf,
    aim: float,
    others: Sequence[str],
    other: Evaluation,
) -> float:
    """The other guilty nodes have issues of their own, so they count as cured."""
    on_npu = other.cut.on_npu.difference(successors(found_in, others, other))
    end = other.with_errors(_errors_that_hold(found_in, other))
    return aim - quality_of(end)(on_npu) - (0 if other.graph is found_in.graph else SAME_SCORE)


def _errors_that_hold(found_in: Evaluation, other: Evaluation) -> Mapping[str, float]:
    """Those that were measured on nodes which no rule has replaced since."""
    graph = found_in.graph
    return {
        name: error
        for name, error in found_in.group_errors.items()
        if other.graph.named(graph.names([graph.producer[name]]))
    }


def _how(evaluation: Evaluation, nodes: Iterable[int]) -> str:
    graph, arithmetic = evaluation.graph, evaluation.target.arithmetic
    known = evaluation.evaluator.baseline.known_ranges
    values = (name for node in nodes for name in (*graph.reads[node], *graph.writes[node]))
    if any(known[name].peak > arithmetic.largest for name in values if name in known):
        return f"its values overflow {arithmetic.name}"
    return f"{arithmetic.name} loses its values"
