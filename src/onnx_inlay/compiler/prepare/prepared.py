"""Get a model's prepared form, from the cache where possible."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import onnxruntime as ort

from onnx_inlay.compiler.ir.graph import Graph, Value
from onnx_inlay.compiler.ir.provenance import Origins
from onnx_inlay.compiler.job import Job
from onnx_inlay.compiler.prepare.passes import MODEL, write_prepared
from onnx_inlay.compiler.workshop import Workshop
from onnx_inlay.errors import ModelError
from onnx_inlay.feeds.interface import Sizes
from onnx_inlay.formats import schema
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import explain_refusal, plain_message
from onnx_inlay.storage.store import key


class Prepared(NamedTuple):
    graph: Graph
    origins: Origins
    notes: list[str]
    as_written: str | None
    """Why it was not optimised."""


def prepare(
    job: Job, shop: Workshop, bake: Sequence[str] = (), as_written: str | None = None
) -> Prepared:
    """`bake` names constant values to compute now, as the target cannot."""
    source, recipe = job.source, (job.sizes, bake, as_written)
    files = filter(None, [source.path, *source.external_files.values()])
    name = key("prepared", [shop.store.fingerprint(f) for f in files], recipe, ort.__version__)
    try:
        entry = shop.entry(
            name,
            source.given,
            lambda out: shop.on_cpu(write_prepared, source.given, *recipe, out),
        )
    except ChildError as error:
        if as_written:
            raise ModelError(explain_refusal(source.name, error)) from None
        if (looser := _free_inside_bodies(job)) != job.sizes:
            return prepare(replace(job, sizes=looser), shop, bake)
        return prepare(job, shop, bake, f"optimising it failed: {plain_message(error)}")
    values = {
        name: Value(kind, None if shape is None else tuple(shape))
        for name, (kind, shape, _) in entry.data["values"].items()
    }
    model = schema.parse((entry.folder / MODEL).read_bytes())
    graph = Graph(model, entry.folder, values, entry.data["digests"])
    return Prepared(graph, Origins(job.model.graph, graph), entry.data["notes"], as_written)


def _free_inside_bodies(job: Job) -> Sizes:
    """Leave free the inputs that only control flow reads. Fixed, they can break a dead branch."""
    plain = (node for node in job.model.graph.node if not any(schema.subgraphs(node)))
    read = {name for node in plain for name in node.input}
    shapes = {name: shape for name, shape in job.sizes.shapes.items() if name in read}
    return job.sizes if shapes == job.sizes.shapes else job.sizes._replace(shapes=shapes, named={})
