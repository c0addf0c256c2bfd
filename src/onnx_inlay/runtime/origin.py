"""The files that a session was loaded from, so that another process can load the same model."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

from onnx_inlay.storage.stamps import Stamp, file_digest


class Origin(NamedTuple):
    stamps: list[Stamp]
    digests: list[str]

    @classmethod
    def of(cls, files: Mapping[Path, Stamp]) -> Self:
        return cls(list(files.values()), [file_digest(file) for file in files])

    def matches(self, files: Mapping[Path, Stamp]) -> bool:
        """Are these the same files, or copies of them, as on another machine?"""
        return list(files.values()) == self.stamps or self.of(files).digests == self.digests
