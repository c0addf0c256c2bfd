"""Feeds in files: NumPy's `.npz` and `.npy`, ONNX's test data, and pictures. None is unpickled."""

import contextlib
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnx_inlay.errors import InputError
from onnx_inlay.feeds.limits import check_value_size
from onnx_inlay.feeds.pictures import is_picture, open_picture

Arrays = dict[str | int, Any]
"""By name, or by position where they have none. A picture is a `PictureFile`."""

_NUMBERED = re.compile(r"input_(\d+)\.pb")
_SET = "test_data_set_"
_UNREADABLE = (ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error)


def feed_paths(path: Path, names: list[str], *, takes_pictures: bool = False) -> list[Path]:
    """List each file or folder here that holds one feed. `names` are the model's inputs.

    Unless it takes pictures, those that lie beside arrays are passed over.
    """
    with _reading(path):
        entries = sorted(os.listdir(path)) if path.is_dir() else None  # noqa: PTH208
    if entries is None or any(_holds_an_input(entry, names) for entry in entries):
        return [path]
    feeds = [path / entry for entry in entries if _is_a_feed(entry)]
    if takes_pictures or not feeds:
        feeds += (path / entry for entry in entries if is_picture(entry))
    if not feeds:
        raise InputError(
            f"{path} holds no .npz, .npy, picture or test_data_set_*. Give a folder of feeds."
        )
    return sorted(feeds)


def files_under(path: Path) -> Iterator[Path]:
    """Yield this path, and all below it that may be part of a feed."""
    yield path
    with contextlib.suppress(OSError):  # it is a file, or reading it will say what is wrong
        for entry in os.listdir(path):  # noqa: PTH208
            if entry.startswith(_SET):
                yield from files_under(path / entry)
            elif _is_a_feed(entry) or is_picture(entry) or _NUMBERED.fullmatch(entry):
                yield path / entry


def read_feed(path: Path, names: list[str]) -> Arrays:
    """Read a feed's arrays. `read_shapes` comes first, as it refuses those that are too large."""
    return _read(path, names, hollow=False)


def read_shapes(path: Path, names: list[str]) -> Arrays:
    """As `read_feed`, but read only the headers, and return hollow arrays."""
    return _read(path, names, hollow=True)


def hollow_array(shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
    """Make an array of zeros that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def _read(path: Path, names: list[str], hollow: bool) -> Arrays:
    with _reading(path):
        read = _read_folder if path.is_dir() else _read_file
        return read(path, names, hollow)


def _is_a_feed(name: str) -> bool:
    is_numpy = name.lower().endswith((".npz", ".npy"))
    return name.startswith(_SET) or (is_numpy and not name.startswith("."))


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


def _read_file(path: Path, names: list[str], hollow: bool) -> Arrays:
    if is_picture(path.name):
        return _read_picture(path, names)
    if path.suffix.lower() == ".pb":
        return _read_tensor(path, 0, names, hollow)
    try:
        arrays = _read_numpy(path, _read_header if hollow else _read_array)
    except InputError:
        raise
    except (*_UNREADABLE, RuntimeError, tokenize.TokenError) as error:
        cause = "it holds something else" if re.search("pickle|magic", str(error)) else error
        raise InputError(
            f"{path} is not an .npz or .npy file of plain arrays ({cause}). "
            "Write one with numpy.savez(file, name=array), with strings as dtype=str."
        ) from None
    if any(not re.fullmatch(r"arr_\d+", name) or name in names for name in arrays):
        return dict(arrays.items())
    if path.stem in names and len(arrays) == 1:
        return {path.stem: arrays.popitem()[1]}
    if len(arrays) > 1 or len(names) > 1:
        raise InputError(
            f"{path} does not name its arrays, and the model takes {', '.join(map(repr, names))}. "
            "Write it with numpy.savez(file, name=array)."
        )
    return {0: arrays.popitem()[1]} if arrays else {}


def _read_picture(path: Path, names: list[str]) -> Arrays:
    if path.stem in names:
        return {path.stem: open_picture(path)}
    if len(names) > 1:
        raise InputError(
            f"{path} is one picture, and the model takes {', '.join(map(repr, names))}. Fix the "
            "others with --const, or give a folder with a picture or an .npy named after each."
        )
    return {0: open_picture(path)}


def _read_numpy(path: Path, read: Callable[[IO[bytes], str], Any]) -> dict[str, Any]:
    """Read each array of an `.npz`, or the one of an `.npy`, which is named as `savez` would."""
    with path.open("rb") as file:
        if file.peek(2)[:2] != b"PK":
            return {"arr_0": read(file, str(path))}
        arrays = {}
        with zipfile.ZipFile(file) as archive:
            for member in archive.namelist():
                name = member.removesuffix(".npy")
                with archive.open(member) as stream:
                    arrays[name] = read(stream, f"in {path}, {name!r}")
        return arrays


def _read_array(stream: IO[bytes], _what: str) -> Any:
    return np.lib.format.read_array(stream, allow_pickle=False)


def _read_header(stream: IO[bytes], what: str) -> Any:
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    if dtype.hasobject:
        raise ValueError("its objects are pickled")
    check_value_size(what, shape, 8 * dtype.itemsize)
    return hollow_array(shape, dtype)


def _holds_an_input(file: str, names: list[str]) -> bool:
    is_one_value = file.endswith(".npy") or is_picture(file)
    is_named = is_one_value and file.rpartition(".")[0] in names and len(names) > 1
    return is_named or bool(_NUMBERED.fullmatch(file))


def _read_folder(folder: Path, names: list[str], hollow: bool) -> Arrays:
    """Read one feed, which has a file for each input or one for them all."""
    arrays: Arrays = {}
    files = [file for file in sorted(folder.iterdir()) if _holds_an_input(file.name, names)]
    if not files:
        (only, *others) = feed_paths(folder, names)
        if others:
            raise InputError(f"{folder} holds several feeds. Give it an --inputs of its own.")
        return _read(only, names, hollow)
    for file in files:
        if numbered := _NUMBERED.fullmatch(file.name):
            arrays |= _read_tensor(file, int(numbered[1]), names, hollow)
        else:
            arrays |= _read_file(file, names, hollow)
    return arrays


def _read_tensor(path: Path, position: int, names: list[str], hollow: bool) -> Arrays:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        tensor = onnx.load_tensor(path, "protobuf")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        check_value_size(str(path), tensor.dims, 8 * dtype.itemsize)
        if hollow:
            array = hollow_array(tuple(tensor.dims), dtype)
        else:
            array = onnx.numpy_helper.to_array(tensor, str(path.parent))
    except InputError:
        raise
    except (DecodeError, KeyError, onnx.checker.ValidationError, *_UNREADABLE) as error:
        raise InputError(f"{path} is not a tensor ({error}). Save the feed as an .npz.") from None
    return {tensor.name if tensor.name in names else position: array}
