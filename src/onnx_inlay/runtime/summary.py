"""The little that a warm load needs to know about a model, so that it need not read the graph."""

from typing import NamedTuple

from onnx_inlay.artifact.manifest import MANIFEST_KEY
from onnx_inlay.formats.source import Source, needed_sizes
from onnx_inlay.storage.stamps import digest, stamp
from onnx_inlay.storage.store import Store, key


class Summary(NamedTuple):
    digest: str
    """Of the model's own bytes. Empty without a cache, where nothing is hashed."""
    external: dict[str, int]
    initializers: list[str]
    free_dims: list[tuple[str, str]]
    weight_bytes: int
    nodes: int
    manifest: str | None
    has_own_options: bool


def summarise(source: Source, store: Store | None) -> Summary:
    if store is None:
        return _read(source, "")
    before = source.path and stamp(source.path)
    content = store.fingerprint(source.path) if source.path else digest(source.data)
    if known := store.recall(name := note_name(content)):
        return Summary(*known)
    summary = _read(source, content)
    if before == (source.path and stamp(source.path)):
        store.remember(name, summary)
    return summary


def note_name(content: str) -> str:
    """The name of the note that holds the summary of the model with this digest."""
    return key("summary", content)


def _read(source: Source, content: str) -> Summary:
    outline = source.outline
    return Summary(
        content,
        needed_sizes(outline.weights),
        outline.initializers,
        outline.free_dims,
        sum(weight.size for weight in outline.weights) + sum(outline.inline_bytes.values()),
        outline.nodes,
        outline.metadata.get(MANIFEST_KEY),
        "ort_config" in outline.metadata,
    )
