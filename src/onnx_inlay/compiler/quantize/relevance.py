"""Find the elements of each value that can reach an output, on one feed.

The others are padding. It holds whatever the model makes of zeros and fills, which can be far
outside the real values, and must not widen their range. An op with no rule here needs all of its
inputs, so no element that matters is ever left out.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis import dataflow
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.quantize import operands
from onnx_inlay.compiler.quantize.origins import input_origins
from onnx_inlay.ort.sessions import Feed

Marks = Any
"""Booleans of a value's rank that broadcast to its shape, or None for all of its elements."""

_PICKING = ops.family("Compress Gather Slice")
_WINDOWS = ops.family("AveragePool Conv LpPool MaxPool")
_ALONG_ONE_AXIS = ops.family("CumSum Hardmax LogSoftmax LpNormalization Softmax")
_FROM_AN_AXIS = ops.family("LayerNormalization RMSNormalization SimplifiedLayerNormalization")


class Relevance:
    """`structural` values decide what is padding. `whole` ones hold only whole numbers."""

    def __init__(self, graph: Graph, structural: Collection[str], whole: Collection[str]) -> None:
        self._graph, self._structural, self._whole = graph, structural, whole
        deciding = (name for node in graph.live for name in self._deciders(node))
        self.deciders = [n for n in dict.fromkeys(deciding) if n not in graph.initializers]
        """The values that `on` must be given."""
        inputs = input_origins(graph)
        computed = (name for name in self.deciders if not graph.is_constant(name))
        self._from_sizes = {name for name in computed if not inputs.get(name)}
        captured = ({*graph.reads[node]} - {*graph.nodes[node].input} for node in graph.live)
        self._needed_whole = dict.fromkeys(graph.outputs.union(*captured))

    def on(self, values: Feed) -> Mapping[str, Marks]:
        """Mark each value's relevant elements. All are, of a value that is left out."""
        if not self.deciders:
            return {}

        def of_input(node: int, slot: int, found: Mapping[str, Marks]) -> Marks:
            marks = self._of_input(node, slot, found, values)
            return None if marks is None or marks.all() else marks

        return dataflow.backward(self._graph, self._needed_whole, of_input, _either)

    def _deciders(self, node: int) -> list[str]:
        """Give the inputs whose values say which elements of the others this node takes."""
        op_type, inputs = self._graph.nodes[node].op_type, self._graph.nodes[node].input
        if op_type == "Mul":
            return [name for name in inputs if name in self._whole and name in self._structural]
        names = inputs[:1] if op_type == "Where" else inputs[1:] if op_type in _PICKING else ()
        names = [name for name in names if name]
        return names if all(name in self._structural for name in names) else []

    def _of_input(self, node: int, slot: int, found: Mapping[str, Marks], values: Feed) -> Marks:
        graph, proto = self._graph, self._graph.nodes[node]
        source, results = graph.values[proto.input[slot]], graph.writes[node]
        if proto.domain or not (source.fixed and source.elements):
            return None

        def read(name: str) -> Any:
            return operands.constant(graph, name) if name in graph.initializers else values[name]

        marks, deciders = found.get(results[0]), self._deciders(node)
        if proto.op_type == "Split" and not slot:
            return _of_parts(graph, node, [found.get(name) for name in results])
        if any(name in graph.consumers or name in graph.outputs for name in results[1:]):
            return None
        if proto.op_type == "Where" and deciders and slot:
            marks = _taken(marks, read(deciders[0]) == (slot == 1))
        elif proto.op_type == "Mul" and proto.input[1 - slot] in deciders:
            marks = _taken(marks, read(proto.input[1 - slot]) != 0)
        elif proto.op_type in _PICKING:
            # Any other pick leaves out real elements, which show the range as well as any.
            is_crop = not self._from_sizes.isdisjoint(deciders)
            if deciders and not slot and (is_crop or marks is not None):
                return _of_picked(graph, node, marks, read)
            return None
        if marks is None:
            return None
        if not marks.any():
            return np.zeros([1] * len(source.dims), bool)
        return _through(graph, node, slot, np.asarray(marks))


def _either(first: Marks, second: Marks) -> Marks:
    return None if first is None or second is None else first | second


def _taken(marks: Marks, is_chosen: Any) -> Marks:
    """A branch that this feed does not take at all is no padding, and is still measured."""
    if not is_chosen.any():
        return marks
    return is_chosen if marks is None else marks & is_chosen


def _through(graph: Graph, node: int, slot: int, marks: Any) -> Marks:
    """Carry the marks of a node's result to one of its inputs."""
    proto = graph.nodes[node]
    op_type, dims = proto.op_type, graph.values[proto.input[slot]].dims
    result_dims = graph.values[proto.output[0]].dims
    if op_type in ops.ELEMENTWISE or (op_type in ("BatchNormalization", "Expand") and not slot):
        return _unbroadcast(marks, dims)
    if op_type == "MatMul":
        is_of_matrices = all(len(graph.values[name].dims) > 1 for name in proto.input)
        return _unbroadcast(marks.any(-1 - slot, keepdims=True), dims) if is_of_matrices else None
    if op_type == "Concat":
        axis = operands.attribute(graph, node, "axis", 0)
        start = sum(graph.values[name].dims[axis] for name in proto.input[:slot])
        return np.broadcast_to(marks, result_dims).take(range(start, start + dims[axis]), axis)
    if slot:
        return None
    if op_type in ops.RESHAPES:
        return np.broadcast_to(marks, result_dims).reshape(dims)
    if op_type == "Transpose":
        order = operands.attribute(graph, node, "perm", range(len(dims))[::-1])
        return marks.transpose(np.argsort(order))
    if op_type == "Pad":
        return _of_padded(graph, node, marks)
    if op_type == "Gemm" and not operands.attribute(graph, node, "transA", 0):
        return marks.any(-1, keepdims=True)
    if op_type in _WINDOWS:
        return _of_windows(graph, node, marks)
    if op_type in ops.REDUCTIONS or op_type in ("ArgMax", "ArgMin"):
        return _of_reduced(graph, node, marks)
    axes = _mixed_axes(graph, node)
    return None if axes is None else marks.any(tuple(axes), keepdims=True)


