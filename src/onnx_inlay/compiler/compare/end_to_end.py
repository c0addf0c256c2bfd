"""Judge a whole model's outputs against the source's."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnx_inlay.compiler.compare import metrics
from onnx_inlay.compiler.compare.comparer import whole_model
from onnx_inlay.compiler.compare.judge import Outcome, Verdict, judge, score
from onnx_inlay.compiler.compare.metrics import MISMATCH, Score
from onnx_inlay.compiler.compare.noise_model import ROUNDING, Noise, NoiseModel
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.compare.source_run import SourceRun
from onnx_inlay.compiler.execution.devices import Devices
from onnx_inlay.formats.source import Source
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed


class EndToEnd:
    def __init__(
        self, source_run: SourceRun, reference: Reference, noise_model: NoiseModel
    ) -> None:
        self.source_run, self.reference, self.noise_model = source_run, reference, noise_model
        self._comparer = whole_model(reference.graph, noise_model.arithmetic)
        outputs = (value.name for value in reference.graph.model.graph.output)
        self.names = [name for name in outputs if name not in source_run.random]
        """The outputs that two runs should agree on."""
        self._witnesses = self._comparer.witnesses(self.names)

    def judge(self, actual: Sequence[Feed], on_npu: Collection[int]) -> dict[str, Verdict]:
        """Scores are against the source as written. Matching another fair run of it will do."""
        found = self._judge(self.source_run.outputs, actual, self.names, on_npu)
        if poor := [name for name in self.names if not found[name].is_right]:
            other = self._judge(self.source_run.other_outputs[1], actual, poor, on_npu)
            for name in (name for name in poor if other[name].is_right):
                found[name] = found[name]._replace(outcome="clean")
        return found

    def worst_against(self, outputs: Sequence[Feed], actual: Sequence[Feed]) -> Score:
        expected = self._with_witnesses(outputs)
        return metrics.worst(score(self._comparer, name, expected, actual) for name in self.names)

    def preparation_fault(self) -> str | None:
        """Optimising may change the answers no more than rounding would."""
        try:
            found = self.judge(self.reference.values(self.names), self.reference.graph.live)
        except ChildError as error:
            return f"the optimised graph fails on the CPU: {plain_message(error)}"
        wrong = shortfall(found, "wrong")
        return wrong and f"optimising it changed its answers: {wrong}"

    def simulated(self, on_npu: Collection[int], noise: Noise = ROUNDING) -> Score:
        """What the outputs would score if just these nodes rounded."""
        noisy = self.reference.simulate(self.noise_model, on_npu, self.names, noise)
        return self.worst_against(self.reference.values(self.names), noisy) if noisy else MISMATCH

    def _judge(
        self,
        outputs: Sequence[Feed],
        actual: Sequence[Feed],
        names: Sequence[str],
        on_npu: Collection[int],
    ) -> dict[str, Verdict]:
        results = self._with_witnesses(outputs), actual
        simulate = partial(self._simulate, outputs, on_npu)
        return judge(self._comparer, names, results, simulate)

    def _simulate(
        self, outputs: Sequence[Feed], on_npu: Collection[int], names: Collection[str], noise: Noise
    ) -> list[Feed] | None:
        """The noise model's error, laid over the source's outputs.

        It runs the prepared graph. Taken as it is, a fault in that would excuse itself.
        """
        noisy = self.reference.simulate(self.noise_model, on_npu, names, noise)
        exact = self.reference.values(names)
        for run, own, source in zip(noisy or (), exact, outputs, strict=False):
            for name in source.keys() & run.keys():
                run[name] = _transplanted(run[name], own[name], source[name])
        return noisy

    def _with_witnesses(self, outputs: Sequence[Feed]) -> list[Feed]:
        inner = self.reference.values(self._witnesses)
        return [values | feed for values, feed in zip(inner, outputs, strict=True)]


def shortfall(verdicts: Mapping[str, Verdict], outcome: Outcome | None = None) -> str | None:
    """Of the first output, or of the first with this outcome."""
    chosen = (item for item in verdicts.items() if outcome in (None, item[1].outcome))
    return next((f"{found.score} at output {name!r}" for name, found in chosen), None)


def run_artifact(path: Path, feeds: Sequence[Feed], devices: Devices, on_npu: bool) -> list[Feed]:
    if on_npu:
        return devices.npu.call_afresh(devices.npu.target.run, path, feeds)
    return devices.cpu.run(Source.from_file(path).skeleton(), feeds, optimise=True, prepack=True)


def _transplanted(noisy: Any, exact: Any, source: Any) -> Any:
    arrays = all(isinstance(value, np.ndarray) for value in (noisy, exact, source))
    if not (arrays and noisy.shape == exact.shape == source.shape):
        return noisy
    if source.dtype.kind != "f":
        return np.where(noisy == exact, source, noisy)
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(exact), noisy + (source - exact), noisy)
