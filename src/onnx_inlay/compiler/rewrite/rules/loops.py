"""Loops with a known number of steps, written out."""

from onnx_inlay.compiler.ir.loops import trip_count
from onnx_inlay.compiler.rewrite import bodies
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.views import Node


@rule("Loop Scan")
def unrolled_loop(node: Node, op: Builder) -> Replacement:
    values = {name: op.tensor(name) for name in op.graph.reads[node.index]}
    if node.op_type == "Scan":
        require(all(node.proto.input), "a Scan with no batch")
        results = bodies.scanned(node.proto, node.inputs, values, op)
    else:
        steps = trip_count(node.proto, op.graph.initializers)
        require(steps, "a constant count, and a condition that stays true")
        state = [values[name] for name in node.proto.input[2:]]
        results = bodies.looped(node.proto, steps, state, values, op)
    pairs = zip(node.proto.output, results, strict=True)
    return {op.tensor(name): result for name, result in pairs if name}
