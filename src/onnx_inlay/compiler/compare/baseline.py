"""What the CPU says about one model. Nothing runs until it is asked for."""

import contextlib
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache

from onnx_inlay.compiler.analysis.magnitudes import Range, range_of, widest
from onnx_inlay.compiler.compare.oracle import Oracle
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.compare.samples import Samples, UnverifiableError, choose_samples
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.execution.devices import Progress
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.request import Job
from onnx_inlay.errors import InputError
from onnx_inlay.isolation import ChildError


class Baseline:
    def __init__(self, job: Job, cpu: Cpu, progress: Progress) -> None:
        self._job, self._cpu, self._progress = job, cpu, progress
        self.oracle = Oracle(job, cpu)
        # Each holds a model's values, and a search compares two graphs at a time.
        self.reference = lru_cache(maxsize=2)(self._reference)
        self.sampled: dict[str, Range] = {}
        """The range of values on the samples. A rewrite leaves those that keep their names."""
        self._witnessed: dict[str, Range] = {}

    @cached_property
    def samples(self) -> Samples | UnverifiableError | InputError:
        self._progress("running the source on the CPU", 0, 1)
        try:
            return choose_samples(self._job, self.oracle)
        except (UnverifiableError, InputError) as error:
            return error

    @property
    def known_ranges(self) -> Mapping[str, Range]:
        """Those on the samples and on each witness of a hazard, which a new form must hold."""
        return self.sampled | self._witnessed

    def ranges(self, graph: Graph, names: Iterable[str]) -> Mapping[str, Range]:
        """Give `sampled`, with these float values among them if the CPU can compute them."""
        new = [name for name in names if name not in self.sampled]
        if new and (reference := self.reference(graph)):
            self.sampled |= ranges_in(reference, new)
        return self.sampled

    def widen(self, witness: Reference, names: Iterable[str]) -> None:
        """Add the ranges that a witness gives these values to the known ones."""
        known = self.known_ranges
        for name, found in ranges_in(witness, names).items():
            self._witnessed[name] = widest([found, known.get(name, found)])

    def _reference(self, graph: Graph) -> Reference | None:
        """None if the CPU cannot run the source."""
        samples = self.samples
        return Reference(graph, samples.feeds, self._cpu) if isinstance(samples, Samples) else None


def ranges_in(reference: Reference, names: Iterable[str]) -> dict[str, Range]:
    """Give the range of each of these floats, or none if the CPU cannot compute them."""
    with contextlib.suppress(ChildError):
        return {name: widest(each) for name, each in reference.summarised(names, range_of).items()}
    return {}
