"""Name a run by its content, and keep its outputs in the cache."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnx_inlay.artifact.manifest import MANIFEST_KEY, Manifest
from onnx_inlay.compiler.execution import cache
from onnx_inlay.formats import schema
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.storage.stamps import digest
from onnx_inlay.storage.store import Store

_OUTPUTS = "outputs.npz"


def feeds_digest(feeds: Sequence[Feed]) -> str:
    return digest(repr(_described(feeds)).encode())


def artifact_digest(path: Path, store: Store) -> str:
    """Digest all that ONNX Runtime reads of an artifact: its model, and its side files."""
    model = schema.parse(path.read_bytes(), path.name)
    records = {entry.key: entry.value for entry in model.metadata_props}
    files = Manifest.loads(records[MANIFEST_KEY], path.name).files
    del model.metadata_props[:]
    contents = [store.fingerprint(path.with_name(name)) for name in sorted(files)]
    return digest(" ".join([digest(model.SerializeToString()), *contents]).encode())


def remembered(store: Store, name: str, run: Callable[[], list[Feed]]) -> list[Feed]:
    """Give the outputs that the cache has under this name, or else those of a run."""
    if entry := store.get(name):
        with np.load(entry.folder / _OUTPUTS) as archive:
            arrays = (archive[member] for member in archive.files)
            return [{each: next(arrays) for each in names} for names in entry.data]
    outputs = run()
    values = [value for feed in outputs for value in feed.values()]

    def save(folder: Path) -> list[list[str]]:
        np.savez(folder / _OUTPUTS, *values)
        return [list(feed) for feed in outputs]

    if all(map(_is_plain, values)):
        cache.entry(store, name, "the outputs of a run", save)
    return outputs


def _is_plain(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _described(value: Any) -> object:
    if _is_plain(value):
        return value.dtype.str, value.shape, digest(value.tobytes())
    if isinstance(value, Mapping):
        return [(key, _described(value[key])) for key in sorted(value)]
    if isinstance(value, list | tuple):
        return [_described(each) for each in value]
    return np.asarray(value).tolist()
