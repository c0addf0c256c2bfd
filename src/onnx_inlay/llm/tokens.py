"""What the folder's tokenizer says: a text's ids, and an id that no prompt will hold."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from onnx_inlay.errors import ModelError
from onnx_inlay.llm.config import Decoder


def encoded(decoder: Decoder, texts: Iterable[str]) -> list[list[int]]:
    tokenizer = _tokenizer(decoder)
    return [[each % decoder.vocabulary for each in tokenizer.encode(text).ids] for text in texts]


def template_ids(decoder: Decoder) -> list[int]:
    """List the added tokens with which the chat template marks turns."""
    template = _template_text(decoder.folder)
    added = _json(decoder.folder / "tokenizer.json").get("added_tokens", ())
    return [each["id"] % decoder.vocabulary for each in added if each["content"] in template]


def padding_id(decoder: Decoder) -> int:
    """Choose the id with which genai pads a prompt, and at which it takes a prompt to end.

    The folder's own will often not do, as it also ends a turn or is a word.
    """
    template = _template_text(decoder.folder)
    _tokenizer(decoder)  # which refuses a damaged file
    tokenizer = _json(decoder.folder / "tokenizer.json")
    model = decoder.config["model"]
    ends = model.get("eos_token_id", [])
    in_use = {model.get("bos_token_id"), *(ends if isinstance(ends, list) else [ends])}
    candidates = [
        *_unassigned_ids(tokenizer, decoder),
        *_spare_special_ids(tokenizer, template, model.get("pad_token_id")),
    ]
    for token in candidates:
        if token < decoder.vocabulary and token not in in_use:
            return token
    raise ModelError(
        f"every token of {decoder.folder} can be part of a prompt, and genai needs one to pad "
        'with. List one that your prompts never hold under "added_tokens" in tokenizer.json, '
        'with "special": true.'
    )


def _unassigned_ids(tokenizer: dict[str, Any], decoder: Decoder) -> list[int]:
    """List the rows of the embedding that no text can give, from the last."""
    vocabulary = tokenizer["model"]["vocab"]
    # A Unigram model lists its tokens in the order of their ids.
    assigned = set(vocabulary.values() if isinstance(vocabulary, dict) else range(len(vocabulary)))
    assigned.update(token["id"] for token in tokenizer.get("added_tokens", ()))
    return sorted(set(range(decoder.vocabulary)) - assigned, reverse=True)


def _spare_special_ids(tokenizer: dict[str, Any], template: str, own: int | None) -> list[int]:
    """List the special tokens that a prompt holds only if its author spells them out.

    The folder's `own` padding comes first, and then the last, where reserved ones usually are.
    """
    model = tokenizer["model"]
    inserted = template + _as_text(tokenizer.get("post_processor"))
    spare = []
    for token in tokenizer.get("added_tokens", ()):
        is_unknown = token["content"] == model.get("unk_token") or token["id"] == model.get(
            "unk_id"
        )
        stands_for_text = not token["special"] or (is_unknown and not model.get("byte_fallback"))
        if not stands_for_text and token["content"] not in inserted:
            spare.append(token["id"])
    return sorted(spare, key=lambda token: (token != own, -token))


def _template_text(folder: Path) -> str:
    """Return all text that a chat template can add to a prompt, wherever the template is kept."""
    text = _text(folder / "chat_template.jinja") + _as_text(_json(folder / "chat_template.json"))
    settings = _json(folder / "tokenizer_config.json")
    text += _as_text(settings.get("chat_template"))
    # A template can also give a token by the name of its setting, such as `eos_token`.
    named = [value for name, value in settings.items() if name.endswith("_token") and name in text]
    return text + _as_text(named)


def _as_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(_text(path) or "{}"))
    except (ValueError, TypeError) as error:
        raise ModelError(f"{path} cannot be read: {error}. Build the folder again.") from None


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8") if path.is_file() else ""
    except UnicodeError:
        raise ModelError(f"{path} is not UTF-8, which genai needs. Save it as that.") from None


def _tokenizer(decoder: Decoder) -> Any:
    from tokenizers import Tokenizer

    path = decoder.folder / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # it raises nothing narrower
        raise ModelError(f"{path} cannot be read: {error}. Build the folder again.") from None
    # Version 1 needs this step, and genai's model builder installs an earlier one.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
