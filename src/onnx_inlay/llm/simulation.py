"""Run a design on a text, on the CPU with the NPU's rounding or with some of its real files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.formats.source import Source
from onnx_inlay.llm import conversation, layout, models
from onnx_inlay.llm.conversation import Model, Pass
from onnx_inlay.llm.layout import WIDE_HEAD, File
from onnx_inlay.llm.models import Design
from onnx_inlay.llm.quality import Scores


@dataclass(frozen=True)
class Simulation:
    design: Design
    ids: Sequence[int]
    scratch: Path
    devices: Devices
    progress: Progress

    @cached_property
    def whole(self) -> Scores:
        """Of every token that fits the context, in order."""
        passes = conversation.to_the_end(self.design.network.decoder, len(self.ids))
        return self.scores(passes[1:], {}, "simulating the NPU's rounding")

    def scores(self, passes: Sequence[Pass], real: Mapping[str, Model], step: str) -> Scores:
        """Run these passes. The `real` models, by their files' labels, replace simulated ones."""
        network = self.design.network
        every = layout.in_order(network, {**self._models, **real})
        text = passes, self.ids, self.design.padding
        progress = partial(self.progress, step)
        heard = conversation.converse(network.decoder, every, *text, self.devices, progress)
        logits = self._every_score(np.concatenate(heard.hidden))
        ends = np.cumsum([each.length for each in passes])
        for index, row in heard.logits.items():
            logits[ends[index] - 1] = row
        return Scores([place for each in passes for place in each.places], logits)

    def model(self, file: File) -> Path:
        return layout.written(file, self.design, self.scratch, self.devices.cpu, simulates=True)

    @cached_property
    def _models(self) -> dict[str, Model]:
        every = [*layout.files(self.design.network), WIDE_HEAD]
        return {file.label: Model(self.model(file), "simulation") for file in every}

    def _every_score(self, hidden: Any) -> Any:
        network = self.design.network
        skeleton = Source.from_file(self._models[WIDE_HEAD.label].path).skeleton()
        feed = {models.hidden(len(network.layers)): hidden[None]}
        (result,) = self.devices.cpu.run(skeleton, [feed], prepack=True)
        return result[network.decoder.outputs["logits"]][0]
