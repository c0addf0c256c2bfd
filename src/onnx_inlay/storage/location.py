"""Where the cache is, and how large it may grow."""

import os
import re
from pathlib import Path

from onnx_inlay.errors import InlayError, InputError

_DEFAULT_LIMIT = 20 << 30


class NoHomeError(InlayError, OSError):
    """There is no place for the cache."""


def cache_folder(given: str | os.PathLike[str] | None) -> Path:
    """The given one, or else INLAY_CACHE_DIR, or else the user's cache folder."""
    try:
        if not (folder := given or os.environ.get("INLAY_CACHE_DIR")):
            from platformdirs import user_cache_dir

            folder = user_cache_dir("onnx-inlay", appauthor=False)
        return Path(folder).expanduser().absolute()
    except (RuntimeError, KeyError):
        raise NoHomeError("this user has no home folder. Set INLAY_CACHE_DIR") from None


def cache_limit() -> int:
    if not (text := os.environ.get("INLAY_CACHE_LIMIT")):
        return _DEFAULT_LIMIT
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)I?B?", text.strip().upper())):
        raise InputError(f"INLAY_CACHE_LIMIT is {text!r}. Give a size such as 500M or 20G")
    return int(float(match[1]) * 2 ** (10 * " KMGT".index(match[2] or " ")))
