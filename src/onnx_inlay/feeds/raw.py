"""Feeds as raw files for a program on a device, and what it writes back. See docs/formats.md."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.artifact.overwriting import refuse_overwriting
from onnx_inlay.errors import InputError, OutputError
from onnx_inlay.feeds.interface import show_shape
from onnx_inlay.ort.sessions import Feed

INDEX, RUN = "feeds.json", "run.json"
_OURS = "input_*.raw", "output_*.raw", RUN
_SAVE = "Write the feeds with `inlay verify --save-feeds`."
_RUN = "Run the feeds on the device, and copy the whole folder back."


class RawFeed(NamedTuple):
    model: str
    """The file of the variant that takes it."""
    label: str
    inputs: Feed


class Index(NamedTuple):
    artifact: str | None
    """A digest of the one that the feeds were saved for."""
    feeds: list[RawFeed]


class Run(NamedTuple):
    """What a device may say of one feed, besides its outputs."""

    host: str | None = None
    chip: str | None = None
    latency_ms: float | None = None
    shapes: Sequence[Sequence[int]] | None = None


def files_in(folder: Path) -> list[Path]:
    """List the index, and each file that a feed or its run may have."""
    return [folder / INDEX, *(file for name in _OURS for file in folder.glob(f"[0-9]*/{name}"))]


def save_feeds(folder: Path, index: Index, loading: Mapping[str, Any]) -> None:
    """`loading` says how to open the artifact. What an earlier run left is removed."""
    for name, value in (item for feed in index.feeds for item in feed.inputs.items()):
        if not (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
            raise InputError(f"input {name!r} is not an array of numbers, so it has no raw form.")
    stale = [file for file in files_in(folder) if file.name != INDEX]
    for file in files_in(folder):
        refuse_overwriting(file)
    try:
        if (stale or (folder / INDEX).exists()) and not _is_an_index(folder / INDEX):
            raise OutputError(
                f"{folder} has files by the names that feeds take, and no earlier --save-feeds "
                "wrote them. Choose another folder."
            )
        for file in stale:
            file.unlink()
        rows = [_written(folder, number, feed) for number, feed in enumerate(index.feeds)]
        record = {"format": 1, "artifact": index.artifact, **loading, "feeds": rows}
        text = json.dumps(record, indent=1, ensure_ascii=False)
        (folder / INDEX).write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise OutputError(f"cannot write {error.filename or folder}: {error.strerror}.") from None


def read_index(folder: Path, first_model: str) -> Index:
    with _reading(folder / INDEX, _SAVE):
        record = json.loads((folder / INDEX).read_bytes())
        feeds = [
            RawFeed(
                str(row.get("model", first_model)),
                str(row.get("label", f"feed {number}")),
                {each["name"]: _input(folder, each) for each in row["inputs"]},
            )
            for number, row in enumerate(record["feeds"])
        ]
        if not feeds:
            raise ValueError("it lists no feed")
        return Index(record.get("artifact"), feeds)


def read_run(folder: Path, number: int) -> Run:
    if not (path := folder / str(number) / RUN).exists():
        return Run()
    with _reading(path, _RUN):
        record = json.loads(path.read_bytes())
        times, shapes = [*map(float, record.get("latencies_ms", ()))], record.get("shapes")
        if not all(0 <= time < math.inf for time in times):
            raise ValueError("a latency is no time")
        return Run(
            record.get("host") if record.get("host") in ("npu", "emulator") else None,
            str(record["chip"]) if record.get("chip") else None,
            median(times) if times else None,
            shapes and [[int(size) for size in shape] for shape in shapes],
        )


def read_output(folder: Path, number: int, position: int, dtype: str, shape: Sequence[int]) -> Any:
    path = folder / str(number) / f"output_{position}.raw"
    with _reading(path, _RUN):
        return _array(path, dtype, shape, _RUN)


def _written(folder: Path, number: int, feed: RawFeed) -> dict[str, Any]:
    (folder / str(number)).mkdir(parents=True, exist_ok=True)
    inputs = []
    for position, (name, array) in enumerate(feed.inputs.items()):
        file = f"{number}/input_{position}.raw"
        (folder / file).write_bytes(array.astype(array.dtype.newbyteorder("<")).tobytes())
        inputs.append({"name": name, "dtype": array.dtype.name, "shape": array.shape, "file": file})
    return {"model": feed.model, "label": feed.label, "inputs": inputs}


def _is_an_index(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return {"artifact", "feeds"} <= set(json.loads(path.read_bytes()))
    return False


def _input(folder: Path, described: Mapping[str, Any]) -> Any:
    path = folder / described["file"]
    if not path.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"{described['file']} is in another folder")
    with _reading(path, _SAVE):
        return _array(path, described["dtype"], described["shape"], _SAVE)


def _array(path: Path, dtype: str, shape: Sequence[int], cure: str) -> Any:
    kind, size = np.dtype(dtype), path.stat().st_size
    if size != (wanted := math.prod(shape) * kind.itemsize):
        raise InputError(
            f"{path} has {size:,} bytes, and {dtype} {show_shape(tuple(shape))} takes {wanted:,}. "
            + cure
        )
    return np.fromfile(path, kind.newbyteorder("<")).astype(kind).reshape(shape)


@contextlib.contextmanager
def _reading(path: Path, cure: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path} is missing. {cure}") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}). {cure}") from None
