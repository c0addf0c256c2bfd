"""Keep the nodes from fusing, since each may be right alone."""

from collections.abc import Iterator

from onnx_inlay.compiler.recipe import Demotion, Recipe
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.issue import Issue


def propose(issue: Issue, current: Evaluation) -> Iterator[Recipe]:
    if not (issue.failure or issue.shows_in_outputs) or len(issue.places[0]) < 2:
        return
    why = f"taken apart by a repair: {issue.evidence}"
    if any(g.fusion for g in current.cut.placement.groups(current.graph.named(issue.places[0]))):
        yield current.recipe.deciding(Demotion(issue.nodes, why))
    yield current.recipe.deciding(Demotion(issue.nodes, why, keep_apart=True))
