"""Fill the packed cache ahead, as when building a container's image."""

import os
import stat
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path

from onnx_inlay.artifact.publishing import files_of
from onnx_inlay.errors import OutputError
from onnx_inlay.formats.source import Source
from onnx_inlay.runtime.session import InferenceSession
from onnx_inlay.storage.store import Store


def warm_up(model: Path, *, exact: bool) -> str:
    with warnings.catch_warnings(action="ignore"):  # the error gives the same reason
        report = InferenceSession(model, exact=exact).memory_report()
    if report.cache == "unused":
        raise OutputError(f"{model} cannot be cached: {report.cache_reason}.")
    return "built" if report.cache == "built" else "cached already"


def share_if_public(models: Iterable[Path]) -> Path | None:
    """Root warms a cache for other users. It opens the folder if they may read the models."""
    files = (file for model in models for file in files_of(Source.from_file(model)))
    if sys.platform == "win32" or os.geteuid():
        return None
    if not all(file.stat().st_mode & stat.S_IROTH for file in files):
        return None
    store = Store()
    store.share()
    return store.root
