"""What a recipe gives: a graph, a cut, built pieces, their accuracy and their cost.

Each is worked out when it is first asked for, so a refusal needs no build. Nothing is changed.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from onnx_inlay.artifact.plan import Demands
from onnx_inlay.compiler import accept
from onnx_inlay.compiler.accept import Exam
from onnx_inlay.compiler.analysis.facts import Facts
from onnx_inlay.compiler.compare import marks
from onnx_inlay.compiler.compare.end_to_end import EndToEnd, lowest
from onnx_inlay.compiler.compare.judge import Verdict
from onnx_inlay.compiler.compare.marks import Marks, Quantised
from onnx_inlay.compiler.compare.noise_model import KERNELS, NoiseModel
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.compare.status import Evidence, missed
from onnx_inlay.compiler.diagnose.piece_runner import Inputs, PieceError, PieceRunner
from onnx_inlay.compiler.diagnose.probes import Probed, Prober
from onnx_inlay.compiler.diagnose.witness_trials import Tried, try_witnesses
from onnx_inlay.compiler.emit.assembly import Part, assemble
from onnx_inlay.compiler.execution.built import Built
from onnx_inlay.compiler.execution.emulation import Emulation
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.ir.patterns import by_kind
from onnx_inlay.compiler.ir.pieces import Piece
from onnx_inlay.compiler.padding.draft import FOR_PADDING
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.cut import Cut, cut
from onnx_inlay.compiler.partition.pins import pins
from onnx_inlay.compiler.partition.placement import Placement
from onnx_inlay.compiler.partition.survey import SurveyError, survey
from onnx_inlay.compiler.prepare.prepared import Prepared
from onnx_inlay.compiler.recipe import Recipe, Rewrite
from onnx_inlay.compiler.search.evaluator import Evaluator
from onnx_inlay.compiler.speed.blocks import blocks
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.targets.abilities import Estimate, Estimates

PARTITION_PRICE = 0.1
"""The share of a model's compute that it is worth giving to the CPU to save one partition."""


class Cost(NamedTuple):
    """What a cut gives up. Less is better, field by field."""

    work: float
    """The share of the compute on the CPU, and the price of each partition."""
    cpu_nodes: int
    exposed_values: int


