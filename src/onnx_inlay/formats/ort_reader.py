"""Translate a `.ort` flatbuffer into an ONNX graph whose weights stay in the flatbuffer."""

import graphlib

from onnx_inlay.formats import elements, limits
from onnx_inlay.formats import numbers as pb
from onnx_inlay.formats.flatbuffer import Table
from onnx_inlay.formats.limits import MalformedError, UnsupportedError, check_limit
from onnx_inlay.formats.outline import SPARSE, Message, Outline, Part, Weight, worth_mapping
from onnx_inlay.formats.wire import encode, encode_fixed32

_NEWEST_VERSION = 6
_FIRST_TO_REPLAY_OPTIMISATIONS = 5
_NO_OPTIMISATION, _EXTENDED_OPTIMISATION = 0, 2


# Slots in ONNX Runtime's ort.fbs. Two-field tables are read by position.
class _Model:
    IR_VERSION, OPSETS, PRODUCER_NAME, PRODUCER_VERSION, DOMAIN, MODEL_VERSION = range(6)
    DOC_STRING, GRAPH, GRAPH_DOC_STRING, METADATA = range(6, 10)


class _Graph:
    INITIALIZERS, VALUES, NODES, INPUTS, OUTPUTS, SPARSE, SAVED_OPTIMISATIONS = 0, 1, 2, 5, 6, 7, 8


class _Node:
    NAME, DOMAIN, OP_TYPE, INPUTS, OUTPUTS, ATTRIBUTES, IMPLICIT_INPUTS = 0, 2, 5, 8, 9, 10, 12


class _Attribute:
    NAME, DOC_STRING, TYPE, FLOAT, INT, STRING, TENSOR, GRAPH, FLOATS, INTS, STRINGS = range(11)
    TENSORS = 11


class _Tensor:
    NAME, DOC_STRING, DIMS, DATA_TYPE, RAW_DATA, STRING_DATA = range(6)


class _Value:
    NAME, TYPE = 0, 2


class _Type:
    DENOTATION, KIND, VALUE = range(3)
    TENSOR, SEQUENCE, MAP = 1, 2, 3


def is_ort(data: memoryview) -> bool:
    return bytes(data[4:8]) == b"ORTM"


def read_ort(data: memoryview) -> Outline:
    root = Table.root(data)
    version = root.string(0) or b""
    if not (version.isdigit() and len(version) < 9):
        raise UnsupportedError("it is in a pre-release .ort format. Export it again")
    if int(version) > _NEWEST_VERSION:
        raise UnsupportedError(
            f"it is in .ort format {int(version)}, and this release reads up to {_NEWEST_VERSION}. "
            "Upgrade onnx-inlay, or use the .onnx that it was made from"
        )
    return _Reader(int(version)).model(root.required(1, "the model"))


