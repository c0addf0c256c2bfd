"""The driver's stages, for one model. Each gives its result or a revised recipe."""

import contextlib
import logging
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from onnx_inlay.artifact.plan import Plan, Verification
from onnx_inlay.compiler.assembly import assemble
from onnx_inlay.compiler.execution.built import Built
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.ir.pieces import Piece
from onnx_inlay.compiler.job import Checks, Job, Policy
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.crashes import avoid_crash, find_crash
from onnx_inlay.compiler.partition.cut import Cut, cut, cycles
from onnx_inlay.compiler.partition.pins import pins
from onnx_inlay.compiler.partition.placement import Placement
from onnx_inlay.compiler.partition.survey import SurveyError, survey
from onnx_inlay.compiler.plan_builder import Outcome, build_plan
from onnx_inlay.compiler.prepare.prepared import Prepared, prepare
from onnx_inlay.compiler.recipe import Move, Recipe
from onnx_inlay.compiler.verify.bug_reports import save_failure
from onnx_inlay.compiler.verify.cures import Repairer
from onnx_inlay.compiler.verify.end_to_end import end_to_end, preparation_fault
from onnx_inlay.compiler.verify.examiner import Examiner, Fault
from onnx_inlay.compiler.verify.metrics import EXACT, show
from onnx_inlay.compiler.verify.reference import Answers, Reference, UnverifiableError
from onnx_inlay.errors import CompileError, InputError, VerificationError
from onnx_inlay.formats.source import Source
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed

_log = logging.getLogger(__name__)


