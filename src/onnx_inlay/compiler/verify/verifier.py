"""Verify one cut, from its smallest parts to the finished artifact, and cure what is wrong."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, NoReturn

from onnx_inlay.artifact.plan import Verification
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.ir.pieces import side_by_side
from onnx_inlay.compiler.job import Checks
from onnx_inlay.compiler.numerics.judge import MANY_NODES, Verdict
from onnx_inlay.compiler.numerics.metrics import MISMATCH, Score
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.recipe import Recipe
from onnx_inlay.compiler.rewrites.rewriter import Rewriter
from onnx_inlay.compiler.verify import accuracy
from onnx_inlay.compiler.verify.conclusion import conclude, lowest
from onnx_inlay.compiler.verify.cures import Curer
from onnx_inlay.compiler.verify.end_to_end import EndToEnd, shortfall
from onnx_inlay.compiler.verify.precision import UNHARMED, PrecisionCurer
from onnx_inlay.compiler.verify.probes import Passed, Probed, Prober
from onnx_inlay.compiler.verify.trials import (
    Fault,
    Inputs,
    Parts,
    Symptom,
    TrialError,
    Trials,
    worst_verdict,
    wrong_values,
)
from onnx_inlay.errors import VerificationError
from onnx_inlay.formats.source import Source
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed


class Verified(NamedTuple):
    verification: Verification
    scores: Sequence[float | None]
    """Of each NPU partition."""
    outputs: Sequence[Feed]


class Verifier:
    def __init__(
        self,
        cut: Cut,
        artifact: Path,
        end: EndToEnd,
        checks: Checks,
        devices: Devices,
        rewriter: Rewriter,
        progress: Progress,
    ) -> None:
        self._cut, self._graph, self._end = cut, cut.prepared.graph, end
        self._checks, self._devices, self._rewriter = checks, devices, rewriter
        self._progress, self._trials = progress, Trials(cut, devices)
        self._artifact = artifact
        self._inputs = Inputs(end.reference.feeds_for)
        self._on_npu = list(chain(*cut.npu_partitions))
        self._precision = PrecisionCurer(cut, end.reference, self._trials.arithmetic)

    def verify(self, recipe: Recipe, passed: Passed) -> Verified | Recipe:
        cut, end = self._cut, self._end
        self._progress("choosing the groups to verify", 0, 1)
        prober = Prober(cut, end.reference, self._devices, passed, recipe.pardons)
        probed = prober.probe(partial(self._progress, "verifying each group"))
        if probed.far_losses:
            return self._precision.cure_far(recipe, probed.far_losses)
        if probed.faults:
            return self._cure(recipe, probed.faults)
        coarseness = _coarseness(probed)
        # The artifact's own run is the check of a partition that nothing on the NPU or CPU follows.
        is_last = len(cut.npu_partitions) == 1 and cut.partitions[-1].accelerated
        is_whole = is_last and not probed.untried and not end.answers.random
        scores, faults = ([], []) if is_whole else self._partitions(coarseness)
        if faults:
            return self._cure(recipe, faults)
        try:
            outputs = self._outputs
        except ChildError as error:
            return self._cure(recipe, self._partitions(coarseness)[1] or _fails_whole(error))
        self._progress("comparing the outputs", 0, 1)
        verdicts = end.judge(outputs, self._on_npu, coarseness)
        if revised := self._improve(recipe, probed, verdicts):
            return revised
        doubts = self._doubts(probed)
        host, demand = self._devices.npu.host(), self._checks.min_snr
        verification = conclude(end, outputs, verdicts, host, demand, doubts)
        scores = [lowest(verdicts)] if is_whole else scores
        return Verified(replace(verification, edges=probed.edges), scores, outputs)

    @cached_property
    def _outputs(self) -> list[Feed]:
        self._progress("running the artifact in a fresh process", 0, 1)
        feeds = self._end.answers.feeds
        return run_artifact(self._artifact, feeds, self._devices, bool(self._on_npu))

    def _improve(
        self, recipe: Recipe, probed: Probed, verdicts: Mapping[str, Verdict]
    ) -> Recipe | None:
        """Cure outputs that are wrong, ruined by rounding, or short of a demand."""
        reached, demand = lowest(verdicts), self._checks.min_snr
        if reached is None:
            return None
        if revised := accuracy.settle_trials(recipe, reached):
            return revised
        harmed = not all(UNHARMED.met_by(verdict.score) for verdict in verdicts.values())
        ruined = any(verdict.outcome == "rounding" for verdict in verdicts.values())
        if harmed and (probed.losses or ruined):
            self._progress("finding where precision is lost", 0, 1)
            if revised := self._precision.cure(recipe, probed.losses, self._end.simulated):
                return revised
        wrong = {name: found for name, found in verdicts.items() if found.outcome == "wrong"}
        short = demand is not None and reached < demand
        if not (wrong or short):
            return None
        recipe = replace(recipe, best_score=max(reached, recipe.best_score or -math.inf))
        if revised := accuracy.by_separating(recipe, self._cut, probed.scores, probed.chain_scores):
            return revised
        if revised := accuracy.by_rewriting(
            recipe, self._cut, probed.scores, reached, self._rewriter
        ):
            return revised
        if wrong:
            return self._cure(recipe, self._blame(wrong, _coarseness(probed)))
        assert demand is not None
        if revised := accuracy.by_moving(recipe, self._cut, probed.scores, reached, demand):
            return revised
        raise VerificationError(
            f"--min-snr {demand:g} is out of reach with most of the model on the NPU. "
            f"The best was {recipe.best_score:.1f} dB. Ask for that or less."
        )

    def _partitions(self, coarseness: float) -> tuple[list[float | None], list[Fault]]:
        exposed = self._cut.placement.exposed

        def examine(nodes: list[int]) -> tuple[float | None, Symptom | None]:
            try:
                found = self._trials.judge([nodes], exposed, self._inputs, MANY_NODES, coarseness)
            except TrialError as failure:
                return None, failure.symptom
            return lowest(found), wrong_values(worst_verdict(found.values()), self._inputs)

        partitions = self._cut.npu_partitions
        results = self._devices.npu.each(examine, partitions, partial(self._progress, "verifying"))
        test = partial(self._trials.test, self._inputs, MANY_NODES, coarseness)
        faults = [
            Fault(nodes, symptom, test, self._inputs)
            for nodes, (_, symptom) in zip(partitions, results, strict=True)
            if symptom
        ]
        return [score for score, _ in results], faults

    def _blame(self, wrong: Mapping[str, Verdict], coarseness: float) -> list[Fault]:
        """Look for the nodes that spoil the answer when they alone are on the NPU."""
        if not self._on_npu:
            raise VerificationError(
                f"the artifact differs from the source even on the CPU alone: {shortfall(wrong)}. "
                "Pass --no-rewrite or --no-verify, and report this."
            )

        def spoils(verdicts: Mapping[str, Verdict]) -> Symptom | None:
            short = shortfall({n: v for n, v in verdicts.items() if v.outcome == "wrong"})
            detail = f"its error on the NPU spoils the model's answer: {short}"
            return Symptom("values", detail) if short else None

        def test(nodes: Sequence[int], exposed: Collection[str]) -> Symptom | None:
            try:
                return spoils(
                    self._end.judge(self._with([nodes], exposed), self._on_npu, coarseness)
                )
            except TrialError as failure:
                return failure.symptom
            except ChildError as error:
                return Symptom("values", f"its results break a later node: {plain_message(error)}")

        guilty = min(self._cut.npu_partitions, key=lambda nodes: self._impact([nodes]).overall)
        symptom = spoils(wrong)
        assert symptom is not None
        return [Fault(guilty, symptom, test, self._inputs)]

    def _with(self, parts: Parts, exposed: Collection[str]) -> list[Feed]:
        piece = side_by_side(self._graph, parts, exposed)
        return self._end.with_values(self._trials.run(piece, self._inputs.feeds_for(piece)))

    def _impact(self, parts: Parts) -> Score:
        """The model's score, were just these parts on the NPU."""
        try:
            outputs = self._with(parts, self._cut.placement.exposed)
        except (TrialError, ChildError):
            return MISMATCH
        return self._end.worst_against(self._end.reference.values(self._end.names), outputs)

    def _harmless(self, parts: Parts) -> bool:
        """Would moving these parts gain less than six decibels, or nothing that matters?"""
        impact = self._impact(parts)
        if UNHARMED.met_by(impact):
            return True
        try:
            now = self._end.worst_against(self._end.answers.outputs, self._outputs)
        except ChildError:
            return False
        share_of_the_error = 10 ** ((now.overall - impact.overall) / 10)
        return impact.agreement == 1 and share_of_the_error < 0.75

    def _cure(self, recipe: Recipe, faults: Sequence[Fault]) -> Recipe:
        self._progress(f"finding the cause: {faults[0].symptom.detail}", 0, 1)
        return Curer(self._cut, self._devices.npu, self._rewriter, self._harmless).cure(
            recipe, faults
        )

    def _doubts(self, probed: Probed) -> list[str]:
        """A group that computes and could not be tried alone may hide a fault."""
        hidden = [(nodes, why) for nodes, why in probed.untried if total_macs(self._graph, nodes)]
        if not hidden:
            return []
        names = self._cut.prepared.user_nodes(chain(*(nodes for nodes, _ in hidden)))
        others = f" and {len(names) - 1} more" if names[1:] else ""
        return [f"{names[0]}{others} could not be checked alone, since {hidden[0][1].detail}"]


def run_artifact(path: Path, feeds: Sequence[Feed], devices: Devices, on_npu: bool) -> list[Feed]:
    if on_npu:
        return devices.npu.run_afresh(path, feeds)
    return devices.cpu.run(Source.from_file(path).skeleton(), feeds, optimise=True, prepack=True)


def _coarseness(probed: Probed) -> float:
    lost = set(map(tuple, probed.losses))
    scores = (score for group, score in probed.scores.items() if group not in lost)
    return max(accuracy.FINE - min(scores, default=accuracy.FINE), 0)


def _fails_whole(error: ChildError) -> NoReturn:
    raise VerificationError(
        f"each partition works, but the whole artifact does not: {plain_message(error)}. "
        "Check the dimensions given, or try a lower --max-partitions."
    )
