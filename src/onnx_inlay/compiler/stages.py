"""The driver's stages, for one model. Each gives its result or a revised recipe."""

import contextlib
import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from onnx_inlay.artifact.plan import Plan, Verification
from onnx_inlay.compiler.assembly import Part, assemble
from onnx_inlay.compiler.carrying import carried
from onnx_inlay.compiler.execution.built import Built
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.ir.pieces import Piece
from onnx_inlay.compiler.job import Checks, Job, Policy
from onnx_inlay.compiler.numerics.answers import Answers
from onnx_inlay.compiler.numerics.evidence import Evidence
from onnx_inlay.compiler.numerics.noise_model import NoiseModel
from onnx_inlay.compiler.numerics.reference import Reference
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.crashes import avoid_crash, find_crash
from onnx_inlay.compiler.partition.cut import Cut, cut, cycles
from onnx_inlay.compiler.partition.pins import pins
from onnx_inlay.compiler.partition.placement import Placement
from onnx_inlay.compiler.partition.survey import SurveyError, survey
from onnx_inlay.compiler.plan_builder import Outcome, build_plan
from onnx_inlay.compiler.prepare.prepared import Prepared, Preparer
from onnx_inlay.compiler.recipe import Finding, Move, Recipe
from onnx_inlay.compiler.rewrites import triggers
from onnx_inlay.compiler.rewrites.rewriter import Rewriter
from onnx_inlay.compiler.rewrites.triggers import Trouble
from onnx_inlay.compiler.verify.bug_reports import save_failure
from onnx_inlay.compiler.verify.cures import Curer
from onnx_inlay.compiler.verify.end_to_end import EndToEnd
from onnx_inlay.compiler.verify.probes import Passed
from onnx_inlay.compiler.verify.quantisation import with_quantisation_loss
from onnx_inlay.compiler.verify.trials import Fault, Trials
from onnx_inlay.compiler.verify.verifier import Verifier
from onnx_inlay.errors import CompileError, InputError, VerificationError
from onnx_inlay.isolation import ChildError

_log = logging.getLogger(__name__)


class Settled(NamedTuple):
    """One variant, once nothing is left to revise."""

    plan: Plan
    recipe: Recipe
    cut: Cut
    built: Sequence[Built]
    plain: Prepared
    """Without rewrites."""
    reference: Reference | None
    """None unless it was verified."""


