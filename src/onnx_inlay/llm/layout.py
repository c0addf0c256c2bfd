"""Divide a decoder into files, and write each as a model of its own."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import ceil
from pathlib import Path
from typing import Literal, NamedTuple

from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.llm import models
from onnx_inlay.llm.attention import FORMS, Form
from onnx_inlay.llm.conversation import Chain, Model
from onnx_inlay.llm.models import Design
from onnx_inlay.llm.network import Network
from onnx_inlay.storage.stamps import digest

_MOST_LAYERS, _MOST_WEIGHTS = 4, 2**28
"""In one piece. A build's memory grows with them, while each piece costs a call to the NPU."""


class File(NamedTuple):
    kind: Literal["embedding", "prompt", "step", "head", "wide head"]
    layers: range = range(0)
    form: Form = FORMS[0]

    @property
    def label(self) -> str:
        """Such as "step-0-3"."""
        return f"{self.kind}-{self.layers[0]}-{self.layers[-1]}" if self.layers else self.kind

    def beside(self, first: Path) -> Path:
        """Give its path, where the embedding is at `first`."""
        return first if self == EMBEDDING else first.with_stem(f"{first.stem}.{self.label}")


EMBEDDING, HEAD, WIDE_HEAD = File("embedding"), File("head"), File("wide head")


def pieces(network: Network) -> list[range]:
    """Group the layers evenly into the fewest pieces."""
    count = len(network.layers)
    heaviest = max(map(network.weight_count, network.layers)) or 1
    needed = ceil(count / min(max(_MOST_WEIGHTS // heaviest, 1), _MOST_LAYERS))
    return [range(*ends) for ends in pairwise(count * n // needed for n in range(needed + 1))]


def files(network: Network, prompt: Form = FORMS[0], step: Form = FORMS[0]) -> list[File]:
    """List them in the order in which genai runs them."""
    every = pieces(network)
    prompts = [File("prompt", layers, prompt) for layers in every]
    return [EMBEDDING, *prompts, *(File("step", layers, step) for layers in every), HEAD]


def chain(network: Network, by_label: Mapping[str, Model], tokens: int) -> Chain:
    """Pick, of the models of all the files, those that a pass of so many tokens runs."""
    own = in_a_pass(files(network), "prompt" if tokens > 1 else "step")
    return [by_label[file.label] for file in own]


def in_a_pass(every: Sequence[File], kind: str) -> list[File]:
    return [file for file in every if file.kind == kind or not file.layers]


def written(file: File, design: Design, folder: Path, cpu: Cpu, *, simulates: bool = False) -> Path:
    """Write it into the folder, for the NPU or for the CPU that `simulates` it."""
    return cpu.call(_write, file, design, folder, simulates)


def _write(file: File, design: Design, folder: Path, simulates: bool) -> Path:
    draft = design.draft(folder, simulates=simulates)
    if file.layers:
        tokens = design.network.decoder.chunk if file.kind == "prompt" else 1
        models.write_layers(draft, design, file.layers, tokens, file.form)
    elif file == EMBEDDING:
        models.write_embedding(draft, design)
    elif file == HEAD:
        models.write_head(draft, design)
    else:
        models.write_wide_head(draft, design)
    model = draft.skeleton().model
    path = folder / f"{file.label}.{digest(model)[:8]}.onnx"
    path.write_bytes(model)
    return path
