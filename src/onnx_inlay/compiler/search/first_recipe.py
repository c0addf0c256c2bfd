"""The recipe that a search starts from."""

from dataclasses import replace

from onnx_inlay.compiler.accept import LOWER_THE_MARK
from onnx_inlay.compiler.compare.marks import are_lowered
from onnx_inlay.compiler.diagnose.ruinous_scales import ruinous_scales
from onnx_inlay.compiler.emit.assembly import refuse_to_embed
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.prepare.prepared import Prepared
from onnx_inlay.compiler.recipe import Decision, Move, Recipe, Rewrite
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.evaluator import Evaluator
from onnx_inlay.errors import InputError, ModelError, VerificationError


def first_recipe(evaluator: Evaluator, *, builds: bool) -> Recipe:
    """Give one whose prepared graph loads, and gives the source's answers."""
    job = evaluator.job
    evaluator.progress("preparing", 0, 1)
    recipe = evaluator.preparer.workable(Recipe(job.sizes))
    # This names any free dimension, before seeded inputs guess at it.
    reasons.ineligible(evaluator.preparer.prepare(recipe), job.sizes)
    evaluator.devices.npu.refuse_another_chip()
    if not builds:
        return recipe
    taken = {value.name for value in evaluator.preparer.prepare(recipe).graph.model.graph.input}
    if frozen := sorted({name for feed in job.feeds for name in feed} - taken):
        raise InputError(
            f"a feed overrides the initializer {frozen[0]!r}, which the artifact holds as a "
            "constant. Leave it out, or export the model with it as a plain input."
        )
    _refuse_ruinous_scales(evaluator, recipe)
    _refuse_to_embed_too_much(evaluator, recipe)
    while not evaluator.unverifiable and (fault := _preparation_fault(evaluator, recipe)):
        if recipe.as_written:
            raise VerificationError(
                f"{job.source.name} cannot be prepared: {fault}. Check the dimensions given."
            )
        recipe = evaluator.preparer.workable(replace(recipe, as_written=fault))
    return recipe


def inheriting(recipe: Recipe, plain: Prepared, earlier: Evaluation) -> Recipe:
    """Add the cures of another variant or precision, so that no fault is searched for twice."""

    def is_same(name: str) -> bool:
        old, new = earlier.plain.graph.named([name]), plain.graph.named([name])
        if not (old and new):
            return not old  # a rewrite made it, and will again if it fits
        op_types = earlier.plain.graph.nodes[old[0]].op_type, plain.graph.nodes[new[0]].op_type
        return len({*op_types}) == 1 and earlier.plain.user_nodes(old) == plain.user_nodes(new)

    def carries_over(decision: Decision) -> bool:
        """Refusals and speed cost little to find again, and differ with the size."""
        if isinstance(decision, Rewrite) and decision.cures in ("refused", "slow"):
            return False
        is_refusal = isinstance(decision, Move) and decision.reason.refused
        return not is_refusal and all(map(is_same, decision.nodes))

    decisions = filter(carries_over, earlier.recipe.since(recipe))
    return replace(recipe, baked=earlier.recipe.baked).deciding(*decisions)


def _refuse_ruinous_scales(evaluator: Evaluator, recipe: Recipe) -> None:
    """If a quantised source fails on the CPU, they are to blame and not the feeds."""
    causes, name = ruinous_scales(evaluator.preparer.prepare(recipe)), evaluator.job.source.name
    if not (causes and evaluator.checks.verify):
        return
    if isinstance(evaluator.baseline.samples, InputError):
        raise ModelError(f"{name} fails on the CPU, as {causes[0]}.")
    if not are_lowered(evaluator.checks.demands):
        raise VerificationError(f"{name} is wrong on any device, as {causes[0]}. {LOWER_THE_MARK}")


def _refuse_to_embed_too_much(evaluator: Evaluator, recipe: Recipe) -> None:
    packaging, graph = evaluator.request.packaging, evaluator.preparer.prepare(recipe).graph
    if packaging and packaging.embed and not evaluator.policy.quantize:
        # The NPU keeps floats at half their size.
        values = (graph.values[name] for name in graph.initializers)
        refuse_to_embed(sum(each.size // (2 if each.is_float else 1) for each in values))


def _preparation_fault(evaluator: Evaluator, recipe: Recipe) -> str | None:
    return evaluator.on_all_samples(evaluator.preparer.prepare(recipe).graph).preparation_fault()
