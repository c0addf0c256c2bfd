"""Suggest the flags for a camera's frames, where an input looks like a picture."""

import contextlib
from collections.abc import Callable, Iterator

from onnx_inlay.artifact.interface import Conversion, InterfaceAdvice, Picture
from onnx_inlay.compiler.execution.devices import Devices
from onnx_inlay.compiler.interface.converting import convert
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.pieces import Piece, cut_out
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.prepare.shapes import infer_values
from onnx_inlay.formats import schema
from onnx_inlay.isolation import ChildError
from onnx_inlay.shell import flag
from onnx_inlay.storage.stamps import digest

Tune = Callable[[Graph], Graph]
"""Gives a graph in the form that a compile would give it."""
_SMALLEST_SIDE = 32
"""Of the pictures that networks are trained on."""
_TYPICAL = Picture([0.5] * 3, [0.25] * 3, False, True, "float32")
"""Any mean and deviation cost the same."""


def picture_advice(cut: Cut, devices: Devices, tune: Tune | None) -> Iterator[InterfaceAdvice]:
    """Without `tune`, nothing is estimated."""
    graph = cut.prepared.graph
    for name in graph.inputs:
        if not (nodes := _first_layer(graph, name)) or cut.on_npu.isdisjoint(nodes):
            continue
        ways = {
            flag("--image", name): Conversion({name: _TYPICAL}),
            flag("--channels-last", name): Conversion(channels_last={name: 4}),
        }
        for flags, conversion in ways.items():
            saved = None
            if tune and cut.on_npu.issuperset(nodes) and graph.values[name].dtype == "float32":
                with contextlib.suppress(ChildError):
                    saved = _saved(graph, cut_out(graph, nodes), conversion, devices, tune)
            yield InterfaceAdvice(name, flags, saved)


def _first_layer(graph: Graph, name: str) -> set[int]:
    """Give the nodes from an input of three planes up to its first Convs, if it is such a one."""
    value = graph.values[name]
    is_planes = value.is_float and len(value.dims) == 4 and value.dims[1] == 3
    if not (is_planes and value.fixed and min(value.dims[2:]) >= _SMALLEST_SIDE):
        return set()

    def onward(node: int) -> list[int]:
        is_light = graph.nodes[node].op_type in ops.ELEMENTWISE | ops.MOVES_DATA
        return graph.successors(node) if is_light else []

    nodes = graph.reach(graph.consumers.get(name, ()), onward)
    return nodes if any(graph.nodes[node].op_type == "Conv" for node in nodes) else set()


def _saved(graph: Graph, piece: Piece, conversion: Conversion, devices: Devices, tune: Tune) -> int:
    model = schema.parse(piece.skeleton.model)
    convert(model, conversion)
    values = devices.cpu.call(infer_values, model, graph.folder)
    digests = {
        tensor.name: digest(tensor.SerializeToString()) for tensor in model.graph.initializer
    }
    after = tune(Graph(model, graph.folder, values, digests | dict(graph.digests)))
    times = (devices.npu.estimate(each) for each in (piece, cut_out(after, after.live)))
    return next(times).microseconds - next(times).microseconds
