"""A model in a file or a buffer, told apart by content, and the skeleton made from it."""

import mmap
import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from onnx_inlay.errors import ModelError
from onnx_inlay.formats.external import find_external
from onnx_inlay.formats.limits import MalformedError, UnsupportedError

if TYPE_CHECKING:
    from onnx_inlay.formats.outline import Outline, Weight

StrPath = str | os.PathLike[str]

_IMPOSTORS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model. Run `git lfs pull`",
    b"<": "is an HTML or XML page, not a model. Download the raw file, not the page that shows it",
    b"pk\x03\x04": "is a zip archive, such as a PyTorch checkpoint. Unpack it or export it to ONNX",
}


class Skeleton(NamedTuple):
    """A serialised ONNX model whose weights are ranges of the files in a folder."""

    model: bytes
    folder: Path


class Source:
    def __init__(self, given: Path | None, buffer: memoryview | None, folder: Path | None) -> None:
        self.name = str(given or "the model buffer")
        self.given = str(given.absolute()) if given else self.name
        """The name, still good if the working folder changes."""
        self.path = given and given.resolve()
        """The real file, with links followed."""
        self.folder = folder
        """Where external data is looked for."""
        self._buffer = buffer
        self._mappings: dict[Path, memoryview] = {}

    @classmethod
    def from_file(cls, path: StrPath, base_dir: StrPath | None = None) -> Self:
        given = Path(path)
        if given.is_dir():
            models = sorted(
                p.name for p in given.iterdir() if p.suffix.lower() in (".onnx", ".ort")
            )
            hint = f", such as {given / models[0]}" if models else ""
            raise ModelError(f"{given} is a folder. Give the path of a model file{hint}.")
        if not given.is_file():
            raise ModelError(f"{given} does not exist, or is not a file. Check the path.")
        return cls(given, None, Path(base_dir or given.parent).absolute())

    @classmethod
    def from_buffer(cls, buffer: bytes | memoryview, base_dir: StrPath | None = None) -> Self:
        folder = Path(base_dir).absolute() if base_dir is not None else None
        return cls(None, memoryview(buffer), folder)

    @property
    def data(self) -> memoryview:
        if self.path is not None:
            return self._mapping(self.path)
        if self._buffer is None:
            raise ModelError(
                "the model buffer was released after loading, and this needs it again. "
                "Create a new session, or load from a read-only buffer."
            )
        return self._buffer

    @cached_property
    def outline(self) -> "Outline":
        # Imported here because a warm load never reads the graph.
        from onnx_inlay.formats.onnx_reader import read_onnx
        from onnx_inlay.formats.ort_reader import is_ort, read_ort

        if not self.data:
            raise ModelError(f"{self.name} is empty. Download or export it again.")
        try:
            return read_ort(self.data) if is_ort(self.data) else read_onnx(self.data)
        except UnsupportedError as error:
            problem = f"cannot be read: {error}"
        except MalformedError as error:
            opening = bytes(self.data[:256]).lstrip(b"\xef\xbb\xbf \t\r\n").lower()
            other = "in a pre-release .ort format" if self.name.endswith(".ort") else "not a model"
            problem = next(
                (text for start, text in _IMPOSTORS.items() if opening.startswith(start)),
                f"is truncated, damaged or {other}: {error}. Download or export it again",
            )
        # Raised out here, so that the readers' frames do not keep the caller's buffer pinned.
        raise ModelError(f"{self.name} {problem}.")

    @cached_property
    def external_files(self) -> dict[str, Path]:
        return self.find(needed_sizes(self.outline.weights))

    def find(self, needed: Mapping[str, int]) -> dict[str, Path]:
        return find_external(needed, self.name, self.folder, self.path and self.path.parent)

    def file_of(self, weight: "Weight") -> Path | None:
        """None for a weight in the caller's buffer."""
        return self.path if weight.location is None else self.external_files[weight.location]

    def view(self, weight: "Weight") -> memoryview:
        file = self.file_of(weight)
        whole = self.data if file is None else self._mapping(file)
        return whole[weight.offset : weight.offset + weight.size]

    def skeleton(self, *, copy_own: bool = False) -> Skeleton:
        """Point at every weight that is in a file. The others become part of the graph.

        With `copy_own`, so do those in the model's own file, and only external data is pointed at.
        """
        files = {*self.external_files.values(), *filter(None, [self.path])}
        # ONNX Runtime refuses absolute locations, and links that leave the folder.
        folder = Path(os.path.commonpath([file.parent for file in files] or [Path.cwd()]))
        locations = {file: file.relative_to(folder).as_posix() for file in files}

        def place(weight: "Weight") -> bytes:
            file = self.file_of(weight)
            if file is None or weight.depth is None or (copy_own and weight.location is None):
                return weight.holding(self.view(weight))
            return weight.at(locations[file], weight.offset)

        return Skeleton(self.outline.render(place), folder)

    def forget(self) -> None:
        """Drop our mappings and all that was read from them."""
        self._mappings.clear()
        vars(self).pop("outline", None)
        vars(self).pop("external_files", None)

    def release_buffer(self) -> None:
        if self._buffer is not None:
            self._buffer.release()
        self._buffer = None

    def _mapping(self, path: Path) -> memoryview:
        if path not in self._mappings:
            if len(self._mappings) >= 64:  # each holds a descriptor, and files may be thousands
                self._mappings.clear()
            try:
                self._mappings[path] = map_file(path)
            except OSError as error:
                raise ModelError(f"{path} cannot be read: {error.strerror}.") from None
        return self._mappings[path]


def map_file(path: Path) -> memoryview:
    """The mapping ends with its last view."""
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return memoryview(b"")
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def needed_sizes(weights: Iterable["Weight"]) -> dict[str, int]:
    """How long each external file must be."""
    sizes: dict[str, int] = {}
    for weight in weights:
        if weight.location is not None:
            sizes[weight.location] = max(sizes.get(weight.location, 0), weight.offset + weight.size)
    return sizes