class Evaluation:
    def __init__(self, recipe: Recipe, evaluator: Evaluator) -> None:
        self.evaluator, self.devices = evaluator, evaluator.devices
        self.progress, self.target = evaluator.progress, evaluator.devices.npu.target
        self.plain = evaluator.preparer.prepare(recipe)
        self.prepared: Prepared = evaluator.rewritten(self.plain, recipe.rewrites)
        self.recipe = recipe.without({*recipe.rewrites} - self.prepared.edits.keys())
        self.graph = self.prepared.graph
        self.pins = pins(self.prepared, evaluator.policy.pins)

    @cached_property
    def survey(self) -> Placement | SurveyError:
        self.progress("asking the plugin which nodes it takes", 0, 1)
        ineligible = reasons.ineligible(self.prepared, self.evaluator.job.sizes)
        try:
            placings = [*self.pins, *self.recipe.placings]
            return survey(self.graph, ineligible, placings, self.devices.npu)
        except SurveyError as error:
            self.devices.npu.host()  # a plugin that cannot start must not pass for one that crashes
            return error

    @cached_property
    def cut(self) -> Cut:
        found = self.survey
        placement = found.presumed(self.graph) if isinstance(found, SurveyError) else found
        return cut(self.prepared, placement, self.evaluator.policy, self.devices)

    @cached_property
    def cost(self) -> Cost:
        on_cpu, everything = self.cut.on_cpu, self.plain.graph
        share = total_macs(self.graph, on_cpu) / (total_macs(everything, everything.live) or 1)
        work = share + PARTITION_PRICE * len(self.cut.npu_partitions)
        blocked = sum(reason.blocks for reason in on_cpu.values())
        return Cost(round(work, 9), blocked, len(self.cut.placement.exposed))

    @cached_property
    def estimates(self) -> list[Estimate] | ChildError:
        npu, progress = self.devices.npu, partial(self.progress, "estimating the time")
        if not isinstance(self.target, Estimates):
            return ChildError("error", f"the {self.target.name} target gives no estimate")
        try:
            return npu.each(npu.estimate, self.cut.pieces(), progress)
        except ChildError as error:
            return error

    @property
    def time(self) -> int | None:
        found = self.estimates
        return None if isinstance(found, ChildError) else sum(each.microseconds for each in found)

    @property
    def tunings(self) -> list[Rewrite]:
        return [rewrite for rewrite in self.recipe.rewrites if rewrite.cures == "slow"]

    @cached_property
    def untuned(self) -> "Evaluation":
        return self.without(self.tunings) if self.tunings else self

    def without(self, rewrites: Sequence[Rewrite]) -> "Evaluation":
        return Evaluation(self.recipe.without(rewrites), self.evaluator)

    @cached_property
    def built(self) -> list[Built]:
        """The partitions that build."""

        def build(piece: Piece) -> Built | None:
            with contextlib.suppress(ChildError):
                return self.devices.npu.build_partition(piece)
            return None

        progress = partial(self.progress, "building")
        return [*filter(None, self.devices.npu.each(build, self.cut.pieces(), progress))]

    @property
    def is_built(self) -> bool:
        whole = [piece for piece in self.built if not (piece.declined or piece.added)]
        return len(whole) == len(self.cut.npu_partitions)

    @property
    def inputs(self) -> Inputs:
        """For a piece, the CPU's values on the model's own feeds."""
        return Inputs(self.end_to_end.reference.feeds_for)

    @cached_property
    def emulation(self) -> Emulation:
        return self.evaluator.emulation(self.plain.graph)

    @cached_property
    def facts(self) -> Facts:
        evaluator, graph = self.evaluator, self.graph
        if evaluator.feeds:
            evaluator.baseline.ranges(graph, self.cut.placement.held_as_floats(graph))
        domains = evaluator.domains(self.plain.graph)  # a rewrite does not change what users feed
        return Facts(graph, domains, evaluator.baseline.sampled, self.target.arithmetic)

    @cached_property
    def probed(self) -> Probed:
        self.progress("choosing the nodes to verify", 0, 1)
        reference = self.evaluator.reference(self.graph)
        # With bounds, the other lengths differ only in their masks.
        is_enough = self.evaluator.job.size_feeds or not self.emulation.checks_all
        if is_enough and len(reference.feeds) > 1:
            reference = Reference(self.graph, reference.feeds[:1], self.devices.cpu)
        prober = Prober(self.cut, reference, self.devices, self.evaluator.passed)
        progress = partial(self.progress, "verifying node by node")
        return prober.probe(self.facts, self.emulation, progress)

    @cached_property
    def group_errors(self) -> Mapping[str, float]:
        """The relative error that each right group showed alone, by the values that it writes."""
        ruined = {probe.nodes for probe in self.probed.ruined if not probe.inputs.condition}
        return {
            name: 10 ** (-score / 20)
            for group, score in self.probed.scores.items()
            if group not in ruined
            for name in self.graph.boundary(group)[1]
        }

    @cached_property
    def large_parts(self) -> list[list[int]]:
        """The partitions or, if the whole is not to run, one of each kind of their blocks."""
        if not self.emulation.skips_the_whole:
            return self.cut.npu_partitions
        every = [block for nodes in self.cut.npu_partitions for block in blocks(self.cut, nodes)]
        return [kind[0] for kind in by_kind(self.graph, every)]

    @cached_property
    def large_part_results(self) -> list[Verdict | PieceError]:
        runner, inputs = PieceRunner(self.cut, self.devices, self.group_errors), self.inputs
        parts, progress = self.large_parts, partial(self.progress, "verifying each part")
        return self.devices.npu.each(lambda p: runner.results([p], inputs)[0], parts, progress)

    @property
    def runs_large_parts(self) -> bool:
        """They run alone where the whole is wrong or cannot show a fault, or it costs little."""
        if self.emulation.skips_the_whole or self.probed.untried or self.end_to_end.random:
            return True
        if isinstance(self.outputs, ChildError):
            return True
        if self._ends_in_its_only_partition:
            return False
        is_wrong = any(verdict.outcome == "wrong" for verdict in self.verdicts.values())
        return self.emulation.checks_all or (is_wrong and self.hunts)

    @property
    def partition_scores(self) -> list[float | None]:
        if self.emulation.skips_the_whole:
            return []
        if self.runs_large_parts:
            results = self.large_part_results
            return [r.score.overall if isinstance(r, Verdict) else None for r in results]
        return [lowest(self.verdicts)] if self._ends_in_its_only_partition else []

    @property
    def _ends_in_its_only_partition(self) -> bool:
        if len(self.cut.npu_partitions) != 1:
            return False
        last, converting = self.cut.partitions[-1], (reasons.AT_THE_CUT, FOR_PADDING)
        return last.accelerated or all(self.cut.on_cpu[node] in converting for node in last.nodes)

    @cached_property
    def end_to_end(self) -> EndToEnd:
        return self.with_errors(self.group_errors)

    def with_errors(self, measured: Mapping[str, float]) -> EndToEnd:
        """Compare with the source, by a noise model in which groups add these errors."""
        facts = self.target.arithmetic, self.cut.inside_fusions(), measured
        reference, oracle = self.evaluator.reference(self.graph), self.evaluator.baseline.oracle
        return EndToEnd(oracle, reference, NoiseModel(self.graph, *facts))

    @cached_property
    def outputs(self) -> list[Feed] | ChildError:
        """Of the whole artifact on stock ORT, or of its simulation if it is not to run."""
        end = self.end_to_end
        if not self.emulation.skips_the_whole:
            return self.run(end.feeds)
        noisy = end.reference.simulate(
            end.noise_model, self.cut.on_npu, self.graph.outputs, KERNELS
        )
        return noisy or self.run(end.feeds)

    def run(self, feeds: Sequence[Feed]) -> list[Feed] | ChildError:
        """Assemble the files as they would be published, and run them."""
        job, packaging = self.evaluator.job, self.evaluator.request.packaging
        assert packaging is not None
        exam = Exam(job, self.evaluator.checks, Evidence(), self.emulation, self.cut.on_npu)
        with self.devices.store.scratch() as scratch:
            (folder := scratch / "artifact").mkdir()
            part = Part(self.cut, self.built, folder / packaging.name, job.sizes.bounds)
            assemble([part], self.devices, replace(packaging, share_weights=False))
            return accept.run_artifact(part.path, feeds, exam, self.devices, self.progress)

    @cached_property
    def verdicts(self) -> dict[str, Verdict]:
        """On each output that two runs should agree on."""
        outputs = self.outputs
        assert not isinstance(outputs, ChildError)
        self.progress("comparing the outputs", 0, 1)
        return self.end_to_end.judge(outputs, self.cut.on_npu)

    @property
    def quantised(self) -> Quantised:
        return "source" if self.graph.quantises_activations(self.graph.live) else "no"

    @cached_property
    def least_marks(self) -> Marks:
        """Below these an output is repaired at any price: the usual ones, unless lowered."""
        demands = self.evaluator.checks.demands
        usual = marks.output_marks(self.quantised, Demands())
        asked = marks.output_marks(self.quantised, demands)
        return asked if asked.overall < usual.overall else usual

    @cached_property
    def ruined(self) -> dict[str, Verdict]:
        """The outputs that are below the least marks."""
        return missed(self.verdicts, self.least_marks, Demands())

    @cached_property
    def metric(self) -> float | None:
        """The caller's own, against the float model."""
        if isinstance(outputs := self.outputs, ChildError):
            return None
        return accept.user_score(self.evaluator.checks, self.end_to_end, outputs, self.devices)

    @property
    def demand(self) -> float | None:
        """In decibels. While the caller's metric is unmet, it is to halve the error."""
        checks, reached = self.evaluator.checks, lowest(self.verdicts)
        if checks.min_metric is None or reached is None or (self.metric or 0) >= checks.min_metric:
            return checks.min_snr
        return max(checks.min_snr or 0, reached + marks.BIT)

    @property
    def meets_the_demand(self) -> bool:
        """Has the caller said what is enough, and is that reached?"""
        reached, demand = lowest(self.verdicts), self.demand
        is_short = reached is not None and demand is not None and reached < demand
        return bool(self.evaluator.checks.demands) and not (is_short or self.ruined)

    @property
    def hunts(self) -> bool:
        """Is it worth runs to find why an output is worse than rounding explains?"""
        return bool(self.ruined) or (self.emulation.affords_a_hunt and not self.meets_the_demand)

    @property
    def witness_marks(self) -> tuple[float, float]:
        """The score below which a witness is cured at any price, and that for a free cure."""
        far_worse = (lowest(self.verdicts) or 0) - marks.FAR_WORSE
        asked = self.evaluator.checks.min_snr
        least = min(far_worse, marks.USABLE.overall, math.inf if asked is None else asked)
        is_fussy = self.emulation.checks_all and not self.evaluator.checks.demands
        return least, min(far_worse, marks.GOOD.overall) if is_fussy else least

    @cached_property
    def witnessed(self) -> list[Tried]:
        """A quantised model saturates beyond its samples on any device, so it has no witnesses."""
        if self.quantised != "no" or not self.cut.on_npu:
            return []
        self.progress("simulating unusual inputs", 0, 1)
        return try_witnesses(
            self.facts,
            self.end_to_end,
            self.cut.on_npu,
            self.witness_marks[1],
            self.devices.cpu,
            None if self.emulation.effort == "quick" else self.run,
            emulates_all=self.emulation.checks_all,
        )
