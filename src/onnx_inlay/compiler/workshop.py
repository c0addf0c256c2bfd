"""All that the compiler asks of a target or the CPU: in child processes, and never twice."""

import contextlib
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import onnxruntime as ort

from onnx_inlay.compiler.ir.pieces import Piece
from onnx_inlay.errors import InputError, OutputError, TargetError
from onnx_inlay.formats import schema
from onnx_inlay.formats.source import Skeleton, StrPath
from onnx_inlay.isolation import ChildError, Workers
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed, literal_options, run_feeds
from onnx_inlay.storage.store import Entry, Store, key
from onnx_inlay.targets.protocol import Group, Host, Target, node_position

_T = TypeVar("_T")
_R = TypeVar("_R")
Progress = Callable[[str, int, int], None]
"""Told the step, and how many of how many parts of it are done."""

_BUILT = "piece.onnx"
_PATIENCE = 600.0
"""The least time for work on the CPU, which a short limit for the target should not cut off."""
_FOREVER = 1e6
"""Seconds. Timers refuse much more."""
_NEARLY_FULL = 1 << 20


class Built(NamedTuple):
    model: Path
    fusions: list[Group]
    declined: list[int]
    """Nodes that the target accepted in the survey, but left out of this build."""
    added: list[str]
    """Ops that the target inserted and then left to the CPU."""


