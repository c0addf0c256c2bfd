"""Quantise constants in a child, one at a time, into files in the cache."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.analysis.intervals import Interval
from onnx_inlay.compiler.execution import cache
from onnx_inlay.compiler.execution.devices import Devices
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.quantize import encodings, operands
from onnx_inlay.compiler.quantize.encodings import Encoding
from onnx_inlay.compiler.quantize.moments import Moments
from onnx_inlay.compiler.quantize.rounding import Rounded, rounded
from onnx_inlay.formats.elements import TENSOR_TYPES
from onnx_inlay.formats.outline import SMALLEST_WEIGHT
from onnx_inlay.formats.schema import TensorProto
from onnx_inlay.storage.stamps import digest
from onnx_inlay.storage.store import key

_LAYOUT = 1
"""Of what an entry holds, and of how it is rounded."""
_BYTES_AT_ONCE = 1 << 28
"""Of float weights, for each child's call."""
LARGEST_BIAS = 2**30
"""Steps. It shares 32 bits with the sum that it is added to."""


class Order(NamedTuple):
    """How one constant is to be stored."""

    name: str
    bits: int
    needed: Interval = Interval()
    product: int | None = None
    """The node whose weight it is."""
    by_channel: bool = False
    input_scale: float = 1
    """The finest that the product's input may have."""
    is_signed: bool = True


class Stored(NamedTuple):
    tensor: TensorProto
    digest: str
    scales: Any
    shift: Any
    encoding: Encoding | None
    """None for a product's weight."""


class Weights:
    def __init__(self, graph: Graph, moments: Mapping[int, Moments], devices: Devices) -> None:
        self._graph, self._moments, self._devices = graph, moments, devices
        self._stored: dict[Order, Stored] = {}

    def __getitem__(self, order: Order) -> Stored:
        return self._stored[order]

    def store(self, orders: Iterable[Order]) -> None:
        batch, held = list[Order](), 0
        for order in dict.fromkeys(order for order in orders if order not in self._stored):
            batch.append(order)
            held += self._graph.values[order.name].size
            if held > _BYTES_AT_ONCE:
                self._store(batch)
                batch, held = [], 0
        if batch:
            self._store(batch)

    def _store(self, orders: Sequence[Order]) -> None:
        graph = self._graph
        products = [order.product for order in orders if order.product is not None]
        moments = {node: self._moments[node] for node in products if node in self._moments}
        read = [name for node in products for name in graph.nodes[node].input[1:]]
        contents = [graph.digests.get(name) for name in (*read, *(o.name for o in orders))]
        contents += (digest(graph.nodes[node].SerializeToString()) for node in products)
        contents += (digest(each.second.tobytes()) for each in moments.values())
        name = key("quantised", _LAYOUT, orders, contents)

        def make(folder: Path) -> Any:
            return self._devices.cpu.call(_write, graph, orders, moments, folder)

        entry = cache.entry(self._devices.store, name, f"{len(orders)} quantised weights", make)
        for number, (order, row) in enumerate(zip(orders, entry.data, strict=True)):
            content, size, zero_point, scales, shift = row
            kind = f"{'int' if order.is_signed else 'uint'}{order.bits}"
            dims = graph.values[order.name].dims
            tensor = TensorProto(data_type=TENSOR_TYPES[f"tensor({kind})"], dims=dims)
            if size < SMALLEST_WEIGHT:
                tensor.raw_data = (entry.folder / str(number)).read_bytes()
            else:
                tensor.data_location = TensorProto.EXTERNAL
                place = {"location": f"{entry.folder.name}/{number}", "offset": 0, "length": size}
                for field, value in place.items():
                    tensor.external_data.add(key=field, value=str(value))
            identity = digest(f"{kind} {dims} {content}".encode())
            tensor.name = f"{order.name}/{kind}_{identity[:8]}"
            arrays = np.array(scales, np.float32), np.array(shift, np.float32)
            encoding = (
                Encoding(order.bits, scales, zero_point, order.is_signed)
                if order.product is None
                else None
            )
            self._stored[order] = Stored(tensor, identity, *arrays, encoding)


def _write(
    graph: Graph, orders: Sequence[Order], moments: Mapping[int, Moments], folder: Path
) -> list[Any]:
    rows = []
    for number, order in enumerate(orders):
        array, zero_point = operands.constant(graph, order.name), 0
        if order.product is None:
            encoding = encodings.for_constant(array, order.needed, order.bits)
            encoding = encoding.signed if order.is_signed else encoding
            result = Rounded(encoding.quantised(array), np.float32(encoding.scale), np.float32(0))
            zero_point = encoding.zero_point
        else:
            result = _of_product(graph, order.product, order, array, moments.get(order.product))
        data = _two_to_a_byte(result.steps) if order.bits == 4 else result.steps.tobytes()
        (folder / str(number)).write_bytes(data)
        rows.append([digest(data), len(data), zero_point, *(a.tolist() for a in result[1:])])
    return rows


def _of_product(
    graph: Graph, node: int, order: Order, array: Any, moments: Moments | None
) -> Rounded:
    axis, proto = operands.channel_axis(graph, node), graph.nodes[node]
    groups = operands.attribute(graph, node, "group", 1) if proto.op_type == "Conv" else 1
    channels_first = np.moveaxis(array, axis, 0)
    matrix = channels_first.reshape(groups, array.shape[axis] // groups, -1).transpose(0, 2, 1)
    least_scales = np.zeros((groups, 1, matrix.shape[2]), np.float32)
    if operands.roles(graph, node).get(2) == "bias":
        bias = abs(operands.constant(graph, proto.input[2]))
        by_channel = bias.reshape(groups, 1, -1) if bias.size == least_scales.size else bias.max()
        least_scales += by_channel / (order.input_scale * LARGEST_BIAS)
    steps, scales, shift = rounded(
        np.ascontiguousarray(matrix), order.bits, least_scales, moments, by_channel=order.by_channel
    )
    steps = np.moveaxis(steps.transpose(0, 2, 1).reshape(channels_first.shape), 0, axis)
    return Rounded(steps.astype(np.int8), scales if order.by_channel else scales[0], shift)


def _two_to_a_byte(steps: Any) -> bytes:
    halves = np.append(steps.ravel(), [0] * (steps.size % 2)).astype(np.uint8) & 15
    return bytes(halves[::2] | halves[1::2] << 4)
