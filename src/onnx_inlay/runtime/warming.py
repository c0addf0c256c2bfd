"""Fill the packed cache ahead, as when building a container's image."""

import os
import stat
import sys
import warnings
from pathlib import Path

from onnx_inlay.errors import OutputError
from onnx_inlay.runtime.session import InferenceSession
from onnx_inlay.storage.store import Store


def warm_up(model: Path, *, exact: bool) -> str:
    with warnings.catch_warnings(action="ignore"):  # the error gives the same reason
        loaded = InferenceSession(model, exact=exact)._loaded
    assert loaded is not None
    if loaded.entry is None:
        raise OutputError(f"{model} cannot be cached: {loaded.cache_reason}.")
    outcome, store = "built" if loaded.cache == "built" else "cached already", Store()
    if sys.platform == "win32" or os.geteuid():
        return outcome
    if not all(_is_public(file.resolve(), store.root.resolve()) for file in loaded.stamps):
        return f"{outcome}, for root alone, as other users cannot read the model"
    store.share(Path(loaded.entry).parent)
    return f"{outcome}, for every user"


def _is_public(file: Path, cache: Path) -> bool:
    """A folder that also holds the cache guards both alike."""
    folders = set(file.parents) - set(cache.parents)
    can_enter = all(folder.stat().st_mode & stat.S_IXOTH for folder in folders)
    return can_enter and bool(file.stat().st_mode & stat.S_IROTH)
