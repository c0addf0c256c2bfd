"""Feeds in files: NumPy's `.npz` and `.npy`, and ONNX's test data. Nothing is ever unpickled."""

import contextlib
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnx_inlay.errors import InputError

Arrays = dict[str | int, Any]
"""By name, or by position where they have none."""

_NUMBERED = re.compile(r"input_(\d+)\.pb")
_UNREADABLE = (ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error)


def feed_paths(path: Path, names: list[str]) -> Iterator[Path]:
    """Each file or folder here that holds one feed. `names` are the model's inputs."""
    with _reading(path):
        if not path.is_dir() or any(_holds_an_input(file, names) for file in path.iterdir()):
            yield path
            return
        feeds = [
            each
            for each in sorted(path.glob("[!.]*"))
            if each.suffix.lower() in (".npz", ".npy") or each.name.startswith("test_data_set_")
        ]
    if not feeds:
        raise InputError(f"{path} holds no .npz, .npy or test_data_set_*. Give a folder of feeds.")
    for each in feeds:
        yield from feed_paths(each, names)


def read_feed(path: Path, names: list[str]) -> Arrays:
    with _reading(path):
        return _read_folder(path, names) if path.is_dir() else _read_file(path, names)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{error.filename or path} cannot be read: {error.strerror or error}."
        ) from None


def write_feed(path: Path, arrays: Mapping[str, Any]) -> None:
    # `numpy.savez` would take a tensor named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in arrays.items():
            array = np.asarray(value)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                plain = array.astype(str) if array.dtype == object else array
                np.lib.format.write_array(member, plain, allow_pickle=False)


def _read_file(path: Path, names: list[str]) -> Arrays:
    if path.suffix.lower() == ".pb":
        return _read_tensor(path, 0, names)
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except _UNREADABLE as error:
        cause = "it holds something else" if "pickle" in str(error) else error
        raise InputError(
            f"{path} is not an .npz or .npy file of plain arrays ({cause}). "
            "Write one with numpy.savez(file, name=array), with strings as dtype=str."
        ) from None
    if any(not re.fullmatch(r"arr_\d+", name) or name in names for name in arrays):
        return {**arrays}
    if path.stem in names and len(arrays) == 1:
        return {path.stem: arrays.popitem()[1]}
    if len(arrays) > 1 or len(names) > 1:
        raise InputError(
            f"{path} does not name its arrays, and the model takes {', '.join(map(repr, names))}. "
            "Write it with numpy.savez(file, name=array)."
        )
    return {0: arrays.popitem()[1]} if arrays else {}


def _holds_an_input(file: Path, names: list[str]) -> bool:
    is_named = file.suffix == ".npy" and file.stem in names and len(names) > 1
    return is_named or bool(_NUMBERED.fullmatch(file.name))


def _read_folder(folder: Path, names: list[str]) -> Arrays:
    """One feed, with a file for each input."""
    arrays: Arrays = {}
    for file in (file for file in sorted(folder.iterdir()) if _holds_an_input(file, names)):
        if numbered := _NUMBERED.fullmatch(file.name):
            arrays |= _read_tensor(file, int(numbered[1]), names)
        else:
            arrays |= _read_file(file, names)
    return arrays


def _read_tensor(path: Path, position: int, names: list[str]) -> Arrays:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        tensor = onnx.load_tensor(path, "protobuf")
        array = onnx.numpy_helper.to_array(tensor, str(path.parent))
    except (DecodeError, KeyError, onnx.checker.ValidationError, *_UNREADABLE) as error:
        raise InputError(f"{path} is not a tensor ({error}). Save the feed as an .npz.") from None
    return {tensor.name if tensor.name in names else position: array}
