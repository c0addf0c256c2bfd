"""Read a folder's `genai_config.json`."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_inlay.errors import InputError, ModelError
from onnx_inlay.feeds.limits import (
    LONGEST_CONTEXT,
    LONGEST_PROMPT_CHUNK,
    check_at_most,
    check_value_size,
)

FILE = "genai_config.json"
MODEL = "model.onnx"
"""The first model of a compiled folder, which lists the others."""
_USUAL_CONTEXT, _USUAL_CHUNK = 1024, 32
_FLOAT_BITS = 32
_MOST_LAYERS = 1024
_DECODER = "model.decoder"


@dataclass(frozen=True, slots=True)
class Decoder:
    folder: Path
    config: dict[str, Any]
    model: Path
    vocabulary: int
    inputs: Mapping[str, str]
    """The model's name for each of genai's inputs, and likewise below."""
    outputs: Mapping[str, str]
    caches: Mapping[str, str]
    """The output that holds each cache input's next value."""
    cache_shape: tuple[int, int, int, int]
    chunk: int
    counter: tuple[str, str]
    """The input and the output of one more cache, which holds the number of tokens."""

    @property
    def context(self) -> int:
        return self.cache_shape[2]

    @property
    def mask(self) -> str:
        return self.inputs["attention_mask"]

    @property
    def positions(self) -> str:
        return self.inputs["position_ids"]


class _Settings:
    """A config's values by their dotted keys. An error names the key."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self.all = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path} is not JSON: {error}. Correct it.") from None

    def section(self, key: str) -> dict[str, Any]:
        found = self._get(key, {})
        self._require(key, isinstance(found, dict), "an object")
        return dict(found)

    def count(self, key: str, most: float = math.inf) -> int:
        found = self._get(key)
        is_whole = isinstance(found, int) or (isinstance(found, float) and found.is_integer())
        ceiling = f" to {most:,}" if most < math.inf else ""
        self._require(key, is_whole and 1 <= found <= most, f"a whole number from 1{ceiling}")
        return int(found)

    def name(self, key: str, usual: str | None = None) -> str:
        found = self._get(key, usual)
        self._require(key, isinstance(found, str), "a name")
        return str(found)

    def numbered(self, key: str, usual: str, count: int) -> list[str]:
        pattern = self.name(key, usual)
        self._require(key, pattern.count("%") == pattern.count("%d") == 1, "a name with one %d")
        return [pattern % number for number in range(count)]

    def check_ids(self, key: str) -> None:
        found = self._get(key, [])
        ids = found if isinstance(found, list) else [found]
        self._require(key, all(isinstance(each, int) for each in ids), "a token's id")

    def _get(self, key: str, usual: object = None) -> Any:
        found, parts = self.all, key.split(".")
        for depth, part in enumerate(parts, 1):
            if isinstance(found, dict) and part in found:
                found = found[part]
            elif usual is not None:
                return usual
            else:
                missing = ".".join(parts[:depth])
                raise ModelError(
                    f"{self._path} lacks {missing}. Add it, or build the folder again."
                )
        return found

    def _require(self, key: str, is_right: bool, wanted: str) -> None:
        if not is_right:
            given = json.dumps(self._get(key))[:60]
            raise ModelError(f"{self._path} has a {key} of {given}. Give it {wanted}.")


def is_genai_folder(path: Path) -> bool:
    return (path / FILE).is_file()


def first_model(artifact: Path) -> Path:
    """Give the file that holds the plan, where an artifact may be a folder."""
    return artifact / MODEL if is_genai_folder(artifact) else artifact


def read_decoder(folder: Path, context: int | None, chunk: int | None) -> Decoder:
    settings = _Settings(folder / FILE)
    parts = {*settings.section("model"), *settings.section(_DECODER)}
    if parts & {"pipeline", "encoder", "vision", "speech"}:
        raise ModelError(
            f"{folder} holds several models, or is compiled already. "
            "Give a folder with one decoder, as genai's model builder writes it."
        )
    settings.section("search")
    for kind in ("bos", "eos", "pad"):
        settings.check_ids(f"model.{kind}_token_id")
    model = folder / settings.name(f"{_DECODER}.filename")
    vocabulary = settings.count("model.vocab_size")
    context, chunk = _lengths(settings.count("model.context_length"), context, chunk)
    heads, size = (settings.count(f"{_DECODER}.{k}") for k in ("num_key_value_heads", "head_size"))
    shape = 1, heads, context, size
    check_value_size(f"with --context {context}, each cache", shape, _FLOAT_BITS)
    check_value_size(f"with --prompt-chunk {chunk}, the output", (chunk, vocabulary), _FLOAT_BITS)

    roles = "input_ids", "attention_mask", "position_ids"
    inputs = {role: settings.name(f"{_DECODER}.inputs.{role}", role) for role in roles}
    outputs = {"logits": settings.name(f"{_DECODER}.outputs.logits", "logits")}
    count = settings.count(f"{_DECODER}.num_hidden_layers", _MOST_LAYERS)
    *keys, counter = _caches(settings, "key", count + 1)
    caches = dict(keys + _caches(settings, "value", count))
    described = folder, settings.all, model, vocabulary
    return Decoder(*described, inputs, outputs, caches, shape, chunk, counter)


def _caches(settings: _Settings, kind: str, count: int) -> list[tuple[str, str]]:
    pasts = f"{_DECODER}.inputs.past_{kind}_names", f"past_key_values.%d.{kind}"
    presents = f"{_DECODER}.outputs.present_{kind}_names", f"present.%d.{kind}"
    return list(zip(*(settings.numbered(*each, count) for each in (pasts, presents)), strict=True))


def _lengths(longest: int, context: int | None, chunk: int | None) -> tuple[int, int]:
    context = min(longest, _USUAL_CONTEXT) if context is None else context
    chunk = math.gcd(context, _USUAL_CHUNK) if chunk is None else chunk
    if not 2 <= context <= longest:
        raise InputError(
            f"--context is {context}, and this model takes from 2 to {longest} tokens."
        )
    check_at_most("--context", context, LONGEST_CONTEXT)
    check_at_most("--prompt-chunk", chunk, LONGEST_PROMPT_CHUNK)
    if chunk < 2 or context % chunk:
        raise InputError(
            f"--prompt-chunk is {chunk}. It must be at least 2 and divide --context {context}, "
            "as the last chunk of a prompt is padded."
        )
    return context, chunk
