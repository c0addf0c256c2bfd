"""The stage that gives a decoder its precision. It judges each on the CPU, before any build."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from onnx_inlay.artifact.tradeoffs import Precision, PrecisionTrial
from onnx_inlay.compiler.compare import marks
from onnx_inlay.compiler.compare.status import Evidence, status
from onnx_inlay.compiler.execution.devices import Devices
from onnx_inlay.compiler.recipe import FLOAT
from onnx_inlay.compiler.request import Checks, Request
from onnx_inlay.errors import InputError, ModelError
from onnx_inlay.llm import encodings, layout, quality, residual
from onnx_inlay.llm.calibration import Calibration, calibrate
from onnx_inlay.llm.judge import Judge
from onnx_inlay.llm.models import Design
from onnx_inlay.llm.simulation import Simulation

IN_BLOCKS = "w4a16", "auto"
"""The values of `--quantize` that may round weights in blocks."""
_WEIGHT_BITS = {"w4a16": 4, "w8a16": 8}
"""The fastest first: a step takes as long as reading its weights does."""
_FLOAT_SAMPLES = 3
"""Texts. Floats need only the size of the largest values, which first tokens take."""


@dataclass(frozen=True)
class Candidate:
    name: str
    calibration: Calibration
    simulation: Simulation
    judge: Judge

    @property
    def design(self) -> Design:
        return self.simulation.design

    @cached_property
    def simulated(self) -> Evidence:
        return self.judge.evidence(self.simulation.whole, is_quantised=self.name != FLOAT)

    @property
    def passes(self) -> bool:
        """Does its simulation meet the caller's demands, or else the usual marks?"""
        return status(self.simulated, self.judge.checks.demands).status != "failed"

    @property
    def is_good(self) -> bool:
        """Would `--quantize auto` look no further?"""
        is_close = (self.simulated.divergence or 0) <= marks.GOOD_DIVERGENCE
        return self.passes and (is_close or bool(self.judge.checks.demands))


def candidates(design: Design, request: Request, judge: Judge, scratch: Path) -> list[Candidate]:
    """Give those that were tried. The last is the one to build."""
    tried = []
    for name in _names(design, request, judge.devices):
        tried.append(_candidate(name, design, judge, scratch))
        if request.policy.quantize == "auto" and tried[-1].is_good:
            break
    return tried


def report(tried: list[Candidate], asked: str, checks: Checks) -> Precision:
    most = marks.GOOD_DIVERGENCE if asked == "auto" else marks.USABLE_DIVERGENCE
    demand = str(checks.demands) if checks.demands else f"a KL of {most:g}"
    trials = [_trial(each, asked) for each in tried] if checks.verify or asked == "auto" else []
    meets, texts = all(each.meets_demand for each in trials[-1:]), tried[-1].judge.texts
    return Precision(asked, tried[-1].name, demand, meets, len(texts.samples), 1, trials, [])


def _trial(tried: Candidate, asked: str) -> PrecisionTrial:
    network, scores = tried.design.network, tried.simulation.whole
    in_layers = sum(map(network.weight_count, network.layers)) * _WEIGHT_BITS.get(tried.name, 16)
    in_head = network.weight_count(network.head) * (16 if tried.name == FLOAT else 8)
    return PrecisionTrial(
        tried.name,
        snr_db=round(quality.snr_db(tried.judge.expected, scores), 1),
        worst_slice_db=round(quality.worst_row_db(tried.judge.expected, scores), 1),
        metric=tried.simulated.metric,
        npu_partitions=len(layout.pieces(network)) + 1,
        estimate_us=None,
        weight_bytes=(in_layers + in_head) // 8,
        meets_demand=tried.is_good if asked == "auto" else tried.passes,
        kl=tried.judge.quality(scores).kl,
    )


def _names(design: Design, request: Request, devices: Devices) -> Iterator[str]:
    network, asked = design.network, request.policy.quantize
    has_floats = devices.npu.computes_floats()
    if asked is None and not has_floats:
        raise InputError(
            f"{devices.npu.target.soc} has no floats, so it takes a language model only with "
            "--quantize w8a16. Pass that, with a folder that was built with `-p fp32`."
        )
    if asked is None:
        yield FLOAT
        return
    if asked not in (*_WEIGHT_BITS, "auto"):
        raise InputError(
            f"--quantize {asked} would ruin a language model. Give w8a16, w4a16 or auto."
        )
    if any(node.op_type == "MatMulNBits" for stage in network.stages for node in stage.nodes):
        raise ModelError(
            f"{network.decoder.folder} is quantised already, and rounding it twice loses much "
            "more. Drop --quantize, or build the folder with `-p fp32`."
        )
    yield from [*_WEIGHT_BITS, *[FLOAT] * has_floats] if asked == "auto" else [asked]


def _candidate(name: str, design: Design, judge: Judge, scratch: Path) -> Candidate:
    devices, network, bits = judge.devices, design.network, _WEIGHT_BITS.get(name)
    samples = judge.texts.samples if bits else judge.texts.samples[:_FLOAT_SAMPLES]
    found = calibrate(design, samples, bits, devices, judge.progress)
    design = replace(design, width=np.load(found.entries[0], "r").shape[-1])
    if bits:
        design = replace(design, quantisation=encodings.quantisation(network, found))
    else:
        network = residual.within(network, found.ranges, devices.npu.target.arithmetic.largest)
        design = replace(design, network=network, floats=frozenset(found.ranges))
    simulation = Simulation(design, judge.ids, scratch, devices, judge.progress)
    return Candidate(name, found, simulation, judge)
