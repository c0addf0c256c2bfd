"""Replace some of a graph's nodes by others."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnx_inlay.compiler.ir.graph import Graph, Value
from onnx_inlay.compiler.ir.order import keep_nodes, tidy
from onnx_inlay.compiler.ir.patterns import kind_of
from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import ModelProto, NodeProto, TensorProto
from onnx_inlay.storage.stamps import digest


@dataclass(frozen=True, slots=True, eq=False)
class Edit:
    """The added nodes write every value of the removed ones that is still read."""

    removed: Sequence[str]
    added: Sequence[NodeProto]
    constants: Sequence[TensorProto]
    values: Mapping[str, Value]
    """Of the new values and constants."""
    stands_for: Mapping[str, Sequence[str]]
    """The removed nodes whose work each added node does."""


class Change(NamedTuple):
    """An edit, the graph that it was made for, and the nodes there that the target takes."""

    graph: Graph
    edit: Edit
    on_npu: Collection[int]

    @property
    def kind(self) -> Hashable:
        """Equal for the same change in a repeated block."""
        graph, old = self.graph, self.graph.named(self.edit.removed)
        shapes = tuple(graph.values[name] for node in old for name in graph.reads[node])
        new = tuple(node.op_type for node in self.edit.added), *self.edit.values.values()
        return tuple(kind_of(graph, node) for node in old), shapes, new


class Editor:
    """A graph while edits are made to it. One may remove what an earlier one added."""

    def __init__(self, graph: Graph) -> None:
        self._start, self._nodes = graph, {node.name: node for node in graph.nodes}
        self._edits: list[Edit] = []
        self._readers = Counter([*graph.outputs, *_read_by(graph.nodes)])
        self._present = {*graph.producer, *graph.consumers, *graph.initializers}

    def apply(self, edit: Edit) -> bool:
        """False, with nothing changed, if other edits have taken away what this one builds on."""
        if not all(name in self._nodes for name in edit.removed):
            return False
        removed = [self._nodes[name] for name in edit.removed]
        given = {*_written_by(edit.added), *(tensor.name for tensor in edit.constants)}
        gone, unread = _written_by(removed) - given, Counter(_read_by(removed))
        if any(self._readers[name] > unread[name] for name in gone):
            return False
        if not self._present.issuperset(set(_read_by(edit.added)) - given):
            return False
        for name in edit.removed:
            del self._nodes[name]
        self._nodes |= {node.name: node for node in edit.added}
        self._readers.subtract(unread)
        self._readers.update(_read_by(edit.added))
        self._present -= gone
        self._present |= given
        self._edits.append(edit)
        return True

    def graph(self) -> Graph:
        start, model = self._start, ModelProto()
        model.CopyFrom(start.model)
        values, digests = dict(start.values), dict(start.digests)
        for edit in self._edits:
            values |= edit.values
            digests |= {t.name: digest(t.SerializeToString()) for t in edit.constants}
            model.graph.initializer.extend(edit.constants)
        keep_nodes(model.graph, self._nodes.values())
        tidy(model)
        result = Graph(model, start.folder, values, digests)
        result.body_macs = start.body_macs
        return result


def edited(graph: Graph, edits: Iterable[Edit]) -> Graph:
    editor = Editor(graph)
    for edit in edits:
        editor.apply(edit)
    return editor.graph()


def _read_by(nodes: Iterable[NodeProto]) -> list[str]:
    return [name for node in nodes for name in schema.reads(node)]


def _written_by(nodes: Iterable[NodeProto]) -> set[str]:
    return {name for node in nodes for name in node.output if name}
