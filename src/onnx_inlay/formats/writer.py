"""Write a model with its weights in an aligned side file."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from onnx_inlay.formats.outline import Weight
from onnx_inlay.formats.source import Source
from onnx_inlay.storage.stamps import digest, file_digest

_PAGE = 4096


def write_weights(source: Source, folder: Path, stem: str) -> tuple[bytes, Path | None]:
    """Stream the weights into a side file. Returns the model that refers to it, and its path."""
    (model,), side_file = write_shared_weights([source], folder, stem)
    return model, side_file


def write_shared_weights(
    sources: Sequence[Source], folder: Path, stem: str
) -> tuple[list[bytes], Path | None]:
    """As `write_weights`, for several models. Equal bytes are stored once."""
    by_content: dict[str, int] = {}
    offsets: dict[tuple[Source, Weight], int] = {}
    draft = folder / "weights.draft"
    with draft.open("wb") as file:
        for source in sources:
            for weight in (weight for weight in source.outline.weights if weight.depth is not None):
                content = digest(source.view(weight))
                if content not in by_content:
                    file.write(bytes(-file.tell() % _PAGE))
                    by_content[content] = file.tell()
                    file.write(source.view(weight))
                offsets[source, weight] = by_content[content]
    side_file = draft.replace(folder / side_file_name(stem, file_digest(draft), "weights"))

    def place(source: Source, weight: Weight) -> bytes:
        if weight.depth is None:
            return weight.holding(source.view(weight))
        return weight.at(side_file.name, offsets[source, weight])

    if not offsets:
        side_file.unlink()
    models = [source.outline.render(partial(place, source)) for source in sources]
    return models, side_file if offsets else None


def side_file_name(stem: str, content: str, suffix: str) -> str:
    """Named by content, so a new side file never overwrites one that an earlier model needs."""
    return f"{stem}.{content[:16]}.{suffix}"
