"""Fill the packed cache ahead, as when building a container's image."""

import os
import stat
import sys
import warnings
from pathlib import Path

from onnx_inlay.errors import OutputError
from onnx_inlay.runtime.session import InferenceSession
from onnx_inlay.runtime.summary import note_name
from onnx_inlay.storage.store import Store

_ALL_READ = stat.S_IRGRP | stat.S_IROTH
_ALL_ENTER = stat.S_IXGRP | stat.S_IXOTH


def warm_up(model: Path, *, exact: bool) -> str:
    """Build a model's entry, and say whom it serves. Root shares the entry of a public model."""
    store = Store()
    new_folders = [folder for folder in store.root.parents if not folder.exists()]
    with warnings.catch_warnings(action="ignore"):  # the error gives the same reason
        loaded = InferenceSession(model, cache=True, exact=exact)._loaded
    assert loaded is not None
    if loaded.entry is None:
        raise OutputError(f"{model} cannot be cached: {loaded.cache_reason}.")
    outcome = "built" if loaded.cache == "built" else "cached already"
    if sys.platform == "win32" or os.geteuid():
        return outcome
    cache_folder = store.root.parent.resolve()
    if not all(_is_public(file.resolve(), cache_folder) for file in loaded.stamps):
        return f"{outcome}, for root alone, as other users cannot read the model"
    for entry in loaded.entries_used:
        store.share(entry, notes=[note_name(loaded.summary.digest)])
    for folder in new_folders:
        folder.chmod(folder.stat().st_mode | _ALL_ENTER)
    for folder in (cache_folder, *cache_folder.parents):
        if not _allows(folder, _ALL_ENTER):
            return f"{outcome}, for those who can enter {folder}, which is not open to every user"
    return f"{outcome}, for every user"


def _is_public(file: Path, cache_folder: Path) -> bool:
    """Can whoever gets as far as the cache's folder read this file too?"""
    folders = set(file.parents) - set(cache_folder.parents)
    return _allows(file, _ALL_READ) and all(_allows(folder, _ALL_ENTER) for folder in folders)


def _allows(path: Path, permissions: int) -> bool:
    return path.stat().st_mode & permissions == permissions
