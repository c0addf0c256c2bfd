"""A model's noisy twin: the same arithmetic, disturbed about as much as honest rounding would.

Some graphs amplify rounding, so no fixed threshold tells noise from a wrong kernel. How far the
twin strays on the CPU shows how far a right NPU may.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_inlay.compiler.checking.scores import is_quantised
from onnx_inlay.compiler.costs import macs
from onnx_inlay.compiler.graph import Graph
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import ELEMENTS, FLOAT, FLOAT16
from onnx_inlay.formats.schema import AttributeProto, GraphProto
from onnx_inlay.formats.source import Skeleton

_FP16_ROUNDING = 2.0**-11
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
    def add(op_type: str, inputs: Sequence[str], to: int = 0, **floats: float) -> str:
        output = f"inlay_noise_{len(model.node)}"
        node = schema.make_node(op_type, inputs, [output], **({"to": to} if to else {}))
        for key, value in floats.items():
            node.attribute.add(name=key, f=value, type=AttributeProto.FLOAT)
        model.node.append(node)
        return output

    def number(value: float) -> str:
        constant = f"inlay_number_{len(model.initializer)}"
        model.initializer.add(name=constant, data_type=FLOAT, float_data=[value])
        return constant

    value, seed = graph.values[real], len(model.node)
    if graph.is_constant(real) or not value.element or value.elements <= _LARGEST_SETTING:
        return name
    dtype: np.dtype[Any] = np.dtype(ELEMENTS[value.element].numpy or "object")
    if value.element in (FLOAT, FLOAT16):
        x = add("Cast", [name], to=FLOAT)
        # Whole numbers, such as a mask's ones, survive rounding unchanged.
        fractional = add("Ceil", [add("Sub", [x, add("Floor", [x])])])
        noise = add("RandomNormalLike", [x], scale=_FP16_ROUNDING, seed=seed)
        result = add("Add", [x, add("Mul", [x, add("Mul", [noise, fractional])])])
    elif dtype.kind in "iu" and dtype.itemsize <= 2 and is_quantised(graph, real):
        narrowed = dtype.itemsize == 2 and _acts_as_a_weight(graph, real)
        if not made_here and not narrowed:
            return name
        x, reach = add("Cast", [name], to=FLOAT), 128 if narrowed else 0.75
        noise = add("RandomUniformLike", [x], low=0.5 - reach, high=0.5 + reach, seed=seed)
        step = add("Floor", [noise])
        limits = np.iinfo(dtype)
        result = add("Max", [add("Add", [x, step]), number(limits.min)])
        result = add("Min", [result, number(limits.max)])
    else:
        return name
    return add("Cast", [result], to=value.element)


def _acts_as_a_weight(graph: Graph, name: str) -> bool:
    """An NPU multiplies 16 bits by 8, so it narrows an activation that is in the weight's place."""
    for dq in graph.consumers.get(name, ()):
        for node in graph.successors(dq) if graph.is_qdq(dq) else ():
            accumulates = macs(graph, node) > graph.values[graph.writes[node][0]].elements
            if accumulates and graph.writes[dq][0] in graph.nodes[node].input[1:]:
                return True
    return False
