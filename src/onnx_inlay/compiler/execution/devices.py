"""Open the cache and the child processes of one compile, and close them after it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from onnx_inlay.compiler.execution.cache import open_store
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.execution.npu import Npu
from onnx_inlay.errors import InputError, TargetError
from onnx_inlay.feeds.limits import MOST_JOBS, check_at_most
from onnx_inlay.formats.source import StrPath
from onnx_inlay.ort.versions import require_compiling
from onnx_inlay.storage.store import Store
from onnx_inlay.targets.abilities import Estimates, SpansChips, chips_of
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
        with self.for_target(target.on_the_reference_chip()) as devices:
            yield devices

    @contextlib.contextmanager
    def standing_in(self) -> Iterator["Devices"]:
        """Give those of the least able of several chips, which can also run what they build."""
        target = self.npu.target
        assert isinstance(target, SpansChips)
        if self.npu.host() == "npu":
            raise TargetError(
                "this device builds only for its own chip. Give --soc that one, or compile for "
                "several on an x86-64 machine."
            )
        with self.for_target(target.standing_in()) as devices:
            yield devices

    @property
    def spans_chips(self) -> bool:
        return len(chips_of(self.npu.target)) > 1

    @contextlib.contextmanager
    def for_target(self, target: Target) -> Iterator["Devices"]:
        with contextlib.closing(self.npu.for_target(target)) as npu:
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
