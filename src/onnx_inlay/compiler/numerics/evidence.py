"""What the CPU says about one model. Nothing runs until it is asked for."""

from functools import cached_property

from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.execution.devices import Progress
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.job import Job
from onnx_inlay.compiler.numerics.answers import Answers, UnverifiableError
from onnx_inlay.compiler.numerics.reference import Reference
from onnx_inlay.errors import InputError


class Evidence:
    def __init__(self, job: Job, cpu: Cpu, progress: Progress) -> None:
        self._job, self._cpu, self._progress = job, cpu, progress
        self._latest: Reference | None = None

    @cached_property
    def answers(self) -> Answers | UnverifiableError | InputError:
        self._progress("running the source on the CPU", 0, 1)
        try:
            return Answers(self._job, self._cpu)
        except (UnverifiableError, InputError) as error:
            return error

    def reference(self, graph: Graph) -> Reference | None:
        """None if the CPU cannot run the source."""
        if not isinstance(self.answers, Answers):
            return None
        if self._latest is None or self._latest.graph is not graph:
            self._latest = Reference(graph, self.answers.feeds, self._cpu)
        return self._latest
