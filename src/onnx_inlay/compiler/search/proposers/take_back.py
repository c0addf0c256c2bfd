"""Take back the rewrites that brought the nodes."""

from collections.abc import Iterator

from onnx_inlay.compiler.recipe import Recipe
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.issue import Issue


def propose(issue: Issue, current: Evaluation) -> Iterator[Recipe]:
    if not (issue.futile or issue.failure):
        return
    makers, order = current.prepared.makers, current.recipe.rewrites
    in_each_place = ([makers[name] for name in place if name in makers] for place in issue.places)
    if latest := {max(rewrites, key=order.index) for rewrites in in_each_place if rewrites}:
        yield current.recipe.without(latest)
