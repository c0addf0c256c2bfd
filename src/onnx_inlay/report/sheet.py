"""Lay text out for a terminal."""

import re
import textwrap
from collections.abc import Sequence
from typing import TypeVar

from onnx_inlay.report import phrases
from onnx_inlay.report.terminal import printable
from onnx_inlay.shell import FLAGS

_T = TypeVar("_T")
_WIDTH = 100
_STAND_IN = "\0"


class Sheet:
    """Lines for the terminal. It cuts long lists and texts short, and knows whether it has."""

    def __init__(self, most: int | None) -> None:
        """`most` is the entries to a list. None cuts nothing."""
        self.lines: list[str] = []
        self.is_cut, self._most = False, most

    def section(self, title: str, entries: Sequence[_T], most: int | None = None) -> Sequence[_T]:
        """Write its heading, and return the entries that are to follow."""
        shown = entries[: self._most and (most or self._most)]
        self.is_cut |= len(shown) < len(entries)
        part = f" (the first {len(shown)} of {len(entries)})" if len(shown) < len(entries) else ""
        self.lines += ["", printable(title + part)] if entries else []
        return shown

    def table(self, title: str, rows: Sequence[Sequence[str]]) -> None:
        """Write all the rows, in columns."""
        cells = [[*map(printable, row)] for row in self.section(title, rows, len(rows))]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        self.lines += ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

    def names(self, names: list[str], most: int = 1) -> str:
        most = most if self._most else len(names)
        self.is_cut |= len(names) > most
        return phrases.some(names, most)

    def add(self, text: str, indent: int = 0, most_lines: int | None = None) -> None:
        shown = wrap(text, indent, self._most and most_lines)
        self.is_cut |= shown != wrap(text, indent)
        self.lines.append(shown)

    def __str__(self) -> str:
        return "\n".join(self.lines)


def labelled(label: str, text: str, column: int) -> str:
    """Give a paragraph that starts at this column, with the label to its left."""
    return f"  {label}".ljust(column) + wrap(text, column).lstrip()


def wrap(text: str, indent: int = 0, most_lines: int | None = None) -> str:
    """A flag stays on one line with its value, however long that is, and is never cut off."""
    margin, flags = " " * indent, FLAGS.findall(text := printable(text))
    # Each run of flags is wrapped as a stand-in that fits a line. Printable text has no NUL.
    text = FLAGS.sub(lambda found: _STAND_IN * min(len(found[0]), _WIDTH - indent - 2), text)
    lines = textwrap.fill(
        text,
        _WIDTH,
        initial_indent=margin,
        subsequent_indent=margin,
        max_lines=None if flags else most_lines,
        placeholder=" ...",
        break_on_hyphens=False,
        break_long_words=not flags,
    )
    originals = iter(flags)
    return re.sub(f"{_STAND_IN}+", lambda _: next(originals), lines)
