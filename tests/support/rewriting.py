"""Apply one rule to a small model, with no target and no engine."""

from pathlib import Path

import onnx

import onnx_inlay as inlay
from onnx_inlay.compiler.analysis.magnitudes import range_of
from onnx_inlay.compiler.ir.edits import edited
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.prepare.shapes import infer_values
from onnx_inlay.compiler.rewrite.builder import Builder, Context
from onnx_inlay.compiler.rewrite.splice import redefinitions, splice
from onnx_inlay.compiler.rewrite.views import Node
from tests.support import stock


def untyped(net, *outputs):
    """ONNX Runtime infers the outputs' types, also past contrib ops."""
    opsets = [onnx.helper.make_opsetid("", net.opset), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(net.graph(*outputs), opset_imports=opsets, ir_version=11)


def graph_of(net, *outputs):
    model = untyped(net, *outputs)
    digests = {tensor.name: tensor.name for tensor in model.graph.initializer}
    return Graph(model, Path(), infer_values(model, Path()), digests)


def values_in(graph, feed):
    model = onnx.load_from_string(graph.skeleton().model)
    names = [name for node in graph.live for name in graph.writes[node]]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return dict(zip(names, stock.on_cpu(model.SerializeToString(), feed, level=0), strict=True))


def rewritten(rule, net, outputs, anchor):
    """The graph, with the rule applied at the node that writes `anchor`."""
    graph = graph_of(net, *outputs)
    floats = {
        n: value for n, value in values_in(graph, net.feed).items() if value.dtype.kind == "f"
    }
    ranges = {name: range_of(value) for name, value in floats.items()}
    target = inlay.Qnn("SM8750").with_attention()
    op = Builder(graph, "new", Context(target, graph.live, ranges, rule.name == "other_type"))
    node = Node(op, graph.producer[anchor])
    return edited(graph, [splice(node, redefinitions(node, rule.propose(node, op)), op)])
