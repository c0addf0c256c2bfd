"""A model's noisy twin: the same arithmetic, disturbed about as much as honest rounding would.

Some graphs amplify rounding, so no fixed threshold tells noise from a wrong kernel. How far the
twin strays on the CPU shows how far a right NPU may.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from onnx_inlay.compiler.ir.costs import macs
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.verify.metrics import is_quantised
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import ELEMENTS, FLOAT, FLOAT16
from onnx_inlay.formats.schema import GraphProto
from onnx_inlay.formats.source import Skeleton

_FP16_ROUNDING = 2.0**-10
_SCRAMBLE = 20011.0
_LARGEST_SETTING = 4
"""Tensors this small are often scales or limits, where noise would change a shape."""


def twin(
    graph: Graph, model: Skeleton, positions: Collection[int], aliases: Mapping[str, str]
) -> Skeleton:
    """Disturb what the nodes at `positions` read. `aliases` gives the graph's own names."""
    noisy = schema.parse(model.model)
    chosen = [noisy.graph.node[position] for position in sorted(positions)]
    made_here = {name for node in chosen for name in node.output}
    disturbed: dict[str, str] = {}
    for node in chosen:
        for slot, name in enumerate(node.input):
            if name and name not in disturbed:
                real = aliases.get(name, name)
                disturbed[name] = _disturb(graph, noisy.graph, name, real, name in made_here)
            node.input[slot] = disturbed.get(name, name)
    return Skeleton(noisy.SerializeToString(), model.folder)


def _disturb(graph: Graph, model: GraphProto, name: str, real: str, made_here: bool) -> str:
    def op(op_type: str, *operands: str | float, **attributes: int) -> str:
        inputs = [item if isinstance(item, str) else number(item) for item in operands]
        output = f"inlay_noise_{len(model.node)}"
        model.node.append(schema.make_node(op_type, inputs, [output], **attributes))
        return output

    def number(value: float) -> str:
        constant = f"inlay_number_{len(model.initializer)}"
        model.initializer.add(name=constant, data_type=FLOAT, float_data=[value])
        return constant

    def fraction(x: str) -> str:
        return op("Sub", x, op("Floor", x))

    def noise(x: str, reach: float) -> str:
        """Uniform, and hashed from the values: the CPU lacks random ops in some opsets."""
        hashed = fraction(op("Mul", op("Log", op("Add", op("Abs", x), 1e-30)), _SCRAMBLE))
        return op("Mul", op("Sub", hashed, 0.5), 2 * reach)

    value = graph.values[real]
    if graph.is_constant(real) or not value.element or value.elements <= _LARGEST_SETTING:
        return name
    dtype: np.dtype[Any] = np.dtype(ELEMENTS[value.element].numpy or "object")
    if value.element in (FLOAT, FLOAT16):
        x = op("Cast", name, to=FLOAT)
        # Whole numbers, such as a mask's ones, survive rounding unchanged.
        error = op("Mul", noise(x, _FP16_ROUNDING), op("Ceil", fraction(x)))
        result = op("Add", x, op("Mul", x, error))
    elif dtype.kind in "iu" and dtype.itemsize <= 2 and is_quantised(graph, real):
        narrowed = dtype.itemsize == 2 and _acts_as_a_weight(graph, real)
        if not made_here and not narrowed:
            return name
        x, limits = op("Cast", name, to=FLOAT), np.iinfo(dtype)
        steps = op("Floor", op("Add", noise(x, 128 if narrowed else 0.75), 0.5))
        result = op("Min", op("Max", op("Add", x, steps), limits.min), limits.max)
    else:
        return name
    return op("Cast", result, to=value.element)


def _acts_as_a_weight(graph: Graph, name: str) -> bool:
    """An NPU multiplies 16 bits by 8, so it narrows an activation that is in the weight's place."""
    for dq in graph.consumers.get(name, ()):
        for node in graph.successors(dq) if graph.is_qdq(dq) else ():
            accumulates = macs(graph, node) > graph.values[graph.writes[node][0]].elements
            if accumulates and graph.writes[dq][0] in graph.nodes[node].input[1:]:
                return True
    return False
