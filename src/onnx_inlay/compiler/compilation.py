"""One compile: plan, build, verify and repair in rounds, until an artifact is right."""

import contextlib
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

from onnx_inlay.artifact.plan import Plan, Verification
from onnx_inlay.compiler import assembly
from onnx_inlay.compiler.ir.pieces import Piece, cut_out
from onnx_inlay.compiler.job import Job, Policy
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.cut import Cut, cpu_refusal, cut
from onnx_inlay.compiler.partition.placement import Placement
from onnx_inlay.compiler.partition.survey import Surveyor
from onnx_inlay.compiler.plan_builder import Outcome, account
from onnx_inlay.compiler.prepare.prepared import Prepared
from onnx_inlay.compiler.verify.bug_reports import save_failure
from onnx_inlay.compiler.verify.cures import Repairer
from onnx_inlay.compiler.verify.end_to_end import end_to_end
from onnx_inlay.compiler.verify.examiner import Examiner, Fault
from onnx_inlay.compiler.verify.metrics import EXACT, show
from onnx_inlay.compiler.verify.reference import Reference
from onnx_inlay.compiler.workshop import Workshop
from onnx_inlay.errors import CompileError, VerificationError
from onnx_inlay.formats.source import Source
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed

_GENTLE_ROUNDS = 24
"""Every round moves or separates a node, so the loop ends. After this many it ends sooner."""


@dataclass(frozen=True, slots=True)
class Checks:
    """How to verify, and what to do about a fault."""

    reference: Reference | None
    why_not: str | None
    host: str
    min_snr: float | None
    strict: bool
    save_failures: Path | None


class Compilation:
    def __init__(
        self,
        job: Job,
        prepared: Prepared,
        surveyor: Surveyor,
        placement: Placement,
        checks: Checks,
        shop: Workshop,
    ) -> None:
        self._job, self._prepared, self._graph = job, prepared, prepared.graph
        self._surveyor, self._placement = surveyor, placement
        self._checks, self._shop = checks, shop
        self._examiner = Examiner(prepared.graph, shop, checks.reference, checks.min_snr)
        self._reported = 0

    def write(self, path: Path, policy: Policy) -> Plan:
        """`path` is in a staging folder of its own."""
        placement, repairer = self._placement, Repairer(self._surveyor, self._examiner)
        for round_ in count(1):
            chosen = cut(self._surveyor, placement, policy, self._shop)
            self._report_findings()
            pieces = [cut_out(self._graph, p, placement.exposed) for p in chosen.npu_partitions]
            if declined := list(chain(*self._shop.each("building", self._declined, pieces))):
                self._surveyor.move_to_cpu(placement, declined, reasons.DECLINED)
                continue
            scores, faults = self._examiner.examine(pieces, placement)
            if not faults:
                built = [self._shop.build(piece) for piece in pieces]
                for leftover in path.parent.iterdir():  # from a round that failed at the end
                    leftover.unlink()
                assembly.assemble(self._prepared, chosen, built, path, self._shop)
                verification, faults = self._check_artifact(path, pieces)
            if not faults:
                fusions = [fusion for piece in built for fusion in piece.fusions]
                return self._finish(path, chosen, Outcome(fusions, scores, verification))
            self._shop.progress(f"finding the cause: {faults[0].symptom.detail}", 0, 1)
            drastic = round_ > _GENTLE_ROUNDS
            repairer.repair(placement, faults, self._report_findings, drastic=drastic)
        raise AssertionError("unreachable")

    def _declined(self, piece: Piece) -> list[int]:
        with contextlib.suppress(ChildError):  # the examiner makes a fault of it
            return [self._graph.owner.get(node, node) for node in self._shop.build(piece).declined]
        return []

    def _check_artifact(self, path: Path, pieces: list[Piece]) -> tuple[Verification, list[Fault]]:
        checks = self._checks
        if checks.reference is None:
            if self._prepared.as_written:  # otherwise optimising has shown that the CPU can
                self._check_cpu_nodes(pieces)
            return Verification("not verified", checks.why_not, checks.host), []
        self._shop.progress("running the artifact in a fresh process", 0, 1)
        answers = checks.reference.answers
        outputs = self._run_artifact(path, answers.feeds, on_npu=bool(pieces))
        worst, noise, fault = end_to_end(
            self._graph, self._examiner, pieces, outputs, checks.min_snr
        )
        caveat = None
        if worst is None:
            caveat = "every output is random, so only the partitions were compared"
        elif noise is not None:
            twin = f": on the CPU alone, fp16-sized noise gives {show(noise)}" * (noise < EXACT)
            caveat = f"rounding adds up in this model{twin}. Judge it by its task, or set --min-snr"
        snr_db = worst and round(worst, 1)
        verification = Verification("verified", caveat, checks.host, answers.label, snr_db)
        return verification, [fault] if fault else []

    def _run_artifact(self, path: Path, feeds: list[Feed], *, on_npu: bool) -> list[Feed]:
        try:
            if on_npu:
                return self._shop.run_afresh(path, feeds)
            return self._shop.run_on_cpu(Source.from_file(path).skeleton(), feeds, optimise=True)
        except ChildError as error:
            raise VerificationError(
                f"each partition works, but the whole artifact does not: {plain_message(error)}. "
                "Check the dimensions given, or try a lower --max-partitions."
            ) from None

    def _check_cpu_nodes(self, pieces: list[Piece]) -> None:
        graph = self._graph
        on_cpu = sorted(set(graph.live).difference(*(piece.nodes for piece in pieces)))
        tensors_only = [n for n in on_cpu if all(graph.values[v].element for v in graph.reads[n])]
        if refusal := cpu_refusal(graph, tensors_only, self._shop):
            raise CompileError(
                f"neither the NPU nor the CPU can run part of {self._job.source.name}: "
                f"{refusal}. Export that op with another type or opset."
            )

    def _finish(self, path: Path, chosen: Cut, outcome: Outcome) -> Plan:
        target = self._shop.target
        plan = account(self._job, target, self._prepared, self._placement, chosen, outcome)
        assembly.store_plan(path, plan)
        return plan

    def _report_findings(self) -> None:
        checks, new = self._checks, self._placement.findings[self._reported :]
        self._reported += len(new)
        for finding in new:
            names = self._prepared.origins.names(self._graph.only_live(finding.culprit.nodes))
            if checks.save_failures:
                feeds = checks.reference.feeds_for(finding.culprit) if checks.reference else []
                save_failure(checks.save_failures, finding, names, feeds, self._shop.target)
            if checks.strict:
                raise VerificationError(
                    f"the fault is in {', '.join(map(repr, names))}: {finding.fault}. "
                    f"Without --strict, this is the repair: {finding.cure}."
                )
