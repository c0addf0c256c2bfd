"""The texts that a decoder is calibrated on and judged by: the caller's, or else our own."""

from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.errors import InputError
from onnx_inlay.feeds.given import Inputs, evenly_spread
from onnx_inlay.llm import tokens
from onnx_inlay.llm.config import Decoder

_CALIBRATED, _JUDGED = 4096, 512
"""Tokens."""
_ROW = 256
"""Tokens. A text's first token takes huge values, so many short texts show more than a long one."""
_MOST_FILES, _MOST_CHARACTERS = 64, 100_000
_HELD_OUT = 4
"""One token in this many is not calibrated on, until there are enough to judge by."""
_BETWEEN_PASSAGES = "\n\n\n"


class Texts(NamedTuple):
    samples: Any
    """Rows of ids to calibrate on."""
    held_out: list[int]
    label: str
    """Of the text that is held out."""
    notes: list[str]


def text_files(inputs: Inputs | None) -> list[Path]:
    """List the files that were given, and those that are in the folders and are not hidden."""
    given = inputs if isinstance(inputs, Sequence) and not isinstance(inputs, str) else [inputs]
    files = []
    for each in filter(None, given):
        if isinstance(each, Mapping):
            raise InputError("a genai folder takes text files as its inputs, and no arrays.")
        if not (found := sorted(_visible_files(Path(each)))):
            trouble = "holds no files" if Path(each).exists() else "does not exist"
            raise InputError(f"{each} {trouble}. Give a text file, or a folder of them.")
        files += found
    return files


def read_texts(decoder: Decoder, files: Sequence[Path], padding: int) -> Texts:
    def ids(texts: Sequence[str]) -> list[list[int]]:
        return [[t for t in text if t != padding] for text in tokens.encoded(decoder, texts)]

    length = min(_ROW, decoder.context)
    own = _rows(ids(_shipped("calibration.txt").split(_BETWEEN_PASSAGES)), length)
    if not files:
        (held_out,) = ids([_shipped("held_out.txt")])
        samples = _with_turns(own, decoder, length)
        return Texts(samples, held_out[:_JUDGED], "a text of our own", [])

    texts = ids([_read(file) for file in evenly_spread(files, _MOST_FILES)])
    if (total := sum(map(len, texts))) < 2 * _HELD_OUT:
        raise InputError(f"--inputs hold only {total} tokens of text. Give a few pages, or none.")
    held_out = _taken_from_the_end(texts, min(total // _HELD_OUT, _JUDGED))
    rows, notes = _rows(texts, length), []
    if len(rows) * length < _CALIBRATED:
        notes.append(f"--inputs hold only {total:,} tokens, so calibration also read our own text.")
        rows += own[: _CALIBRATED // length - len(rows)]
    label = files[0].name if len(files) == 1 else f"{len(files):,} text files"
    return Texts(_with_turns(rows, decoder, length), held_out, f"the end of {label}", notes)


def _visible_files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield from filter(Path.is_file, [path])
        return
    for each in path.iterdir():
        if not (each.name.startswith(".") or (each.is_symlink() and each.is_dir())):
            yield from _visible_files(each)


def _read(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig") as opened:
            text = opened.read(_MOST_CHARACTERS)
    except UnicodeError:
        text = "\0"
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from None
    if "\0" in text:
        raise InputError(
            f"{file} is not text in UTF-8, which a genai folder takes as --inputs. Save it as that."
        )
    return text


def _shipped(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _taken_from_the_end(texts: list[list[int]], count: int) -> list[int]:
    taken: list[int] = []
    for text in reversed(texts):
        start = max(len(text) - (count - len(taken)), 0)
        taken[:0] = text[start:]
        del text[start:]
    return taken


def _rows(texts: Sequence[Sequence[int]], length: int) -> list[list[int]]:
    """Cut texts into rows. One that ends a text goes on with the next."""
    every, rows, offset = [*chain(*texts)], list[list[int]](), 0
    for text in texts:
        starts = range(offset, offset + len(text), length)
        whole = [start for start in starts if start + length // 2 <= offset + len(text)]
        rows += ([*islice(cycle(every), at, at + length)] for at in whole or starts[:1])
        offset += len(text)
    return evenly_spread(rows, _CALIBRATED // length)


def _with_turns(rows: Sequence[list[int]], decoder: Decoder, length: int) -> Any:
    """Let every other row start with a mark of the chat template, and have one in its middle."""
    samples, marks = np.array(rows, np.int64), tokens.template_ids(decoder)
    for row, first, middle in zip(samples[::2], cycle(marks), cycle(marks[::-1]), strict=False):
        row[1:] = row[:-1].copy()
        row[0], row[length // 2] = first, middle
    return samples
