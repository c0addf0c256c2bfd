"""Run a decoder as genai will: a prompt, then steps, each with the cache that the last one left.

These run in child processes.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnx_inlay.errors import ModelError
from onnx_inlay.formats import schema
from onnx_inlay.formats.source import Source
from onnx_inlay.llm.config import CONTEXT, LAST_POSITION, Decoder
from onnx_inlay.llm.static_model import keep_every_position
from onnx_inlay.llm.true_length import counted
from onnx_inlay.ort.sessions import Feed, literal_options, open_stock, run_feeds
from onnx_inlay.targets.abilities import Loads

_STEPS = 4
_TYPES = {
    "tensor(float)": "f4",
    "tensor(float16)": "f2",
    "tensor(int32)": "i4",
    "tensor(int64)": "i8",
}


def stretches(decoder: Decoder) -> list[list[range]]:
    """The positions of each pass of an early stretch and a late one. Each starts with a chunk."""
    chunk, context = decoder.chunk, decoder.context
    steps = min(_STEPS, context - chunk)
    starts = dict.fromkeys([0, context - chunk - steps])
    return [
        [
            range(start, start + chunk),
            *(range(n, n + 1) for n in range(start + chunk, start + chunk + steps)),
        ]
        for start in starts
    ]


def sample_feeds(decoder: Decoder, model: Path, ids: Sequence[int]) -> list[Feed]:
    """For the static model: a chunk and a step from each stretch, with the CPU's own caches."""
    session, feeds = _on_cpu(model), []
    _require_every_score(decoder, session, ids)
    for passes in stretches(decoder):
        for places in (passes[0], range(passes[-1][-1], passes[-1][-1] + 1)):
            cache = _cache_before(decoder, session, ids, places[0])
            feeds.append(_feed(decoder, session, ids, places, cache))
    return feeds


def source_logits(decoder: Decoder, ids: Sequence[int], rounds_inputs: bool) -> list[Feed]:
    """Give those of the folder's own model, for each pass of each stretch."""
    session, found = _on_cpu(decoder.model, rounds_inputs), []
    for places in (places for passes in stretches(decoder) for places in passes):
        feed = _zeros(decoder, 0) | {
            decoder.inputs["input_ids"]: [ids[: places.stop]],
            decoder.inputs.get("attention_mask", ""): [[1] * places.stop],
            decoder.inputs.get("position_ids", "position_ids"): [range(places.stop)],
        }
        (logits,) = session.run([decoder.outputs["logits"]], _typed(session, feed))
        found.append({"logits": logits[0, -len(places) :]})
    return found


def compiled_logits(
    decoder: Decoder, static: Path, files: Sequence[Path], target: Loads | None, ids: Sequence[int]
) -> list[Feed]:
    """Give the same from the compiled models. A late stretch starts from the CPU's cache."""
    prompt, step = map(target.open if target else open_stock, files)
    on_cpu, found = _on_cpu(static), []
    carried = {**decoder.caches, **decoder.counter}
    for passes in stretches(decoder):
        cache = _cache_before(decoder, on_cpu, ids, passes[0][0])
        cache |= counted(decoder, passes[0][0])
        for places in passes:
            session = prompt if len(places) > 1 else step
            (outputs,) = run_feeds(session, [_feed(decoder, session, ids, places, cache)])
            cache = {past: outputs[present] for past, present in carried.items()}
            found.append({"logits": outputs[decoder.outputs["logits"]][0]})
    return found


def _require_every_score(decoder: Decoder, session: Any, ids: Sequence[int]) -> None:
    feed = _feed(decoder, session, ids, range(decoder.chunk), _zeros(decoder, decoder.context))
    (logits,) = session.run([decoder.outputs["logits"]], feed)
    if logits.shape[:2] != (1, decoder.chunk):
        raise ModelError(
            f"{decoder.model} gives logits of the shape {list(logits.shape)} for {decoder.chunk} "
            "tokens. genai pads a prompt, so each token needs its own. Build the folder again "
            "without prune_lm_head."
        )


def _cache_before(decoder: Decoder, session: Any, ids: Sequence[int], position: int) -> Feed:
    cache = _zeros(decoder, decoder.context)
    for start in range(0, position, decoder.chunk):
        feed = _feed(
            decoder, session, ids, range(start, min(start + decoder.chunk, position)), cache
        )
        cache = dict(
            zip(decoder.caches, session.run(list(decoder.caches.values()), feed), strict=True)
        )
    return cache


def _feed(decoder: Decoder, session: Any, ids: Sequence[int], places: range, cache: Feed) -> Feed:
    tokens = {decoder.inputs["input_ids"]: [ids[places.start : places.stop]]}
    return _typed(
        session, cache | tokens | {LAST_POSITION: [[places[-1]]], CONTEXT: [decoder.context]}
    )


def _zeros(decoder: Decoder, length: int) -> Feed:
    batch, heads, _, size = decoder.cache_shape
    return dict.fromkeys(decoder.caches, np.zeros((batch, heads, length, size), np.float32))


def _typed(session: Any, feed: Feed) -> Feed:
    return {v.name: np.asarray(feed[v.name], _TYPES[v.type]) for v in session.get_inputs()}


def _on_cpu(model: Path, packed: bool = True) -> Any:
    """With packed kernels, as genai runs it: only those heed a MatMulNBits's `accuracy_level`."""
    skeleton = Source.from_file(model).skeleton()
    options = literal_options(skeleton.folder, prepack=packed)
    proto = schema.parse(skeleton.model)
    keep_every_position(proto.graph)
    return open_stock(proto.SerializeToString(), options)
