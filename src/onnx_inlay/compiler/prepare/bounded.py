"""Pad a prepared graph for `--up-to`, and keep track of whose work each node does."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnx_inlay.compiler.analysis.size_expressions import Point
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir.graph import Graph, Value
from onnx_inlay.compiler.ir.provenance import Provenance
from onnx_inlay.compiler.padding.padder import Bounds, PaddedModel, pad
from onnx_inlay.compiler.prepare.shapes import declare_outputs, forget_output_shapes
from onnx_inlay.compiler.recipe import Reason
from onnx_inlay.compiler.request import Job
from onnx_inlay.errors import InputError, ModelError
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.storage.stamps import digest

_FIRST_OPSET = 11
"""In which Pad takes computed amounts."""


class Bounded(NamedTuple):
    graph: Graph
    provenance: Provenance
    held: Mapping[str, Reason]
    notes: list[str]


def bounded(job: Job, graph: Graph, provenance: Provenance, cpu: Cpu) -> Bounded:
    imports = graph.model.opset_import
    if any(each.domain in ("", "ai.onnx") and each.version < _FIRST_OPSET for each in imports):
        raise ModelError(
            f"--up-to needs opset {_FIRST_OPSET} or later. Export {job.source.name} again, or "
            "convert it with onnx.version_converter."
        )
    owners = [provenance.names([node.name]) for node in graph.nodes]
    dims = job.sizes.bounded_dims
    nodes = {n: (_result_of(n, graph, owners), b) for n, b in job.sizes.bounds if n not in dims}
    labels = [names[0] if names else "" for names in owners]
    feeds = [(job.sizes.lengths_in(feed), feed) for feed in job.size_feeds]
    try:
        result, values = cpu.call(_padded, graph, feeds, Bounds(dims, nodes), labels)
    except ChildError as error:
        raise InputError(
            f"{job.source.name} cannot be padded to its bounds: {plain_message(error)}. "
            "List the sizes that you need with --dim instead."
        ) from None
    new = (t for t in result.model.graph.initializer if t.name not in graph.digests)
    digests = {**graph.digests, **{t.name: digest(t.SerializeToString()) for t in new}}
    padded = Graph(result.model, graph.folder, values, digests)
    notes = []
    if result.waste > 1.05:
        notes.append(f"Padding makes {job.feed_labels[0]} {result.waste:.1f} times the work.")
    return Bounded(padded, _traced(provenance, graph, padded, result), result.held, notes)


def _padded(
    graph: Graph, feeds: Sequence[tuple[Point, Feed]], bounds: Bounds, labels: Sequence[str]
) -> tuple[PaddedModel, dict[str, Value]]:
    result = pad(graph, feeds, bounds, labels)
    declared = forget_output_shapes(result.model.graph)
    return result, declare_outputs(result.model, graph.folder, declared)


def _result_of(name: str, graph: Graph, owners: Sequence[Sequence[str]]) -> str:
    results = (v for n, names in enumerate(owners) if name in names for v in graph.writes[n])
    if not (free := [value for value in results if not graph.values[value].fixed]):
        raise InputError(f"the result of {name!r} has a fixed size. Drop its --up-to.")
    return free[-1]


def _traced(provenance: Provenance, before: Graph, after: Graph, result: PaddedModel) -> Provenance:
    """A node that only worked out a shape is listed with the one that read that."""
    origins = dict(provenance.origins)
    for name in after.names(range(len(after.nodes))):
        origins[name] = provenance.origins.get(result.stands_for.get(name, name), ())
    present = {index for node in after.nodes for index in origins[node.name]}
    hosts: dict[int, int] = {}
    folded: dict[int, int] = {}
    for node in reversed(range(len(before.nodes))):
        own = provenance.origins[before.nodes[node].name]
        later = [hosts[reader] for reader in before.successors(node) if reader in hosts]
        if near := [*present.intersection(own), *later]:
            hosts[node] = near[0]
            folded |= {index: near[0] for index in own if index not in present}
    folded |= {index: folded.get(host, host) for index, host in provenance.folded.items()}
    return replace(provenance, origins=origins, folded=folded)
