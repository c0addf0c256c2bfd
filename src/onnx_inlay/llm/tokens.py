"""What the folder's tokenizer says: a real text's ids, and an id that no prompt will hold."""

import json
from itertools import cycle, islice
from typing import Any

from onnx_inlay.errors import ModelError
from onnx_inlay.llm.config import Decoder

_TEXT = (
    "The river rises in the hills to the north of the town, and for most of the year it is no more "
    "than a stream that children can cross on stones. In spring the snow melts, and within a week "
    "the water covers the meadows on both sides. The farmers do not mind, because the mud that it "
    "leaves behind is the reason why their fields are the best in the valley. "
)


def sample_ids(decoder: Decoder) -> list[int]:
    """As many as the context holds."""
    ids = _tokenizer(decoder).encode(_TEXT).ids
    return [token % decoder.vocabulary for token in islice(cycle(ids), decoder.context)]


def padding_id(decoder: Decoder) -> int:
    """genai ends a prompt at its first padding token, which is often also the end of a turn."""
    model = decoder.config["model"]
    templates = [decoder.folder / name for name in ("chat_template.jinja", "tokenizer_config.json")]
    path = next((path for path in templates if path.is_file()), None)
    try:
        template = path.read_text("utf-8") if path else ""
    except UnicodeError:
        raise ModelError(f"{path} is not UTF-8, which genai needs. Save it as that.") from None
    ends = model.get("eos_token_id", [])
    in_use = {model.get("bos_token_id"), *(ends if isinstance(ends, list) else [ends])}
    added = json.loads((decoder.folder / "tokenizer.json").read_bytes()).get("added_tokens", ())
    spare = [
        token["id"] for token in added if token["special"] and token["content"] not in template
    ]
    candidates = (
        n for n in (model.get("pad_token_id"), *spare) if n is not None and n < decoder.vocabulary
    )
    return int(next((n for n in candidates if n not in in_use), decoder.vocabulary - 1))


def _tokenizer(decoder: Decoder) -> Any:
    from tokenizers import Tokenizer

    path = decoder.folder / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # it raises nothing narrower
        raise ModelError(f"{path} cannot be read: {error}. Build the folder again.") from None
    # Version 1 needs this step, and genai's model builder installs an earlier one.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
