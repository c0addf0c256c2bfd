"""All that the compiler asks of a target: in child processes, and never twice."""

import contextlib
import logging
import platform
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import onnxruntime as ort

from onnx_inlay.compiler.execution import cache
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
        self._failures: dict[tuple[str, str], ChildError] = {}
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

    def survey(self, piece: Piece) -> list[Group]:
        def ask() -> list[Any]:
            return _plain(self._twice(self._unused.call, self.target.survey, piece.skeleton))

        with self._failing_once("survey", piece):
            return _in_graph(cache.noted(self._store, self.key("survey", piece.digest), ask), piece)

    def estimate(self, piece: Piece) -> Estimate:
        assert isinstance(self.target, Estimates)
        ask = partial(self._twice, self._workers.call, self.target.estimate, piece.skeleton)
        with self._failing_once("estimate", piece):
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
        with self._failing_once("build", piece):
            entry = cache.entry(self._store, name, label, make)
        return read_built(entry.folder / _BUILT, piece, _in_graph(entry.data, piece))

    def run(self, model: Path, feeds: Sequence[Feed]) -> list[Feed]:
        return self._twice(self._workers.call, self.target.run, model, feeds)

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
    def _failing_once(self, step: str, piece: Piece) -> Iterator[None]:
        """A failure is remembered for this compile, and never on disk."""
        if (step, piece.digest) in self._failures:
            raise self._failures[step, piece.digest]
        try:
            yield
        except ChildError as error:
            self._failures[step, piece.digest] = error
            raise

    def _twice(self, call: Callable[..., _R], method: Callable[..., _R], *args: object) -> _R:
        """A failure is blamed on a model only if it repeats."""
        try:
            return call(method, *args)
        except ChildError as error:
            if error.kind == "timeout" or self._expects_failures:
                raise
            _log.info("trying again after: %s", plain_message(error))
        return call(method, *args)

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
