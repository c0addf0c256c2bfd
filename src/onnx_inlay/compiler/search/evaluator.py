"""What every evaluation of one model shares: its samples, its rewriter and their caches."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Self

from onnx_inlay.compiler.analysis.domains import Domain, domains
from onnx_inlay.compiler.compare.baseline import Baseline
from onnx_inlay.compiler.compare.end_to_end import EndToEnd
from onnx_inlay.compiler.compare.metrics import Score
from onnx_inlay.compiler.compare.noise_model import NoiseModel
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.compare.samples import Samples
from onnx_inlay.compiler.diagnose.probes import Passed
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.execution.emulation import Emulation, seconds
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.randomness import seeded
from onnx_inlay.compiler.prepare.prepared import Prepared, Preparer, Settled
from onnx_inlay.compiler.recipe import Rewrite
from onnx_inlay.compiler.request import Checks, Job, Policy, Request
from onnx_inlay.compiler.rewrite import library
from onnx_inlay.compiler.rewrite.engine import Rewriter
from onnx_inlay.compiler.rewrite.rule import Rule
from onnx_inlay.compiler.speed.pricing import Pricer, Times
from onnx_inlay.errors import InputError
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.targets.abilities import Estimates


class Evaluator:
    """For one variant. It holds only caches, which all of its evaluations share."""

    def __init__(
        self,
        job: Job,
        request: Request,
        devices: Devices,
        progress: Progress,
        rules: Sequence[Rule] = (),
    ) -> None:
        self.job, self.request = job, request
        self.policy, self.checks = request.policy, request.checks
        self.devices, self.progress = devices, progress
        self.preparer: Preparer | Settled = Preparer(job, devices.store, devices.cpu)
        self.baseline = Baseline(job, devices.cpu, progress)
        self.rewriter = Rewriter(self.baseline, devices, rules or library.RULES)
        self.rewritten = lru_cache(maxsize=4)(self.rewriter.applied)
        self.pricer = Pricer(devices.npu, progress)
        self.passed: Passed = {}
        self.reference = lru_cache(maxsize=2)(self._reference)
        self.domains = lru_cache(maxsize=1)(self._domains)
        self.runs_every_feed = self.checks.metric is not None
        self._emulated: Samples | None = None
        self.tunes = self.policy.speed == "tune" and self.policy.rewrite
        self.tunes &= isinstance(devices.npu.target, Estimates)

    def on(self, devices: Devices, checks: Checks, rules: Sequence[Rule] = ()) -> Self:
        """Give one for the same model that has other devices, checks and rules."""
        request = replace(self.request, checks=checks)
        other = type(self)(self.job, request, devices, self.progress, rules)
        other.preparer, other.baseline.oracle = self.preparer, self.baseline.oracle
        return other

    def planning(self, policy: Policy) -> Self:
        """Give one that only plans, under another policy, and shares all of this one's caches."""
        other = copy.copy(self)
        other.policy, other.request, other.tunes = policy, Request(policy, self.checks), False
        return other

    def of_quantised(self, prepared: Prepared) -> Self:
        """Give one whose source is this QDQ graph, to find the faults apart from the loss."""
        graph = prepared.graph
        model = seeded(graph.model) if self.job.is_seeded else graph.model
        skeleton = Skeleton(model.SerializeToString(), graph.folder)
        policy = replace(self.policy, speed="estimate" if self.tunes else self.policy.speed)
        checks = replace(self.checks, min_snr=None, metric=None, min_metric=None)
        request = replace(self.request, policy=policy, checks=checks)
        job = replace(self.job, skeleton=skeleton, model=model, unconverted=None)
        other = type(self)(job, request, self.devices, self.progress)
        other.runs_every_feed = self.runs_every_feed
        other.preparer, other.baseline.samples = Settled(prepared), self.baseline.samples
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
        if isinstance(samples := self.baseline.samples, InputError):
            raise samples
        return None if isinstance(samples, Samples) else str(samples)

    @property
    def feeds(self) -> Sequence[Feed]:
        """Every sample. There are none where nothing else would run the model."""
        may_run = self.checks.verify or self.job.feeds or self.job.borrowed
        samples = self.baseline.samples if may_run else None
        return samples.feeds if isinstance(samples, Samples) else []

    def emulation(self, graph: Graph) -> Emulation:
        is_emulated = self.devices.npu.host() != "npu"
        return Emulation(self.checks.effort, seconds(graph, graph.live) if is_emulated else 0)

    def on_all_samples(self, graph: Graph) -> EndToEnd:
        """Compare this graph with the source, for work that takes only the CPU."""
        reference = self.baseline.reference(graph)
        assert reference is not None
        noise_model = NoiseModel(graph, self.devices.npu.target.arithmetic)
        return EndToEnd(self.baseline.oracle, reference, noise_model)

    def emulated(self, graph: Graph, scores: Sequence[Score] = ()) -> Samples:
        """Give the samples that the emulator runs, which are chosen at the first call.

        Unless each has its `scores` already, this graph is simulated on them all.
        """
        samples = self.baseline.samples
        assert isinstance(samples, Samples)
        if self._emulated is None:
            most = self.emulation(graph).most_feeds
            if self.runs_every_feed or len(samples.feeds) <= most:
                self._emulated = samples
            else:
                self.progress("simulating every feed", 0, 1)
                scores = scores or self.on_all_samples(graph).simulated_by_feed(graph.live)
                self._emulated = samples.hardest(int(most), scores)
        return self._emulated

    def label(self, graph: Graph) -> str:
        """Name the samples that the emulator runs."""
        emulated, every = self.emulated(graph), self.baseline.samples
        assert isinstance(every, Samples)
        others = len(every.feeds) - len(emulated.feeds)
        if not others:
            return emulated.label
        return f"{emulated.label} (the hardest of {len(every.feeds)} by simulation)"

    def _domains(self, graph: Graph) -> Mapping[str, Domain]:
        return domains(graph, self.feeds, self.job.ranges, self.devices.npu.target.arithmetic)

    def _reference(self, graph: Graph) -> Reference:
        """For the samples that the emulator runs."""
        samples = self.emulated(graph)
        whole = self.baseline.reference(graph) if samples is self.baseline.samples else None
        return whole or Reference(graph, samples.feeds, self.devices.cpu)
