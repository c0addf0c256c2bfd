"""Get a model's prepared form, from the cache where possible."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime as ort

from onnx_inlay.compiler.execution import cache
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir.edits import Edit
from onnx_inlay.compiler.ir.graph import Graph, Value
from onnx_inlay.compiler.ir.provenance import Provenance, SourceNode
from onnx_inlay.compiler.prepare.bodies import count_bodies
from onnx_inlay.compiler.prepare.bounded import bounded
from onnx_inlay.compiler.prepare.observed_sizes import observe_sizes
from onnx_inlay.compiler.prepare.offset_windows import held_for_windows
from onnx_inlay.compiler.prepare.passes import MODEL, write_prepared
from onnx_inlay.compiler.prepare.shared_tables import held_for_sharing
from onnx_inlay.compiler.prepare.weights import locate
from onnx_inlay.compiler.recipe import Reason, Recipe, Rewrite
from onnx_inlay.compiler.request import Job
from onnx_inlay.errors import ModelError
from onnx_inlay.feeds.interface import Sizes
from onnx_inlay.formats import schema
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import explain_refusal, plain_message
from onnx_inlay.storage.stamps import digest
from onnx_inlay.storage.store import Store, key

_LAYOUT = 4
"""Of what an entry holds."""


@dataclass(frozen=True, eq=False)
class Prepared:
    graph: Graph
    provenance: Provenance
    notes: list[str]
    held: Mapping[str, Reason] = field(default_factory=dict)
    """The nodes that padding keeps on the CPU."""
    edits: Mapping[Rewrite, Edit] = field(default_factory=dict)
    """Those that the graph has had, in order."""

    def after(self, edits: Mapping[Rewrite, Edit], graph: Graph) -> "Prepared":
        return Prepared(graph, self.provenance.after(edits.values()), self.notes, self.held, edits)

    @cached_property
    def makers(self) -> dict[str, Rewrite]:
        """The rewrite that added each node that is not the source's."""
        return {name: rewrite for rewrite, edit in self.edits.items() for name in edit.stands_for}

    def lineage(self, name: str) -> Iterator[Rewrite]:
        """The rewrite that added a node, then the one that added what it replaced, and so on."""
        while name in self.makers:
            yield self.makers[name]
            name = self.makers[name].anchor

    def user_nodes(self, nodes: Iterable[int]) -> list[str]:
        return self.provenance.names(self.graph.names(nodes))

    def label(self, node: int) -> str:
        """The first of the user's nodes that this one stands for."""
        return next(iter(self.user_nodes([node])), "")


class Preparer:
    """Keeps its latest result, as most revisions of a recipe leave it alone."""

    def __init__(self, job: Job, store: Store, cpu: Cpu) -> None:
        self._job, self._store, self._cpu = job, store, cpu
        self._latest: tuple[object, Prepared] | None = None

    def prepare(self, recipe: Recipe) -> Prepared:
        """Without the recipe's rewrites."""
        is_to_be_quantised = bool(self._job.samples)
        choices = recipe.sizes, recipe.baked, recipe.as_written, is_to_be_quantised
        if self._latest is None or self._latest[0] != choices:
            prepared = self._from_cache(choices)
            if self._job.shares_tables:
                prepared = replace(
                    prepared, held={**held_for_sharing(prepared.graph), **prepared.held}
                )
            self._latest = choices, prepared
        return self._latest[1]

    def workable(self, recipe: Recipe) -> Recipe:
        """This recipe, or the nearest that can be prepared."""
        try:
            self.prepare(recipe)
        except ChildError as error:
            return self.workable(_plainer(self._job, recipe, error))
        return recipe

    def _from_cache(self, choices: tuple[object, ...]) -> Prepared:
        job, source = self._job, self._job.source
        contents = [self._store.fingerprint(file) for file in job.stamps]
        constants = {name: (a.shape, digest(a.tobytes())) for name, a in job.constants.items()}
        edges = job.kept_outputs, repr(job.conversion)
        name = key("prepared", _LAYOUT, contents, constants, edges, choices, ort.__version__)
        # The first form that is prepared of a model holds the weights for all later ones.
        note = key("holder", _LAYOUT, contents)
        holder = self._store.get(self._store.recall(note) or name)
        mark = holder and [holder.folder.name, digest(json.dumps(holder.data["places"]).encode())]
        if (old := self._store.get(name)) and old.data["holder"] not in (None, mark):
            self._store.discard(old.folder)

        def make(folder: Path) -> Any:
            place = source.path, source.folder, source.name
            try:
                earlier = holder.data["places"] if holder else {}
                made = self._cpu.call(
                    write_prepared,
                    *place,
                    job.constants,
                    job.kept_outputs,
                    job.conversion,
                    *choices,
                    earlier,
                    folder,
                )
                return made | {"holder": mark}
            finally:  # or the entry could hold one model under the name of another
                job.refuse_changed_files()

        job.refuse_changed_files()
        entry = cache.entry(self._store, name, source.given, make)
        data = entry.data
        if data["holder"] is None and holder is None:
            self._store.remember(note, name)
        values = {
            name: Value(kind, None if shape is None else tuple(shape))
            for name, (kind, shape, _) in data["values"].items()
        }
        model = schema.parse((entry.folder / MODEL).read_bytes())
        locate(model, name, data["holder"] and data["holder"][0])
        graph = Graph(model, entry.folder.parent, values, data["digests"])
        source_nodes = [SourceNode(*node) for node in data["source"]]
        provenance = Provenance(source_nodes, data["origins"], dict(data["folded"]))
        if not job.size_feeds:
            notes = data["notes"] + observe_sizes(job, graph, self._cpu)
            return Prepared(
                graph, provenance, notes + self._count_bodies(graph), held_for_windows(graph)
            )
        graph, provenance, held, notes = bounded(job, graph, provenance, self._cpu)
        held = {**held_for_windows(graph), **held}
        observe_sizes(replace(job, feeds=[job.size_feeds[1]]), graph, self._cpu)
        notes = [*data["notes"], *notes, *self._count_bodies(graph)]
        return Prepared(graph, provenance, notes, held)

    def _count_bodies(self, graph: Graph) -> list[str]:
        if not any(any(schema.subgraphs(node)) for node in graph.nodes):
            return []
        try:
            graph.body_macs, notes = self._cpu.call(count_bodies, graph.skeleton(), graph.values)
        except ChildError:
            return [
                "The share leaves out the work inside control flow, which could not be counted."
            ]
        return notes


class Settled(NamedTuple):
    """In a preparer's place, for a graph that was made in memory."""

    prepared: Prepared

    def prepare(self, _recipe: Recipe) -> Prepared:
        return self.prepared

    def workable(self, recipe: Recipe) -> Recipe:
        return recipe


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
