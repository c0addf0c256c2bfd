"""The values that each input of a model may take later, whatever its samples hold."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from onnx_inlay.compiler.analysis.intervals import MARGIN, Interval
from onnx_inlay.compiler.analysis.sensitivity import (
    ANY_SIZE,
    Sensitivity,
    Use,
    reached_directly,
    sensitivities,
)
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.feeds.roles import LEAST_FILL, Roles
from onnx_inlay.formats import schema
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.targets.protocol import Arithmetic

FARTHEST = 2.0**24
"""What stands for any size. Past it, the source's own float32 loses whole numbers."""
THOUSANDS = 3001
"""What any count may reach. It is odd, and fp16's step there is two."""
_LEAST_MARGIN = 2
"""Inside a model, a value varies by this much between feeds of the same range."""
_MOVING = ops.REARRANGES | {"Cast", "Pad"}

Kind = Literal["signal", "state", "mask", "index", "count"]


class Domain(NamedTuple):
    kind: Kind
    sampled: Interval
    usual: Interval
    """What the whole model must be right for, unless the caller gives a range."""
    farthest: Interval
    """What the ops that read it directly must be right for. It includes `usual`."""
    uses: Sensitivity
    given: Interval | None = None

    @property
    def checked(self) -> Interval:
        return self.given or self.usual

    @property
    def possible(self) -> Interval:
        return self.given or self.farthest

    @property
    def is_unfitted(self) -> bool:
        """Do its samples say nothing of how large the values after it are?"""
        is_of_any_size = self.kind == "signal" and bool(self.uses.direct & ANY_SIZE)
        return is_of_any_size or self.kind in ("count", "index")


def domains(
    graph: Graph,
    feeds: Sequence[Feed],
    given: Mapping[str, tuple[float, float]],
    arithmetic: Arithmetic,
) -> dict[str, Domain]:
    """Give that of each input of numbers. There may be no feeds."""
    roles, uses, found = Roles(graph.model.graph), sensitivities(graph), {}
    for name in (name for name in graph.inputs if graph.values[name].is_array):
        arrays = [np.asarray(feed[name]) for feed in feeds if name in feed]
        kind, sampled = _kind(graph, roles, name, arrays), _span(arrays)
        direct = (use := uses.get(name, Sensitivity())).direct
        usual = _usual(graph, name, kind, sampled, direct)
        farthest = usual
        if kind in ("signal", "count") and direct & ANY_SIZE:
            is_signal = kind == "signal" and Use.SIGNAL in direct
            size = arithmetic.largest / 2 if is_signal else FARTHEST
            farthest = _limited(graph, name, usual.hull(_reaching(sampled, size, kind)))
            usual = usual if Use.SIGNAL in direct else farthest
        elif kind == "mask" and graph.values[name].dtype.kind == "i":
            # Only its samples say that it is one, unless the graph reads it so too.
            is_sure = roles.is_mask(name, is_float=False)
            farthest = usual if is_sure else _limited(graph, name, Interval(-FARTHEST, FARTHEST))
        own = Interval(*given[name]) if name in given else None
        found[name] = Domain(kind, sampled, usual, farthest, use, own)
    return found


def margin_of(found: Mapping[str, Domain]) -> float:
    """Say how many times its samples a value inside the model may be."""
    signals = [each for each in found.values() if each.kind == "signal" and each.sampled.peak > 0]
    growths = (each.given.peak / each.sampled.peak if each.given else MARGIN for each in signals)
    return max(max(growths, default=MARGIN), _LEAST_MARGIN)


def index_extents(graph: Graph, name: str) -> dict[int, Any]:
    """For each node that indexes with this input, give the size of each axis that it picks on."""
    derived, found = reached_directly(graph, [name]), {}
    for node in graph.live:
        proto = graph.nodes[node]
        if proto.op_type not in ops.INDEXES or proto.input[1] not in derived:
            continue
        data, indices = (graph.values[each] for each in proto.input[:2])
        if data.fixed and proto.op_type.endswith("ND"):
            first = schema.attribute(proto, "batch_dims", 0)
            found[node] = np.array(data.dims[first:][: indices.dims[-1]])
        elif data.fixed:
            found[node] = np.array(data.dims[schema.attribute(proto, "axis", 0)])
    return found