class Stages:
    def __init__(
        self,
        job: Job,
        policy: Policy,
        checks: Checks,
        devices: Devices,
        progress: Progress,
        path: Path | None,
        earlier: Settled | None = None,
    ) -> None:
        """`path` is where the artifact goes. Without one, nothing is built."""
        self._job, self._policy, self._checks, self._path = job, policy, checks, path
        self._store, self._cpu, self._npu = self._devices = devices
        self._progress = progress
        self._earlier = earlier
        self._preparer = Preparer(job, self._store, self._cpu)
        self._plain: Prepared | None = None
        self._evidence = Evidence(job, self._cpu, self._progress)
        self._rewriter = Rewriter(policy.rewrite, self._evidence, devices)
        self._faithful: Prepared | None = None
        self._passed: Passed = {}
        self.only_plans = path is None

    def prepare(self, recipe: Recipe) -> Prepared | Recipe:
        self._progress("preparing", 0, 1)
        prepared = self._preparer.prepare(recipe)
        if isinstance(prepared, Prepared) and not recipe.rewrites:
            self._plain = prepared
        if isinstance(prepared, Recipe) or self._earlier is None:
            return prepared
        earlier, self._earlier = self._earlier, None
        unfaithful = self._check_preparation(recipe, prepared)
        return unfaithful or carried(
            recipe, prepared, earlier.recipe, earlier.plain, self._rewriter
        )

    def survey(self, recipe: Recipe, prepared: Prepared) -> Placement | Recipe:
        self._progress("surveying", 0, 1)
        ineligible = reasons.ineligible(prepared, self._job.sizes)
        decisions = [*pins(prepared, self._policy.pins), *recipe.decisions]
        try:
            placement = survey(prepared.graph, ineligible, decisions, self._npu)
        except SurveyError as error:
            self._npu.host()  # a plugin that cannot start must not pass for one that crashes
            return self._after_a_crash(recipe, prepared, error)
        self._npu.refuse_another_chip()
        if placement.refused_constants and not (recipe.baked or recipe.rewrites):
            return replace(recipe, baked=tuple(sorted(placement.refused_constants)))
        return self._check_preparation(recipe, prepared) or placement

    def rewrite(self, recipe: Recipe, prepared: Prepared, placement: Placement) -> Recipe | None:
        graph = prepared.graph
        pinned = {name for pin in pins(prepared, self._policy.pins) for name in pin.nodes}
        refused = triggers.refusals(graph, placement, pinned)
        offered = (node for node in graph.live if graph.nodes[node].name not in pinned)
        changeable = [n for n in offered if n in placement.accepted or placement.on_cpu[n].refused]
        if revised := self._rewriter.rewrite(recipe, prepared, refused, changeable):
            return revised
        # Without feeds or verification, nothing else would run the model.
        if self._checks.verify or self._job.feeds:
            return self._rewriter.for_range(recipe, prepared, placement)
        return None

    def cut(self, recipe: Recipe, prepared: Prepared, placement: Placement) -> Cut | Recipe:
        if demotion := cycles(prepared.graph, placement):
            return recipe.deciding(demotion)
        chosen, revised = cut(prepared, placement, self._policy, self._devices), recipe
        for rewrite, why in triggers.unpaid(recipe, chosen):
            revised = revised.undoing(rewrite, why)
        return chosen if revised is recipe else revised

    def build(self, recipe: Recipe, chosen: Cut) -> list[Built] | Recipe:
        graph, exposed = chosen.prepared.graph, chosen.placement.exposed
        results = self._npu.each(self._build, chosen.pieces(), partial(self._progress, "building"))
        built = [piece for piece in results if piece]
        if declined := [graph.owner.get(n, n) for piece in built for n in piece.declined]:
            return recipe.deciding(Move(graph.names(declined), reasons.DECLINED))
        builds = Trials(chosen, self._devices).builds
        symptoms = ((nodes, builds(nodes, exposed)) for nodes in chosen.npu_partitions)
        if faults := [Fault(nodes, symptom, builds) for nodes, symptom in symptoms if symptom]:
            self._progress(f"finding the cause: {faults[0].symptom.detail}", 0, 1)
            return Curer(chosen, self._npu, self._rewriter, lambda _: False).cure(recipe, faults)
        return built

    def verify(self, recipe: Recipe, chosen: Cut, built: list[Built]) -> Outcome | Recipe:
        assert self._path is not None
        notes = assemble([Part(chosen, built, self._path)], self._devices)
        fusions = [fusion for piece in built for fusion in piece.fusions]
        end = self._end_to_end(chosen.prepared, chosen.inside_fusions())
        if isinstance(end, str):
            if recipe.as_written:  # otherwise optimising has shown that the CPU can
                self._check_cpu_nodes(chosen)
            verification = Verification("not verified", end, self._npu.host())
            return Outcome(fusions, [None] * len(built), self._demanded(verification), notes)
        verifier = Verifier(
            chosen, self._path, end, self._checks, self._devices, self._rewriter, self._progress
        )
        found = verifier.verify(recipe, self._passed)
        if isinstance(found, Recipe):
            return found
        verification = self._demanded(found.verification)
        if original := self._checks.original:
            compared = self._job, original, end.answers, found.outputs
            verification = with_quantisation_loss(verification, *compared, self._cpu)
        return Outcome(fusions, found.scores, verification, notes)

    def describe(
        self,
        recipe: Recipe,
        chosen: Cut,
        built: Sequence[Built] = (),
        outcome: Outcome | None = None,
    ) -> Settled:
        warnings = [pardon.warning for pardon in recipe.pardons]
        warnings += self._rewriter.range_warnings(chosen)
        warnings += reasons.frozen_caches(chosen.prepared.graph)
        warnings += (
            f"the plugin does not seem to know the option {name!r}. Check its spelling."
            for name in self._npu.target.unknown_options()
        )
        left_off = self._rewriter.rules_left_off(recipe, chosen)
        plan = build_plan(self._job, self._npu.target, recipe, chosen, warnings, left_off, outcome)
        self._checks.require_share(plan)
        compared = outcome and outcome.verification.status != "not verified"
        reference = self._evidence.reference(chosen.prepared.graph) if compared else None
        assert self._plain is not None
        return Settled(plan, recipe, chosen, built, self._plain, reference)

    def announce(self, old: Recipe, new: Recipe) -> None:
        """Log what was learnt, and report or refuse each new fault."""
        for line in new.news_since(old):
            _log.info("%s", line)
        for finding in (finding for finding in new.findings if finding not in old.findings):
            self._report(finding)

    def _report(self, finding: Finding) -> None:
        _log.info("fault in %s: %s; %s", ", ".join(finding.user_nodes), finding.fault, finding.cure)
        if self._checks.save_failures:
            save_failure(self._checks.save_failures, finding, self._npu.target)
        if self._checks.strict:
            raise VerificationError(
                f"the fault is in {', '.join(map(repr, finding.user_nodes))}: {finding.fault}. "
                f"Without --strict, this is the repair: {finding.cure}."
            )

    def _after_a_crash(self, recipe: Recipe, prepared: Prepared, error: SurveyError) -> Recipe:
        self._progress("finding what the survey fails on", 0, 1)
        crash = find_crash(prepared.graph, error, self._npu)
        moved = avoid_crash(recipe, crash, prepared)
        troubles = [Trouble("fault", sorted(copy.values()), crash.detail) for copy in crash.copies]
        finding = replace(moved.findings[-1], moved=[])
        return self._rewriter.cure(recipe, prepared, troubles, [], finding) or moved

    def _build(self, piece: Piece) -> Built | None:
        with contextlib.suppress(ChildError):
            return self._npu.build_partition(piece)
        return None

    def _end_to_end(self, prepared: Prepared, fused: Collection[str] = ()) -> EndToEnd | str:
        """The judge of the model's outputs, or why there is none."""
        if not self._checks.verify:
            return "--no-verify"
        if self._npu.host() == "compile-only":
            return "this host can compile for the NPU, but not run the result"
        answers, reference = self._evidence.answers, self._evidence.reference(prepared.graph)
        if isinstance(answers, InputError):
            raise answers
        if not isinstance(answers, Answers) or reference is None:
            return str(answers)
        noise_model = NoiseModel(prepared.graph, self._npu.target.arithmetic, fused)
        return EndToEnd(answers, reference, noise_model)

    def _check_preparation(self, recipe: Recipe, prepared: Prepared) -> Recipe | None:
        """Rewrites have a check of their own."""
        if self.only_plans or prepared is self._faithful or recipe.rewrites:
            return None
        taken = {value.name for value in prepared.graph.model.graph.input}
        if frozen := sorted({name for feed in self._job.feeds for name in feed} - taken):
            raise InputError(
                f"a feed overrides the initializer {frozen[0]!r}, which the artifact holds as a "
                "constant. Leave it out, or export the model with it as a plain input."
            )
        end, self._faithful = self._end_to_end(prepared), prepared
        if isinstance(end, str):
            self._demanded(Verification("not verified", end))  # before any time goes into building
            return None
        fault = end.preparation_fault()
        if fault and recipe.as_written:
            raise VerificationError(
                f"{self._job.source.name} cannot be prepared: {fault}. Check the dimensions given."
            )
        return Recipe(recipe.sizes, as_written=fault) if fault else None

    def _demanded(self, verification: Verification) -> Verification:
        """A demand that cannot be checked fails."""
        flag = self._checks.demand
        if flag and verification.status != "verified":
            raise VerificationError(
                f"{flag} cannot be met, as the result is {verification.status}: "
                f"{verification.reason}. Without {flag}, the artifact is written and says so."
            )
        return verification

    def _check_cpu_nodes(self, chosen: Cut) -> None:
        graph = chosen.prepared.graph
        on_cpu = sorted(chosen.on_cpu)
        tensors_only = [n for n in on_cpu if all(graph.values[v].element for v in graph.reads[n])]
        if refusal := self._cpu.refusal(graph, tensors_only):
            raise CompileError(
                f"neither the NPU nor the CPU can run part of {self._job.source.name}: "
                f"{refusal}. Export that op with another type or opset."
            )
