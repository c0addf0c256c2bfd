"""Find the weights in a serialised ONNX model. The time goes by the graph's size, not theirs."""

import re
from collections.abc import Callable
from itertools import islice

from onnx_inlay.formats import elements, limits, wire
from onnx_inlay.formats import numbers as pb
from onnx_inlay.formats.limits import MalformedError, check_limit
from onnx_inlay.formats.outline import (
    SMALLEST_WEIGHT,
    SPARSE,
    Message,
    Outline,
    Part,
    Weight,
    worth_mapping,
)
from onnx_inlay.formats.wire import Span

_Visitor = Callable[[Span], list[Part] | None]
"""Gives a message's parts, or None to keep its bytes as they are."""

_REFERS_TO_DATA = re.compile(b"location|sparse_value")
_VIEWABLE_FIELDS = (pb.Tensor.RAW_DATA, pb.Tensor.FLOAT_DATA, pb.Tensor.DOUBLE_DATA)
_ENCODED_FIELDS = (
    pb.Tensor.INT32_DATA,
    pb.Tensor.INT64_DATA,
    pb.Tensor.UINT64_DATA,
    pb.Tensor.STRING_DATA,
)
_ATTRIBUTE_LISTS = (pb.Attribute.FLOATS, pb.Attribute.INTS, pb.Attribute.STRINGS)
_ENCODED = "stored as strings or varints, which must be decoded"
_MOST_DIMS = 1024