def _unbroadcast(marks: Any, dims: Sequence[int]) -> Any:
    marks = marks.reshape((1,) * (len(dims) - marks.ndim) + marks.shape)
    marks = marks.any(tuple(range(marks.ndim - len(dims))))
    return marks.any(tuple(axis for axis, size in enumerate(dims) if size == 1), keepdims=True)


def _mixed_axes(graph: Graph, node: int) -> Sequence[int] | None:
    """Give the axes along which an op that keeps its shape mixes elements, if they are known."""
    op_type, inputs = graph.nodes[node].op_type, graph.nodes[node].input
    rank = len(graph.values[inputs[0]].dims)
    if op_type == "CumSum":
        return _setting(graph, node, "axis")
    if op_type in ("Hardmax", "LogSoftmax", "Softmax") and graph.opset < 13:
        return range(operands.attribute(graph, node, "axis", 1) % rank, rank)
    if op_type not in _ALONG_ONE_AXIS | _FROM_AN_AXIS:
        return None
    axis = operands.attribute(graph, node, "axis", -1) % rank
    return [axis] if op_type in _ALONG_ONE_AXIS else range(axis, rank)


def _setting(graph: Graph, node: int, attribute: str) -> list[int] | None:
    """Give the integers in an attribute or, as later opsets have them, in the second input."""
    name = next(iter(graph.nodes[node].input[1:]), "")
    if name in graph.initializers:
        return [*operands.constant(graph, name).ravel()]
    found = operands.attribute(graph, node, attribute, None)
    return None if found is None else [*np.ravel(found)]


def _of_reduced(graph: Graph, node: int, marks: Any) -> Marks:
    if marks.ndim == len(graph.values[graph.nodes[node].input[0]].dims):
        return marks
    axes = _setting(graph, node, "axes")
    return np.expand_dims(marks, tuple(axes)) if axes else None


def _of_padded(graph: Graph, node: int, marks: Any) -> Marks:
    proto, pads = graph.nodes[node], _setting(graph, node, "pads")
    copies = any(each.name == "mode" and each.s != b"constant" for each in proto.attribute)
    if pads is None or copies or any(proto.input[3:]):
        return None
    marks = np.broadcast_to(marks, graph.values[proto.output[0]].dims)
    for axis, size in enumerate(graph.values[proto.input[0]].dims):
        places = np.arange(size) + pads[axis]
        is_kept = (places >= 0) & (places < marks.shape[axis])  # negative pads crop
        marks = marks.take(places, axis, mode="clip")
        marks &= is_kept.reshape(-1, *[1] * (marks.ndim - 1 - axis))
    return marks


def _of_parts(graph: Graph, node: int, parts: Sequence[Marks]) -> Marks:
    if all(marks is None for marks in parts):
        return None
    results = zip(graph.writes[node], parts, strict=True)
    full = [np.broadcast_to(True if m is None else m, graph.values[n].dims) for n, m in results]
    return np.concatenate(full, operands.attribute(graph, node, "axis", 0))


def _of_picked(graph: Graph, node: int, marks: Marks, read: Callable[[str], Any]) -> Marks:
    proto = graph.nodes[node]
    found = np.zeros(graph.values[proto.input[0]].dims, bool)
    first = read(proto.input[1])
    where: list[Any] = [slice(None)] * found.ndim
    if proto.op_type == "Slice":
        ends = read(proto.input[2])
        axes, steps = (read(name) if name else None for name in [*proto.input[3:], "", ""][:2])
        for n, axis in enumerate(range(len(first)) if axes is None else axes):
            where[axis] = slice(int(first[n]), int(ends[n]), 1 if steps is None else int(steps[n]))
    elif proto.op_type == "Gather":
        where[operands.attribute(graph, node, "axis", 0)] = first
    elif (axis := operands.attribute(graph, node, "axis", None)) is not None:
        where[axis] = np.flatnonzero(first)
    else:
        return None
    if proto.op_type == "Gather" and marks is not None:  # an index may repeat
        np.logical_or.at(found, tuple(where), marks)
    else:
        found[tuple(where)] = True if marks is None else marks
    return found


def _of_windows(graph: Graph, node: int, marks: Any) -> Marks:
    def attribute(name: str, default: Any) -> Any:
        return operands.attribute(graph, node, name, default)

    proto = graph.nodes[node]
    if any(each.name == "auto_pad" and each.s.startswith(b"SAME") for each in proto.attribute):
        return None
    dims = graph.values[proto.input[0]].dims
    kernel = attribute("kernel_shape", None) or graph.values[proto.input[1]].dims[2:]
    ones = [1] * len(kernel)
    strides, dilations = attribute("strides", ones), attribute("dilations", ones)
    pads, marks = attribute("pads", [0] * len(kernel)), marks.any(1, keepdims=True)
    for n, axis in enumerate(range(2, len(dims))):
        if marks.shape[axis] > 1:
            windows = np.moveaxis(marks, axis, 0)
            covered = np.zeros((dims[axis], *windows.shape[1:]), bool)
            for tap in range(kernel[n]):
                places = np.arange(len(windows)) * strides[n] + tap * dilations[n] - pads[n]
                inside = (places >= 0) & (places < dims[axis])
                covered[places[inside]] |= windows[inside]
            marks = np.moveaxis(covered, 0, axis)
    return marks
