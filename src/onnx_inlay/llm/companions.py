"""The files that go with a compiled decoder: genai's config, the tokenizer and the licence."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from onnx_inlay.artifact.manifest import MANIFEST_KEY
from onnx_inlay.artifact.overwriting import (
    check_outputs,
    foreign_file_error,
    is_input,
    refuse_foreign_model,
)
from onnx_inlay.artifact.publishing import files_of, staged_model
from onnx_inlay.errors import InlayError
from onnx_inlay.formats import schema
from onnx_inlay.formats.source import Source
from onnx_inlay.llm import config
from onnx_inlay.llm.config import Decoder
from onnx_inlay.storage.stamps import file_digest

COMPANIONS_KEY = "onnx_inlay.companions"
"""In the first model's metadata: the digest of each companion, by name."""
_TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "tokenizer_module.json",
    "vocab.json",
)
_LICENCE = re.compile(
    r"(model[-_])?(licen[cs]e|notice|copying|use_policy)([-_][\w.-]+?)?(\.(md|txt|rst|pdf))?",
    re.IGNORECASE,
)


def files_in(decoder: Decoder) -> list[Path]:
    """List the source folder, with all that it holds and the model's weights."""
    model_files = files_of(Source.from_file(decoder.model))
    return [decoder.folder, *decoder.folder.iterdir(), *model_files]


@contextlib.contextmanager
def staged_folder(decoder: Decoder, model: Path) -> Iterator[Path]:
    """As `staged_model`, and add the tokenizer and the licence to what the block writes.

    The caller named only the folder, so nothing in it is replaced unless a compile wrote it.
    """
    copied = sorted(filter(_is_copied, decoder.folder.iterdir()))
    digests = {file.name: file_digest(file) for file in copied}
    check_outputs(model.parent, model)
    _refuse_foreign_files(model, digests)
    with staged_model(model) as path:
        yield path
        _refuse_foreign_files(model, digests)  # again, as a compile can take an hour
        for file in copied:
            shutil.copyfile(file, path.with_name(file.name))
        digests[config.FILE] = file_digest(path.with_name(config.FILE))
        _record(path, digests)
        stale = _written_earlier(model) - digests.keys()
    # genai would apply another model's chat template, if that were left.
    for file in map(model.with_name, stale):
        if not is_input(file):
            file.unlink(missing_ok=True)


def _is_copied(file: Path) -> bool:
    return file.is_file() and bool(file.name in _TOKENIZER_FILES or _LICENCE.fullmatch(file.name))


def _refuse_foreign_files(model: Path, digests: Mapping[str, str]) -> None:
    """Raise unless each file in the way is a compile's own, or would stay as it is."""
    model = Path(os.path.realpath(model.parent), model.name)
    refuse_foreign_model(model)
    ours = _written_earlier(model)
    # genai reads a tokenizer's file that is there, whether or not this model has one.
    for name in sorted({config.FILE, *_TOKENIZER_FILES, *digests} - ours):
        file = model.with_name(name)
        if file.exists() and not _has_digest(file, digests.get(name)):
            raise foreign_file_error(file)


def _written_earlier(model: Path) -> set[str]:
    """Name the files beside `model` that are still as its compile wrote them."""
    try:
        metadata = Source.from_file(model).outline.metadata
        if COMPANIONS_KEY not in metadata:
            return _unrecorded(model) if MANIFEST_KEY in metadata else set()
        recorded = dict(json.loads(metadata[COMPANIONS_KEY]))
    except (InlayError, ValueError, TypeError):
        return set()
    files = (file for file in model.parent.iterdir() if file.name in recorded)
    return {file.name for file in files if _has_digest(file, recorded[file.name])}


def _unrecorded(model: Path) -> set[str]:
    """Name genai's files in a folder from a release that kept no record of them."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        section = json.loads(model.with_name(config.FILE).read_bytes())["model"]["decoder"]
        if section["pipeline"][0]["prompt"]["filename"] == model.name:
            return {config.FILE, *_TOKENIZER_FILES}
    return set()


def _has_digest(file: Path, digest: str | None) -> bool:
    return file.is_file() and file_digest(file) == digest


def _record(path: Path, digests: Mapping[str, str]) -> None:
    model = schema.parse(path.read_bytes(), path.name)
    model.metadata_props.add(key=COMPANIONS_KEY, value=json.dumps(digests))
    path.write_bytes(model.SerializeToString())
