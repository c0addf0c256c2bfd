"""Each proposer offers recipes that might cure an issue. None judges them.

To add a kind of cure, write a file here with a `propose`, and list it below.
"""

from collections.abc import Callable, Iterable

from onnx_inlay.compiler.recipe import Recipe
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.issue import Issue
from onnx_inlay.compiler.search.proposers import bake, keep_apart, move, rewrite, take_back

Proposer = Callable[[Issue, Evaluation], Iterable[Recipe]]

PROPOSERS: tuple[Proposer, ...] = (
    bake.propose,
    rewrite.propose,
    take_back.propose,
    keep_apart.propose,
    move.propose_one_unit,
    move.propose,
)
"""The mildest first. The last cures any fault."""
