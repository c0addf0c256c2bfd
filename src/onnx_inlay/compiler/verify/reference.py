"""The right answers: the user's own model on the CPU, and the values inside the prepared one."""

import contextlib
import threading
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir.graph import Graph, is_random
from onnx_inlay.compiler.ir.pieces import Piece
from onnx_inlay.compiler.job import Job
from onnx_inlay.compiler.verify.metrics import EXACT, scores
from onnx_inlay.compiler.verify.noise_model import twin
from onnx_inlay.errors import InputError
from onnx_inlay.feeds.seeded import SEEDED, candidate_feeds
from onnx_inlay.formats.schema import AttributeProto, ModelProto, NodeProto, all_graphs, subgraphs
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed

CLOSE = 35.0
"""No further question is asked of a whole model's output at this many decibels."""


class UnverifiableError(Exception):
    """Why there is no reference."""


class Answers:
    """The source's outputs on the CPU, just as it is written."""

    def __init__(self, job: Job, cpu: Cpu) -> None:
        self._job, self._cpu = job, cpu
        self.label, self.feeds, self.outputs = self._given() if job.feeds else self._seeded()
        found = _nans(self.outputs)
        if len(found) == sum(map(len, self.outputs)) and all(n.size and n.all() for n in found):
            raise UnverifiableError(f"the source gives only NaN with {self.label}. Pass --inputs")

    @cached_property
    def optimised_outputs(self) -> list[Feed]:
        """What a default session gives. Its fused kernels round in their own way."""
        with contextlib.suppress(ChildError):
            return self._cpu.run(self._job.skeleton, self.feeds, optimise=True)
        return self.outputs

    def _given(self) -> tuple[str, list[Feed], list[Feed]]:
        job, label = self._job, ", ".join(self._job.feed_labels)
        try:
            return label, job.feeds, self._cpu.run(job.skeleton, job.feeds)
        except ChildError as error:
            if _lacks_kernel(error):
                raise UnverifiableError(
                    f"the CPU cannot run the source: {plain_message(error)}"
                ) from None
            raise InputError(
                f"{job.source.name} fails on the CPU with {label}: {plain_message(error)}. "
                "Give inputs that it accepts."
            ) from None

    def _seeded(self) -> tuple[str, list[Feed], list[Feed]]:
        job, failures = self._job, []
        usable: list[tuple[str, list[Feed], list[Feed]]] = []
        for label, feed in candidate_feeds(job.model, job.sizes.shapes):
            if usable and not label.startswith(SEEDED):  # constant inputs hide most faults
                break
            try:
                (outputs,) = self._cpu.run(job.skeleton, [feed])
            except ChildError as error:
                failures.append(plain_message(error))
                if error.kind == "timeout" or _lacks_kernel(error):
                    break
                continue
            usable.append((label, [feed], [outputs]))
            if not any(nans.any() for nans in _nans([outputs])):
                return usable[-1]
        if usable:
            return usable[0]
        raise UnverifiableError(f"the CPU cannot run the source on seeded inputs: {failures[0]}")


class Reference:
    def __init__(self, graph: Graph, answers: Answers, cpu: Cpu) -> None:
        self.answers, self._graph, self._cpu = answers, graph, cpu
        self._known = [dict(feed) for feed in answers.feeds]
        self._learning = threading.Lock()
        random: set[str] = set()
        for index, node in enumerate(graph.nodes):
            if is_random(node) or not random.isdisjoint(graph.reads[index]):
                random.update(node.output)
        self.comparable = sorted(graph.outputs - random)
        """The outputs that two runs should agree on."""

    def learn(self, names: Iterable[str]) -> None:
        """Compute these values ahead, in one run."""
        with self._learning:
            if missing := sorted({n for n in names for known in self._known if n not in known}):
                found = self._cpu.run(self._whole(missing), self.answers.feeds)
                for known, values in zip(self._known, found, strict=True):
                    known |= values

    def values(self, names: Collection[str]) -> list[Feed]:
        self.learn(names)
        return [{name: known[name] for name in names} for known in self._known]

    def feeds_for(self, piece: Piece) -> list[Feed]:
        values = self.values(piece.inputs.values())
        return [{alias: feed[name] for alias, name in piece.inputs.items()} for feed in values]

    def outputs_with(self, replaced: Sequence[Feed]) -> list[Feed]:
        """The model's outputs on the CPU, if these values came from elsewhere."""
        feeds = [feed | values for feed, values in zip(self.answers.feeds, replaced, strict=True)]
        return self._cpu.run(self._whole((), fed=replaced[0].keys()), feeds)

    def agreement(self, outputs: Sequence[Feed]) -> dict[str, float]:
        graph, answers = self._graph, self.answers
        found = scores(graph, answers.outputs, outputs, self.comparable)
        if min(found.values(), default=EXACT) < CLOSE:
            other = scores(graph, answers.optimised_outputs, outputs, self.comparable)
            found = {name: max(score, other[name]) for name, score in found.items()}
        return found

    def rounding_alone(self, nodes: Collection[int]) -> dict[str, float]:
        """What each output scores on the CPU when these nodes round as an NPU does.

        The twin is held against its own graph. Against the source, a fault in preparation would
        spoil its score too, and so excuse itself.
        """
        with contextlib.suppress(ChildError):
            noisy = twin(self._graph, self._whole(()), nodes, {})
            outputs = self._cpu.run(noisy, self.answers.feeds)
            return scores(self._graph, self.values(self.comparable), outputs, self.comparable)
        return dict.fromkeys(self.comparable, EXACT)

    def _whole(self, exposed: Iterable[str], fed: Collection[str] = ()) -> Skeleton:
        graph, model = self._graph, ModelProto()
        model.CopyFrom(graph.model)
        model.graph.output.extend(graph.info(name) for name in exposed if name not in graph.outputs)
        for node in (n for body in all_graphs(model.graph) for n in body.node if is_random(n)):
            _seed(node)  # values learnt in different runs must fit together
        for name in fed:
            outputs = model.graph.node[graph.producer[name]].output
            outputs[:] = [f"{name}/inlay_unused" if out == name else out for out in outputs]
            model.graph.input.append(graph.info(name))
        return Skeleton(model.SerializeToString(), graph.folder)


def _nans(outputs: Sequence[Feed]) -> list[Any]:
    arrays = (value for feed in outputs for value in feed.values() if isinstance(value, np.ndarray))
    return [np.isnan(array) for array in arrays if array.dtype.kind == "f"]


def _lacks_kernel(error: ChildError) -> bool:
    return "NOT_IMPLEMENTED" in error.detail


def _seed(node: NodeProto) -> None:
    if not any(subgraphs(node)) and all(attribute.name != "seed" for attribute in node.attribute):
        if node.op_type == "Dropout":
            node.attribute.add(name="seed", i=1, type=AttributeProto.INT)
        else:
            node.attribute.add(name="seed", f=1, type=AttributeProto.FLOAT)
