"""Why a node is on the CPU, and what its owner could do about it."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from onnx_inlay.compiler.ir.graph import Graph, is_random
from onnx_inlay.compiler.ir.loops import trip_count
from onnx_inlay.compiler.padding.draft import PREFIX
from onnx_inlay.compiler.padding.padder import data_dependent
from onnx_inlay.compiler.prepare.prepared import Prepared
from onnx_inlay.compiler.recipe import Reason, Remedy
from onnx_inlay.feeds.interface import Input, Sizes, free_dimension_error
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import BOOL, DOUBLE, ELEMENTS, INT64, STRING
from onnx_inlay.formats.schema import AttributeProto
from onnx_inlay.shell import flag
from onnx_inlay.targets.abilities import Advises, takes_attention
from onnx_inlay.targets.protocol import Target

REPAIRED = "repaired"
_OUTSIDE = "No flag helps. If it costs too much, export the model without {}."
_NOTHING = "Nothing to change."
_NOTHING_BUT = "Nothing to change, unless you can compute these values outside the model."
_PARTICULARS = re.compile(r"(?<=[^A-Za-z])\d[\d,.]*|'[^']*'|`[^`]*[^A-Za-z`][^`]*`")
_MOST_SHOWN = 6
_LARGEST_SWITCH = 8

UNMENTIONED = Reason(
    "the plugin gave no verdict on it, as ONNX Runtime rewrote it first",
    _OUTSIDE.format("it"),
    refused=True,
)
DECLINED = Reason(
    "the plugin accepted it in the whole model, but not in its partition",
    "Cast the values beside it to a type that can cross to the NPU: float, int32 or quantised.",
    refused=True,
)
CONSTANT = Reason("it computes a constant", _NOTHING, blocks=False)
AT_THE_CUT = Reason(
    "it converts at the NPU's edge, so that the smaller quantised tensor crosses",
    _NOTHING,
    blocks=False,
)
CASTS_AT_THE_EDGE = Reason(
    "it converts between the model's fp16 and float32, which is what the NPU quantises",
    _NOTHING,
    blocks=False,
)
IDLE = Reason(
    "its partition would only move, cast or quantise data",
    _NOTHING,
    blocks=False,
    remedies=(Remedy("keep idle"),),
)
OVER_LIMIT = Reason(
    "its partition is not among those with the most compute",
    _NOTHING,
    blocks=False,
    remedies=(Remedy("more partitions"),),
)


FOLLOWS_A_REPAIR = Reason(
    "it follows a repaired node to the CPU, which saves a partition",
    _NOTHING,
    blocks=False,
)
FOR_ACCURACY = Reason(
    "it is among the largest sources of error", _NOTHING, remedies=(Remedy("ask for less"),)
)


def gist(reason: Reason) -> str:
    """Without the sizes, scores and tensors' names in which the words for one cause differ."""
    return _PARTICULARS.sub("", reason.cause)


def imprecise(fault: str) -> Reason:
    return Reason(f"moved by a repair: {fault}", _NOTHING_BUT, family=REPAIRED)


def hazardous(fault: str) -> Reason:
    return imprecise(fault)._replace(remedies=(Remedy("ranges"),))


def repaired(fault: str) -> Reason:
    return imprecise(fault)._replace(remedies=(Remedy("save failures"),))


def must_be_quantised(soc: str, is_partly: bool) -> Reason:
    step = "No flag helps. Export the model without it, or use a chip that has fp16."
    if is_partly:
        cause = f"{soc} has no float arithmetic, and the quantiser left this node in float"
        remedy = Remedy("quantise again", ("auto", "quantise this op type too"))
    else:
        cause = f"{soc} has no float arithmetic, so the model must be quantised"
        remedy = Remedy("quantise")
    return Reason(cause, step, family="no floats", remedies=(remedy,))


