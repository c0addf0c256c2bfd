"""From a graph with free sizes to one that works on fixed ones. Inputs and outputs stay."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from onnx_inlay.compiler.analysis.size_domain import domain_within
from onnx_inlay.compiler.analysis.size_expressions import Point, Size, evaluate, largest, less
from onnx_inlay.compiler.analysis.size_view import UnknownSizeError
from onnx_inlay.compiler.analysis.sizes import Decided, Known, SizeAnalysis, analyse_sizes
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.ir.graph import Graph, is_random
from onnx_inlay.compiler.ir.order import keep_nodes, tidy
from onnx_inlay.compiler.padding import (
    guards,
    indexing,
    movement,
    products,
    reductions,
    resizing,
    windows,
)
from onnx_inlay.compiler.padding.draft import FOR_PADDING, Draft
from onnx_inlay.compiler.padding.extents import Padded, UnfollowedError, extent_of
from onnx_inlay.compiler.padding.forms import Forms
from onnx_inlay.compiler.padding.observation import Observer, find_decided, sample_size
from onnx_inlay.compiler.padding.site import Rule, Site
from onnx_inlay.compiler.recipe import Reason, Remedy
from onnx_inlay.errors import InputError
from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import ModelProto, NodeProto
from onnx_inlay.ort.sessions import Feed

_REARRANGING = movement.RULES | resizing.RULES
_RULES: Mapping[str, Rule] = (
    products.RULES | reductions.RULES | windows.RULES | indexing.RULES | _REARRANGING
)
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
        "No flag helps. If it costs too much, export the model with a fixed size there.",
        root=root,
        family="data-dependent shape",
        remedies=(Remedy("bound a node", (label,)),),
    )


def pad(
    graph: Graph, feeds: Sequence[tuple[Point, Feed]], bounds: Bounds, labels: Sequence[str]
) -> PaddedModel:
    """Pad a graph, given feeds of several sizes. The second of them is typical.

    A dimension may be empty only if it is in one of the feeds.
    """
    point, typical = feeds[1]
    decided = []
    if bounds.of_nodes:
        decided = find_decided(graph, typical, bounds.of_nodes, _analysed(graph, feeds, bounds, []))
    padder = _Padder(graph, _analysed(graph, feeds, bounds, decided), decided, labels)
    return padder.result(bounds, {**point, **{d.dimension: sample_size(d) for d in decided}})


def _analysed(
    graph: Graph, feeds: Sequence[tuple[Point, Feed]], bounds: Bounds, decided: Sequence[Decided]
) -> SizeAnalysis:
    points = [point for point, _ in feeds]
    domain = domain_within({**bounds.of_dims, **{d.dimension: d.bound for d in decided}}, points)
    for name in bounds.of_dims:
        if all(point[name] for point in points):
            domain.require(less(0, domain.dimensions[name]), f"the source does not take {name}=0")
    shapes = {n: v.shape for n, v in graph.values.items() if v.fixed or n in graph.inputs}
    is_final = len(decided) == len(bounds.of_nodes)
    known = Known(shapes, decided, Observer(graph, feeds, decided).shapes_of if is_final else None)
    sizes = analyse_sizes(graph.model, domain, known)
    if not sizes.domain.valid.any():
        raise InputError("no size within the bounds fits all of the model's nodes. Raise --up-to.")
    return sizes


class _Padder:
    def __init__(
        self, graph: Graph, sizes: SizeAnalysis, decided: Sequence[Decided], labels: Sequence[str]
    ) -> None:
        self._graph, self._sizes, self._decided, self._labels = graph, sizes, decided, labels
        self._draft = Draft(graph)
        self._forms = Forms(graph, self._draft, sizes)
        makers = (graph.producer[each.value] for each in decided)
        self._deciding = graph.reach(makers, graph.predecessors)
        self._unbounded: dict[str, int | None] = {
            name: None for name in graph.inputs if not self._is_bounded(name)
        }
        """Values whose shape has no bound, with the node where that starts. None for an input."""

    def result(self, bounds: Bounds, typical: Point) -> PaddedModel:
        graph, draft = self._graph, self._draft
        for index, node in enumerate(graph.nodes):
            draft.current = node
            self._write(index, NodeProto.FromString(node.SerializeToString()))
        guards.attach_late_guards(draft, graph)
        guards.guard_dimensions(draft, graph, bounds.of_dims, self._sizes.domain)
        model = ModelProto()
        model.CopyFrom(graph.model)
        del model.graph.value_info[:]
        keep_nodes(model.graph, draft.nodes)
        folded = (schema.make_tensor(name, array) for name, array in self._forms.folded.items())
        model.graph.initializer.extend([*draft.tensors.values(), *folded])
        tidy(model)
        at_typical = partial(evaluate, point=typical, memo={})
        waste = self._work(largest) / (self._work(at_typical) or 1)
        return PaddedModel(model, draft.held, draft.stands_for, waste)

    def _write(self, index: int, node: NodeProto) -> None:
        graph, draft = self._graph, self._draft
        starts = self._unbounded_starts(index)
        if index in graph.constant_nodes:
            draft.keep(node)
        elif index in self._deciding:
            draft.keep(node, _DECIDES)
            for each in (each for each in self._decided if each.value in node.output):
                guards.guard_decided(draft, node, each)
        elif any(schema.subgraphs(node)) or starts[:1] == [None]:  # these have reasons of their own
            draft.keep(node)
        elif starts and (start := starts[0]) is not None:
            draft.keep(node, data_dependent(graph.nodes[start].op_type, self._labels[start]))
        elif self._works_on_sizes(index):
            self._write_for_sizes(index, node)
        elif is_random(node):
            self._write_random(node)
        else:
            self._write_padded(index, node)
        for name in sorted(self._sizes.sampled.intersection(graph.writes[index])):
            if name not in self._forms.computed and not self._forms.is_constant(name):
                self._guard_sampled(index, node, name)

    def _is_bounded(self, name: str) -> bool:
        return name in self._sizes.shapes and self._graph.values[name].is_array

    def _unbounded_starts(self, index: int) -> list[int | None]:
        """Record the node's unbounded results, and list where its unbounded values began."""
        graph = self._graph
        starts = [self._unbounded[name] for name in graph.reads[index] if name in self._unbounded]
        results = [n for n in graph.writes[index] if not self._is_bounded(n)]
        if results and index not in graph.constant_nodes:
            starts.append(index)
            self._unbounded.update(dict.fromkeys(results, starts[0]))
        return starts

    def _works_on_sizes(self, index: int) -> bool:
        """Is it light work that needs no data? A layer of weights over positions is not light."""
        graph, node = self._graph, self._graph.nodes[index]
        if not self._sizes.of_sizes.issuperset(graph.writes[index]):
            return False
        if node.op_type in ("Shape", "Size") or all(
            map(self._forms.is_constant, graph.reads[index])
        ):
            return True
        if node.op_type in ("Conv", "Gemm", "MatMul") and graph.values[node.input[0]].is_float:
            is_outer_product = self._sizes.shapes[node.input[0]][-1] == 1
            return node.op_type == "MatMul" and is_outer_product
        return self._forms.computed.keys().isdisjoint(graph.reads[index])

    def _write_for_sizes(self, index: int, node: NodeProto) -> None:
        """Such a node stays as it is, and its result is padded where it is read."""
        draft = self._draft
        if self._forms.fold(index):
            return
        if node.op_type in ("Shape", "Size"):  # without waiting for the value itself
            content = self._sizes.content(node.output[0])
            draft.writing(node.output[0], "Reshape", draft.shape(list(content.flat)), content.shape)
        else:
            draft.keep(node, FOR_PADDING)

    def _write_random(self, node: NodeProto) -> None:
        """It draws as many values as before. One that needs only a shape waits for no partition."""
        draft = self._draft
        if node.op_type.endswith("Like") and node.input[0] in self._forms.computed:
            blank = draft.cpu("ConstantOfShape", draft.shape(self._sizes.shapes[node.input[0]]))
            node.input[0] = draft.cpu("Cast", blank, to=self._graph.values[node.input[0]].element)
        draft.keep(node, _RANDOM)

    def _write_padded(self, index: int, node: NodeProto) -> None:
        draft, first = self._draft, len(self._draft.nodes)
        try:
            site = Site(self._graph, draft, self._sizes.view(node), self._forms)
            results = self._followed(index, site)
        except (UnfollowedError, UnknownSizeError) as error:
            why = str(error) or "its settings are computed"
            cause = f"padding cannot be followed through {node.op_type}, as {why}"
            remedies = (Remedy("fix the bounded"),)
            draft.keep(node, Reason(cause, "No flag helps.", remedies=remedies))
            draft.nodes[first:-1] = [n for n in draft.nodes[first:-1] if n.name in draft.held]
            return
        for name, result in zip(self._graph.writes[index], results, strict=True):
            self._forms.record(name, result, first)

    def _followed(self, index: int, site: Site) -> Sequence[Padded]:
        graph, forms, sizes, node = self._graph, self._forms, self._sizes, site.node
        is_free = any(map(forms.is_free, (*graph.reads[index], *graph.writes[index])))
        follows_a_size = any(n in sizes.of_sizes and not forms.is_constant(n) for n in node.input)
        if follows_a_size and not sizes.sampled.isdisjoint(node.output):
            raise UnfollowedError("there is no rule for its result's size")
        if not (is_free or (follows_a_size and node.op_type in _REARRANGING)):
            shapes = (sizes.shapes.get(name, ()) for name in node.output)
            return site.again({}, *([*map(extent_of, shape)] for shape in shapes))
        if node.op_type not in _RULES or not sizes.sampled.isdisjoint(node.output):
            raise UnfollowedError("there is no rule for it")
        results = _RULES[node.op_type](site)
        for name, result in zip(graph.writes[index], results, strict=True):
            if tuple(extent.size for extent in result.extents) != sizes.shapes[name]:
                raise UnfollowedError("its result's sizes do not follow its inputs'")
        return results

    def _guard_sampled(self, index: int, node: NodeProto, name: str) -> None:
        """A node that decides a size cannot wait for sizes, and one for a shape reads no value."""
        graph = self._graph
        readers = {graph.nodes[reader].op_type for reader in graph.consumers.get(name, ())}
        late = index in self._deciding or (bool(readers) and readers <= {"Shape", "Size"})
        guards.guard_sampled(self._draft, node, name, self._sizes.shapes[name], late=late)

    def _work(self, size_of: Callable[[Size], int]) -> int:
        values = self._graph.values
        for name, shape in self._sizes.shapes.items():
            values[name] = values[name]._replace(observed=tuple(map(size_of, shape)))
        return total_macs(self._graph, {*self._graph.live} - self._deciding)
