"""Publish files atomically, and clear away the side files of a model that was replaced."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from onnx_inlay.artifact.manifest import MANIFEST_KEY, Manifest, waiting_name
from onnx_inlay.artifact.overwriting import is_input, refuse_overwriting
from onnx_inlay.errors import InlayError, OutputError
from onnx_inlay.formats.source import Source
from onnx_inlay.storage.stamps import file_digest

_BY_CONTENT = re.compile(r"[^/\\]+\.[0-9a-f]{16}\.(weights|bin)")


@contextlib.contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Give a path to write in place of `output`, with any side files beside it.

    They are moved in when the block ends well, the main file last. Until that one rename,
    whatever was at `output` stays whole.
    """
    with _only_writer(output), _staging(output) as path:
        yield path


@contextlib.contextmanager
def staged_model(output: Path) -> Iterator[Path]:
    """As `staged`, and then deletes the side files that only the replaced model needed."""
    if output.suffix.lower() == ".ort":  # ONNX Runtime goes by the name
        raise OutputError(f"the result is an .onnx model. Name it {output.with_suffix('.onnx')}.")
    with _only_writer(output):
        with _staging(output) as path:
            yield path
            replaced = _own_side_files(output)
        if replaced:
            _remove_unused(replaced - _own_side_files(output), output.parent)


@contextlib.contextmanager
def _only_writer(output: Path) -> Iterator[None]:
    from filelock import FileLock

    refuse_overwriting(output)
    try:
        if os.path.isdir(os.path.realpath(output)):  # noqa: PTH112
            raise IsADirectoryError(0, "it is a folder. Give the path of a file")
        lock = output.with_name(f".{output.name}.lock")
        output.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    lock.unlink()
    except OSError as error:
        raise OutputError(
            f"cannot write {output}: {error.strerror or error}. Anything there is unharmed."
        ) from error


@contextlib.contextmanager
def _staging(output: Path) -> Iterator[Path]:
    staging = output.with_name(f".{output.name}.staging")
    try:
        shutil.rmtree(staging, ignore_errors=True)  # left by a killed process
        staging.mkdir()
        yield staging / output.name
        _publish(staging, output)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _publish(staging: Path, output: Path) -> None:
    """The main file's rename decides. Files whose names the old model uses too wait until then."""
    for file in staging.iterdir():
        if not _BY_CONTENT.fullmatch(file.name):  # such a name stands for the same bytes
            refuse_overwriting(output.with_name(file.name))
    _finish_an_earlier_one(output)
    main, waiting = staging / output.name, list[Path]()
    try:
        for file in sorted(file for file in staging.iterdir() if file != main):
            final = output.with_name(file.name)
            waiting += [] if _BY_CONTENT.fullmatch(file.name) else [final]
            _move(file, waiting_name(final) if final in waiting else final)
        _move(main, output)
    finally:  # also at an interrupt, whichever side of that rename it comes
        for final in waiting:
            if main.exists():
                waiting_name(final).unlink(missing_ok=True)
            else:
                _move(waiting_name(final), final)


def _finish_an_earlier_one(output: Path) -> None:
    """It may have been killed with its variants still waiting."""
    with contextlib.suppress(InlayError, KeyError, FileNotFoundError):
        manifest = Manifest.loads(Source.from_file(output).outline.metadata[MANIFEST_KEY], "")
        for variant in manifest.variants[1:]:
            manifest.path_of(variant, output.parent).replace(output.with_name(variant.file))


def _remove_unused(stale: set[str], folder: Path) -> None:
    # A renamed copy of the replaced model may still use them.
    for sibling in folder.iterdir() if stale else ():
        if ".onnx" in sibling.name.lower() and sibling.name not in stale:
            stale -= _own_side_files(sibling)
    for file in (folder / name for name in stale if not is_input(folder / name)):
        with contextlib.suppress(OSError):  # Windows keeps a file that a session has open
            file.unlink()


def files_of(source: Source) -> list[Path]:
    """The model's own file, its external data and its contexts, as far as they exist."""
    names = {weight.location for weight in source.outline.weights if weight.location}
    model = Path(source.given)
    files = (model.parent / name for name in names | _own_side_files(model))
    return [model, *filter(os.path.isfile, files)]


def _own_side_files(model: Path, of: Manifest | None = None) -> set[str]:
    """Those that `side_file_name` named, and its other variants with theirs.

    `of` lists this model as a variant. It then counts itself, if it still is one.
    """
    try:
        source = Source.from_file(model)
        record = source.outline.metadata.get(MANIFEST_KEY)
        manifest = Manifest.loads(record, "") if record else None
        if of and not of.is_family(source):
            return set()
    except InlayError:
        return set()
    names = {*(manifest.files if manifest else ())}
    names.update(weight.location for weight in source.outline.weights if weight.location)
    own = {name for name in names if _BY_CONTENT.fullmatch(name)}
    if of:
        return own | {model.name}
    variants = manifest.variants[1:] if manifest else ()
    return own.union(*(_own_side_files(model.with_name(v.file), manifest) for v in variants))


def _move(file: Path, destination: Path) -> None:
    with file.open("rb+") as written:
        os.fsync(written.fileno())
    try:
        file.replace(destination)
    except PermissionError:
        # Windows will not replace a file that a session has mapped. The same bytes will do.
        if not destination.is_file() or file_digest(destination) != file_digest(file):
            raise
        file.unlink()
