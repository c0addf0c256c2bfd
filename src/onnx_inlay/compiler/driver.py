"""The compiler's one loop.

    source + recipe -> prepare -> survey -> cut -> build -> verify -> artifact
                ^---------------- a revised recipe -----------------/

A stage gives its result, or a revised recipe if it has learnt something. All that a stage asks of
a device is cached, so a round costs little more than what changed.
"""

from onnx_inlay.compiler.recipe import Recipe
from onnx_inlay.compiler.stages import Settled, Stages


def run(stages: Stages, recipe: Recipe) -> Settled:
    while isinstance(result := _attempt(stages, recipe), Recipe):
        stages.announce(recipe, result)
        recipe = result
    return result


def _attempt(stages: Stages, recipe: Recipe) -> Settled | Recipe:
    prepared = stages.prepare(recipe)
    if isinstance(prepared, Recipe):
        return prepared
    placement = stages.survey(recipe, prepared)
    if isinstance(placement, Recipe):
        return placement
    if rewritten := stages.rewrite(recipe, prepared, placement):
        return rewritten
    cut = stages.cut(recipe, prepared, placement)
    if isinstance(cut, Recipe):
        return cut
    if stages.only_plans:
        return stages.describe(recipe, cut)
    built = stages.build(recipe, cut)
    if isinstance(built, Recipe):
        return built
    outcome = stages.verify(recipe, cut, built)
    if isinstance(outcome, Recipe):
        return outcome
    return stages.describe(recipe, cut, built, outcome)
