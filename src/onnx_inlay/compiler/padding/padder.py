"""From a graph with free sizes to one that works on fixed ones. Inputs and outputs stay."""

import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.ir.graph import Graph, is_random
from onnx_inlay.compiler.ir.order import keep_nodes, tidy
from onnx_inlay.compiler.padding import extents, movement, products, reductions, windows
from onnx_inlay.compiler.padding.dependence import dependence
from onnx_inlay.compiler.padding.draft import FOR_PADDING, Draft
from onnx_inlay.compiler.padding.extents import Extent, Padded, UnfollowedError
from onnx_inlay.compiler.padding.forms import Forms
from onnx_inlay.compiler.padding.guards import guard_decided
from onnx_inlay.compiler.padding.observation import find_decided, observe, varies
from onnx_inlay.compiler.padding.site import Rule, Site
from onnx_inlay.compiler.recipe import Reason
from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import ModelProto, NodeProto
from onnx_inlay.ort.sessions import Feed

_RULES: Mapping[str, Rule] = products.RULES | reductions.RULES | windows.RULES | movement.RULES
_DECIDES = Reason(
    "it decides a size, which must come out as on the CPU", "Nothing to change.", blocks=False
)
_RANDOM = Reason("it is random", "Nothing to change.", blocks=False)


class Bounds(NamedTuple):
    of_dims: Mapping[str, int]
    of_nodes: Mapping[str, tuple[str, int]]
    """By the name in the flag, the node's result and its bound."""


class PaddedModel(NamedTuple):
    model: ModelProto
    held: dict[str, Reason]
    """The nodes that must stay on the CPU."""
    stands_for: dict[str, str]
    """The old node behind each new one, unless that only pads or crops."""
    waste: float
    """The work at the bounds, over that of the typical feed."""


def data_dependent(op_type: str, label: str, root: int | None = None) -> Reason:
    return Reason(
        f"its shape depends on the data, from {op_type} {label!r} on",
        f"Pass --up-to {shlex.quote(f'{label}=N')}, with the largest size that you need as N.",
        root=root,
        family="data-dependent shape",
    )


def pad(graph: Graph, feeds: Sequence[Feed], bounds: Bounds, labels: Sequence[str]) -> PaddedModel:
    """The first feed is at the bounds, the second is typical, and the rest are of other sizes."""
    return _Padder(graph, feeds, bounds, labels).result()


