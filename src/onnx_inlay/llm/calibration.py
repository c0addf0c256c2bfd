"""Run text through a decoder one stage at a time, to note its ranges and round its weights.

Each stage is an entry in the cache, so memory holds one stage and an interrupted compile resumes.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.execution import cache
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.errors import ModelError
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import INT64
from onnx_inlay.formats.source import Source
from onnx_inlay.llm import attention, models, weights
from onnx_inlay.llm.attention import Form
from onnx_inlay.llm.draft import Draft
from onnx_inlay.llm.models import Design
from onnx_inlay.llm.network import COSINES, Network, Stage
from onnx_inlay.llm.positions import POSITION
from onnx_inlay.ort.sessions import Feed, open_on_cpu, run_feeds
from onnx_inlay.storage.store import key

_RESULT = "result.npy"
_PLAIN = Form(by_head=False, joins_scores=False)


class Calibration(NamedTuple):
    ranges: dict[str, tuple[float, float]]
    """Of the floats, by role."""
    peaks: dict[str, Any]
    """Of queries, keys and values, as [heads, size]. They hold at any position."""
    weights: dict[str, Path]
    """The files of each MatMul's rounded weights, by its name."""
    entries: list[Path]
    """For each layer and the head, the file of what went into it, as [texts, tokens, width]."""


def calibrate(
    design: Design, texts: Any, bits: int | None, devices: Devices, progress: Progress
) -> Calibration:
    """`texts` are rows of ids. The layers' weights are rounded to so many `bits`, if any."""
    network, found = design.network, Calibration({}, {}, {}, [])
    source = Source.from_file(network.decoder.model)
    files = [Path(source.given), *source.external_files.values()]
    content = [*map(devices.store.fingerprint, files), texts.tolist(), design.spells_attention]
    step = "calibrating and rounding the weights" if bits else "running a text on the CPU"
    given: Any = texts
    for index in range(len(network.stages)):
        progress(step, index, len(network.stages))
        make = partial(devices.cpu.call, _calibrated, design, index, given, bits)
        name = key("calibration", content, network.decoder.context, bits, index)
        entry = cache.entry(devices.store, name, source.given, make)
        found.ranges.update({role: tuple(ends) for role, ends in entry.data["ranges"].items()})
        found.peaks.update({role: np.array(each) for role, each in entry.data["peaks"].items()})
        found.weights.update({node: entry.folder / f for node, f in entry.data["weights"].items()})
        found.entries.append(given := entry.folder / _RESULT)
    return found._replace(entries=found.entries[:-1])


def _calibrated(design: Design, index: int, given: Any, bits: int | None, folder: Path) -> Any:
    """Write one stage's results and weights into the folder, and return what was seen."""
    network, stage = design.network, design.network.stages[index]
    is_head = index == len(network.stages) - 1
    products = [node for node in stage.nodes if bits and index and network.is_product(node)]
    # The head's errors go straight into the scores, so it keeps 8 bits.
    blocked = {node.input[0] for node in products if bits == 4 and not is_head}
    seen, results = _Seen(network, stage, blocked), []
    for values in _run(design, index, given, folder):
        seen.add(values)
        if is_head:
            _require_every_score(network, values[stage.exit][0], values[stage.entry][0])
        else:
            results.append(values[stage.exit][0][0])
    np.save(folder / _RESULT, results)
    files: dict[str, str] = {}
    for name in dict.fromkeys(node.input[0] for node in products):
        feedback = seen.inputs.pop(name).feedback() if name in seen.inputs else None
        for node in (node for node in products if node.input[0] == name):
            matrix, files[node.name] = network.operand(node, 1), f"weights{len(files)}"
            rounded = weights.by_block(matrix, feedback) if feedback else weights.by_channel(matrix)
            weights.save(rounded, folder / files[node.name])
    peaks = {role: each.tolist() for role, each in seen.peaks.items()}
    return {"ranges": seen.ranges, "peaks": peaks, "weights": files}


def _run(design: Design, index: int, given: Any, folder: Path) -> Iterator[dict[str, list[Any]]]:
    """Yield, for each text, the values of one stage by role."""
    network, stage = design.network, design.network.stages[index]
    texts = np.load(given) if isinstance(given, Path) else given
    tokens = texts.shape[1]
    with tempfile.TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True) as scratch:
        draft, design = Draft(network, Path(scratch)), replace(design, width=texts.shape[-1])
        if index == 0:
            ids = draft.input(stage.entry, INT64, (1, tokens))
            draft.roles[models.embedded(draft, ids)] = stage.exit
        elif index <= len(network.layers):
            models.write_layers(draft, design, range(index - 1, index), tokens, _PLAIN, tokens)
        else:
            models.write_wide_head(draft, design)
        session = open_on_cpu(draft.skeleton(draft.roles), prepack=True)
        names = [value.name for value in session.get_inputs()]
        entry = models.hidden(index - 1) if index else stage.entry
        batch, heads, _, size = network.decoder.cache_shape
        feed: Feed = dict.fromkeys(names, np.zeros((batch, heads, tokens, size), np.float32))
        for text in texts:
            (outputs,) = run_feeds(session, [feed | {entry: text[None], POSITION: np.array([0])}])
            values = {stage.entry: [text[None]]}
            for name, role in draft.roles.items():
                values.setdefault(role, []).append(outputs[name])
            yield values


class _Seen:
    def __init__(self, network: Network, stage: Stage, blocked: set[str]) -> None:
        """It notes how the terms of the `blocked` values vary together."""
        self.ranges: dict[str, tuple[float, float]] = {}
        self.peaks: dict[str, Any] = {}
        self.inputs: dict[str, weights.Inputs] = {}
        self._blocked, self._rotated = blocked, dict[str, int]()
        if stage in network.layers:
            node = stage.attention
            rotates = schema.attribute(node, "do_rotary")
            half = network.operand(node, COSINES).shape[1] if rotates else 0
            parts = {"query": half, "key": half, "value": 0}
            self._rotated = {attention.role(node, part): own for part, own in parts.items()}

    def add(self, values: Mapping[str, Sequence[Any]]) -> None:
        for role, arrays in values.items():
            for array in (array for array in arrays if array.dtype.kind == "f"):
                low, high = self.ranges.get(role, (0, 0))
                self.ranges[role] = float(array.min(initial=low)), float(array.max(initial=high))
            last = arrays[-1]
            if role in self._rotated:
                peaks = _at_any_angle(last[0], self._rotated[role]).max(axis=1)
                self.peaks[role] = np.maximum(self.peaks.get(role, 0), peaks)
            if role in self._blocked and last.shape[-1] % weights.BLOCK == 0:
                if role not in self.inputs:
                    self.inputs[role] = weights.Inputs(last.shape[-1])
                self.inputs[role].add(last)


def _at_any_angle(values: Any, half: int) -> Any:
    """Later positions turn a pair of channels further than any sample did, but keep its length."""
    lengths = np.hypot(values[..., :half], values[..., half : 2 * half])
    return np.concatenate([lengths, lengths, abs(values[..., 2 * half :])], axis=-1)


def _require_every_score(network: Network, logits: Any, given: Any) -> None:
    decoder = network.decoder
    if logits.shape != (*given.shape[:2], decoder.vocabulary):
        raise ModelError(
            f"{decoder.model} gives logits of the shape {list(logits.shape)} for {given.shape[1]} "
            f"tokens, and each needs {decoder.vocabulary} of its own. Check model.vocab_size, or "
            "build the folder again without prune_lm_head."
        )