def pinned(pattern: str) -> Reason:
    remedies = (Remedy("unpin", (pattern,)),)
    return Reason(
        f"pinned by {flag('--cpu', pattern)}", _NOTHING, family=pattern, remedies=remedies
    )


def refused(graph: Graph, node: int, refusal: str, target: Target) -> Reason:
    """The plugin's own words, with the likeliest cure. The cure is a hint, never a verdict."""
    op_type = graph.nodes[node].op_type
    values = [graph.values[name] for name in (*graph.reads[node], *graph.writes[node])]
    data = values[0]
    objection = target.objection(refusal) if isinstance(target, Advises) else "other"
    variable = [
        name for name in graph.nodes[node].input[1:] if name and not graph.is_constant(name)
    ]
    variable = [name for name in variable if not name.startswith(PREFIX)]  # not the user's to fix
    remedies: tuple[Remedy, ...] = ()
    if op_type == "GroupQueryAttention" and not takes_attention(target):
        step, remedies = _OUTSIDE.format(op_type), (Remedy("attention"),)
    elif objection == "op":
        step = _OUTSIDE.format(op_type)
    elif objection == "variable input" and variable:
        step = f"Export the model with {' and '.join(map(repr, variable))} as a constant."
        remedies = _making_constant(graph, variable)
    elif not all(value.elements for value in values):
        step = "It handles an empty tensor. Export the model without that, if it costs a partition."
    elif max(len(value.dims) for value in values) > target.highest_rank:
        step = f"Reshape its tensors to at most {target.highest_rank} dimensions."
    elif data.element in (INT64, DOUBLE, BOOL):
        step = f"Cast its input from {ELEMENTS[data.element].name} to float or int32."
    else:
        step = _OUTSIDE.format(op_type)
    return Reason(f"the plugin refuses it: {refusal}", step, refused=True, remedies=remedies)


def refused_weight(op_type: str, refusal: str) -> Reason:
    return Reason(
        f"the plugin refuses the {op_type} that computes its weight: {refusal}",
        "Store that weight in float, or quantise it for each tensor or channel.",
    )


def ineligible(prepared: Prepared, sizes: Sizes) -> dict[int, Reason]:
    """The nodes that no target is asked about. Raises if a flag would have saved any."""
    graph = prepared.graph
    # Where each value's unknown size comes from: an input's name, or a node.
    roots: dict[str, str | int] = {v.name: v.name for v in graph.model.graph.input}
    reasons: dict[int, Reason] = {}
    first_reader: dict[str, int] = {}
    for index in graph.live:
        names = [n for n in (*graph.reads[index], *graph.writes[index]) if not graph.is_constant(n)]
        unfixed = [name for name in names if not graph.values[name].fixed]
        inherited = [roots[name] for name in unfixed if name in roots]
        root = min(inherited, key=lambda root: isinstance(root, str), default=index)
        roots |= {name: root for name in unfixed if name not in roots}
        if reason := prepared.held.get(graph.nodes[index].name) or _by_nature(graph, index, names):
            reasons[index] = reason
        elif root in sizes.undecided:
            raise free_dimension_error(sizes)
        elif isinstance(root, str):
            reasons[index] = Reason(
                f"its shape follows a free dimension of input {root!r}",
                "No flag helps.",
                root=first_reader.setdefault(root, index),
                family="free dimension",
                remedies=(Remedy("bound an input", (root,)), Remedy("fix an input", (root,))),
            )
        elif unfixed:
            reasons[index] = data_dependent(graph.nodes[root].op_type, prepared.label(root), root)
    return reasons


