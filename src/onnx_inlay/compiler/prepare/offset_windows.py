"""Give a fixed size to a window that the data only move, such as `table[offset : offset + 8]`.

Shape inference takes its size for unknown, which would keep all that follows off the NPU. So a
Slice becomes a Gather at `offset + range(8)`, and a Range is counted from zero.
"""

from collections.abc import Collection
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis.size_contents import MOST_ELEMENTS
from onnx_inlay.compiler.analysis.size_offsets import Offsets, Sum, combined, following_from_sizes
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.order import keep_nodes
from onnx_inlay.compiler.prepare.shapes import infer_values
from onnx_inlay.compiler.recipe import Reason
from onnx_inlay.feeds.limits import LARGEST_BOUND
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import INT64
from onnx_inlay.formats.schema import ModelProto, NodeProto, Shape

_PREFIX = "inlay_window"
_ON_THE_CPU = f"{_PREFIX}/place"
_FIRST_OPSET = 11
"""In which Range exists."""
_BEYOND = "a window at a computed offset runs past an end of its axis"
_FINDS_A_WINDOW = Reason(
    "it works out where a window lies, and checks that it fits", "Nothing to change.", blocks=False
)


def fix_window_sizes(model: ModelProto, folder: Path) -> None:
    graph = model.graph
    opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)
    of_sizes = following_from_sizes(graph)
    if opset < _FIRST_OPSET or not any(_is_moved_by_data(node, of_sizes) for node in graph.node):
        return
    values = infer_values(model, folder)
    writer, nodes = _Writer(model, Offsets(graph, values), of_sizes), []
    for node in graph.node:
        if not _is_moved_by_data(node, of_sizes):
            nodes.append(node)
        elif node.op_type == "Range":
            nodes += writer.range_from_zero(node, values[node.output[0]].element)
        else:
            nodes += writer.slice_as_gathers(node, values[node.input[0]].shape)
    keep_nodes(graph, nodes)


def held_for_windows(graph: Graph) -> dict[str, Reason]:
    """Return the nodes that place windows, with the arithmetic on offsets that leads to them.

    A guard only fails on the CPU, and the arithmetic would make a partition of its own before it.
    """

    def arithmetic_before(node: int) -> list[int]:
        return [other for other in graph.predecessors(node) if is_arithmetic(other)]

    def is_arithmetic(node: int) -> bool:
        values = (graph.values[name] for name in (*graph.reads[node], *graph.writes[node]))
        return all(v.dtype.kind in "bi" and v.elements <= MOST_ELEMENTS for v in values)

    placing = (node for node in graph.live if _ON_THE_CPU in graph.nodes[node].name)
    held = graph.only_live(graph.reach(placing, arithmetic_before))
    return dict.fromkeys(graph.names(sorted(held)), _FINDS_A_WINDOW)


def _is_moved_by_data(node: NodeProto, of_sizes: Collection[str]) -> bool:
    ends = {"Range": node.input[:2], "Slice": node.input[1:3]}.get(node.op_type)
    return bool(ends) and not any(name in of_sizes for name in ends or ())


def _can_fit(length: Sum, size: int | str | None) -> bool:
    """A constant length that is negative or huge means something else, such as "to the end"."""
    most = size if isinstance(size, int) else LARGEST_BOUND
    return not length.keys() <= {None} or 0 < length.get(None, 0) <= most


