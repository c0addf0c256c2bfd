"""Read a folder's `genai_config.json`, and write the one for the compiled folder."""

import copy
import json
import math
from collections.abc import Iterable, Mapping, Sequence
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
LAST_POSITION, CONTEXT = "past_seq_len", "total_seq_len"
"""Inputs that genai fills when it slides a window over a prompt."""
_USUAL_CONTEXT, _USUAL_CHUNK = 1024, 32
_FLOAT_BITS = 32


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
    counter: Mapping[str, str]
    """One more layer of cache, in which the compiled models keep the number of tokens."""

    @property
    def context(self) -> int:
        return self.cache_shape[2]


def is_genai_folder(path: Path) -> bool:
    return (path / FILE).is_file()


def read_decoder(folder: Path, context: int | None, chunk: int | None) -> Decoder:
    try:
        config = json.loads((folder / FILE).read_bytes())
        model, decoder = config["model"], config["model"]["decoder"]
        if "pipeline" in decoder or {"encoder", "vision", "speech"} & model.keys():
            raise ModelError(
                f"{folder} holds several models, or is compiled already. "
                "Give a folder with one decoder, as genai's model builder writes it."
            )
        inputs, outputs = decoder["inputs"], decoder["outputs"]
        count = decoder["num_hidden_layers"]
        caches, counter = _caches(decoder, range(count)), _caches(decoder, [count])
        if not math.isfinite(longest := model["context_length"]):
            raise ModelError(
                f"{folder / FILE} has a context_length of {longest}. Give it a number."
            )
        context, chunk = _lengths(int(longest), context, chunk)
        shape = 1, int(decoder["num_key_value_heads"]), context, int(decoder["head_size"])
        vocabulary = int(model["vocab_size"])
        check_value_size(f"with --context {context}, each cache", shape, _FLOAT_BITS)
        check_value_size(
            f"with --prompt-chunk {chunk}, the output", (1, chunk, vocabulary), _FLOAT_BITS
        )
        place = folder, config, folder / decoder["filename"], vocabulary
        return Decoder(*place, inputs, outputs, caches, shape, chunk, counter)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ModelError(
            f"{folder / FILE} is not a decoder's configuration ({error!r}). Build the folder again."
        ) from None


def compiled_config(
    decoder: Decoder, files: Sequence[str], provider: Mapping[str, Any], padding: int
) -> dict[str, Any]:
    """A pipeline of the prompt's model and the step's, with a window sliding over the prompt."""
    config = copy.deepcopy(decoder.config)
    model, section = config["model"], config["model"]["decoder"]
    model |= {
        "type": "decoder-pipeline",
        "context_length": decoder.context,
        "pad_token_id": padding,
    }
    config.setdefault("search", {}).update(
        max_length=decoder.context, past_present_share_buffer=True
    )
    config["search"].pop("chunk_size", None)
    del section["filename"]
    section["num_hidden_layers"] += 1
    names = {
        role: name
        for role, name in decoder.inputs.items()
        if role not in ("attention_mask", "position_ids")
    }
    section["inputs"] = names | {
        "past_sequence_length": LAST_POSITION,
        "total_sequence_length": CONTEXT,
    }
    section["session_options"] = {
        "log_id": "onnxruntime-genai",
        "provider_options": [provider] if provider else [],
    }
    section["sliding_window"] = {
        "window_size": decoder.chunk,
        "alignment": "left",
        "slide_key_value_cache": False,
        "slide_inputs": True,
    }
    caches = {**decoder.caches, **decoder.counter}
    ends = {
        "inputs": [decoder.inputs["input_ids"], LAST_POSITION, CONTEXT, *caches],
        "outputs": [decoder.outputs["logits"], *caches.values()],
    }
    prompt = {"filename": files[0], **ends, "run_on_token_gen": False}
    step = {"filename": files[1], **ends, "run_on_prompt": False}
    section["pipeline"] = [{"prompt": prompt, "step": step}]
    return config


def _caches(decoder: Mapping[str, Any], layers: Iterable[int]) -> dict[str, str]:
    inputs, outputs = decoder["inputs"], decoder["outputs"]
    return {
        inputs[f"past_{kind}_names"] % layer: outputs[f"present_{kind}_names"] % layer
        for layer in layers
        for kind in ("key", "value")
    }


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
