"""Run a design on a text, on the CPU with the NPU's rounding or with some of its real files."""

from collections.abc import Collection, Mapping, Sequence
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

    def scores(
        self,
        passes: Sequence[Pass],
        real: Mapping[str, Model],
        step: str,
        simulated: Collection[Pass] = (),
    ) -> Scores:
        """Run these passes with the `real` models, by their files' labels, as far as there are any.

        Those among them that are `simulated` only fill the cache, and get no scores.
        """
        network, own = self.design.network, self._models
        chains = [
            layout.chain(network, own if each in simulated else {**own, **real}, each.tokens)
            for each in passes
        ]
        text, progress = (self.ids, self.design.padding), partial(self.progress, step)
        heard = conversation.converse(
            network.decoder, passes, chains, *text, self.devices, progress
        )
        logits = self._every_score(np.concatenate(heard.hidden))
        ends = np.cumsum([each.length for each in passes])
        for index, row in heard.logits.items():
            logits[ends[index] - 1] = row
        places = [place for each in passes if each not in simulated for place in each.places]
        is_kept = [each not in simulated for each in passes for _ in each.places]
        return Scores(places, logits[is_kept] if simulated else logits)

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
