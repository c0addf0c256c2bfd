"""The one place where a recipe is accepted or rejected.

    recipe -> evaluate -> find an issue -> propose cures -> accept the cheapest that works

Issues are taken in the order of their finders, so being right comes before any demand.
"""

import logging
from collections.abc import Iterable, Sequence
from itertools import chain

from onnx_inlay.compiler.recipe import Decision, Kind, Recipe, Rewrite
from onnx_inlay.compiler.search import finders
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.evaluator import Evaluator
from onnx_inlay.compiler.search.finders import Finder
from onnx_inlay.compiler.search.issue import Issue, Price
from onnx_inlay.compiler.search.proposers import PROPOSERS, Proposer
from onnx_inlay.compiler.search.repairs import Repairs

_log = logging.getLogger(__name__)
_MOST_BISECTIONS = 200
"""Each takes tens of builds. After this many, all that is suspect goes to the CPU at once."""


class Search:
    """It ends because each cure adds a decision, or takes back a rewrite for good."""

    def __init__(self, evaluator: Evaluator, steps: Sequence[Finder], repairs: Repairs) -> None:
        self._evaluator, self._finders, self._repairs = evaluator, steps, repairs
        self._bisections = _MOST_BISECTIONS
        self._given_up: set[tuple[Finder, str | None, str]] = set()
        self.rejections: dict[tuple[str, str, Kind], str] = {}
        """Why a rule is not tried again on a node, for this kind of issue."""
        self.left: list[Issue] = []
        """The issues that no cure was worth."""

    def run(self, recipe: Recipe) -> Evaluation:
        return self._cure_all(Evaluation(recipe, self._evaluator), self._finders)

    def _cure_all(self, current: Evaluation, steps: Sequence[Finder]) -> Evaluation:
        """Cure what these finders find. Any change sends it back to the first."""
        index = 0
        while index < len(steps):
            revised, rejected = current, len(self.rejections)
            handled: set[str] = set()
            for issue in steps[index](current):
                if self._is_open(issue, steps[index], handled):
                    revised, issue = self._treat(revised, issue, steps[index])
                    handled.update(issue.nodes)
            is_settled = revised is current and rejected == len(self.rejections)
            index = index + 1 if is_settled else 0
            if steps is self._finders:
                self._repairs.announce(current, revised)
            current = revised
        return current

    def _is_open(self, issue: Issue, finder: Finder, handled: set[str]) -> bool:
        def is_given_up(place: Sequence[str]) -> bool:
            return any((finder, issue.condition, name) in self._given_up for name in place)

        if not issue.places:
            return True
        return handled.isdisjoint(issue.nodes) and not all(map(is_given_up, issue.places))

    def _treat(self, current: Evaluation, issue: Issue, finder: Finder) -> tuple[Evaluation, Issue]:
        proposers: Sequence[Proposer] = PROPOSERS
        if issue.narrowed and self._bisections:
            self._bisections -= 1
            issue = issue.narrowed()
        elif issue.narrowed:
            proposers = PROPOSERS[-1:]
        if (severity := issue.severity(current)) <= 0:  # an earlier cure saw to it
            return current, issue
        earlier = self._finders[: self._finders.index(finder)]
        if not issue.shows_in_outputs:
            earlier = [each for each in earlier if each in finders.SURVEYING]
        best = self._cheapest_cure(current, issue, severity, proposers, earlier)
        if best is None:
            self._given_up.update((finder, issue.condition, name) for name in issue.nodes)
            self.left.append(issue)
            return current, issue
        if current.recipe.since(best.recipe):  # what was taken back may have been in a rule's way
            self._given_up = {each for each in self._given_up if each[0] not in finders.SURVEYING}
        self._repairs.record(issue, current, best)
        return best, issue

    def _cheapest_cure(
        self,
        current: Evaluation,
        issue: Issue,
        severity: float,
        proposers: Sequence[Proposer],
        earlier: Sequence[Finder],
    ) -> Evaluation | None:
        """Each candidate is first rid of the issues that the `earlier` finders see in it."""
        best = None
        offers = (self._fastest_first(current, propose(issue, current)) for propose in proposers)
        for recipe in chain.from_iterable(offers):
            recipe = recipe.without([*filter(self._is_rejected, recipe.since(current.recipe))])
            if recipe == current.recipe:
                continue
            self._reject(current.recipe.since(recipe), issue.evidence)  # what it takes back
            trial = self._cure_all(Evaluation(recipe, self._evaluator), earlier)
            if best and trial.cost >= best.cost:
                continue
            if _price(current, trial) > issue.worth:
                self._reject(recipe.since(current.recipe), "it would leave more on the CPU")
            elif issue.severity(trial) > max(severity - issue.least_gain, 0):
                self._reject(recipe.since(current.recipe), f"it is no cure: {issue.evidence}")
            else:
                best = trial
            if best and best.cost <= current.cost:
                break
        return best

    def _fastest_first(self, current: Evaluation, recipes: Iterable[Recipe]) -> Iterable[Recipe]:
        """Of cures that cost the same, the first that works is kept."""
        if not self._evaluator.tunes or len(recipes := list(recipes)) < 2:
            return recipes

        def added_time(recipe: Recipe) -> float:
            new = [each for each in recipe.since(current.recipe) if isinstance(each, Rewrite)]
            return sum(found.added for found in self._evaluator.times(new))

        return sorted(recipes, key=added_time)

    def _is_rejected(self, decision: Decision) -> bool:
        return _as_tried(decision) in self.rejections

    def _reject(self, decisions: Sequence[Decision], why: str) -> None:
        for tried in filter(None, map(_as_tried, decisions)):
            if tried not in self.rejections:
                _log.info("rule %s is given up: %s", tried[0], why)
                self.rejections[tried] = why


def _as_tried(decision: Decision) -> tuple[str, str, Kind] | None:
    if isinstance(decision, Rewrite):
        return decision.rule, decision.anchor, decision.cures
    return None


def _price(current: Evaluation, trial: Evaluation) -> Price:
    if len(trial.cut.npu_partitions) > len(current.cut.npu_partitions):
        return Price.PARTITIONS
    return Price.CPU_NODES if trial.cost.cpu_nodes > current.cost.cpu_nodes else Price.NOTHING
