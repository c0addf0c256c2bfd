"""Work on the CPU, in child processes: ONNX Runtime can crash on a model too."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.pieces import cut_out
from onnx_inlay.errors import CompileError
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.isolation import ChildError, Workers
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed, run_on_cpu

_R = TypeVar("_R")


class Cpu:
    def __init__(self, timeout: float) -> None:
        self._workers = Workers(timeout)

    def close(self) -> None:
        self._workers.close()

    def call(self, function: Callable[..., _R], *args: object) -> _R:
        """Call a function in a child. Running out of time is no `ChildError`, and ends the work.

        Callers go on without what fails, and a result must not depend on the machine's speed.
        """
        try:
            return self._workers.call(function, *args)
        except ChildError as error:
            if error.kind != "timeout":
                raise
            raise CompileError(
                f"the model took too long on the CPU: {error}. Raise --timeout, or give smaller "
                "sizes or fewer feeds."
            ) from None

    def run(
        self,
        model: Skeleton,
        feeds: Sequence[Feed],
        *,
        optimise: bool = False,
        prepack: bool = False,
    ) -> list[Feed]:
        return self.call(run_on_cpu, model, feeds, optimise, prepack)

    def refusal(self, graph: Graph, nodes: Sequence[int]) -> str | None:
        """Why the CPU cannot run these nodes, if it lacks a kernel."""
        try:
            if nodes:
                self.run(cut_out(graph, nodes).skeleton, [])
        except ChildError as error:
            return plain_message(error).partition(" node with name")[0]
        return None
