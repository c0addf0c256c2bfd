"""What the CPU says about one model. Nothing runs until it is asked for."""

import contextlib
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache

from onnx_inlay.compiler.analysis.intervals import Interval, intervals
from onnx_inlay.compiler.analysis.magnitudes import Range, range_of, widest
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.compare.source_run import SourceRun, UnverifiableError
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.execution.devices import Progress
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.request import Job
from onnx_inlay.errors import InputError
from onnx_inlay.isolation import ChildError


class Baseline:
    def __init__(self, job: Job, cpu: Cpu, progress: Progress) -> None:
        self._job, self._cpu, self._progress = job, cpu, progress
        # Each holds a model's values, and a search compares two graphs at a time.
        self.reference = lru_cache(maxsize=2)(self._reference)
        self.known_ranges: dict[str, Range] = {}
        """A rewrite leaves the values that keep their names as they were."""

    @cached_property
    def source_run(self) -> SourceRun | UnverifiableError | InputError:
        self._progress("running the source on the CPU", 0, 1)
        try:
            return SourceRun(self._job, self._cpu)
        except (UnverifiableError, InputError) as error:
            return error

    def ranges(self, graph: Graph, names: Iterable[str]) -> Mapping[str, Range]:
        """With these float values among them, if the CPU can compute them."""
        new = [name for name in names if name not in self.known_ranges]
        if new and (reference := self.reference(graph)):
            with contextlib.suppress(ChildError):
                found = reference.summarised(new, range_of)
                self.known_ranges |= {name: widest(each) for name, each in found.items()}
        return self.known_ranges

    def intervals(self, graph: Graph, dtype: str = "f8") -> Mapping[str, Interval]:
        return intervals(graph, self.known_ranges, dtype)

    def _reference(self, graph: Graph) -> Reference | None:
        """None if the CPU cannot run the source."""
        run = self.source_run
        return Reference(graph, run.feeds, self._cpu) if isinstance(run, SourceRun) else None
