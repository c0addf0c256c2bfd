"""Put each of a decoder's files through the compiler's pipeline, as a model of its own."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from onnx_inlay.artifact.plan import Plan
from onnx_inlay.compiler import pipeline
from onnx_inlay.compiler.jobs import read_jobs
from onnx_inlay.compiler.placing import Variant
from onnx_inlay.compiler.request import Checks, Request
from onnx_inlay.feeds.interface import DYNAMIC
from onnx_inlay.formats.elements import ELEMENTS
from onnx_inlay.llm import attention, layout, models
from onnx_inlay.llm.attention import FORMS, Form
from onnx_inlay.llm.counter import counted
from onnx_inlay.llm.draft import CACHE, ON_HOST
from onnx_inlay.llm.layout import EMBEDDING, File
from onnx_inlay.llm.network import PAST_KEY, PAST_VALUE, Stage
from onnx_inlay.llm.positions import POSITION
from onnx_inlay.llm.precisions import Candidate
from onnx_inlay.ort.sessions import Feed

_PEAK_DEVIATIONS = 3
"""A channel's largest value is about this many of its standard deviations."""


@dataclass(frozen=True)
class Placer:
    candidate: Candidate
    request: Request
    _estimated: dict[object, Plan] = field(default_factory=dict)
    """The plan of the first file of each kind. The others would take the same time."""

    def fastest_form(self, kind: Literal["prompt", "step"]) -> Form:
        """Choose by the estimate of the first layer. Without one, take the usual form."""

        def time(form: Form) -> tuple[float, float]:
            plan = self.placed(File(kind, range(1), form), builds=False).plan
            return -round(plan.npu_share, 2), plan.speed.estimate_us if plan.speed else math.inf

        can_choose = self.candidate.design.spells_attention and self.request.policy.speed != "off"
        return min(FORMS, key=time) if can_choose else FORMS[0]

    def placed(self, file: File, *, builds: bool = True, searches: bool = False) -> Variant:
        """One that `searches` is verified node by node and repaired, which takes far longer."""
        simulation, policy = self.candidate.simulation, self.request.policy
        design, devices = simulation.design, simulation.devices
        kind = file.kind, file.form, *(design.network.kind(s) for s in self._stages(file))
        known = None if searches or design.pinned else self._estimated.get(kind)
        speed = "off" if known or policy.speed == "off" else "estimate"
        policy = replace(policy, pins=[f"*{ON_HOST}"], speed=speed, quantize=None, advises=False)
        checks, feeds = Checks(), None
        if searches and file != EMBEDDING:
            own = self.request.checks
            checks = Checks(True, None, own.strict, own.save_failures, effort=own.effort)
            feeds = [self.feed(file)]

        def progress(step: str, done: int, total: int) -> None:
            simulation.progress(f"{file.label}: {step}", done, total)

        path = layout.written(file, design, simulation.scratch, devices.cpu)
        jobs = read_jobs(path, None if file.layers else {models.TOKENS: DYNAMIC}, None, feeds)
        request = Request(policy, checks, self.request.packaging if builds else None)
        (variant,) = pipeline.find_variants(jobs, request, devices, progress)
        if known:
            return variant._replace(plan=_timed_as(variant.plan, known))
        self._estimated[kind] = variant.plan
        return variant

    def feed(self, file: File) -> Feed:
        """Give real values at the last position, with a cache that is full of noise."""
        design, entries = self.candidate.design, self.candidate.calibration.entries
        network, decoder = design.network, design.network.decoder
        tokens = decoder.chunk if file.kind == "prompt" else 1
        first = file.layers.start if file.layers else len(network.layers)
        rows = np.resize(np.load(entries[first], "r")[0, 1:], (1, tokens, design.width))
        entry = network.stages[1 + first].entry
        if design.quantisation:
            rows = design.quantisation.encodings[entry].quantised(rows)
        else:
            rows = rows * np.float32(network.stream_factor)
        feed = {models.hidden(first): rows, POSITION: np.array([decoder.context - tokens])}
        if not file.layers:
            feed[network.embedding.entry] = np.zeros((1, 1), network.ids_type)
            feed[decoder.counter[0]] = counted(decoder, design.cache_type, 0)
        random = np.random.default_rng(0)
        for node in (network.layers[index].attention for index in file.layers):
            for part, slot in (("key", PAST_KEY), ("value", PAST_VALUE)):
                noise = random.standard_normal(decoder.cache_shape, np.float32) / _PEAK_DEVIATIONS
                feed[node.input[slot]] = self._as_a_cache(noise, attention.role(node, part))
        return feed

    def _as_a_cache(self, noise: Any, role: str) -> Any:
        design = self.candidate.design
        if design.quantisation and design.spells_attention:
            return design.quantisation.encodings[CACHE].quantised(noise)
        typical = np.median(self.candidate.calibration.peaks.get(role, 1))
        return (noise * typical).astype(ELEMENTS[design.cache_type].numpy)

    def _stages(self, file: File) -> list[Stage]:
        return [self.candidate.design.network.layers[index] for index in file.layers]


def _timed_as(plan: Plan, known: Plan) -> Plan:
    times = (part.estimate_us for part in known.npu_partitions)
    partitions = [
        replace(part, estimate_us=next(times, None)) if part.device == "npu" else part
        for part in plan.partitions
    ]
    return replace(plan, partitions=partitions, speed=known.speed)
