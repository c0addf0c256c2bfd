"""Plan a compile again, with a proposal's change and the cures that it has found so far."""

import contextlib
from dataclasses import replace
from itertools import pairwise

from onnx_inlay.compiler.advice.proposals import Case, Proposal
from onnx_inlay.compiler.diagnose.witnesses import for_the_model
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.placing import Candidate
from onnx_inlay.compiler.preparing import prepare
from onnx_inlay.compiler.quantising import precisions
from onnx_inlay.compiler.recipe import Decision, Move
from onnx_inlay.compiler.request import Checks, Request
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.finders import finders_for
from onnx_inlay.compiler.search.first_recipe import inheriting
from onnx_inlay.compiler.search.loop import Search
from onnx_inlay.compiler.search.repairs import Repairs
from onnx_inlay.targets.abilities import ServesChat


def replanned(proposal: Proposal, case: Case) -> Evaluation:
    """Nothing is built or tuned. Raises what a compile with the proposal would."""
    best, devices = case.best, case.best.devices
    policy = replace(proposal.policy or case.policy, speed="off")
    if case.policy.quantize:  # the choice among precisions is not made again
        chosen = best.recipe.precisions
        policy = replace(policy, quantize=chosen.usual if chosen else None)
    if proposal.job is None and not policy.quantize:
        return _searched(Candidate(best.evaluator.planning(policy), best.recipe), proposal, case)
    with contextlib.ExitStack() as stack:
        if proposal.with_attention and isinstance(best.target, ServesChat):
            devices = stack.enter_context(devices.for_target(best.target.with_attention()))
        request = Request(policy, Checks(verify=bool(policy.quantize)))
        source = prepare(proposal.job or case.job, request, [], 1, devices, _silent)
        evaluator, recipe = next(stack.enter_context(precisions(source)).best_first())
        recipe = inheriting(recipe, evaluator.preparer.prepare(recipe), best)
        return _searched(Candidate(evaluator, recipe), proposal, case)


def _searched(candidate: Candidate, proposal: Proposal, case: Case) -> Evaluation:
    evaluator, recipe = candidate
    if proposal.undoes_repairs:
        recipe = recipe.without(_moot(Evaluation(recipe, evaluator), proposal, case))
    unrecorded = Repairs(Checks(), evaluator.devices.npu.target)
    return Search(evaluator, finders_for(evaluator, builds=False), unrecorded).run(recipe)


def _moot(trial: Evaluation, proposal: Proposal, case: Case) -> list[Decision]:
    """Give the moves to take back. One for a feed that new ranges still admit must stay."""
    names, admitted = set(case.best.graph.names(case.nodes)), []
    if proposal.job and (reference := trial.evaluator.baseline.reference(trial.graph)):
        admitted = [w.condition for w in for_the_model(trial.facts, reference) if w.admitted]
    moves = [each for each in trial.recipe.decisions if isinstance(each, Move)]
    moot: list[Decision] = [
        move
        for move in moves
        if not names.isdisjoint(move.nodes)
        and not any(condition in move.reason.cause for condition in admitted)
    ]
    followers = (later for move, later in pairwise(moves) if move in moot)
    return [*moot, *[move for move in followers if move.reason == reasons.FOLLOWS_A_REPAIR]]


def _silent(_step: str, _done: int, _total: int) -> None:
    pass
