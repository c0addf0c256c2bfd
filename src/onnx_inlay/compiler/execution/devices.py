"""Open the cache and the child processes of one compile, and close them after it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from onnx_inlay.compiler.execution.cache import open_store
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.execution.npu import Npu
from onnx_inlay.errors import InputError
from onnx_inlay.feeds.limits import MOST_JOBS, check_at_most
from onnx_inlay.formats.source import StrPath
from onnx_inlay.ort.versions import require_compiling
from onnx_inlay.storage.store import Store
from onnx_inlay.targets.abilities import Estimates
from onnx_inlay.targets.protocol import Target

Progress = Callable[[str, int, int], None]
"""Told the step, and how many of how many parts of it are done."""

_PATIENCE = 600.0
"""The least time for the target to start, or to run a whole artifact."""
_FOREVER = 1e6
"""Seconds. Timers refuse much more."""


class Devices(NamedTuple):
    store: Store
    cpu: Cpu
    npu: Npu

    @contextlib.contextmanager
    def with_floats(self) -> Iterator["Devices"]:
        """These, or for a chip without floats one that has them, to ask about a float graph."""
        target = self.npu.target
        if self.npu.computes_floats() or not isinstance(target, Estimates):
            yield self
            return
        with contextlib.closing(self.npu.for_target(target.on_the_reference_chip())) as npu:
            yield self._replace(npu=npu)


@contextlib.contextmanager
def open_devices(
    target: Target, cache: bool | StrPath, timeout: float, jobs: int
) -> Iterator[Devices]:
    if not (timeout > 0 and jobs > 0):
        raise InputError(f"timeout is {timeout} and jobs is {jobs}. Both must be above zero.")
    check_at_most("--jobs", jobs, MOST_JOBS)
    require_compiling()
    timeout = min(timeout, _FOREVER)
    patience = max(timeout, _PATIENCE)
    with (
        open_store(cache) as store,
        contextlib.closing(Npu(target, store, timeout, patience, jobs)) as npu,
        contextlib.closing(Cpu(timeout)) as cpu,  # closed first: the NPU's threads wait for it
    ):
        yield Devices(store, cpu, npu)