def _kind(graph: Graph, roles: Roles, name: str, arrays: Sequence[Any]) -> Kind:
    value = graph.values[name]
    if value.dtype == bool:
        return "mask"
    is_binary = all(np.isin(array, (0, 1)).all() for array in arrays)
    if value.is_float:
        if (is_binary and roles.is_mask(name, is_float=True)) or _is_additive_mask(arrays):
            return "mask"
        return "state" if _is_carried(graph, name) else "signal"
    if value.dtype.itemsize < 4:  # bytes and quantised values fill their type
        return "mask" if is_binary and roles.is_mask(name, is_float=False) else "state"
    if any(node.op_type in ops.INDEXES and slot == 1 for node, slot in roles.uses(name, _MOVING)):
        return "index"
    if not is_binary or roles.is_position(name):
        return "count"
    is_flags = bool(arrays) and value.elements > 2
    return "mask" if is_flags or roles.is_mask(name, is_float=False) else "count"


def _is_additive_mask(arrays: Sequence[Any]) -> bool:
    fills = np.unique([each for array in arrays for each in np.unique(array[array != 0])[:2]])
    return len(fills) == 1 and bool(fills[0] <= -LEAST_FILL)


def _is_carried(graph: Graph, name: str) -> bool:
    """Is it a cache, which the model extends and gives back? The model then sets its size."""

    def extending(values: Sequence[str]) -> list[int]:
        readers = (node for value in values for node in graph.consumers.get(value, ()))
        return [node for node in readers if graph.nodes[node].op_type in ops.EXTENDS]

    nodes = graph.reach(extending([name]), lambda node: extending(graph.writes[node]))
    is_given_back = any(value in graph.outputs for node in nodes for value in graph.writes[node])
    return is_given_back and len(graph.outputs) > 1


def _span(arrays: Sequence[Any]) -> Interval:
    """It is empty if they have no finite element."""
    finite = [array[np.isfinite(array)].astype(np.float64) for array in arrays]
    low = min((float(array.min(initial=np.inf)) for array in finite), default=np.inf)
    high = max((float(array.max(initial=-np.inf)) for array in finite), default=-np.inf)
    return Interval(low, high)


def _usual(graph: Graph, name: str, kind: Kind, sampled: Interval, direct: Use) -> Interval:
    is_float = graph.values[name].is_float
    if kind == "mask":
        return Interval(sampled.low, 0) if sampled.low < 0 else Interval(0, 1)
    if kind == "index" and (extents := index_extents(graph, name)):
        size = float(min(np.max(extent) for extent in extents.values()))
        return Interval(-size, size - 1).hull(sampled)
    if (sampled.is_empty and is_float) or (kind == "state" and not is_float):
        return _limited(graph, name, Interval())
    if kind == "state":
        return sampled
    peak = 0 if sampled.is_empty else sampled.peak
    if kind == "signal":
        return _limited(graph, name, _reaching(sampled, MARGIN * peak, kind))
    size = max(MARGIN * peak, peak + THOUSANDS if Use.SIGNAL in direct else FARTHEST)
    return _limited(graph, name, _reaching(sampled, size, kind))


def _reaching(sampled: Interval, size: float, kind: Kind) -> Interval:
    """Samples show that a power is never negative, but not that an offset is."""
    keeps_its_sign = kind == "signal" and not sampled.is_empty and sampled.low >= 0
    return Interval(0 if keeps_its_sign else -size, size)


def _limited(graph: Graph, name: str, interval: Interval) -> Interval:
    dtype = graph.values[name].dtype
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return interval.within((float(limits.min), float(limits.max)))
