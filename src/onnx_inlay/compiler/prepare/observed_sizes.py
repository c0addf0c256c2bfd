"""Run the model once to learn the sizes that inference cannot, so that estimates are fair."""

from itertools import islice

from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.job import Job
from onnx_inlay.feeds.seeded import candidate_feeds
from onnx_inlay.formats import schema
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.isolation import ChildError

_SHAPE = "/inlay_shape"
_MOST_TRIES = 3


def observe_sizes(job: Job, graph: Graph, cpu: Cpu) -> list[str]:
    """Record each unfixed tensor's shape in `graph`. Returns a note if the model does not run."""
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
    seeded = (feed for _, feed in candidate_feeds(job.model, job.sizes.shapes))
    for feed in job.feeds[:1] or islice(seeded, _MOST_TRIES):
        try:
            (shapes,) = cpu.run(skeleton, [feed])
        except ChildError as error:
            if error.kind == "timeout":
                break
        else:
            for name in names:
                seen = tuple(shapes[name + _SHAPE].tolist())
                graph.values[name] = graph.values[name]._replace(observed=seen)
            return []
    return ["The estimates count each unknown size as one. Pass --inputs for better ones."]
