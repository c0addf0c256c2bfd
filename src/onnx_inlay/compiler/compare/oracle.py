"""The right answer to a feed: the source's, on the CPU, just as it is written."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.execution.runs import feeds_digest
from onnx_inlay.compiler.ir.graph import is_random
from onnx_inlay.compiler.ir.randomness import seeded
from onnx_inlay.compiler.request import Job
from onnx_inlay.feeds.conversions import feed_for_source, outputs_of_source
from onnx_inlay.formats import schema
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.sessions import Feed

_MOST_REMEMBERED = 8
"""Lists of feeds. A search goes back to its samples and to a few sets of witnesses."""


class Oracle:
    def __init__(self, job: Job, cpu: Cpu) -> None:
        self.name, self._job, self._cpu = job.source.name, job, cpu
        nodes = [node for graph in schema.all_graphs(job.model.graph) for node in graph.node]
        nodes += (node for function in job.model.functions for node in function.node)
        self.rounds_inputs = any(schema.attribute(n, "accuracy_level", 0) > 1 for n in nodes)
        self.quantises_at_run_time = any(n.op_type.startswith("DynamicQuantize") for n in nodes)
        self.has_random_nodes = any(map(is_random, nodes))
        self._known: dict[tuple[str, bool, bool], list[Feed]] = {}

    def answers(self, feeds: Sequence[Feed]) -> list[Feed]:
        """Give each feed's outputs. Raises `ChildError` if the source fails on one."""
        # Only the packed kernel heeds accuracy_level.
        return self._run(feeds, optimise=False, prepack=self.rounds_inputs)

    def other_answers(self, feeds: Sequence[Feed]) -> list[Feed]:
        """Give those of another fair run: without accuracy_level, or else as ORT optimises it."""
        with contextlib.suppress(ChildError):
            return self._run(feeds, optimise=not self.rounds_inputs, prepack=False)
        return self.answers(feeds)

    def random_outputs(self, feeds: Sequence[Feed]) -> set[str]:
        """Give the outputs that two runs do not agree on."""
        if self._job.is_seeded or not self.has_random_nodes:
            return set()
        # In one session, because a new one would start from the same seed.
        again = self.answers([*feeds, *feeds])[len(feeds) :]
        pairs = zip(self.answers(feeds), again, strict=True)
        return {name for one, other in pairs for name in one if _differ(one[name], other[name])}

    def _run(self, feeds: Sequence[Feed], *, optimise: bool, prepack: bool) -> list[Feed]:
        key = feeds_digest(feeds), optimise, prepack
        outputs = self._known.pop(key, None)
        if outputs is None:
            outputs = self._run_source(feeds, optimise=optimise, prepack=prepack)
        self._known[key] = outputs
        if len(self._known) > _MOST_REMEMBERED:
            del self._known[next(iter(self._known))]
        return outputs

    def _run_source(self, feeds: Sequence[Feed], **options: bool) -> list[Feed]:
        """NumPy converts its edges, so that a mistake in the graph's own conversion shows."""
        source, conversion = self._job.unconverted, self._job.conversion
        if source is None:
            return self._cpu.run(self._job.skeleton, feeds, **options)
        if self._job.is_seeded and self.has_random_nodes:
            source = source._replace(model=seeded(schema.parse(source.model)).SerializeToString())
        own = [feed_for_source(conversion, feed) for feed in feeds]
        return [
            outputs_of_source(conversion, each) for each in self._cpu.run(source, own, **options)
        ]


def _differ(first: Any, second: Any) -> bool:
    try:
        np.testing.assert_equal(first, second)
    except AssertionError:
        return True
    return False
