"""Control flow written out: loops with a known number of steps, and both sides of a branch."""

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import is_random
from onnx_inlay.compiler.ir.loops import trip_count
from onnx_inlay.compiler.rewrite import bodies
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.shapes import reshape
from onnx_inlay.compiler.rewrite.views import Node


@rule("If", grows=True)
def both_branches(node: Node, op: Builder) -> Replacement:
    """Compute both, and choose. Neither may be able to fail on what is meant for the other."""
    values = {name: op.tensor(name) for name in op.graph.reads[node.index]}
    graphs = {each.name: each.g for each in node.proto.attribute}
    chosen, other = (bodies.call(graphs[f"{n}_branch"], [], values, op) for n in ("then", "else"))
    for new in op.nodes:
        can_trap = new.op_type in ops.INDEXES or new.op_type in ("Div", "Mod")
        operand = op.tensor(new.input[1]) if can_trap else None
        is_safe = not operand or operand.is_constant or operand.is_float
        require(is_safe and not is_random(new), "branches that run on any values")
    require(all(a.info == b.info for a, b in zip(chosen, other, strict=True)), "results alike")
    pairs = zip(chosen, other, strict=True)
    return [op.Where(reshape(op, node.x, [1] * a.rank), a, b) for a, b in pairs]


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
