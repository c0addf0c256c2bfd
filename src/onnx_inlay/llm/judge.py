"""Hold a decoder's scores for a text against its source's."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from onnx_inlay.artifact.chat import Quality
from onnx_inlay.compiler.compare.judge import Verdict
from onnx_inlay.compiler.compare.metrics import Score
from onnx_inlay.compiler.compare.status import Evidence
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.request import Checks
from onnx_inlay.compiler.user_metric import worst_feed
from onnx_inlay.llm import quality
from onnx_inlay.llm.config import Decoder
from onnx_inlay.llm.quality import Scores
from onnx_inlay.llm.reference import source_logits
from onnx_inlay.llm.texts import Texts


@dataclass(frozen=True)
class Judge:
    decoder: Decoder
    texts: Texts
    checks: Checks
    devices: Devices
    progress: Progress

    @property
    def ids(self) -> list[int]:
        return self.texts.held_out[: self.decoder.context]

    @cached_property
    def expected(self) -> Any:
        return source_logits(self.decoder, self.ids, self.devices.cpu, self.progress)

    def quality(self, found: Scores) -> Quality:
        return quality.quality(self.ids, self.expected, found)

    def evidence(self, *found: Scores, is_quantised: bool) -> Evidence:
        """Each figure is the worst of the runs, but for the divergence, which is the first's."""
        name = self.decoder.outputs["logits"]
        score = Score(overall=min(quality.snr_db(self.expected, each) for each in found))
        metric = None
        if self.checks.metric:
            feeds = [{self.decoder.inputs["input_ids"]: np.array([self.ids])}] * len(found)
            expected = [{name: self.expected[each.places][None]} for each in found]
            actual = [{name: each.logits[None]} for each in found]
            metric = worst_feed(self.checks.metric, feeds, expected, actual)
        return Evidence(
            inputs=f"{len(found[0].places):,} tokens of {self.texts.label}",
            verdicts={name: Verdict("rounding", score)},
            quantised="artifact" if is_quantised else "no",
            metric=metric,
            divergence=self.quality(found[0]).kl if is_quantised else None,
        )
