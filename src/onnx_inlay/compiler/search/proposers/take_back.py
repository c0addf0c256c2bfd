"""Take back the rewrites that brought the nodes."""

from collections.abc import Iterator

from onnx_inlay.compiler.recipe import Recipe
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.issue import Issue


def propose(issue: Issue, current: Evaluation) -> Iterator[Recipe]:
    if not (issue.futile or issue.failure or issue.any_rule):
        return
    makers, order = current.prepared.makers, current.recipe.rewrites
    in_each_place = ([makers[name] for name in place if name in makers] for place in issue.places)
    latest = {max(rewrites, key=order.index) for rewrites in in_each_place if rewrites}
    if issue.is_listed:  # an unusual input is no reason to bring back a fault on the usual ones
        latest = {rewrite for rewrite in latest if rewrite.cures in ("refused", "slow")}
    if issue.any_rule:  # another form may hold where this one does not, but a scale is needed
        latest = {rewrite for rewrite in latest if rewrite.cures != "hazardous"}
    if latest:
        yield current.recipe.without(latest)
