"""The prepared model, indexed for the questions that the compiler asks of it."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.ir import ops
from onnx_inlay.feeds.interface import show_shape
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import ELEMENTS, TENSOR_TYPES, bits
from onnx_inlay.formats.schema import ModelProto, NodeProto, Shape, ValueInfoProto
from onnx_inlay.formats.source import Skeleton

QUANTISE, DEQUANTISE = "QuantizeLinear", "DequantizeLinear"
PICTURES_KEY = "onnx_inlay.pictures"
"""In a model's metadata: the names of its inputs and outputs that are pictures."""
_CARRIES_PIXELS = ops.REARRANGES | {"Compress", "Pad", "Resize", QUANTISE, DEQUANTISE}
_QUANTISED_OP = re.compile("uantizeLinear|^QLinear|^QGemm|Integer")
_RANDOM = ("Random", "Bernoulli", "Multinomial")


class Value(NamedTuple):
    type: str
    """As ONNX Runtime prints it, such as "tensor(float)"."""
    shape: Shape | None
    observed: tuple[int, ...] | None = None
    """Its shape in one run, where `shape` is not fixed."""

    @property
    def element(self) -> int:
        return TENSOR_TYPES.get(self.type, 0)

    @property
    def dtype(self) -> np.dtype[Any]:
        """`object` for all that is not a tensor of numbers."""
        return np.dtype((self.element and ELEMENTS[self.element].numpy) or "object")

    @property
    def is_array(self) -> bool:
        return self.dtype.kind != "O"

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def fixed(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    @property
    def dims(self) -> list[int]:
        """For estimates. A size that is neither known nor observed counts as one."""
        return [size if isinstance(size, int) else 1 for size in self.observed or self.shape or ()]

    @property
    def elements(self) -> int:
        return math.prod(self.dims)

    @property
    def size(self) -> int:
        return (self.elements * bits(self.element) + 7) // 8

    def __str__(self) -> str:
        if not self.element:
            return self.type
        return ELEMENTS[self.element].name + show_shape(self.shape)


def is_random(node: NodeProto) -> bool:
    inner = (inner for body in schema.subgraphs(node) for inner in body.node)
    may_train = node.op_type == "Dropout" and any(node.input[2:])
    return node.op_type.startswith(_RANDOM) or may_train or any(map(is_random, inner))


def constant_nodes(model: ModelProto) -> set[int]:
    """Nodes that give the same result on every run."""
    constants = schema.initializer_names(model.graph) - {value.name for value in model.graph.input}
    found = set()
    for index, node in enumerate(model.graph.node):
        if constants.issuperset(schema.reads(node)) and not is_random(node):
            constants.update(node.output)
            found.add(index)
    return found


class Graph:
    """Nodes are numbered in execution order.

    A node is *live* unless it is part of a chain of constants. Each chain has one reader, its
    owner, and goes wherever the owner goes.
    """

    def __init__(
        self,
        model: ModelProto,
        folder: Path,
        values: dict[str, Value],
        digests: Mapping[str, str],
    ) -> None:
        self.model, self.folder, self.values, self.digests = model, folder, values, digests
        self.body_macs: Mapping[str, int] = {}
        """The work inside each node that has subgraphs, by its name. Preparation counts it."""
        self.nodes = list(model.graph.node)
        self._by_name = {node.name: index for index, node in enumerate(self.nodes)}
        self.reads = [schema.reads(node) for node in self.nodes]
        self.writes = [[name for name in node.output if name] for node in self.nodes]
        self.outputs = {value.name for value in model.graph.output}
        self.producer = {name: n for n, names in enumerate(self.writes) for name in names}
        self.consumers: dict[str, list[int]] = {}
        for node, names in enumerate(self.reads):
            for name in names:
                self.consumers.setdefault(name, []).append(node)
        self.inputs = [value.name for value in model.graph.input]
        inputs = set(self.inputs)
        self.initializers = {t.name: t for t in model.graph.initializer if t.name not in inputs}
        self.constant_nodes = constant_nodes(model)
        self.owner: dict[int, int] = {}
        self._chains: dict[int, list[int]] = {}
        for node in sorted(self.constant_nodes, reverse=True):
            owners = {self.owner.get(reader, reader) for reader in self.successors(node)}
            if len(owners) == 1 and self.outputs.isdisjoint(self.writes[node]):
                self.owner[node] = owner = owners.pop()
                self._chains.setdefault(owner, []).append(node)
        self.live = [node for node in range(len(self.nodes)) if node not in self.owner]

    def names(self, nodes: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.nodes[node].name for node in nodes)

    def named(self, names: Iterable[str]) -> list[int]:
        """Those of these nodes that the graph still has."""
        return [self._by_name[name] for name in names if name in self._by_name]

    def predecessors(self, node: int) -> list[int]:
        return [self.producer[name] for name in self.reads[node] if name in self.producer]

    def successors(self, node: int) -> list[int]:
        return [reader for name in self.writes[node] for reader in self.consumers.get(name, ())]

    def touching(self, name: str) -> list[int]:
        """The node that writes a value, and those that read it."""
        maker = [self.producer[name]] if name in self.producer else []
        return maker + self.consumers.get(name, [])

    def reach(self, nodes: Iterable[int], step: Callable[[int], Iterable[int]]) -> set[int]:
        """These nodes, and all that any number of steps lead to."""
        found = set(nodes)
        pending = list(found)
        while pending:
            new = set(step(pending.pop())) - found
            found |= new
            pending += new
        return found

    def as_numbers(self, node: int) -> list[str]:
        """A node's inputs, but for its indices."""
        op_type, inputs = self.nodes[node].op_type, list(self.nodes[node].input)
        return inputs[:1] + inputs[2:] if op_type in ops.INDEXES else inputs

    def is_constant(self, name: str) -> bool:
        return name in self.initializers or self.producer.get(name) in self.owner

    def is_qdq(self, node: int) -> bool:
        return self.nodes[node].op_type in (QUANTISE, DEQUANTISE)

    def is_quantised(self, name: str) -> bool:
        """Does this value hold integers that stand for real numbers?"""
        maker = self.nodes[self.producer[name]] if name in self.producer else None
        if maker and maker.op_type == "ScatterND":  # such as a cache, with its new entries
            return self.is_quantised(maker.input[2])
        dtype, near = self.values[name].dtype, (self.nodes[n].op_type for n in self.touching(name))
        return dtype.kind in "iu" and (name in self.pixels or any(map(_QUANTISED_OP.search, near)))

    @cached_property
    def pixels(self) -> set[str]:
        """The bytes of each picture, as it enters or leaves and as it is moved or resized."""
        marks = (each.value for each in self.model.metadata_props if each.key == PICTURES_KEY)
        edges: set[str] = self.values.keys() & json.loads(next(marks, "[]"))

        def carriers(nodes: Iterable[int]) -> list[int]:
            return [node for node in nodes if self.nodes[node].op_type in _CARRIES_PIXELS]

        def makers(names: Iterable[str]) -> list[int]:
            return carriers(self.producer[name] for name in names if name in self.producer)

        first = carriers(node for name in edges for node in self.consumers.get(name, ()))
        after = self.reach(first, lambda node: carriers(self.successors(node)))
        before = self.reach(makers(edges), lambda node: makers(self.reads[node][:1]))
        written = (name for node in after | before for name in self.writes[node])
        return edges | {name for name in written if self.values[name].dtype == np.uint8}

    def converts_pixels(self, node: int) -> bool:
        ends = (*self.reads[node][:1], *self.writes[node])
        return self.is_qdq(node) and not self.pixels.isdisjoint(ends)

    def quantises_activations(self, nodes: Iterable[int]) -> bool:
        """And not only weights. A picture's bytes are what they are, and lose nothing."""
        names = (name for node in nodes for name in (*self.reads[node], *self.writes[node]))
        activations = (n for n in names if not (self.is_constant(n) or n in self.pixels))
        return any(map(self.is_quantised, activations))

    def centre(self, nodes: Iterable[int]) -> int:
        """The node that a unit is named after."""
        return min(nodes, key=lambda node: (node in self.owner, self.is_qdq(node), node))

    def only_live(self, nodes: Iterable[int]) -> list[int]:
        return [node for node in nodes if node not in self.owner]

    def with_constants(self, nodes: Iterable[int]) -> list[int]:
        return sorted({n for node in nodes for n in (node, *self._chains.get(node, ()))})

    def boundary(self, nodes: Collection[int]) -> tuple[list[str], list[str]]:
        """The values that enter these nodes at run time, and those that leave them."""
        members = set(nodes)
        entering = {
            name: None
            for node in nodes
            for name in self.reads[node]
            if not self.is_constant(name) and self.producer.get(name) not in members
        }
        leaving = [
            name
            for node in self.only_live(nodes)
            for name in self.writes[node]
            if name in self.outputs or not members.issuperset(self.consumers.get(name, ()))
        ]
        return list(entering), leaving

    def units(self, nodes: Iterable[int]) -> list[list[int]]:
        """Each of these nodes with the DQ nodes that feed it and the Q nodes that it feeds."""
        members = set(nodes)
        units: dict[int, list[int]] = {}
        for node in sorted(members):
            op_type, centre = self.nodes[node].op_type, None
            if op_type == DEQUANTISE and len(readers := self.successors(node)) == 1:
                centre = readers[0]
            elif op_type == QUANTISE:
                centre = self.producer.get(self.reads[node][0])
            joins = centre is not None and centre in members and not self.is_qdq(centre)
            units.setdefault(centre if joins and centre is not None else node, []).append(node)
        return [units[centre] for centre in sorted(units)]

    @property
    def opset(self) -> int:
        """The version of ONNX's own ops."""
        imports = self.model.opset_import
        return next((each.version for each in imports if each.domain in ("", "ai.onnx")), 0)

    def in_batches(self, names: Iterable[str], most_bytes: int) -> Iterator[list[str]]:
        batch, held = list[str](), 0
        for name in names:
            if batch and held + self.values[name].size > most_bytes:
                yield batch
                batch, held = [], 0
            batch.append(name)
            held += self.values[name].size
        yield batch

    def skeleton(self) -> Skeleton:
        return Skeleton(self.model.SerializeToString(), self.folder)

    def info(self, name: str, alias: str | None = None) -> ValueInfoProto:
        value = self.values[name]
        if not value.element:
            return ValueInfoProto(name=alias or name)
        return schema.tensor_info(alias or name, value.element, value.shape)
