"""Store each prepared weight once, however many tensors and variants hold it."""

from collections.abc import Mapping
from pathlib import Path

from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import ModelProto, TensorProto
from onnx_inlay.formats.source import map_file
from onnx_inlay.storage.stamps import digest

Place = tuple[str, int]
"""A file and an offset."""

ELSEWHERE = "elsewhere:"
"""Marks a file of another entry of the cache."""
_COMPACT = "compact"
_PAGE = 4096


def content_digest(tensor: TensorProto, folder: Path) -> str:
    return digest(stored_bytes(tensor, folder))


def compact(
    model: ModelProto, folder: Path, contents: Mapping[str, str], earlier: Mapping[str, Place]
) -> dict[str, Place]:
    """Point at `earlier` and repeated contents, and return the place of each one that is kept.

    `contents` has the digest of each external initializer of the main graph.
    """
    tensors = [tensor for tensor in model.graph.initializer if tensor.name in contents]
    places = {contents[tensor.name]: _place(tensor) for tensor in tensors}
    if len(places) == len(tensors) and earlier.keys().isdisjoint(places):
        return places
    places.clear()
    with (folder / _COMPACT).open("wb") as file:
        for tensor in tensors:
            content = contents[tensor.name]
            if content not in earlier and content not in places:
                file.write(bytes(-file.tell() % _PAGE))
                places[content] = _COMPACT, file.tell()
                file.write(stored_bytes(tensor, folder))
            location, offset = places.get(content) or earlier[content]
            marked = location if content in places else ELSEWHERE + location
            for entry in tensor.external_data:
                entry.value = {"location": marked, "offset": str(offset)}.get(
                    entry.key, entry.value
                )
    used = {_place(tensor)[0] for tensor in schema.all_tensors(model.graph) if tensor.external_data}
    for file_path in folder.iterdir():
        if file_path.name not in used:
            file_path.unlink()
    return places


def locate(model: ModelProto, own_entry: str, other_entry: str | None) -> None:
    """Make each location relative to the folder that holds all entries."""
    for tensor in schema.all_tensors(model.graph):
        for entry in (entry for entry in tensor.external_data if entry.key == "location"):
            home = other_entry if entry.value.startswith(ELSEWHERE) else own_entry
            entry.value = f"{home}/{entry.value.removeprefix(ELSEWHERE)}"


def _place(tensor: TensorProto) -> Place:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return entries["location"], int(entries["offset"])


def stored_bytes(tensor: TensorProto, folder: Path) -> memoryview:
    location, start = _place(tensor)
    length = next(int(entry.value) for entry in tensor.external_data if entry.key == "length")
    return map_file(folder / location)[start : start + length]