class _Padder:
    def __init__(
        self, graph: Graph, feeds: Sequence[Feed], bounds: Bounds, labels: Sequence[str]
    ) -> None:
        self._graph, self._labels, self._draft = graph, labels, Draft(graph)
        self._decided = find_decided(graph, feeds[1], bounds.of_nodes)
        bounded = [each.value for each in self._decided]
        self._deciding = graph.reach((graph.producer[n] for n in bounded), graph.predecessors)
        free = [name for name in graph.inputs if not _is_bounded(graph, name, bounds)]
        computed = [name for name in graph.producer if not graph.is_constant(name)]
        of_sizes = dependence(graph, self._decided, free).of_sizes - {*bounded}
        observed = observe(graph, feeds, self._decided, [n for n in computed if n in of_sizes])
        free += (n for n in computed if n not in observed.axes or not graph.values[n].is_array)
        self._of_sizes, self._unbounded = dependence(graph, self._decided, free)
        self._forms = Forms(graph, self._draft, observed, bounds.of_dims)

    def result(self) -> PaddedModel:
        graph, draft = self._graph, self._draft
        for index, node in enumerate(graph.nodes):
            draft.current = node
            self._write(index, NodeProto.FromString(node.SerializeToString()))
        model = ModelProto()
        model.CopyFrom(graph.model)
        del model.graph.value_info[:]
        keep_nodes(model.graph, draft.nodes)
        folded = (schema.make_tensor(name, array) for name, array in self._forms.folded.items())
        model.graph.initializer.extend([*draft.tensors.values(), *folded])
        tidy(model)
        waste = self._work(0) / (self._work(1) or 1)
        return PaddedModel(model, draft.held, draft.stands_for, waste)

    def _write(self, index: int, node: NodeProto) -> None:
        graph, draft = self._graph, self._draft
        touched = *graph.reads[index], *graph.writes[index]
        starts = [self._unbounded[name] for name in touched if name in self._unbounded]
        if index in graph.constant_nodes:
            draft.keep(node)
        elif index in self._deciding:
            draft.keep(node, _DECIDES)
            for each in (each for each in self._decided if each.value in node.output):
                guard_decided(draft, node, each)
        elif any(schema.subgraphs(node)) or starts[:1] == [None]:  # these have reasons of their own
            draft.keep(node)
        elif starts and (start := starts[0]) is not None:
            draft.keep(node, data_dependent(graph.nodes[start].op_type, self._labels[start]))
        elif self._of_sizes.issuperset(graph.writes[index]):
            self._write_for_sizes(node)
        elif is_random(node):
            self._write_random(node)
        else:
            self._write_padded(index, node)

    def _write_for_sizes(self, node: NodeProto) -> None:
        """Such a node is light, so it stays as it is, and its result is padded where it is read."""
        draft, forms, source = self._draft, self._forms, node.input[0]
        if forms.fold(node):
            return
        if node.op_type == "Shape" and source in forms.computed:
            site = Site(self._graph, draft, node, forms)
            ends = [site.attribute("start", 0)], [site.attribute("end", 2**31)]
            draft.writing(node.output[0], "Slice", forms.shape_of(source), *ends)
        elif node.op_type == "Size" and source in forms.computed:
            whole = extents.merged(draft, forms.computed[source].extents)
            draft.writing(node.output[0], "Reshape", extents.size_of(draft, whole), [])
        else:
            draft.keep(node, FOR_PADDING)

    def _write_random(self, node: NodeProto) -> None:
        """It draws as many values as before. One that needs only a shape waits for no partition."""
        draft = self._draft
        if node.op_type.endswith("Like") and node.input[0] in self._forms.computed:
            blank = draft.cpu("ConstantOfShape", self._forms.shape_of(node.input[0]))
            node.input[0] = draft.cpu("Cast", blank, to=self._graph.values[node.input[0]].element)
        draft.keep(node, _RANDOM)

    def _write_padded(self, index: int, node: NodeProto) -> None:
        draft, first = self._draft, len(self._draft.nodes)
        try:
            results = self._followed(index, Site(self._graph, draft, node, self._forms))
        except UnfollowedError as error:
            cause = f"padding cannot be followed through {node.op_type}, as {error}"
            draft.keep(node, Reason(cause, "List the sizes that you need with --dim instead."))
            return
        for name, result in zip(self._graph.writes[index], results, strict=True):
            self._forms.record(name, result, draft.nodes[first:])

    def _followed(self, index: int, site: Site) -> Sequence[Padded]:
        graph, forms, node = self._graph, self._forms, site.node
        touched = *graph.reads[index], *graph.writes[index]
        is_free = any(varies(axis) for name in touched for axis in forms.seen[name])
        follows_a_size = any(
            n in self._of_sizes and not forms.is_constant(n) for n in node.input[1:]
        )
        if not (is_free or (follows_a_size and node.op_type in movement.RULES)):
            shapes = (forms.seen.get(name, ()) for name in node.output)
            return site.again({}, *([Extent(axis[0]) for axis in shape] for shape in shapes))
        if node.op_type not in _RULES:
            raise UnfollowedError("there is no rule for it")
        results = _RULES[node.op_type](site)
        for name, result in zip(graph.writes[index], results, strict=True):
            if [bool(extent.size) for extent in result.extents] != [*map(varies, forms.seen[name])]:
                raise UnfollowedError("its result's sizes do not follow its inputs'")
        return results

    def _work(self, run: int) -> int:
        values = self._graph.values
        for name, axes in self._forms.seen.items():
            values[name] = values[name]._replace(observed=tuple(axis[run] for axis in axes))
        return total_macs(self._graph, {*self._graph.live} - self._deciding)


def _is_bounded(graph: Graph, name: str, bounds: Bounds) -> bool:
    value = graph.values[name]
    sizes = (None,) if value.shape is None or not value.is_array else value.shape
    return all(isinstance(size, int) or size in bounds.of_dims for size in sizes)
