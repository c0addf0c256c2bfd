"""Compute ahead the constants that the target refuses to."""

from collections.abc import Iterator
from dataclasses import replace

from onnx_inlay.compiler.recipe import Recipe
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.issue import Issue


def propose(issue: Issue, current: Evaluation) -> Iterator[Recipe]:
    if issue.kind == "refused" and not issue.places:
        yield replace(current.recipe, baked=tuple(sorted(current.cut.placement.refused_constants)))
