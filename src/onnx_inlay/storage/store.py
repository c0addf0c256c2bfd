"""A folder of checked entries, published by rename and evicted least recently used."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onnx_inlay._version import __version__
from onnx_inlay.storage import trust
from onnx_inlay.storage.location import cache_folder, cache_limit
from onnx_inlay.storage.media import temporary_folder
from onnx_inlay.storage.stamps import digest, file_digest, stamp

_LAYOUT = "inlay-1"
_MANIFEST = "manifest.json"
_MOST_NOTES = 50_000
_SMALLEST_STAMPED = 1 << 16


class Entry(NamedTuple):
    folder: Path
    label: str
    """What it was made from, for people."""
    size: int
    used: float
    data: Any
    traits: Sequence[str] = ()
    """What tells it apart from other entries with its label, for people."""

    @property
    def kind(self) -> str:
        return self.folder.name.partition("-")[0]

    @property
    def short_name(self) -> str:
        """The start of its key, as its folder's name shows it."""
        return self.folder.name.rpartition("-")[2][:8]


def key(kind: str, *parts: object) -> str:
    """Name an entry. No release reads another's, so an old entry cannot be misread."""
    return f"{kind}-{digest(json.dumps([__version__, *parts], sort_keys=True).encode())}"


class Store:
    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        # All that we write and delete is in a subfolder, so any folder is safe to give.
        self.root = cache_folder(folder) / _LAYOUT
        self.limit = cache_limit()
        self.read_only = self._shared = False

    def open(self) -> None:
        """Create the folder if need be. Raises `OSError` unless it can be read and trusted."""
        if not self.root.exists():
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        trust.require_trusted(self.root)
        if not trust.may(os.X_OK, self.root):
            raise PermissionError(
                f"this user cannot read {self.root}. Run `inlay cache warm` as root on a model "
                "that all can read, or set INLAY_CACHE_DIR to a folder of your own"
            )
        self._shared = trust.others_can_enter(self.root)
        self.read_only = not trust.may(os.W_OK, self.root)
        for name in () if self.read_only else ("entries", "locks", "notes", "scratch"):
            (self.root / name).mkdir(mode=0o700, exist_ok=True)

    def share(self, entry: Path, notes: Iterable[str] = ()) -> None:
        """Let other users read this entry and these notes. Nothing outside `root` is changed."""
        if not trust.others_can_enter(self.root / "notes"):  # until now, that guarded them all
            for note in self.root.glob("notes/*"):
                note.chmod(0o600)
        note_files = [self.root / "notes" / name for name in notes]
        for file in (*entry.iterdir(), *filter(Path.exists, note_files)):
            file.chmod(0o644)
        (self.root / "notes").chmod(0o711)
        for folder in (entry, entry.parent, self.root):
            folder.chmod(0o755)

    def recall(self, name: str) -> Any:
        """A small value left by `remember`, or None."""
        try:
            self._require_trusted(self.root / "notes", note := self.root / "notes" / name)
            return trust.read_sealed(note)
        except (OSError, ValueError):
            return None

    def remember(self, name: str, value: object) -> None:
        with contextlib.suppress(OSError):  # a note only saves time
            trust.write_sealed(self.root / "notes" / name, value)

    def fingerprint(self, path: Path) -> str:
        """A digest of the file's content, read again only when the file has been written to."""
        before = stamp(path)
        if before.size < _SMALLEST_STAMPED or not before.settled:
            return file_digest(path)
        name = key("stamp", *before)
        if found := self.recall(name):
            return str(found)
        if self.read_only:
            return _fingerprint_noted_elsewhere(path)
        found = file_digest(path)
        if stamp(path) == before:
            self.remember(name, found)
        return found

    def get(self, name: str) -> Entry | None:
        """The entry, if it is there and every file in it is as it was published."""
        folder = self.root / "entries" / name
        try:
            manifest = trust.read_sealed(folder / _MANIFEST)
            files = {folder / file: sum_ for file, sum_ in manifest["files"].items()}
            self._require_trusted(folder.parent, folder, folder / _MANIFEST, *files)
            if sum(file.stat().st_size for file in files) != manifest["size"]:
                return None
            if any(self.fingerprint(file) != sum_ for file, sum_ in files.items()):
                return None
        except (OSError, ValueError):
            return None
        with contextlib.suppress(OSError):  # a read-only cache still serves
            os.utime(folder)
        return Entry(folder, manifest["label"], manifest["size"], 0, manifest["data"])

    def is_damaged(self, entry: Entry) -> bool:
        """Read every byte, whatever the files' times say."""
        try:
            sums = trust.read_sealed(entry.folder / _MANIFEST)["files"]
            return any(file_digest(entry.folder / file) != sum_ for file, sum_ in sums.items())
        except (OSError, ValueError):
            return entry.folder.exists()  # or it was evicted meanwhile

    def publish(
        self, name: str, folder: Path, label: str, data: object, traits: Sequence[str] = ()
    ) -> Entry:
        """Turn a folder in `scratch` into an entry. Call it while holding `lock(name)`."""
        files = list(folder.iterdir())
        size = sum(file.stat().st_size for file in files)
        folder.chmod(0o700)  # until it is shared
        for file in files:
            trust.keep_others_from_writing(file)
        sums = {file.name: self.fingerprint(file) for file in files}
        traits = [f"onnx-inlay {__version__}", *traits]
        manifest = {"label": label, "size": size, "files": sums, "data": data, "traits": traits}
        trust.write_sealed(folder / _MANIFEST, manifest)
        self.discard(home := self.root / "entries" / name)
        return Entry(folder.rename(home), label, size, 0, data)

    def lock(self, name: str, timeout: float = -1) -> contextlib.AbstractContextManager[object]:
        """Exclude other builders of this entry. The system releases it if its holder dies."""
        from filelock import FileLock

        return FileLock(self.root / "locks" / name, timeout, poll_interval=0.02)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A working folder. While it exists, entries used since it was made are not evicted."""
        folder = self.root / "scratch" / os.urandom(8).hex()
        try:
            with self.lock(folder.name):
                folder.mkdir(mode=0o700)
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
                    manifest = trust.read_sealed(folder / _MANIFEST)
                except (OSError, ValueError):
                    manifest = {"label": "(damaged)"}
                used, traits = folder.stat().st_mtime, manifest.get("traits", ())
                found.append(Entry(folder, manifest["label"], size, used, None, traits))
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

    def _require_trusted(self, *paths: Path) -> None:
        for path in paths if self._shared else ():
            trust.require_trusted(path)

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


def _fingerprint_noted_elsewhere(path: Path) -> str:
    """A read-only store takes no notes, and an image's files get new stamps when unpacked."""
    with contextlib.suppress(OSError):
        if not (spare := _temporary_store()).read_only:
            return spare.fingerprint(path)
    return file_digest(path)


def _temporary_store() -> Store:
    folder = temporary_folder() / f"onnx-inlay-{trust.user_id()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    trust.require_trusted(folder)  # anyone can take a name there
    store = Store(folder)
    store.open()
    return store


def _remove(folder: Path) -> None:
    import shutil  # here, because importing it takes a tenth of a small model's warm load

    shutil.rmtree(folder, ignore_errors=True)