class Stages:
    def __init__(
        self,
        job: Job,
        policy: Policy,
        checks: Checks,
        devices: Devices,
        progress: Progress | None,
        path: Path | None,
    ) -> None:
        """`path` is where the artifact goes. Without one, nothing is built."""
        self._job, self._policy, self._checks, self._path = job, policy, checks, path
        self._store, self._cpu, self._npu = self._devices = devices
        self._progress = progress or (lambda *_: None)
        self._prepared: tuple[object, Prepared] | None = None
        self._reference: Reference | None = None
        self.only_plans = path is None

    def prepare(self, recipe: Recipe) -> Prepared | Recipe:
        choices = recipe.sizes, recipe.baked, recipe.as_written
        if self._prepared and self._prepared[0] == choices:
            return self._prepared[1]
        self._progress("preparing", 0, 1)
        prepared = prepare(self._job, recipe, self._store, self._cpu)
        if isinstance(prepared, Recipe):
            return prepared
        self._prepared, self._reference = (choices, prepared), None
        return prepared

    def survey(self, recipe: Recipe, prepared: Prepared) -> Placement | Recipe:
        graph, origins, npu = prepared.graph, prepared.origins, self._npu
        npu.host()  # a plugin that cannot start must not pass for one that refuses everything
        self._progress("surveying", 0, 1)
        ineligible = reasons.ineligible(graph, origins, self._job.sizes)
        decisions = [*pins(graph, origins, self._policy.pins), *recipe.decisions]
        try:
            placement = survey(graph, ineligible, decisions, npu)
        except SurveyError as error:
            self._progress("finding what the survey fails on", 0, 1)
            return avoid_crash(recipe, find_crash(graph, error, npu), graph, origins)
        if placement.refused_constants and not recipe.baked:
            return replace(recipe, baked=tuple(sorted(placement.refused_constants)))
        return placement

    def cut(self, recipe: Recipe, prepared: Prepared, placement: Placement) -> Cut | Recipe:
        if demotion := cycles(prepared.graph, placement):
            return recipe.deciding(demotion)
        return cut(prepared, placement, self._policy, self._cpu)

    def build(self, recipe: Recipe, chosen: Cut) -> list[Built | None] | Recipe:
        """None for a piece that failed, which verification looks into."""
        graph = chosen.prepared.graph
        if revised := self._check_preparation(recipe, chosen.prepared):
            return revised
        built = self._npu.each(self._build, chosen.pieces(), partial(self._progress, "building"))
        declined = [graph.owner.get(n, n) for piece in built if piece for n in piece.declined]
        return recipe.deciding(Move(graph.names(declined), reasons.DECLINED)) if declined else built

    def verify(self, recipe: Recipe, chosen: Cut, results: list[Built | None]) -> Outcome | Recipe:
        assert self._path is not None
        pieces, built = chosen.pieces(), [piece for piece in results if piece]
        graph, min_snr = chosen.prepared.graph, self._checks.min_snr
        examiner = Examiner(graph, self._devices, self._reference, min_snr)
        scores, faults = examiner.examine(pieces, chosen.placement, self._progress)
        if not faults:
            assemble(chosen, built, self._path, self._npu.target, self._store)
            verification, faults = self._check_artifact(recipe, chosen, examiner, pieces)
        if not faults:
            return Outcome([f for piece in built for f in piece.fusions], scores, verification)
        self._progress(f"finding the cause: {faults[0].symptom.detail}", 0, 1)
        repairer = Repairer(chosen.prepared, examiner, self._npu)
        return repairer.repair(recipe, chosen.placement, faults)

    def describe(self, recipe: Recipe, chosen: Cut, outcome: Outcome | None = None) -> Plan:
        return build_plan(self._job, self._npu.target, recipe, chosen, outcome)

    def announce(self, old: Recipe, new: Recipe) -> None:
        """Log what was learnt, and report or refuse each new fault."""
        for line in new.news_since(old):
            _log.info("%s", line)
        for finding in new.findings[len(old.findings) :]:
            if self._checks.save_failures:
                save_failure(self._checks.save_failures, finding, self._npu.target)
            if self._checks.strict:
                raise VerificationError(
                    f"the fault is in {', '.join(map(repr, finding.nodes))}: {finding.fault}. "
                    f"Without --strict, this is the repair: {finding.cure}."
                )

    def _build(self, piece: Piece) -> Built | None:
        with contextlib.suppress(ChildError):
            return self._npu.build(piece)
        return None

    @cached_property
    def _answers(self) -> Answers | str:
        """The source's outputs, or why there are none."""
        if not self._checks.verify:
            return "--no-verify"
        if self._npu.host() == "compile-only":
            return "this host can compile for the NPU, but not run the result"
        self._progress("running the source on the CPU", 0, 1)
        try:
            return Answers(self._job, self._cpu)
        except UnverifiableError as error:
            return str(error)

    def _check_preparation(self, recipe: Recipe, prepared: Prepared) -> Recipe | None:
        answers, graph = self._answers, prepared.graph
        taken = {value.name for value in graph.model.graph.input}
        if frozen := sorted({name for feed in self._job.feeds for name in feed} - taken):
            raise InputError(
                f"a feed overrides the initializer {frozen[0]!r}, which the artifact holds as a "
                "constant. Leave it out, or export the model with it as a plain input."
            )
        if isinstance(answers, str) or self._reference:
            return None
        self._reference = Reference(graph, answers, self._cpu)
        fault = preparation_fault(graph, self._reference)
        if fault and recipe.as_written:
            raise VerificationError(
                f"{self._job.source.name} cannot be prepared: {fault}. Check the dimensions given."
            )
        return Recipe(recipe.sizes, as_written=fault) if fault else None

    def _check_artifact(
        self, recipe: Recipe, chosen: Cut, examiner: Examiner, pieces: list[Piece]
    ) -> tuple[Verification, list[Fault]]:
        answers, graph, host = self._answers, chosen.prepared.graph, self._npu.host()
        if isinstance(answers, str):
            if recipe.as_written:  # otherwise optimising has shown that the CPU can
                self._check_cpu_nodes(chosen)
            return Verification("not verified", answers, host), []
        self._progress("running the artifact in a fresh process", 0, 1)
        outputs = self._run_artifact(answers.feeds, on_npu=bool(pieces))
        worst, noise, fault = end_to_end(graph, examiner, pieces, outputs, self._checks.min_snr)
        caveat = None
        if worst is None:
            caveat = "every output is random, so only the partitions were compared"
        elif noise is not None:
            twin = f": on the CPU alone, fp16-sized noise gives {show(noise)}" * (noise < EXACT)
            caveat = f"rounding adds up in this model{twin}. Judge it by its task, or set --min-snr"
        snr_db = worst and round(worst, 1)
        return Verification("verified", caveat, host, answers.label, snr_db), [
            fault
        ] if fault else []

    def _run_artifact(self, feeds: list[Feed], *, on_npu: bool) -> list[Feed]:
        assert self._path is not None
        try:
            if on_npu:
                return self._npu.run_afresh(self._path, feeds)
            return self._cpu.run(Source.from_file(self._path).skeleton(), feeds, optimise=True)
        except ChildError as error:
            raise VerificationError(
                f"each partition works, but the whole artifact does not: {plain_message(error)}. "
                "Check the dimensions given, or try a lower --max-partitions."
            ) from None

    def _check_cpu_nodes(self, chosen: Cut) -> None:
        graph = chosen.prepared.graph
        on_cpu = sorted(chosen.on_cpu)
        tensors_only = [n for n in on_cpu if all(graph.values[v].element for v in graph.reads[n])]
        if refusal := self._cpu.refusal(graph, tensors_only):
            raise CompileError(
                f"neither the NPU nor the CPU can run part of {self._job.source.name}: "
                f"{refusal}. Export that op with another type or opset."
            )