def read_onnx(data: memoryview) -> Outline:
    return _Reader(data).model()


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._outline = Outline()

    def model(self) -> Outline:
        whole = (0, len(self._data))
        # ONNX serialises the opsets after the graph, so a file cut just there still parses.
        for name, number in (("graph", pb.Model.GRAPH), ("opset", pb.Model.OPSET_IMPORT)):
            if not wire.children(self._data, whole, number):
                raise MalformedError(f"it has no {name}")
        visitors: dict[int, _Visitor] = {
            pb.Model.GRAPH: lambda span: self._graph(span, 0),
            pb.Model.FUNCTIONS: self._function,
            pb.Model.METADATA_PROPS: self._metadata,
        }
        self._outline.parts = self._rewrite(whole, visitors) or [bytes(self._data)]
        return self._outline

    def _rewrite(self, span: Span, visitors: dict[int, _Visitor]) -> list[Part] | None:
        parts: list[Part] = []
        kept = span[0]
        for number, kind, start, value, end in wire.fields(self._data, *span):
            visited = kind == wire.BYTES and number in visitors
            if visited and (inner := visitors[number]((value, end))) is not None:
                parts += (bytes(self._data[kept:start]), Message(number, inner))
                kept = end
        return [*parts, bytes(self._data[kept : span[1]])] if parts else None

    def _metadata(self, span: Span) -> None:
        key, value = self._pair(span)
        self._outline.metadata[key] = value

    def _pair(self, span: Span) -> tuple[str, str]:
        return wire.text(self._data, span, pb.Pair.KEY), wire.text(self._data, span, pb.Pair.VALUE)

    def _function(self, span: Span) -> list[Part] | None:
        return self._rewrite(span, {pb.Function.NODE: lambda node: self._node(node, 1)})

    def _graph(self, span: Span, depth: int) -> list[Part] | None:
        check_limit("the nesting of subgraphs", depth, limits.MOST_NESTING)
        visitors: dict[int, _Visitor] = {
            pb.Graph.NODE: lambda node: self._node(node, depth),
            pb.Graph.INITIALIZER: lambda tensor: self._tensor(tensor, depth),
            pb.Graph.SPARSE_INITIALIZER: self._sparse_tensor,
        }
        if depth == 0:
            visitors[pb.Graph.INPUT] = self._input
        return self._rewrite(span, visitors)

    def _input(self, span: Span) -> None:
        dims = [span]
        for number in (pb.ValueInfo.TYPE, pb.Type.TENSOR, pb.TensorType.SHAPE, pb.Shape.DIM):
            dims = [child for parent in dims for child in wire.children(self._data, parent, number)]
        for dim in dims:
            name = wire.text(self._data, dim, pb.Dimension.PARAM)
            denotation = wire.text(self._data, dim, pb.Dimension.DENOTATION)
            if name or denotation:
                self._outline.free_dims.append((name, denotation))

    def _node(self, span: Span, depth: int) -> list[Part] | None:
        self._outline.nodes += 1
        check_limit("the number of nodes", self._outline.nodes, limits.MOST_NODES)
        if span[1] - span[0] < SMALLEST_WEIGHT and not _REFERS_TO_DATA.search(self._data, *span):
            return None
        constant = wire.text(self._data, span, pb.Node.OP_TYPE) == "Constant"
        visitors: dict[int, _Visitor] = {
            pb.Attribute.T: lambda tensor: self._tensor(tensor, depth if constant else None),
            pb.Attribute.TENSORS: lambda tensor: self._tensor(tensor, None),
            pb.Attribute.SPARSE_TENSOR: self._sparse_tensor,
            pb.Attribute.G: lambda graph: self._graph(graph, depth + 1),
            pb.Attribute.GRAPHS: lambda graph: self._graph(graph, depth + 1),
        }

        def attribute(span: Span) -> list[Part] | None:
            # A tree ensemble's lists run to millions of fields, and hold no tensor.
            if any(field[0] in _ATTRIBUTE_LISTS for field in wire.fields(self._data, *span)):
                return None
            return self._rewrite(span, visitors)

        return self._rewrite(span, {pb.Node.ATTRIBUTE: attribute})

    def _sparse_tensor(self, span: Span) -> list[Part] | None:
        for values in wire.children(self._data, span, pb.SparseTensor.VALUES):
            element = [0, *self._integers(values, pb.Tensor.DATA_TYPE)][-1]
            dims = self._integers(span, pb.SparseTensor.DIMS)
            dense = elements.byte_size(element, dims, limits.LARGEST_SPARSE_TENSOR)
            self._outline.count_inline(dense, SPARSE)

        def part(tensor: Span) -> list[Part] | None:
            return self._tensor(tensor, None)

        return self._rewrite(span, {pb.SparseTensor.VALUES: part, pb.SparseTensor.INDICES: part})

    def _integers(self, span: Span, number: int) -> list[int]:
        values = (
            integer
            for found, _, _, value, end in wire.fields(self._data, *span)
            if found == number
            for integer in wire.integers(self._data, value, end)
        )
        return self._few(list(islice(values, _MOST_DIMS + 1)))

    @staticmethod
    def _few(dims: list[int]) -> list[int]:
        check_limit("a tensor's rank", len(dims), _MOST_DIMS)
        return dims

    def _tensor(self, span: Span, depth: int | None) -> list[Part] | None:
        data = self._data
        header: list[memoryview] = []
        dims: list[int] = []
        entries: dict[str, str] = {}
        name, element, external = "", 0, False
        payload: Span | None = None
        encoded = False
        for number, kind, start, value, end in wire.fields(data, *span):
            if number in _VIEWABLE_FIELDS and kind == wire.BYTES and payload is None:
                payload = (value, end)  # packed floats are laid out just as raw data is
            elif number in _VIEWABLE_FIELDS or number in _ENCODED_FIELDS:
                encoded = True
                break
            elif number == pb.Tensor.EXTERNAL_DATA and kind == wire.BYTES:
                entries.update([self._pair((value, end))])
            elif number == pb.Tensor.DATA_LOCATION:
                external = any(wire.integers(data, value, end))
            else:
                header.append(data[start:end])
                if number == pb.Tensor.DIMS:
                    dims += islice(wire.integers(data, value, end), _MOST_DIMS + 1)
                    self._few(dims)
                elif number == pb.Tensor.DATA_TYPE:
                    element = next(wire.integers(data, value, end), 0)
                elif number == pb.Tensor.NAME:
                    name = str(data[value:end], "utf-8", "surrogateescape")
        size = elements.byte_size(element, dims)
        if encoded:
            self._encoded_tensor(span, size, depth)
            return None
        if depth == 0 and name:
            self._outline.initializers.append(name)
        if external:
            location, offset, stored, packed = _external(entries, name, size)
        else:
            offset, end = payload or (0, 0)
            location, stored, packed = None, end - offset, ()
        if stored != size and elements.bits(element):
            raise MalformedError(f"tensor {name!r} has {stored:,} bytes where {size:,} are needed")
        if not worth_mapping(element, len(dims), size):
            depth = None
        if depth is None and not external:
            self._outline.count_inline(stored)
            return None
        weight = Weight(b"".join(header), element, location, offset, stored, depth, packed)
        self._outline.weights.append(weight)
        return [weight]

    def _encoded_tensor(self, span: Span, size: int, depth: int | None) -> None:
        stored = span[1] - span[0]
        if size > 8 * stored:  # a varint takes one byte or more, and holds eight at most
            raise MalformedError(f"a tensor declares {size:,} bytes, far more than it holds")
        self._outline.count_inline(size or stored, _ENCODED)
        if depth == 0 and stored < 1 << 20:
            self._outline.initializers.append(wire.text(self._data, span, pb.Tensor.NAME))


def _external(
    entries: dict[str, str], name: str, size: int
) -> tuple[str, int, int, tuple[tuple[int, int], ...]]:
    """A tensor's file, offset, length and pre-packed forms."""
    numbers = [entries.get("offset") or "0", entries.get("length") or "0"]
    if not entries.get("location") or not all(re.fullmatch("[0-9]{1,19}", n) for n in numbers):
        raise MalformedError(f"tensor {name!r} has the invalid external data {entries}")
    packed = tuple(
        (int(offset), int(length))
        for key, value in entries.items()
        if key.startswith("prepacked_")
        for offset, length in re.findall(r"\|([0-9]{1,19});([0-9]{1,19})", value)
    )
    return entries["location"], int(numbers[0]), int(numbers[1]) or size, packed
