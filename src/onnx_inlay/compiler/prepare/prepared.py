"""Get a model's prepared form, from the cache where possible."""

from dataclasses import replace
from typing import NamedTuple

import onnxruntime as ort

from onnx_inlay.compiler.execution import cache
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir.graph import Graph, Value
from onnx_inlay.compiler.ir.provenance import Origins
from onnx_inlay.compiler.job import Job
from onnx_inlay.compiler.prepare.observed_sizes import observe_sizes
from onnx_inlay.compiler.prepare.passes import MODEL, write_prepared
from onnx_inlay.compiler.recipe import Recipe
from onnx_inlay.errors import ModelError
from onnx_inlay.feeds.interface import Sizes
from onnx_inlay.formats import schema
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import explain_refusal, plain_message
from onnx_inlay.storage.store import Store, key


class Prepared(NamedTuple):
    graph: Graph
    origins: Origins
    notes: list[str]


def prepare(job: Job, recipe: Recipe, store: Store, cpu: Cpu) -> Prepared | Recipe:
    source, choices = job.source, (recipe.sizes, recipe.baked, recipe.as_written)
    files = filter(None, [source.path, *source.external_files.values()])
    name = key("prepared", [store.fingerprint(file) for file in files], choices, ort.__version__)
    try:
        entry = cache.entry(
            store,
            name,
            source.given,
            lambda folder: cpu.call(write_prepared, source.given, *choices, folder),
        )
    except ChildError as error:
        return _plainer(job, recipe, error)
    values = {
        name: Value(kind, None if shape is None else tuple(shape))
        for name, (kind, shape, _) in entry.data["values"].items()
    }
    model = schema.parse((entry.folder / MODEL).read_bytes())
    graph = Graph(model, entry.folder, values, entry.data["digests"])
    notes = entry.data["notes"] + observe_sizes(job, graph, cpu)
    return Prepared(graph, Origins(job.model.graph, graph), notes)


def _plainer(job: Job, recipe: Recipe, error: ChildError) -> Recipe:
    """Preparing failed, so ask less of it."""
    if recipe.as_written:
        raise ModelError(explain_refusal(job.source.name, error)) from None
    looser = _free_inside_bodies(job, recipe.sizes)
    if looser != recipe.sizes:
        return replace(recipe, sizes=looser)
    return Recipe(recipe.sizes, as_written=f"optimising it failed: {plain_message(error)}")


def _free_inside_bodies(job: Job, sizes: Sizes) -> Sizes:
    """Leave free the inputs that only control flow reads. Fixed, they can break a dead branch."""
    plain = (node for node in job.model.graph.node if not any(schema.subgraphs(node)))
    read = {name for node in plain for name in node.input}
    shapes = {name: shape for name, shape in sizes.shapes.items() if name in read}
    return sizes if shapes == sizes.shapes else sizes._replace(shapes=shapes, named={})
