"""Run a compiled decoder's models as genai will, over turns that do not fill their chunks.

The text is known beforehand, so one piece can take all of its passes before the next is loaded.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from onnx_inlay.compiler.execution import runs
from onnx_inlay.compiler.execution.devices import Devices
from onnx_inlay.formats.elements import ELEMENTS, TENSOR_TYPES
from onnx_inlay.formats.source import Source
from onnx_inlay.llm.config import Decoder
from onnx_inlay.llm.counter import counted
from onnx_inlay.llm.positions import POSITION
from onnx_inlay.ort.sessions import Feed, open_on_cpu, open_stock, run_feeds
from onnx_inlay.targets.abilities import Loads

_STEPS = 2
"""After each turn."""
_ODD_TOKENS = 5
"""A turn ends this far into a chunk."""


class Pass(NamedTuple):
    start: int
    """Its position. Zero starts a new conversation."""
    length: int
    """Of its text, without the padding."""
    tokens: int
    is_scored: bool = True
    """genai runs the head only after a prompt's last chunk, and after a step."""

    @property
    def places(self) -> range:
        return range(self.start, self.start + self.length)


class Model(NamedTuple):
    path: Path
    runs_on: Literal["npu", "cpu", "simulation"]


Chain = Sequence[Model]
"""The models of one pass: the embedding, each piece, and the head."""


class Heard(NamedTuple):
    hidden: list[Any]
    """What each pass gave the head, without its padding."""
    logits: dict[int, Any]
    """For the last token of each pass that is scored, by the pass's index."""


def two_turns(decoder: Decoder, length: int) -> list[Pass]:
    """Give a first token alone, and then two turns with their steps, as far as they fit."""
    odd, passes = min(_ODD_TOKENS, decoder.chunk - 1), list[Pass]()
    is_roomy = min(length, decoder.context) >= 3 * decoder.chunk
    for turn in (decoder.chunk * is_roomy + odd, odd):
        passes += _turn(decoder, _end(passes), turn, length)
        steps = range(_end(passes), min(_end(passes) + _STEPS, length, decoder.context))
        passes += (Pass(place, 1, 1) for place in steps)
    return [Pass(0, 1, 1), *passes]


def to_the_end(decoder: Decoder, length: int) -> list[Pass]:
    """Give those, and a third turn with the rest of a text."""
    passes = two_turns(decoder, length)
    return passes + _turn(decoder, _end(passes), length, length)


def converse(
    decoder: Decoder,
    passes: Sequence[Pass],
    chains: Sequence[Chain],
    ids: Sequence[int],
    padding: int,
    devices: Devices,
    progress: Callable[[int, int], None],
) -> Heard:
    """Run each pass with its own chain."""
    call = partial(_called, devices, decoder)
    embeddings, *pieces, heads = zip(*chains, strict=True)
    padded = ([*ids[p.start :][: p.length], *[padding] * (p.tokens - p.length)] for p in passes)
    feeds = [{decoder.inputs["input_ids"]: np.array([each])} for each in padded]
    counts = [(each.start, each.start + each.tokens) for each in passes]
    results = embedded = call(_counting, embeddings, feeds, counts)
    for done, models in enumerate(pieces):
        progress(done, len(pieces))
        given = [
            {POSITION: first[POSITION]} | last
            for first, last in zip(embedded, results, strict=True)
        ]
        results = call(_attending, models, given, None)

    scored = [index for index, each in enumerate(passes) if each.is_scored]
    counts = [(counts[index][1], passes[index].places.stop) for index in scored]
    given = [feeds[n] | {POSITION: embedded[n][POSITION]} | results[n] for n in scored]
    scores = call(_counting, [heads[index] for index in scored], given, counts)
    logits = (each[decoder.outputs["logits"]][0, 0] for each in scores)
    pairs = zip(results, passes, strict=True)
    hidden = [value[0, : each.length] for result, each in pairs for value in result.values()]
    return Heard(hidden, dict(zip(scored, logits, strict=True)))


def _end(passes: Sequence[Pass]) -> int:
    return passes[-1].places.stop if passes else 0


def _turn(decoder: Decoder, start: int, wanted: int, length: int) -> list[Pass]:
    end, chunk = min(start + wanted, length), decoder.chunk
    starts = [each for each in range(start, end, chunk) if each + chunk <= decoder.context]
    return [Pass(each, min(chunk, end - each), chunk, each == starts[-1]) for each in starts]


def _called(
    devices: Devices,
    decoder: Decoder,
    function: Callable[..., list[Feed]],
    models: Sequence[Model],
    feeds: Sequence[Feed],
    detail: object,
) -> list[Feed]:
    """Call it in a child, with a model for each feed, unless the same has run before."""
    npu = devices.npu
    call = npu.call_afresh if any(each.runs_on == "npu" for each in models) else devices.cpu.call
    run = partial(call, function, decoder, models, npu.target, feeds, detail)
    files = (devices.store.fingerprint(each.path) + each.runs_on for each in models)
    return npu.once(run, *files, runs.feeds_digest(feeds), repr(detail))


def _counting(
    decoder: Decoder,
    models: Sequence[Model],
    target: Loads,
    feeds: Sequence[Feed],
    counts: Sequence[tuple[int, int]],
) -> list[Feed]:
    """Run the embedding or the head. It must take the counter from one count to the next."""
    sessions = {model: _opened(model, target) for model in {*models}}
    (past, present), results = decoder.counter, []
    for model, feed, (before, after) in zip(models, feeds, counts, strict=True):
        types = _input_types(sessions[model])
        given = feed | {past: counted(decoder, types[past], before)}
        typed = {name: given[name].astype(ELEMENTS[kind].numpy) for name, kind in types.items()}
        (result,) = run_feeds(sessions[model], [typed])
        if not np.array_equal(result.pop(present), counted(decoder, types[past], after)):
            raise ValueError(f"{model.path.name} does not count {after} tokens")
        results.append(result)
    return results


def _attending(
    decoder: Decoder, models: Sequence[Model], target: Loads, feeds: Sequence[Feed], _detail: None
) -> list[Feed]:
    """Run one piece, with the cache that each pass leaves for the next."""
    sessions = {model: _opened(model, target) for model in {*models}}
    empty = {
        name: np.zeros(decoder.cache_shape, ELEMENTS[kind].numpy)
        for name, kind in _input_types(sessions[models[0]]).items()
        if name in decoder.caches
    }
    cache, results = empty, []
    for model, feed in zip(models, feeds, strict=True):
        (result,) = run_feeds(sessions[model], [feed | (cache if feed[POSITION].item() else empty)])
        cache = {name: result.pop(decoder.caches[name]) for name in empty}
        results.append(result)
    return results


def _input_types(session: Any) -> dict[str, int]:
    return {value.name: TENSOR_TYPES[value.type] for value in session.get_inputs()}


def _opened(model: Model, target: Loads) -> Any:
    if model.runs_on == "simulation":
        return open_on_cpu(Source.from_file(model.path).skeleton(), prepack=True)
    return target.open(model.path) if model.runs_on == "npu" else open_stock(model.path)