class _Reader:
    def __init__(self, version: int) -> None:
        self._version = version
        self._domains: set[bytes | None] = {b"", b"ai.onnx"}
        # ONNX Runtime runs a .ort as it was saved, so optimising it again would change results.
        self._outline = Outline(optimisation_level=_NO_OPTIMISATION)

    def model(self, model: Table) -> Outline:
        head = [
            encode(pb.Model.IR_VERSION, model.integer(_Model.IR_VERSION, 8)),
            encode(pb.Model.PRODUCER_NAME, model.string(_Model.PRODUCER_NAME)),
            encode(pb.Model.PRODUCER_VERSION, model.string(_Model.PRODUCER_VERSION)),
            encode(pb.Model.DOMAIN, model.string(_Model.DOMAIN)),
            encode(pb.Model.MODEL_VERSION, model.integer(_Model.MODEL_VERSION, 8)),
            encode(pb.Model.DOC_STRING, model.string(_Model.DOC_STRING)),
        ]
        for entry in model.tables(_Model.METADATA):
            pair = encode(pb.Pair.KEY, entry.string(0)) + encode(pb.Pair.VALUE, entry.string(1))
            head.append(encode(pb.Model.METADATA_PROPS, pair))
        graph = self._graph(model.required(_Model.GRAPH, "the graph"), 0)
        graph.append(encode(pb.Graph.DOC_STRING, model.string(_Model.GRAPH_DOC_STRING)))
        for opset in model.tables(_Model.OPSETS):
            # Old files list every domain of their day, some at versions that were never released.
            if (domain := opset.string(0) or b"") in self._domains:
                pair = encode(pb.Pair.KEY, domain) + encode(pb.Pair.VALUE, opset.integer(1, 8))
                head.append(encode(pb.Model.OPSET_IMPORT, pair))
        self._outline.parts = [*head, Message(pb.Model.GRAPH, graph)]
        return self._outline

    def _graph(self, graph: Table, depth: int) -> list[Part]:
        check_limit("the nesting of subgraphs", depth, limits.MOST_NESTING)
        self._outline.nodes += graph.count(_Graph.NODES)
        check_limit("the number of nodes", self._outline.nodes, limits.MOST_NODES)
        saved = graph.table(_Graph.SAVED_OPTIMISATIONS)
        if saved and saved.count(0) and self._version >= _FIRST_TO_REPLAY_OPTIMISATIONS:
            self._outline.optimisation_level = _EXTENDED_OPTIMISATION
        nodes = _sorted(list(graph.tables(_Graph.NODES)))
        parts: list[Part] = [Message(pb.Graph.NODE, self._node(node, depth)) for node in nodes]
        if depth:  # the format keeps no graph names, and ONNX wants one on a subgraph
            parts.append(encode(pb.Graph.NAME, "body"))
        for tensor in graph.tables(_Graph.INITIALIZERS):
            parts.append(Message(pb.Graph.INITIALIZER, [self._tensor(tensor, depth)]))
        for sparse in graph.tables(_Graph.SPARSE):
            parts.append(Message(pb.Graph.SPARSE_INITIALIZER, self._sparse_tensor(sparse)))

        types = {v.string(_Value.NAME): v.table(_Value.TYPE) for v in graph.tables(_Graph.VALUES)}
        outputs = graph.strings(_Graph.OUTPUTS)
        inner = {name: None for node in nodes for name in node.strings(_Node.OUTPUTS) if name}
        for number, names in (
            (pb.Graph.INPUT, graph.strings(_Graph.INPUTS)),
            (pb.Graph.OUTPUT, outputs),
            (pb.Graph.VALUE_INFO, sorted(inner.keys() - outputs)),
        ):
            for name in names:
                kind = self._type(types.get(name), depth == 0 and number == pb.Graph.INPUT)
                info = encode(pb.ValueInfo.NAME, name) + encode(pb.ValueInfo.TYPE, kind)
                parts.append(encode(number, info))
        return parts

    def _node(self, node: Table, depth: int) -> list[Part]:
        self._domains.add(domain := node.string(_Node.DOMAIN))
        return [
            *(encode(pb.Node.INPUT, name) for name in node.strings(_Node.INPUTS)),
            *(encode(pb.Node.OUTPUT, name) for name in node.strings(_Node.OUTPUTS)),
            encode(pb.Node.NAME, node.string(_Node.NAME)),
            encode(pb.Node.OP_TYPE, node.string(_Node.OP_TYPE)),
            encode(pb.Node.DOMAIN, domain),
            *(
                Message(pb.Node.ATTRIBUTE, self._attribute(attribute, depth))
                for attribute in node.tables(_Node.ATTRIBUTES)
            ),
        ]

    def _attribute(self, attribute: Table, depth: int) -> list[Part]:
        kind = attribute.integer(_Attribute.TYPE, 4)
        parts: list[Part] = [
            encode(pb.Attribute.NAME, attribute.string(_Attribute.NAME)),
            encode(pb.Attribute.TYPE, kind),
        ]
        match slot := _Attribute.TYPE + kind:  # the value slots are in the order of the type codes
            case _Attribute.FLOAT:
                parts.append(encode_fixed32(pb.Attribute.F, attribute.scalar(slot, 4)))
            case _Attribute.INT:
                parts.append(encode(pb.Attribute.INT, attribute.integer(slot, 8)))
            case _Attribute.STRING:
                parts.append(encode(pb.Attribute.S, attribute.string(slot)))
            case _Attribute.TENSOR:
                tensor = self._tensor(attribute.required(slot, "an attribute's tensor"), None)
                parts.append(Message(pb.Attribute.T, [tensor]))
            case _Attribute.GRAPH:
                graph = self._graph(attribute.required(slot, "a subgraph"), depth + 1)
                parts.append(Message(pb.Attribute.G, graph))
            case _Attribute.FLOATS:
                parts.append(encode(pb.Attribute.FLOATS, attribute.raw(slot, 4)))
            case _Attribute.INTS:
                parts += (encode(pb.Attribute.INTS, value) for value in attribute.int64s(slot))
            case _Attribute.STRINGS:
                parts += (encode(pb.Attribute.STRINGS, value) for value in attribute.strings(slot))
            case _Attribute.TENSORS:
                tensors = (self._tensor(tensor, None) for tensor in attribute.tables(slot))
                parts += (Message(pb.Attribute.TENSORS, [tensor]) for tensor in tensors)
            case _:
                raise MalformedError(f"an attribute has the unknown type {kind}")
        return parts

    def _tensor(self, tensor: Table, depth: int | None) -> Part:
        name, dims = tensor.string(_Tensor.NAME), tensor.int64s(_Tensor.DIMS)
        element = tensor.integer(_Tensor.DATA_TYPE, 4)
        header = b"".join(encode(pb.Tensor.DIMS, dim) for dim in dims)
        header += encode(pb.Tensor.DATA_TYPE, element) + encode(pb.Tensor.NAME, name)
        if depth == 0:
            self._outline.initializers.append(_text(name))
        if element == elements.STRING:
            strings = tensor.strings(_Tensor.STRING_DATA)
            self._outline.count_inline(sum(map(len, strings)), "strings, which must be decoded")
            return header + b"".join(encode(pb.Tensor.STRING_DATA, value) for value in strings)
        start, end = tensor.span(_Tensor.RAW_DATA, 1)
        size = elements.byte_size(element, dims)
        if end - start != size and elements.bits(element):
            raise MalformedError(
                f"tensor {_text(name)!r} has {end - start:,} bytes where {size:,} are needed"
            )
        if depth is None or not worth_mapping(element, len(dims), size):
            self._outline.count_inline(size)
            return header + encode(pb.Tensor.RAW_DATA, tensor.raw(_Tensor.RAW_DATA, 1))
        self._outline.weights.append(Weight(header, element, None, start, size, depth))
        return self._outline.weights[-1]

    def _sparse_tensor(self, sparse: Table) -> list[Part]:
        values, dims = sparse.required(0, "a sparse tensor's values"), sparse.int64s(2)
        element = values.integer(_Tensor.DATA_TYPE, 4)
        dense = elements.byte_size(element, dims, limits.LARGEST_SPARSE_TENSOR)
        self._outline.count_inline(dense, SPARSE)
        indices = sparse.required(1, "a sparse tensor's indices")
        return [
            Message(pb.SparseTensor.VALUES, [self._tensor(values, None)]),
            Message(pb.SparseTensor.INDICES, [self._tensor(indices, None)]),
            *(encode(pb.SparseTensor.DIMS, dim) for dim in dims),
        ]

    def _type(self, info: Table | None, is_input: bool, depth: int = 0) -> bytes | None:
        check_limit("the nesting of types", depth, limits.MOST_NESTING)
        if info is None or (value := info.table(_Type.VALUE)) is None:
            return None
        denotation = encode(pb.Type.DENOTATION, info.string(_Type.DENOTATION) or None)
        match info.integer(_Type.KIND, 1):
            case _Type.TENSOR:
                tensor = encode(pb.TensorType.ELEMENT, value.integer(0, 4))
                if shape := value.table(1):
                    dims = (encode(pb.Shape.DIM, self._dim(d, is_input)) for d in shape.tables(0))
                    tensor += encode(pb.TensorType.SHAPE, b"".join(dims))
                return encode(pb.Type.TENSOR, tensor) + denotation
            case _Type.SEQUENCE:
                item = self._type(value.table(0), False, depth + 1)
                return encode(pb.Type.SEQUENCE, encode(pb.TensorType.ELEMENT, item)) + denotation
            case _Type.MAP:
                item = self._type(value.table(1), False, depth + 1)
                pair = encode(pb.Pair.KEY, value.integer(0, 4)) + encode(pb.Pair.VALUE, item)
                return encode(pb.Type.MAP, pair) + denotation
            case kind:
                raise MalformedError(f"a value has the unknown kind {kind}")

    def _dim(self, dim: Table, is_input: bool) -> bytes:
        denotation, value = dim.string(1) or None, dim.table(0)
        kind = value.integer(0, 1) if value else 0
        name = value.string(2) if value and kind == pb.Dimension.PARAM else None
        size = value.integer(1, 8) if value and kind == pb.Dimension.VALUE else None
        if is_input and (name or denotation):
            self._outline.free_dims.append((_text(name), _text(denotation)))
        return (
            encode(pb.Dimension.VALUE, size)
            + encode(pb.Dimension.PARAM, name)
            + encode(pb.Dimension.DENOTATION, denotation)
        )


def _text(name: bytes | None) -> str:
    return (name or b"").decode("utf-8", "surrogateescape")


def _sorted(nodes: list[Table]) -> list[Table]:
    """The format stores nodes in any order, and ONNX needs producers first."""
    producers = {
        name: index for index, node in enumerate(nodes) for name in node.strings(_Node.OUTPUTS)
    }
    producers.pop(b"", None)
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for index, node in enumerate(nodes):
        reads = node.strings(_Node.INPUTS) + node.strings(_Node.IMPLICIT_INPUTS)
        sorter.add(index, *(producers[name] for name in reads if name in producers))
    try:
        return [nodes[index] for index in sorter.static_order()]
    except graphlib.CycleError:
        raise MalformedError("its graph has a cycle") from None
