"""A private folder of checked entries, published by rename and evicted least recently used."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from onnx_inlay._version import __version__
from onnx_inlay.errors import InputError
from onnx_inlay.storage.stamps import digest, file_digest, stamp

_LAYOUT = "inlay-1"
_MANIFEST = "manifest.json"
_DEFAULT_LIMIT = 20 << 30
_MOST_NOTES = 50_000
_SMALLEST_STAMPED = 1 << 16


class Entry(NamedTuple):
    folder: Path
    label: str
    """What it was made from, for people."""
    size: int
    used: float
    data: Any

    @property
    def kind(self) -> str:
        return self.folder.name.partition("-")[0]


def key(kind: str, *parts: object) -> str:
    """Name an entry. No release reads another's, so an old entry cannot be misread."""
    return f"{kind}-{digest(json.dumps([__version__, *parts], sort_keys=True).encode())}"


class Store:
    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        """Use `folder`, or else INLAY_CACHE_DIR, or else the user's cache folder."""
        if not (folder := folder or os.environ.get("INLAY_CACHE_DIR")):
            from platformdirs import user_cache_dir

            folder = user_cache_dir("onnx-inlay", appauthor=False)
        # All that we write and delete is in a subfolder, so any folder is safe to give.
        self.root = Path(folder).expanduser().absolute() / _LAYOUT
        limit = os.environ.get("INLAY_CACHE_LIMIT")
        self.limit = _parse_limit(limit) if limit else _DEFAULT_LIMIT

    def open(self) -> None:
        """Create the folder if need be. Raises `OSError` unless it is this user's alone."""
        self.root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.root.mkdir(mode=0o700, exist_ok=True)
        status = self.root.stat()
        if sys.platform != "win32" and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
            raise PermissionError(f"another user can write to {self.root}")
        for name in ("entries", "locks", "notes", "scratch"):
            (self.root / name).mkdir(mode=0o700, exist_ok=True)

    def recall(self, name: str) -> Any:
        """A small value left by `remember`, or None."""
        try:
            return _read_sealed(self.root / "notes" / name)
        except (OSError, ValueError):
            return None

    def remember(self, name: str, value: object) -> None:
        with contextlib.suppress(OSError):  # a note only saves time
            _write_sealed(self.root / "notes" / name, value)

    def fingerprint(self, path: Path) -> str:
        """A digest of the file's content, read again only when the file has been written to."""
        before = stamp(path)
        if before.size < _SMALLEST_STAMPED or not before.settled:
            return file_digest(path)
        name = key("stamp", *before)
        if (found := self.recall(name)) is None:
            found = file_digest(path)
            if stamp(path) == before:
                self.remember(name, found)
        return str(found)

    def get(self, name: str) -> Entry | None:
        """The entry, if it is there and every file in it is as it was published."""
        folder = self.root / "entries" / name
        try:
            manifest = _read_sealed(folder / _MANIFEST)
            if any(self.fingerprint(folder / f) != sum_ for f, sum_ in manifest["files"].items()):
                return None
        except (OSError, ValueError):
            return None
        with contextlib.suppress(OSError):  # a read-only cache still serves
            os.utime(folder)
        return Entry(folder, manifest["label"], manifest["size"], 0, manifest["data"])

    def publish(self, name: str, folder: Path, label: str, data: object) -> Entry:
        """Turn a folder in `scratch` into an entry. Call it while holding `lock(name)`."""
        files = list(folder.iterdir())
        size = sum(file.stat().st_size for file in files)
        sums = {file.name: self.fingerprint(file) for file in files}
        _write_sealed(
            folder / _MANIFEST, {"label": label, "size": size, "files": sums, "data": data}
        )
        self.discard(home := self.root / "entries" / name)
        return Entry(folder.rename(home), label, size, 0, data)

    def lock(self, name: str) -> contextlib.AbstractContextManager[object]:
        """Exclude other builders of this entry. The system releases it if its holder dies."""
        from filelock import FileLock

        return FileLock(self.root / "locks" / name, poll_interval=0.02)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A working folder. While it exists, entries used since it was made are not evicted."""
        folder = self.root / "scratch" / os.urandom(8).hex()
        try:
            with self.lock(folder.name):
                folder.mkdir()
                try:
                    (folder / "began").touch()
                    yield folder
                finally:
                    _remove(folder)
        finally:
            with contextlib.suppress(OSError):
                (self.root / "locks" / folder.name).unlink()

    def entries(self) -> list[Entry]:
        """Every entry, least recently used first."""
        found = []
        for folder in self.root.glob("entries/*"):
            with contextlib.suppress(OSError):  # evicted meanwhile
                size = sum(file.stat().st_size for file in folder.iterdir())
                try:
                    label = _read_sealed(folder / _MANIFEST)["label"]
                except (OSError, ValueError):
                    label = "(damaged)"
                found.append(Entry(folder, label, size, folder.stat().st_mtime, None))
        return sorted(found, key=lambda entry: entry.used)

    def evict(self, limit: int | None = None, *, spare: Path | None = None) -> list[Entry]:
        """Shrink to the limit, and sweep up after killed processes. Returns what was removed."""
        limit = self.limit if limit is None else limit
        in_use_since = self._sweep_scratch()
        entries = self.entries()
        excess = sum(entry.size for entry in entries) - limit
        removed = []
        for entry in entries:
            if (excess <= 0 and limit) or entry.used >= in_use_since:
                break
            if entry.folder != spare and self.discard(entry.folder):
                excess -= entry.size
                removed.append(entry)
        notes = list(self.root.glob("notes/*"))
        if not limit or len(notes) > _MOST_NOTES:
            for note in notes:
                note.unlink(missing_ok=True)
        return removed

    def discard(self, folder: Path) -> bool:
        """Live sessions keep their mappings. Windows refuses instead, and the entry stays whole."""
        grave = self.root / "scratch" / os.urandom(8).hex()
        try:
            folder.rename(grave)
        except OSError:
            return False
        _remove(grave)
        return True

    def _sweep_scratch(self) -> float:
        """Remove abandoned working folders. Returns when the oldest live one was made."""
        from filelock import FileLock, Timeout

        oldest = float("inf")
        for folder in self.root.glob("scratch/*"):
            lock = self.root / "locks" / folder.name
            with contextlib.suppress(FileNotFoundError):
                try:
                    with FileLock(lock, blocking=False):
                        _remove(folder)
                    lock.unlink()
                except Timeout:
                    oldest = min(oldest, (folder / "began").stat().st_mtime)
        return oldest


def _remove(folder: Path) -> None:
    import shutil  # here, because importing it takes a tenth of a small model's warm load

    shutil.rmtree(folder, ignore_errors=True)


def _parse_limit(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(?:I?B)?", text.strip().upper())):
        raise InputError(f"INLAY_CACHE_LIMIT is {text!r}. Give a size such as 500M or 20G.")
    return int(float(match[1]) * 2 ** (10 * " KMGT".index(match[2] or " ")))


def _write_sealed(path: Path, value: object) -> None:
    """JSON behind its own digest, so that a torn or damaged file is never believed."""
    text = json.dumps(value).encode()
    path.write_bytes(digest(text).encode() + b"\n" + text)


def _read_sealed(path: Path) -> Any:
    seal, _, text = path.read_bytes().partition(b"\n")
    if seal != digest(text).encode():
        raise ValueError(f"{path} is damaged")
    return json.loads(text)
