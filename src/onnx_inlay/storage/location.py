"""Where the cache is, and how large it may grow."""

import os
import re
import sys
from pathlib import Path

from onnx_inlay.errors import InlayError, InputError

_DEFAULT_LIMIT = 20 << 30


class NoHomeError(InlayError, OSError):
    """There is no place for the cache."""


def cache_folder(given: str | os.PathLike[str] | None) -> Path:
    """The given one, or else INLAY_CACHE_DIR, or else the user's cache folder."""
    try:
        folder = given or os.environ.get("INLAY_CACHE_DIR") or _usual_folder()
        return Path(folder).expanduser().absolute()
    except RuntimeError:
        raise NoHomeError("this user has no home folder. Set INLAY_CACHE_DIR") from None


def cache_limit() -> int:
    if not (text := os.environ.get("INLAY_CACHE_LIMIT")):
        return _DEFAULT_LIMIT
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)I?B?", text.strip().upper())):
        raise InputError(f"INLAY_CACHE_LIMIT is {text!r}. Give a size such as 500M or 20G")
    return int(float(match[1]) * 2 ** (10 * " KMGT".index(match[2] or " ")))


def _usual_folder() -> Path:
    """As platformdirs has it. Importing that would add a quarter to a warm load's time."""
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or "~/AppData/Local", "onnx-inlay", "Cache")
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or usual, "onnx-inlay")