class _Writer:
    """Each method returns the nodes that replace one, or that node if its size does vary."""

    def __init__(self, model: ModelProto, offsets: Offsets, of_sizes: Collection[str]) -> None:
        self._graph, self._offsets, self._of_sizes = model.graph, offsets, of_sizes
        self._nodes: list[NodeProto] = []

    def range_from_zero(self, node: NodeProto, element: int) -> list[NodeProto]:
        starts, ends = map(self._offsets.of, node.input[:2])
        if not (starts and ends and self._is_a_size(length := combined(ends[0], starts[0], -1))):
            return [node]
        first = len(self._nodes)
        limits = (self._op("Cast", limit, to=element) for limit in (0, self._total(length)))
        self._op("Add", self._op("Range", *limits, node.input[2]), node.input[0])
        self._nodes[-1].output[0] = node.output[0]
        return self._nodes[first:]

    def slice_as_gathers(self, node: NodeProto, shape: Shape | None) -> list[NodeProto]:
        x, _, _, *settings = (*node.input, "", "")
        starts, ends = map(self._offsets.of, node.input[1:3])
        axes = self._offsets.constants(settings[0]) if settings[0] else range(len(starts))
        steps = self._offsets.constants(settings[1]) if settings[1] else [1] * len(starts)
        if not (starts and ends and axes and steps and min(steps) > 0):
            return [node]
        lengths = [combined(end, start, -1) for start, end in zip(starts, ends, strict=True)]
        moved = [not self._is_a_size(start) for start in starts]
        windows = compress(zip(lengths, axes, strict=True), moved)
        can_fit = all(_can_fit(length, shape[axis] if shape else None) for length, axis in windows)
        if not (can_fit and all(map(self._is_a_size, lengths))):
            return [node]
        first = len(self._nodes)
        for place, (axis, step) in enumerate(zip(axes, steps, strict=True)):
            if moved[place]:
                start = self._op("Gather", node.input[1], place, prefix=_ON_THE_CPU)
                indices = self._indices(x, axis, start, self._total(lengths[place]), step)
                x = self._op("Gather", x, indices, axis=axis)
            else:
                limits = (self._op("Reshape", self._total(s[place]), [1]) for s in (starts, ends))
                x = self._op("Slice", x, *limits, [axis], [step])
        self._nodes[-1].output[0] = node.output[0]
        return self._nodes[first:]

    def _is_a_size(self, total: Sum) -> bool:
        return all(element is None or element[0] in self._of_sizes for element in total)

    def _indices(self, x: str, axis: int, start: str, length: str, step: int) -> str:
        """They fail where the source's window would be cut short, or would wrap to nothing."""

        def op(op_type: str, *operands: Any, **attributes: int) -> str:
            return self._op(op_type, *operands, prefix=_ON_THE_CPU, **attributes)

        def from_the_start(place: str) -> str:
            return op("Where", op("Less", place, 0), op("Add", place, size), place)

        size, start = self._op("Gather", self._op("Shape", x), axis), op("Cast", start, to=INT64)
        first, stop = from_the_start(start), from_the_start(op("Add", start, length))
        is_outside = op("Or", op("Less", first, 0), op("Less", size, stop))
        is_cut = op("Or", is_outside, op("Not", op("Equal", op("Sub", stop, first), length)))
        zero = op("Gather", [0], op("Cast", is_cut, to=INT64))
        self._nodes[-1].name = f"{_BEYOND} ({self._nodes[-1].name})"
        return op("Add", self._op("Range", 0, length, step), op("Add", first, zero))

    def _total(self, total: Sum) -> str:
        """Compute a sum of sizes, as an int64 scalar."""
        result = self._operand(total.get(None, 0))
        for element, times in total.items():
            if element is not None:
                term = self._op("Gather", self._op("Reshape", element[0], [-1]), element[1])
                term = self._op("Mul", self._op("Cast", term, to=INT64), times)
                result = self._op("Add", result, term)
        return result

    def _op(self, op_type: str, *operands: Any, prefix: str = _PREFIX, **attributes: int) -> str:
        name = f"{prefix}/{op_type}{len(self._nodes)}"
        node = schema.make_node(op_type, [*map(self._operand, operands)], [name], **attributes)
        node.name = name
        self._nodes.append(node)
        return name

    def _operand(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        name = f"{_PREFIX}/constant{len(self._graph.initializer)}"
        self._graph.initializer.append(schema.make_tensor(name, np.array(value, np.int64)))
        return name
