"""The packed cache: a model as ONNX Runtime optimised and packed it, ready to be mapped."""

import contextlib
import os
import platform
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime as ort
from numpy._core._multiarray_umath import __cpu_features__

from onnx_inlay.formats.source import Source
from onnx_inlay.runtime.routes import PACKED_MODEL, PACKED_WEIGHTS, Layout, Route
from onnx_inlay.runtime.settings import Packing
from onnx_inlay.runtime.summary import Summary
from onnx_inlay.storage.stamps import digest
from onnx_inlay.storage.store import Entry, Store, key

_TOO_LARGE = "its entry would be larger than INLAY_CACHE_LIMIT"
_HARMLESS_VARIABLES = (
    "ORT_DISABLE_TELEMETRY",
    "ORT_INTER_OP_NUM_THREADS",
    "ORT_INTRA_OP_NUM_THREADS",
    "ORT_LOAD_CONFIG_FROM_MODEL",
)
_LEAST_SECONDS, _SLOWEST_BYTES, _SLOWEST_NODES = 60, 5e6, 100
"""A build gets a minute, and a second more for so many bytes and so many nodes."""


class NotCachedError(Exception):
    """Why this load goes without the cache. It ends up in the memory report."""


class PackedCache:
    """The entry for one model under one set of options."""

    def __init__(self, store: Store, source: Source, summary: Summary, packing: Packing) -> None:
        self._store, self._source, self._summary = store, source, summary
        self._packing = packing
        work = summary.weight_bytes / _SLOWEST_BYTES + summary.nodes / _SLOWEST_NODES
        self._time_limit = _LEAST_SECONDS + work
        self._name = self._key(summary.digest)
        self.entries_used: list[Path] = []

    def route(self) -> tuple[Route, bool]:
        """Find or build the entry. Also says whether this call built it."""
        entry, built = self._find(), False
        if entry is None and self._store.read_only:
            raise NotCachedError(
                f"{self._store.root} is read-only, and has no sound entry for this model, CPU, "
                "ONNX Runtime and options. Run `inlay cache warm` on a like machine"
            )
        if entry is None:
            try:
                with self._store.lock(self._name, 2 * self._time_limit):
                    if built := (entry := self._find()) is None:
                        entry = self._build()
                assert entry is not None
                self._store.evict(spare=entry.folder)
            except OSError as error:
                raise NotCachedError(f"the cache cannot be written: {error}") from None
        self.entries_used.append(entry.folder)
        if entry.data.get("as_exact"):
            self._packing = self._packing._replace(exact=True)
            self._name = self._key(self._summary.digest)
            return self.route()
        if refusal := entry.data.get("refusal"):
            raise NotCachedError(refusal)
        ranges = {os.path.realpath(entry.folder / PACKED_WEIGHTS): entry.data["ranges"]}
        layout = Layout(ranges, 0, entry.data["copies"], entry.data["nodes"])
        return Route(str(entry.folder / PACKED_MODEL), {}, layout, level=0), built

    def discard(self) -> bool:
        entry = self._store.get(self._name)
        return entry is None or self._store.discard(entry.folder)

    def _key(self, content: str) -> str:
        software = ort.get_build_info(), _environment()
        return key("packed", content, self._external(), self._packing, software, _machine())

    def _external(self) -> dict[str, str]:
        files = self._source.find(self._summary.external)
        return {location: self._store.fingerprint(path) for location, path in files.items()}

    def _traits(self, data: dict[str, Any]) -> list[str]:
        """The parts of the key, and why the entry is empty if it is, for `inlay cache list`."""
        traits = [
            f"ORT {ort.__version__} build {_tag(ort.get_build_info())}",
            f"CPU {platform.machine()} {_tag(_cpu_features())}",
            f"content {_tag([self._summary.digest, self._external()])}",
            *self._packing.differences(),
            *(f"${name} {_tag(value)}" for name, value in _environment().items()),
        ]
        if "ranges" not in data:
            traits.append(f"empty, as {data.get('refusal', 'the exact entry serves')}")
        return traits

    def _find(self) -> Entry | None:
        entry = self._store.get(self._name)
        limit_was_raised = entry and 0 < entry.data.get("needs", 0) <= self._store.limit
        return None if limit_was_raised else entry

    def _build(self) -> Entry:
        import shutil

        source, size = self._source, self._summary.weight_bytes
        if size > self._store.limit:
            raise NotCachedError(_TOO_LARGE)
        if shutil.disk_usage(self._store.root).free < size * (2 if source.path else 3):
            raise NotCachedError(f"the disk that holds {self._store.root} is too full")
        with self._store.scratch() as scratch:
            (folder := scratch / "entry").mkdir()
            if (path := source.path) is None:
                (path := scratch / "buffer").write_bytes(source.data)
            data = self._pack(path, folder)
            if self._key(self._store.fingerprint(path)) != self._name:
                raise NotCachedError("the model changed while its entry was being built")
            if (
                "ranges" in data
                and (needs := sum(file.stat().st_size for file in folder.iterdir()))
                > self._store.limit
            ):
                data = {"refusal": _TOO_LARGE, "needs": needs}
            if "ranges" not in data:  # published all the same, so that later loads don't try again
                for file in folder.iterdir():
                    file.unlink()
            _flush(folder)
            return self._store.publish(self._name, folder, source.given, data, self._traits(data))

    def _pack(self, path: Path, folder: Path) -> dict[str, Any]:
        """A child gives its memory back. Where none can start, this process does the work."""
        from onnx_inlay.isolation import ChildError, call_in_child
        from onnx_inlay.runtime.packed_entry import pack

        work = partial(pack, path, self._source.folder, self._packing, folder)
        try:
            return call_in_child(work, timeout=self._time_limit)
        except ChildError as error:
            if error.kind != "start":
                raise NotCachedError(f"building its entry failed: {error}") from None
        try:
            return work()
        except RuntimeError as error:
            raise NotCachedError(f"building its entry failed: {error}") from None


def _flush(folder: Path) -> None:
    """After a power cut, a file can have its size and times but not its bytes."""
    for path in folder.iterdir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _tag(value: object) -> str:
    """A few digits that tell values apart without showing them."""
    return digest(repr(value).encode())[:6]


def _environment() -> dict[str, str]:
    """Some of ONNX Runtime's variables change how weights are packed, and it lists none."""
    names = (name for name in os.environ if name.startswith(("ORT_", "MLAS_")))
    return {name: os.environ[name] for name in names if name not in _HARMLESS_VARIABLES}


def _machine() -> list[str]:
    """A graph saved for one kind of CPU gives wrong answers on another, without an error."""
    return [ort.__version__, platform.machine(), *_cpu_features()]


def _cpu_features() -> list[str]:
    traits = [os.environ.get("PROCESSOR_IDENTIFIER", "")]
    traits += (name for name, present in __cpu_features__.items() if present)
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open("rb") as lines:
        # NumPy doesn't know every extension that ONNX Runtime uses, such as AMX.
        flags = (line.decode() for line in lines if line.startswith((b"flags", b"Features")))
        traits.append(next(flags, ""))
    return traits
