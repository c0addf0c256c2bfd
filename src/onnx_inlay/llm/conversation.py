"""Run a compiled decoder's models as genai will, over turns that do not fill their chunks.

The text is known beforehand, so one piece can take all of its passes before the next is loaded.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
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
from onnx_inlay.llm.models import hidden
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


class Piece(NamedTuple):
    layers: range
    prompt: Model
    step: Model


class Models(NamedTuple):
    embedding: Model
    pieces: Sequence[Piece]
    head: Model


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
    models: Models,
    passes: Sequence[Pass],
    ids: Sequence[int],
    padding: int,
    devices: Devices,
    progress: Callable[[int, int], None],
) -> Heard:
    call = partial(_called, devices, decoder)
    padded = ([*ids[p.start :][: p.length], *[padding] * (p.tokens - p.length)] for p in passes)
    feeds = [{decoder.inputs["input_ids"]: np.array([each])} for each in padded]
    pairs = list(zip(feeds, passes, strict=True))
    counts = [(each.start, each.start + each.tokens) for each in passes]
    embedded = call(_counting, [models.embedding], feeds, counts)
    _update(feeds, embedded)
    for done, piece in enumerate(models.pieces):
        progress(done, len(models.pieces))
        names = hidden(piece.layers.start), hidden(piece.layers.stop)
        _update(feeds, call(_attending, [piece.prompt, piece.step], feeds, names))
        for feed in feeds:
            del feed[names[0]]
    last = hidden(models.pieces[-1].layers.stop)
    scored = [index for index, each in enumerate(passes) if each.is_scored]
    counts = [(counts[index][1], passes[index].places.stop) for index in scored]
    results = call(_counting, [models.head], [feeds[index] for index in scored], counts)
    logits = (result[decoder.outputs["logits"]][0, 0] for result in results)
    return Heard(
        [feed[last][0, : each.length] for feed, each in pairs],
        dict(zip(scored, logits, strict=True)),
    )


def _end(passes: Sequence[Pass]) -> int:
    return passes[-1].places.stop if passes else 0


def _turn(decoder: Decoder, start: int, wanted: int, length: int) -> list[Pass]:
    end, chunk = min(start + wanted, length), decoder.chunk
    starts = [each for each in range(start, end, chunk) if each + chunk <= decoder.context]
    return [Pass(each, min(chunk, end - each), chunk, each == starts[-1]) for each in starts]


def _update(feeds: Sequence[Feed], results: Iterable[Feed]) -> None:
    for feed, result in zip(feeds, results, strict=True):
        feed.update(result)


def _called(
    devices: Devices,
    decoder: Decoder,
    function: Callable[..., list[Feed]],
    models: Sequence[Model],
    feeds: Sequence[Feed],
    detail: object,
) -> list[Feed]:
    """Call it in a child, unless the same files have had the same feeds before."""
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
    session, (past, present), results = _opened(models[0], target), decoder.counter, []
    types = {value.name: TENSOR_TYPES[value.type] for value in session.get_inputs()}
    for feed, (before, after) in zip(feeds, counts, strict=True):
        given = feed | {past: counted(decoder, types[past], before)}
        typed = {name: given[name].astype(ELEMENTS[kind].numpy) for name, kind in types.items()}
        (result,) = run_feeds(session, [typed])
        if not np.array_equal(result.pop(present), counted(decoder, types[past], after)):
            raise ValueError(f"{models[0].path.name} does not count {after} tokens")
        results.append(result)
    return results


def _attending(
    decoder: Decoder,
    models: Sequence[Model],
    target: Loads,
    feeds: Sequence[Feed],
    names: tuple[str, str],
) -> list[Feed]:
    """Run one piece, with the cache that each pass leaves for the next."""
    (prompt, step), (entry, last) = (_opened(each, target) for each in models), names
    empty: Mapping[str, Any] = {
        value.name: np.zeros(decoder.cache_shape, ELEMENTS[TENSOR_TYPES[value.type]].numpy)
        for value in step.get_inputs()
        if value.name in decoder.caches
    }
    cache, results = empty, []
    for feed in feeds:
        session = prompt if feed[entry].shape[1] > 1 else step
        (result,) = run_feeds(session, [{**feed, **(cache if feed[POSITION].item() else empty)}])
        cache = {name: result[decoder.caches[name]] for name in empty}
        results.append({last: result[last]})
    return results


def _opened(model: Model, target: Loads) -> Any:
    if model.runs_on == "simulation":
        return open_on_cpu(Source.from_file(model.path).skeleton(), prepack=True)
    return target.open(model.path) if model.runs_on == "npu" else open_stock(model.path)
