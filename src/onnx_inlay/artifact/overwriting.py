"""Keep a command from writing over what it reads, or over a file that nobody named to it."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path

from onnx_inlay.errors import InlayError, OutputError
from onnx_inlay.formats.source import Source, StrPath

_OUR_METADATA = "onnx_inlay."
_protected: ContextVar[tuple[Path, ...]] = ContextVar("protected", default=())


@contextlib.contextmanager
def protecting(inputs: Iterable[Path]) -> Iterator[None]:
    """Within the block, no publishing replaces or deletes these files.

    Side files get their names deep in a compile, so the check is made where all are moved in.
    """
    token = _protected.set((*_protected.get(), *inputs))
    try:
        yield
    finally:
        _protected.reset(token)


def is_input(path: Path, inputs: Iterable[Path] = ()) -> bool:
    """Say whether this is a protected file or one of `inputs`, however either is spelt."""
    identity = _identity(_real(path))
    return identity is not None and identity in map(_identity, (*inputs, *_protected.get()))


def refuse_overwriting(output: Path, inputs: Iterable[Path] = ()) -> None:
    """Raise if `output` is a protected file or one of `inputs`."""
    if is_input(output, inputs):
        raise OutputError(f"{output} is also an input. Choose another output path.")


def check_outputs(*outputs: Path | None) -> None:
    """Raise if any of these is an input, or if two of them are one file."""
    seen: set[Path] = set()
    for output in filter(None, outputs):
        refuse_overwriting(output)
        if _real(output) in seen:
            raise OutputError(
                f"{output} is also another output, and would be written twice. Rename one."
            )
        seen.add(_real(output))


def check_variants(*families: Sequence[Path]) -> None:
    """Check the files of several models' variants. The caller named only the first of each."""
    check_outputs(*(path for family in families for path in family))
    for family in families:
        for path in family[1:]:
            refuse_foreign_model(path)


def refuse_foreign_model(path: Path) -> None:
    """Raise if there is anything at `path` but a model that a compile wrote."""
    if not _real(path).exists():
        return
    with contextlib.suppress(InlayError):
        metadata = Source.from_file(_real(path)).outline.metadata
        if any(key.startswith(_OUR_METADATA) for key in metadata):
            return
    raise foreign_file_error(path)


def foreign_file_error(path: Path) -> OutputError:
    return OutputError(
        f"{path} would be replaced, and it is not as an earlier compile wrote it. "
        "Move or delete it, or choose another output path."
    )


def output_file(given: StrPath) -> Path:
    """Return the path of a file to write. `Path` alone would drop the slash of "out/"."""
    if os.path.basename(given) in ("", os.curdir, os.pardir):  # noqa: PTH119
        raise OutputError(
            f"cannot write {os.fspath(given)!r}: it is a folder. Give the path of a file in it."
        )
    return Path(given)


def _real(path: Path) -> Path:
    """Resolve a path as it will be once its folders are made, as for "new/../model.onnx"."""
    return Path(os.path.realpath(path))


def _identity(path: Path) -> tuple[int, int] | Path | None:
    try:
        found = path.stat()
    except OSError:
        return None
    # Some network drives number every file zero.
    return (found.st_dev, found.st_ino) if found.st_ino else _real(path)
