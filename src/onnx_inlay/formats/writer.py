"""Write a model with its weights in an aligned side file."""

from pathlib import Path

from onnx_inlay.formats.outline import Weight
from onnx_inlay.formats.source import Source
from onnx_inlay.storage.stamps import file_digest

_PAGE = 4096


def write_weights(source: Source, folder: Path, stem: str) -> tuple[bytes, Path | None]:
    """Stream the weights into a side file. Returns the model that refers to it, and its path."""
    offsets: dict[tuple[str | None, int, int], int] = {}
    draft = folder / "weights.draft"
    with draft.open("wb") as file:
        for weight in source.outline.weights:
            origin = (weight.location, weight.offset, weight.size)
            if weight.depth is not None and origin not in offsets:
                file.write(bytes(-file.tell() % _PAGE))
                offsets[origin] = file.tell()
                file.write(source.view(weight))
    side_file = draft.rename(folder / side_file_name(stem, file_digest(draft), "weights"))

    def place(weight: Weight) -> bytes:
        if weight.depth is None:
            return weight.holding(source.view(weight))
        return weight.at(side_file.name, offsets[weight.location, weight.offset, weight.size])

    if not offsets:
        side_file.unlink()
    return source.outline.render(place), side_file if offsets else None


def side_file_name(stem: str, digest: str, suffix: str) -> str:
    """Named by content, so a new side file never overwrites one that an earlier model needs."""
    return f"{stem}.{digest[:16]}.{suffix}"
