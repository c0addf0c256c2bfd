"""Run the model once to learn the sizes that inference cannot, so that estimates are fair."""

import contextlib
from collections.abc import Iterator
from itertools import islice

from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.request import Job
from onnx_inlay.feeds.seeded import UnseedableError, candidate_feeds
from onnx_inlay.formats import schema
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.sessions import Feed

_SHAPE = "/inlay_shape"
_MOST_TRIES = 3


def observe_sizes(job: Job, graph: Graph, cpu: Cpu) -> list[str]:
    """Record each unfixed tensor's shape in `graph`. Returns a note of which sizes."""
    names = [name for name, value in graph.values.items() if value.element and not value.fixed]
    if not names:
        return []
    model = schema.ModelProto()
    model.CopyFrom(graph.model)
    del model.graph.output[:]
    for name in names:
        model.graph.node.append(schema.make_node("Shape", [name], [name + _SHAPE]))
        model.graph.output.add(name=name + _SHAPE)
    skeleton = Skeleton(model.SerializeToString(), graph.folder)
    for feed in job.feeds[:1] or _seeded(job):
        try:
            (shapes,) = cpu.run(skeleton, [feed])
        except ChildError as error:
            if error.kind == "timeout":
                break
        else:
            for name in names:
                seen = tuple(shapes[name + _SHAPE].tolist())
                graph.values[name] = graph.values[name]._replace(observed=seen)
            return [_sizes_note(job, graph)]
    return ["The share is unknown: its estimate counts each free size as one. Pass --inputs."]


def _seeded(job: Job) -> Iterator[Feed]:
    with contextlib.suppress(UnseedableError):
        for _, feed in islice(candidate_feeds(job.model, job.sizes.shapes), _MOST_TRIES):
            yield feed


def _sizes_note(job: Job, graph: Graph) -> str:
    inputs = {value.name: graph.values[value.name] for value in graph.model.graph.input}
    free = [f"{n!r} at {list(v.observed)}" for n, v in inputs.items() if v.observed is not None]
    sizes = ", ".join(free) or "the sizes of one run"
    if job.feeds:
        return f"The share is for {sizes}, from {job.feed_labels[0]}."
    return f"The share is for {sizes}, which is a guess. Pass --inputs of a real size."
