"""The compiler's side of the store: entries and notes that are made at most once."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from onnx_inlay.errors import OutputError
from onnx_inlay.formats.source import StrPath
from onnx_inlay.storage.store import Entry, Store

_NEARLY_FULL = 1 << 20


@contextlib.contextmanager
def open_store(cache: bool | StrPath) -> Iterator[Store]:
    """Where the cache is off or cannot be written, a temporary one stands in."""
    with contextlib.ExitStack() as stack:
        store = None
        if cache:
            with contextlib.suppress(OSError):
                lasting = Store(None if cache is True else cache)
                lasting.open()
                stack.callback(_trim, lasting)
                stack.enter_context(lasting.scratch())  # keeps our entries from being evicted
                store = lasting
        if store is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            store = Store(folder)
            store.open()
        yield store


def entry(store: Store, name: str, label: str, make: Callable[[Path], object]) -> Entry:
    """The store's entry, which `make` fills if need be. What it returns is the entry's data."""
    if found := store.get(name):
        return found
    try:
        with store.lock(name), store.scratch() as scratch:
            if found := store.get(name):
                return found
            folder = scratch / "entry"
            folder.mkdir()
            try:
                data = make(folder)
            finally:  # native code may blame a node for a full disk, or write half a file
                if shutil.disk_usage(folder).free < _NEARLY_FULL:
                    raise OSError("the disk is full")
            return store.publish(name, folder, label, data)
    except OSError as error:
        raise OutputError(
            f"cannot write to the cache in {store.root}: {error.strerror or error}. "
            "Free some space, or set INLAY_CACHE_DIR to another folder."
        ) from None


def noted(store: Store, name: str, find: Callable[[], Any]) -> Any:
    found = store.recall(name)
    if found is None:
        found = find()
        store.remember(name, found)
    return found


def _trim(store: Store) -> None:
    with contextlib.suppress(OSError):
        store.evict()