def _by_nature(graph: Graph, index: int, names: list[str]) -> Reason | None:
    node = graph.nodes[index]
    if any(schema.subgraphs(node)):
        cause = "control flow runs on the CPU, with all that is in its bodies"
        remedies = _making_constant(graph, node.input[:1]) if node.op_type == "If" else ()
        unrolls = node.op_type == "Scan" or trip_count(node, graph.initializers) > 0
        follows_the_data = node.op_type == "If" and not remedies
        step = "Export one branch or an unrolled loop."
        return Reason(cause, step, refused=unrolls or follows_the_data, remedies=remedies)
    if index in graph.constant_nodes:
        return CONSTANT
    if is_random(node):
        return Reason(
            "it is random, so an NPU's result could not be checked",
            "Pass the random values in as an input.",
        )
    for value in (graph.values[name] for name in names):
        if value.element in (0, STRING):
            return Reason(
                f"it handles {value.type}, and an NPU takes only numeric tensors",
                "Do this step outside the model.",
            )
        if not ELEMENTS[value.element].numpy:
            return Reason(
                f"it handles {value.type} at run time, which cannot cross to the NPU",
                "Use float, float16, or 8- or 16-bit integers for activations.",
            )
    return None


def _making_constant(graph: Graph, names: Sequence[str]) -> tuple[Remedy, ...]:
    """Of the model's inputs that these values depend on, if all of them are small."""
    makers = graph.reach(
        (graph.producer[n] for n in names if n in graph.producer), graph.predecessors
    )
    read = {*names, *(name for maker in makers for name in graph.reads[maker])}
    inputs = [value.name for value in graph.model.graph.input if value.name in read]
    small = all(graph.values[name].elements <= _LARGEST_SWITCH for name in inputs)
    return (Remedy("constants", tuple(inputs)),) if inputs and small else ()


class FrozenCache(NamedTuple):
    """An input that comes out longer along a dimension that is now fixed."""

    name: str
    dim: str
    grown_to: int


def frozen_cache(graph: Graph, declared: Sequence[Input]) -> FrozenCache | None:
    shapes = {value.name: value.shape or () for value in declared if value.name in graph.inputs}
    for output in (name for name in sorted(graph.outputs) if name in graph.producer):
        maker = graph.producer[output]
        op_type, after = graph.nodes[maker].op_type, graph.values[output].dims
        for name in graph.reads[maker] if op_type == "Concat" or "Attention" in op_type else ():
            before, shape = graph.values[name].dims, shapes.get(name, ())
            grown = [d for d, a, b in zip(shape, before, after, strict=False) if a < b]
            is_cache = graph.values[name].fixed and len(before) == len(after) > 2
            if is_cache and len(grown) == 1 and isinstance(grown[0], str):
                return FrozenCache(name, grown[0], after[shape.index(grown[0])])
    return None


def op_types(graph: Graph, nodes: Collection[int]) -> str:
    """Q and DQ nodes are named only if there is nothing else."""
    named = [node for node in nodes if not graph.is_qdq(node)] or nodes
    return ", ".join(sorted({graph.nodes[node].op_type for node in named}))


def describe(graph: Graph, index: int) -> str:
    """A node's types, shapes and attributes, which make a refusal understandable."""
    node = graph.nodes[index]
    inputs = [
        ("constant " if graph.is_constant(name) else "") + str(graph.values[name])
        for name in node.input
        if name
    ]
    outputs = [str(graph.values[name]) for name in graph.writes[index]]
    attributes = [f"{a.name}={shown}" for a in node.attribute if (shown := _attribute(a))]
    settings = f"; {', '.join(attributes)}" if attributes else ""
    return f"{node.op_type}({_few(inputs)}{settings}) -> {_few(outputs)}"


def _few(items: list[str]) -> str:
    return ", ".join(items[:_MOST_SHOWN] + ["..."] * (len(items) > _MOST_SHOWN))


def _attribute(attribute: AttributeProto) -> str | None:
    return {
        AttributeProto.INT: str(attribute.i),
        AttributeProto.FLOAT: f"{attribute.f:g}",
        AttributeProto.STRING: attribute.s[:40].decode(errors="replace"),
        AttributeProto.INTS: f"[{_few([str(value) for value in attribute.ints[:9]])}]",
    }.get(attribute.type)
