"""What a recipe gives: a graph, a cut, built pieces, their accuracy and their cost.

Each is worked out when it is first asked for, so a refusal needs no build. Nothing is changed.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import NamedTuple, Self

from onnx_inlay.compiler.analysis.intervals import Interval
from onnx_inlay.compiler.compare.baseline import Baseline
from onnx_inlay.compiler.compare.conclusion import lowest
from onnx_inlay.compiler.compare.end_to_end import EndToEnd, run_artifact
from onnx_inlay.compiler.compare.judge import Verdict
from onnx_inlay.compiler.compare.noise_model import NoiseModel
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.compare.source_run import SourceRun
from onnx_inlay.compiler.diagnose.piece_runner import Inputs, PieceError, PieceRunner
from onnx_inlay.compiler.diagnose.probes import Passed, Probed, Prober
from onnx_inlay.compiler.diagnose.quantisation_loss import original_outputs
from onnx_inlay.compiler.emit.assembly import Part, assemble
from onnx_inlay.compiler.execution.built import Built
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.ir.pieces import Piece
from onnx_inlay.compiler.ir.randomness import seeded
from onnx_inlay.compiler.padding.draft import FOR_PADDING
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.cut import Cut, cut
from onnx_inlay.compiler.partition.pins import pins
from onnx_inlay.compiler.partition.placement import Placement
from onnx_inlay.compiler.partition.survey import SurveyError, survey
from onnx_inlay.compiler.prepare.prepared import Prepared, Preparer, Settled
from onnx_inlay.compiler.recipe import Recipe, Rewrite
from onnx_inlay.compiler.request import Checks, Job, Policy
from onnx_inlay.compiler.rewrite import library
from onnx_inlay.compiler.rewrite.engine import Rewriter
from onnx_inlay.compiler.rewrite.rule import Rule
from onnx_inlay.compiler.speed.pricing import Pricer, Times
from onnx_inlay.compiler.user_metric import worst_feed
from onnx_inlay.errors import InputError
from onnx_inlay.formats import schema
from onnx_inlay.formats.source import Skeleton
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


class Evaluator:
    """For one variant. It holds only caches, which all of its evaluations share."""

    def __init__(
        self,
        job: Job,
        policy: Policy,
        checks: Checks,
        devices: Devices,
        progress: Progress,
        rules: Sequence[Rule] = (),
    ) -> None:
        self.job, self.policy, self.checks = job, policy, checks
        self.devices, self.progress = devices, progress
        self.preparer: Preparer | Settled = Preparer(job, devices.store, devices.cpu)
        self.baseline = Baseline(job, devices.cpu, progress)
        self.rewriter = Rewriter(self.baseline, devices, rules or library.RULES)
        self.rewritten = lru_cache(maxsize=4)(self.rewriter.applied)
        self.pricer = Pricer(devices.npu, progress)
        self.passed: Passed = {}
        self.tunes = policy.speed == "tune" and policy.rewrite
        self.tunes &= isinstance(devices.npu.target, Estimates)

    def __call__(self, recipe: Recipe) -> "Evaluation":
        return Evaluation(recipe, self)

    def on(self, devices: Devices, checks: Checks, rules: Sequence[Rule] = ()) -> Self:
        other = type(self)(self.job, self.policy, checks, devices, self.progress, rules)
        other.preparer = self.preparer
        return other

    def of_quantised(self, prepared: Prepared) -> Self:
        """That graph is its own source. It is tuned already, and demands are judged elsewhere."""
        graph = prepared.graph
        model = seeded(graph.model) if self.job.is_seeded else graph.model
        job = replace(
            self.job, skeleton=Skeleton(model.SerializeToString(), graph.folder), model=model
        )
        policy = replace(self.policy, speed="estimate" if self.tunes else self.policy.speed)
        checks = replace(self.checks, min_snr=None, metric=None, min_metric=None)
        other = type(self)(job, policy, checks, self.devices, self.progress)
        other.preparer = Settled(prepared)
        return other

    def times(self, rewrites: Sequence[Rewrite]) -> list[Times]:
        return self.pricer.times([self.rewriter.changes[rewrite] for rewrite in rewrites])

    @cached_property
    def unverifiable(self) -> str | None:
        """Why the target's results cannot be compared with the source's."""
        if not self.checks.verify:
            return "--no-verify"
        if self.devices.npu.host() == "compile-only":
            return "this host can compile for the NPU, but not run the result"
        if isinstance(run := self.baseline.source_run, InputError):
            raise run
        return None if isinstance(run, SourceRun) else str(run)

    def end_to_end(self, noise_model: NoiseModel) -> EndToEnd:
        run, reference = self.baseline.source_run, self.baseline.reference(noise_model.graph)
        assert isinstance(run, SourceRun)
        assert reference is not None
        return EndToEnd(run, reference, noise_model)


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
        return self.evaluator(self.recipe.without(self.tunings)) if self.tunings else self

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
    def intervals(self) -> Mapping[str, Interval]:
        return self.evaluator.baseline.intervals(self.graph)

    @cached_property
    def rounded_intervals(self) -> Mapping[str, Interval]:
        """As the target's floats hold them."""
        return self.evaluator.baseline.intervals(self.graph, self.target.arithmetic.dtype)

    @cached_property
    def probed(self) -> Probed:
        self.progress("choosing the nodes to verify", 0, 1)
        reference = self.evaluator.baseline.reference(self.graph)
        assert reference is not None
        if self.evaluator.job.size_feeds:  # the other lengths differ only in their masks
            reference = Reference(self.graph, reference.feeds[:1], self.devices.cpu)
        prober = Prober(self.cut, reference, self.devices, self.evaluator.passed)
        return prober.probe(
            self.rounded_intervals, partial(self.progress, "verifying node by node")
        )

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
    def partition_results(self) -> list[Verdict | PieceError]:
        runner, inputs = PieceRunner(self.cut, self.devices, self.group_errors), self.inputs
        partitions, progress = self.cut.npu_partitions, partial(self.progress, "verifying")
        return self.devices.npu.each(lambda p: runner.results([p], inputs)[0], partitions, progress)

    @property
    def run_shows_the_partition(self) -> bool:
        """The artifact's own run is the check of a lone partition that ends the model."""
        last = self.cut.partitions[-1] if self.cut.partitions else None
        only_converts = last and all(self._only_converts(node) for node in last.nodes)
        is_last = len(self.cut.npu_partitions) == 1 and bool(
            last and (last.accelerated or only_converts)
        )
        return is_last and not (self.probed.untried or self.end_to_end.source_run.random)

    def _only_converts(self, node: int) -> bool:
        return self.cut.on_cpu.get(node) in (reasons.AT_THE_CUT, FOR_PADDING)

    @cached_property
    def end_to_end(self) -> EndToEnd:
        facts = self.target.arithmetic, self.cut.inside_fusions(), self.group_errors
        return self.evaluator.end_to_end(NoiseModel(self.graph, *facts))

    @cached_property
    def outputs(self) -> list[Feed] | ChildError:
        """Of the whole artifact, on stock ONNX Runtime."""
        self.progress("running the artifact in a fresh process", 0, 1)
        run = self.evaluator.baseline.source_run
        assert isinstance(run, SourceRun)
        return self.run(run.feeds)

    def run(self, feeds: Sequence[Feed]) -> list[Feed] | ChildError:
        with self.devices.store.scratch() as scratch:
            (folder := scratch / "artifact").mkdir()
            assemble([Part(self.cut, self.built, path := folder / "model.onnx")], self.devices)
            if self.evaluator.job.is_seeded:
                path.write_bytes(seeded(schema.parse(path.read_bytes())).SerializeToString())
            try:
                return run_artifact(path, feeds, self.devices, bool(self.built))
            except ChildError as error:
                return error

    @cached_property
    def verdicts(self) -> dict[str, Verdict]:
        """On each output that two runs should agree on."""
        outputs = self.outputs
        assert not isinstance(outputs, ChildError)
        self.progress("comparing the outputs", 0, 1)
        return self.end_to_end.judge(outputs, self.cut.on_npu)

    @cached_property
    def metric(self) -> float | None:
        """The caller's own, against the float model."""
        checks, run, outputs = self.evaluator.checks, self.end_to_end.source_run, self.outputs
        if checks.metric is None or isinstance(outputs, ChildError):
            return None
        original = checks.original
        expected = original_outputs(original, run, self.devices.cpu) if original else run.outputs
        return worst_feed(checks.metric, run.feeds, expected, outputs)

    @property
    def demand(self) -> float | None:
        """In decibels. While the caller's metric is unmet, it is to halve the error."""
        checks, reached = self.evaluator.checks, lowest(self.verdicts)
        if checks.min_metric is None or reached is None or (self.metric or 0) >= checks.min_metric:
            return checks.min_snr
        return max(checks.min_snr or 0, reached + 6)
