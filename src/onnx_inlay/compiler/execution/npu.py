"""All that the compiler asks of a target: in child processes, and never twice."""

import contextlib
import logging
import math
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import onnxruntime as ort

from onnx_inlay.compiler.execution import cache, runs
from onnx_inlay.compiler.execution.built import Built, read_built
from onnx_inlay.compiler.ir.pieces import Piece
from onnx_inlay.errors import TargetError
from onnx_inlay.isolation import ChildError, Workers
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.storage.store import Store, key
from onnx_inlay.targets.abilities import Advises, Estimate, Estimates, Loads, SharesWeights
from onnx_inlay.targets.protocol import Group, Host, Target

_T = TypeVar("_T")
_R = TypeVar("_R")
_log = logging.getLogger(__name__)
_BUILT = "piece.onnx"


class Npu:
    """`timeout` is for one piece. Starting up and running a whole artifact get `patience`."""

    def __init__(
        self, target: Target, store: Store, timeout: float, patience: float, jobs: int
    ) -> None:
        self.target, self._store, self._patience = target, store, patience
        self._limits = timeout, patience, jobs
        self._software = [target.name, target.soc, target.sdk_version, target.cache_key]
        self._software += [type(target).__qualname__, ort.__version__]
        self._workers = Workers(timeout)
        # A context's bytes depend on what its process built before, and these only survey.
        self._unused = Workers(timeout)
        self._partitions: dict[str, str] = {}
        self._threads = ThreadPoolExecutor(jobs)
        self._failures: dict[str, ChildError] = {}
        self._repeated: set[str] = set()
        self._expects_failures = False
        self._host: Future[Host] = self._threads.submit(self._check)

    def for_target(self, target: Target) -> "Npu":
        return Npu(target, self._store, *self._limits)

    def close(self) -> None:
        self._workers.close()  # first, because the threads are waiting for them
        self._unused.close()
        self._threads.shutdown(cancel_futures=True)

    def host(self) -> Host:
        """Raises `TargetError` if the target cannot start."""
        try:
            return self._host.result()
        except ChildError as error:
            raise TargetError(
                f"the {self.target.name} target cannot start for {self.target.soc}: "
                f"{plain_message(error)}. `inlay doctor` checks the installation."
            ) from None

    def refuse_another_chip(self) -> None:
        """A device builds for its own chip, whichever it is told."""
        if not (isinstance(self.target, Loads) and self.host() == "npu"):
            return
        own = self._workers.call(self.target.own_chip)
        if own not in (None, self.target.soc):
            raise TargetError(
                f"this device builds only for its own chip, {own}, and not for {self.target.soc}. "
                f"Pass --soc {own}, or compile on an x86-64 machine."
            )

    def computes_floats(self) -> bool:
        if not isinstance(self.target, Advises):
            return True
        ask = partial(self._unused.call, self.target.computes_floats)
        return bool(cache.noted(self._store, self.key("floats"), ask))

    def each(
        self, work: Callable[[_T], _R], items: Sequence[_T], progress: Callable[[int, int], None]
    ) -> list[_R]:
        """Work on the items in parallel."""
        futures = [self._threads.submit(work, item) for item in items]
        if futures:
            progress(0, len(futures))
        for done, future in enumerate(as_completed(futures), 1):
            future.result()
            progress(done, len(futures))
        return [future.result() for future in futures]

    def waiting(
        self, work: Callable[[], _R], seconds: float, progress: Callable[[int, int], None]
    ) -> _R:
        """Do work that should take so long, and count its seconds meanwhile."""
        future, start = self._threads.submit(work), time.monotonic()
        progress(0, 1)
        while not wait([future], timeout=1).done:
            done = round(time.monotonic() - start)
            progress(done, max(math.ceil(seconds), done + 1))
        return future.result()

    def survey(self, piece: Piece) -> list[Group]:
        def ask() -> list[Any]:
            return _plain(self._twice(self._unused.call, self.target.survey, piece.skeleton))

        with self._failing_once(self.key("survey", piece.digest)):
            return _in_graph(cache.noted(self._store, self.key("survey", piece.digest), ask), piece)

    def estimate(self, piece: Piece) -> Estimate:
        assert isinstance(self.target, Estimates)
        ask = partial(self._twice, self._workers.call, self.target.estimate, piece.skeleton)
        with self._failing_once(self.key("estimate", piece.digest)):
            found = Estimate(*cache.noted(self._store, self.key("estimate", piece.digest), ask))
        return found._replace(uncosted_nodes=[piece.nodes[n] for n in found.uncosted_nodes])

    def build(self, piece: Piece) -> Built:
        """For a trial."""
        name = self._partitions.get(piece.digest) or self.key("piece", piece.digest)
        return self._build(piece, name, self._workers.call)

    def build_partition(self, piece: Piece) -> Built:
        """For the artifact: the same bytes every time."""
        name = self.key("partition", piece.digest, piece.labels)
        built = self._build(piece, name, self._unused.call_last)
        self._partitions[piece.digest] = name
        return built

    def _build(self, piece: Piece, name: str, call: Callable[..., Any]) -> Built:
        def make(folder: Path) -> list[Any]:
            return _plain(self._twice(call, self.target.build, piece.skeleton, folder / _BUILT))

        label = f"{len(piece.nodes)} nodes for {self.target.soc}"
        with self._failing_once(self.key("build", piece.digest)):
            entry = cache.entry(self._store, name, label, make)
        return read_built(entry.folder / _BUILT, piece, _in_graph(entry.data, piece))

    def run(self, piece: Piece, feeds: Sequence[Feed], *, keep: bool = True) -> list[Feed]:
        """Build a piece and run it. Unless told to `keep` its outputs, only a failure is kept."""
        model = self.build(piece).model

        def run() -> list[Feed]:
            return self._twice(self._workers.call, self.target.run, model, feeds)

        return self.once(run, piece.digest, runs.feeds_digest(feeds), keep=keep)

    def run_artifact(self, path: Path, feeds: Sequence[Feed], *, afresh: bool) -> list[Feed]:
        """Run it as a user would, in a fresh process, unless the same bytes have run before."""

        def run() -> list[Feed]:
            return self._twice(self.call_afresh, self.target.run, path, feeds)

        if afresh:
            return run()
        return self.once(run, runs.artifact_digest(path, self._store), runs.feeds_digest(feeds))

    def once(self, run: Callable[[], list[Feed]], *content: str, keep: bool = True) -> list[Feed]:
        """The emulator gives the same every time. A device may not, so there this always runs."""
        if self.host() == "npu":
            return run()
        with self._failing_once(name := self.key("run", *content)):
            return runs.remembered(self._store, name, run) if keep else run()

    def build_together(
        self, pieces: Sequence[Piece], outputs: Sequence[Path], feeds: Sequence[Sequence[Feed]]
    ) -> list[list[Feed]]:
        if not isinstance(self.target, SharesWeights):
            raise ChildError("error", f"the {self.target.name} target has no way to")
        skeletons = [piece.skeleton for piece in pieces]
        content = self.key("shared", [(piece.digest, piece.labels) for piece in pieces])
        try:
            return self.call_afresh(self.target.build_together, skeletons, outputs, feeds, content)
        finally:  # the child holds the shared context
            self._workers.end_idle()

    def call_afresh(self, function: Callable[..., _R], *args: object) -> _R:
        self._workers.end_idle()
        return self._workers.call_within(self._patience, function, *args)

    def key(self, kind: str, *parts: object) -> str:
        """Name something in the cache that depends on the target's software."""
        return key(kind, self._software, *parts)

    @contextlib.contextmanager
    def expecting_failures(self) -> Iterator[None]:
        """For the search for a failure's cause, while no other thread works."""
        before, self._expects_failures = self._expects_failures, True
        try:
            yield
        finally:
            self._expects_failures = before

    @contextlib.contextmanager
    def _failing_once(self, name: str) -> Iterator[None]:
        """Remember a failure for this compile, and for later ones if it is seen to repeat."""
        note = key("failure", name)
        if name not in self._failures and (noted := self._store.recall(note)):
            self._failures[name] = ChildError(*noted)
            self._repeated.add(self._failures[name].detail)
        if name in self._failures:
            raise self._failures[name]
        try:
            yield
        except ChildError as error:
            self._failures[name] = error
            is_lasting = error.detail in self._repeated and not error.is_of_the_machine
            if is_lasting and self.host() != "npu":
                self._store.remember(note, [error.kind, error.detail])
            raise

    def _twice(self, call: Callable[..., Any], method: Callable[..., _R], *args: object) -> _R:
        """A failure is blamed on a model only if it repeats."""
        try:
            return cast(_R, call(method, *args))
        except ChildError as error:
            if error.kind == "timeout" or self._expects_failures:
                raise
            _log.info("trying again after: %s", plain_message(error))
        try:
            return cast(_R, call(method, *args))
        except ChildError as error:
            self._repeated.add(error.detail)
            raise

    def _check(self) -> Host:
        name = self.key("host", platform.node())
        host: Host | None = self._store.recall(name)
        # That nothing runs here may be a passing failure, so it must repeat, and is never noted.
        for _ in range(2):
            if host in (None, "compile-only"):
                host = self._workers.call_within(self._patience, self.target.check)
                if host != "compile-only":
                    self._store.remember(name, host)
        return host or "compile-only"


def _plain(groups: Sequence[Group]) -> list[Any]:
    return [(group.nodes, group.fusion, group.refusal) for group in groups]


def _in_graph(groups: Sequence[Any], piece: Piece) -> list[Group]:
    return [
        Group(tuple(sorted(piece.nodes[position] for position in positions)), fusion, refusal)
        for positions, fusion, refusal in groups
    ]