class Workshop:
    def __init__(
        self, target: Target, store: Store, timeout: float, jobs: int, progress: Progress
    ) -> None:
        self.target, self.store, self.progress = target, store, progress
        self._software = [target.name, target.soc, target.sdk_version, target.cache_key]
        self._software += [type(target).__qualname__, ort.__version__]
        timeout = min(timeout, _FOREVER)
        # Children that have loaded the plugin are kept for it.
        self._workers, self._cpu_workers = Workers(timeout), Workers(max(timeout, _PATIENCE))
        self._threads = ThreadPoolExecutor(jobs)
        self._patience = max(timeout, _PATIENCE)
        self._failed_builds: dict[str, ChildError] = {}
        self._host: Future[Host] = self._threads.submit(
            self._noted,
            self.name_for("host", platform.node()),
            lambda: self._workers.call_within(self._patience, target.check),
        )

    def close(self) -> None:
        self._workers.close()  # first, because the threads are waiting for them
        self._cpu_workers.close()
        self._threads.shutdown(cancel_futures=True)

    def each(self, step: str, work: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
        """Work on the items in parallel."""
        futures = [self._threads.submit(work, item) for item in items]
        if futures:
            self.progress(step, 0, len(futures))
        for done, future in enumerate(as_completed(futures), 1):
            future.result()
            self.progress(step, done, len(futures))
        return [future.result() for future in futures]

    def host(self) -> Host:
        """Raises `TargetError` if the target cannot start."""
        try:
            return self._host.result()
        except ChildError as error:
            raise TargetError(
                f"the {self.target.name} target cannot start for {self.target.soc}: "
                f"{plain_message(error)}. `inlay doctor` checks the installation."
            ) from None

    def on_cpu(self, function: Callable[..., _R], *args: object) -> _R:
        return self._cpu_workers.call(function, *args)

    def survey(self, piece: Piece) -> list[Group]:
        def ask() -> list[Any]:
            return _plain(self._workers.call(self.target.survey, piece.skeleton))

        return _in_graph(self._noted(self.name_for("survey", piece.digest), ask), piece)

    def build(self, piece: Piece) -> Built:
        name = self.name_for("piece", piece.digest)
        if name in self._failed_builds:
            raise self._failed_builds[name]

        def make(folder: Path) -> list[Any]:
            return _plain(self._workers.call(self.target.build, piece.skeleton, folder / _BUILT))

        try:
            entry = self.entry(name, f"{len(piece.nodes)} nodes for {self.target.soc}", make)
        except ChildError as error:
            self._failed_builds[name] = error
            raise
        model = entry.folder / _BUILT
        if not model.exists():  # ONNX Runtime writes nothing where a provider takes nothing
            return Built(model, [], piece.nodes, [])
        built = schema.parse(model.read_bytes()).graph.node
        left = [(node_position(n.name), n.op_type) for n in built if n.op_type != "EPContext"]
        declined = [piece.nodes[position] for position, _ in left if position is not None]
        added = [op_type for position, op_type in left if position is None]
        return Built(model, _in_graph(entry.data, piece), declined, added)

    def run(self, model: Path, feeds: Sequence[Feed]) -> list[Feed]:
        return self._workers.call(self.target.run, model, feeds)

    def run_afresh(self, model: Path, feeds: Sequence[Feed]) -> list[Feed]:
        self._workers.end_idle()
        return self._workers.call_within(self._patience, self.target.run, model, feeds)

    def run_on_cpu(
        self, skeleton: Skeleton, feeds: Sequence[Feed], *, optimise: bool = False
    ) -> list[Feed]:
        """With no feeds, this only checks that the CPU has every kernel."""
        return self.on_cpu(_run_on_cpu, skeleton, feeds, optimise)

    def entry(self, name: str, label: str, make: Callable[[Path], object]) -> Entry:
        """The cache's entry, which `make` fills if need be. What it returns is the entry's data."""
        store = self.store
        if found := store.get(name):
            return found
        try:
            with store.lock(name), store.scratch() as scratch:
                if found := store.get(name):
                    return found
                (folder := scratch / "entry").mkdir()
                try:
                    data = make(folder)
                finally:  # native code may blame a node for a full disk, or write half a file
                    if shutil.disk_usage(folder).free < _NEARLY_FULL:
                        raise OSError("the disk is full")
                return store.publish(name, folder, label, data)
        except OSError as error:
            raise OutputError(
                f"cannot write to the cache in {store.root}: {error.strerror or error}. "
                "Free some space, or set INLAY_CACHE_DIR to another folder."
            ) from None

    def name_for(self, kind: str, *parts: object) -> str:
        return key(kind, self._software, *parts)

    def _noted(self, name: str, find: Callable[[], Any]) -> Any:
        if (found := self.store.recall(name)) is None:
            self.store.remember(name, found := find())
        return found


@contextlib.contextmanager
def open_workshop(
    target: Target, cache: bool | StrPath, timeout: float, jobs: int, progress: Progress | None
) -> Iterator[Workshop]:
    """Where the cache is off or cannot be written, a temporary one stands in."""
    if not (timeout > 0 and jobs > 0):
        raise InputError(f"timeout is {timeout} and jobs is {jobs}. Both must be above zero.")
    with contextlib.ExitStack() as stack:
        store = None
        if cache:
            with contextlib.suppress(OSError):
                (lasting := Store(None if cache is True else cache)).open()
                stack.callback(_trim, lasting)
                stack.enter_context(lasting.scratch())  # keeps our entries from being evicted
                store = lasting
        if store is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            (store := Store(folder)).open()
        workshop = Workshop(target, store, timeout, jobs, progress or (lambda *_: None))
        stack.callback(workshop.close)
        yield workshop


def _trim(store: Store) -> None:
    with contextlib.suppress(OSError):
        store.evict()


def _plain(groups: Sequence[Group]) -> list[Any]:
    return [(group.nodes, group.fusion, group.refusal) for group in groups]


def _in_graph(groups: Sequence[Any], piece: Piece) -> list[Group]:
    return [
        Group(tuple(sorted(piece.nodes[position] for position in positions)), fusion, refusal)
        for positions, fusion, refusal in groups
    ]


def _run_on_cpu(skeleton: Skeleton, feeds: Sequence[Feed], optimise: bool) -> list[Feed]:
    options = literal_options(skeleton)
    if optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    return run_feeds(ort.InferenceSession(skeleton.model, options, enable_fallback=False), feeds)
