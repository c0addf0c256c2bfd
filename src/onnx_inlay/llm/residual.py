"""Scale a decoder's residual stream down, so that narrow floats hold it.

Trained models keep a few huge values there, mostly for the first token. Only norms read the stream,
so the scale changes no answer.
"""

import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace

from onnx_inlay.compiler.analysis.magnitudes import HEADROOM
from onnx_inlay.formats import schema
from onnx_inlay.llm.network import Network

_NORMS = "LayerNormalization", "RMSNormalization"
_SUMS = "Add", "Cast", "Identity"
_SCALED_THROUGH = {
    "MatMul": (1,),
    "MatMulNBits": (2, 5),
    "Mul": (1,),
    **dict.fromkeys(_NORMS, (1, 2)),
}
"""The constant inputs that scale an op's result."""
_USUAL_EPSILON = 1e-5


def within(network: Network, ranges: Mapping[str, tuple[float, float]], largest: float) -> Network:
    """Give one whose stream leaves headroom below `largest`, or this one if no scale can do so."""
    stream, slots = _stream(network)
    peak = max((abs(end) for name in stream for end in ranges[name]), default=0)
    if not largest < HEADROOM * peak < math.inf:
        return network
    factor = 2.0 ** -math.ceil(math.log2(HEADROOM * peak / largest))
    scaled = replace(deepcopy(network), stream_factor=factor, scaled_slots=frozenset(slots))
    for node in (node for stage in scaled.stages[1:] for node in stage.nodes):
        if node.op_type in _NORMS and node.input[0] in stream:
            epsilon = schema.attribute(node, "epsilon", _USUAL_EPSILON) * factor**2
            others = [each for each in node.attribute if each.name != "epsilon"]
            del node.attribute[:]
            node.attribute.extend([*others, schema.make_attribute("epsilon", epsilon)])
    return scaled


def _stream(network: Network) -> tuple[set[str], set[tuple[str, int]]]:
    """Find the values that add up to the head's input, and the constants that set their size."""
    nodes = [node for stage in network.stages[1:] for node in stage.nodes]
    stream, slots = {network.head.entry}, set[tuple[str, int]]()
    for node in reversed(nodes):
        given = {slot: name for slot, name in enumerate(node.input) if name}
        constant = {slot for slot, name in given.items() if name not in network.variables}
        if stream.isdisjoint(node.output):
            continue
        if node.op_type in _SUMS:
            stream.update(network.variables.intersection(node.input))
            slots.update((node.name, slot) for slot in constant)
            continue
        scaling = given.keys() & _SCALED_THROUGH.get(node.op_type, ())
        if not (scaling and scaling <= constant):
            return set(), set()
        slots.update((node.name, slot) for slot in scaling)
    for node in (node for node in nodes if not stream.isdisjoint(node.input)):
        if node.op_type not in _NORMS and not (node.op_type in _SUMS and node.output[0] in stream):
            return set(), set()
    return (stream, slots) if network.embedding.exit in stream else (set(), set())
