"""How well a model does the float model's job, with the padding left out."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnx_inlay.compiler.analysis.masks import real_elements, with_other_padding
from onnx_inlay.compiler.compare import metrics
from onnx_inlay.compiler.compare.comparer import whole_model
from onnx_inlay.compiler.compare.judge import score
from onnx_inlay.compiler.compare.metrics import Score
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.request import Job
from onnx_inlay.compiler.user_metric import Metric, worst_feed
from onnx_inlay.errors import InputError
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.targets.protocol import Arithmetic


class Fidelity(NamedTuple):
    """Each figure is that of the worst feed."""

    scores: Mapping[str, Score]
    metric: float | None

    @property
    def snr_db(self) -> float:
        """Of the worst output. Labels that are wrong 3 times in 100 count as 30 dB."""
        worst = metrics.worst(self.scores.values())
        of_labels = -20 * math.log10(1 - worst.agreement) if worst.agreement < 1 else math.inf
        return min(worst.overall, of_labels)

    @property
    def slice_db(self) -> float:
        return metrics.worst(self.scores.values()).slice


class Yardstick:
    """`graph` is a prepared form of the job's model, or of one with the same outputs."""

    def __init__(
        self,
        job: Job,
        graph: Graph,
        feeds: Sequence[Feed],
        cpu: Cpu,
        arithmetic: Arithmetic,
        metric: Metric | None = None,
    ) -> None:
        self.feeds, self._metric = feeds, metric
        self._comparer = whole_model(graph, arithmetic)
        others = [with_other_padding(graph, feed) or feed for feed in feeds]
        try:
            self.expected = cpu.run(job.skeleton, feeds)
            is_padded = any(other is not feed for other, feed in zip(others, feeds, strict=True))
            again = cpu.run(job.skeleton, others) if is_padded else self.expected
        except ChildError as error:
            raise InputError(
                f"{job.source.name} fails on the CPU with these inputs: {plain_message(error)}. "
                "Give inputs that it accepts."
            ) from None
        self.names = [name for name in self.expected[0] if name in graph.outputs]
        self._real = [
            {name: real_elements(first[name], second[name]) for name in self.names}
            for first, second in zip(self.expected, again, strict=True)
        ]
        witnesses = self._comparer.witnesses(self.names)
        self._witnesses = Reference(graph, feeds, cpu, eager=False).values(witnesses)

    def of(self, actual: Sequence[Feed]) -> Fidelity:
        metric = self._metric and worst_feed(self._metric, self.feeds, self.expected, actual)
        return Fidelity(self.against(self.expected, actual), metric)

    def against(self, expected: Sequence[Feed], actual: Sequence[Feed]) -> dict[str, Score]:
        """For the first feeds, as many as are given."""
        pairs = zip(self._witnesses, self.unpadded(expected), strict=False)
        sides = [inner | outputs for inner, outputs in pairs], self.unpadded(actual)
        return {name: score(self._comparer, name, *sides) for name in self.names}

    def unpadded(self, outputs: Sequence[Feed]) -> list[Feed]:
        """With zeros for the padding."""
        return [
            feed
            | {
                name: np.where(real, feed[name], np.zeros_like(feed[name]))
                for name, real in masks.items()
                if real is not None and real.shape == np.shape(feed[name])
            }
            for feed, masks in zip(outputs, self._real, strict=False)
        ]
