"""Tell which inputs are masks, and make feeds that mask more or less than the samples do."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.analysis.facts import Facts
from onnx_inlay.compiler.analysis.intervals import Interval
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.quantize import operands, origins
from onnx_inlay.feeds.roles import LEAST_FILL, scalar
from onnx_inlay.ort.sessions import Feed

_USUAL_FILL = -100.0 * LEAST_FILL
"""For an added mask whose samples show none. Any other fill saturates to the same integer."""
_KEPT_SHARES = (1, 1 / 2, 0)
"""Of an axis. One position is always kept."""


class Mask(NamedTuple):
    """The values that an input has at real positions, and in the padding."""

    keep: float
    drop: float


def masks_of(facts: Facts, sampled: Mapping[str, Interval], feed: Feed) -> dict[str, Mask]:
    """Find the masks among the inputs. `sampled` has the ends of each, and `feed` is one sample."""
    found = {}
    for name, domain in facts.domains.items():
        ends = sampled.get(name)
        if ends is None or not (mask := _as_mask(facts, name, ends, np.asarray(feed[name]))):
            continue
        if domain.given is None:
            found[name] = mask
        elif min(mask) < 0 and domain.given.low <= -LEAST_FILL and domain.given.high == 0:
            found[name] = Mask(0, domain.given.low)
        elif domain.given == (min(mask), max(mask)):
            found[name] = mask
    return found


def with_other_masks(facts: Facts, masks: Mapping[str, Mask], feed: Feed) -> Iterator[Feed]:
    """Give the feed with no padding, with half, and with all but one position.

    Padding is marked by a mask, by an id that the model tests for, or by a length.
    """
    ids, limits = _padding_ids(facts), compared_counts(facts)
    for share in _KEPT_SHARES:
        changes = {name: keeping(mask, feed[name], share) for name, mask in masks.items()}
        for name in ids.keys() - masks.keys():
            changes[name] = np.where(_leading(feed[name], share), feed[name], ids[name])
        for name in limits.keys() - masks.keys():
            low, high = limits[name]
            changes[name] = feed[name] - np.max(feed[name]) + round(low + share * (high - low))
            changes[name] = np.maximum(changes[name], min(low, np.min(feed[name])))
        if changes:
            yield feed | {name: _like(feed[name], array) for name, array in changes.items()}


def keeping(mask: Mask, array: Any, share: float) -> Any:
    """Give a mask like this array, in which that share of the positions is real."""
    return _like(array, np.where(_leading(array, share), *mask))


def unmasked(masks: Mapping[str, Mask], feed: Feed) -> Feed:
    """Give the feed with every position real."""
    return feed | {name: _like(feed[name], mask.keep) for name, mask in masks.items()}


def compared_counts(facts: Facts) -> dict[str, Interval]:
    """Give the lengths and places that are compared with a row of positions, and their ends."""
    graph, found = facts.graph, {}
    for name in (name for name, domain in facts.domains.items() if domain.kind == "count"):
        derived = origins.as_numbers(graph, name)
        for node in origins.readers(graph, derived, ops.COMPARISONS):
            for other in (each for each in graph.reads[node] if each not in derived):
                ends = _positions(facts, other).within(facts.domains[name].given or Interval())
                if graph.values[other].elements > 1 and np.isfinite(ends).all():
                    found[name] = ends
    return {name: ends for name, ends in found.items() if not ends.is_empty}


def _positions(facts: Facts, name: str) -> Interval:
    """A length runs from one to one past the last position."""
    graph = facts.graph
    if name in graph.initializers:
        array = operands.constant(graph, name)
        return Interval(float(array.min()) + 1, float(array.max()) + 1)
    # Positions that are counted at run time, as a bounded axis has them, start at zero.
    is_row = not graph.values[name].is_float and graph.values[name].fixed
    return Interval(1, max(graph.values[name].dims, default=1)) if is_row else Interval()


def _as_mask(facts: Facts, name: str, ends: Interval, array: Any) -> Mask | None:
    graph, is_known = facts.graph, facts.domains[name].kind == "mask"
    if array.dtype.kind == "f" and ends.high == 0:
        if is_known and ends.low <= -LEAST_FILL:
            return Mask(0, ends.low)
        if ends.low == 0 and _is_added_to_scores(graph, name):
            return Mask(0, _USUAL_FILL)
    if not (Interval(0, 1).holds(ends) and np.isin(array, (0, 1)).all()):
        return None
    if not (is_known or _weighs_a_mean(graph, name)):
        return None
    if ends.high == 0 and _is_an_index(graph, name):  # its table may have only the one row
        return None
    # Some models mark the padding instead, so the samples say which value is the usual one.
    keep = ends.low if ends.low == ends.high else 1.0
    keep = float(array.flat[0]) if array.dtype == bool and array.size else keep
    return Mask(keep, 1 - keep)


def _is_an_index(graph: Graph, name: str) -> bool:
    derived = origins.as_numbers(graph, name)
    picks = origins.readers(graph, derived, ops.INDEXES)
    return any(graph.nodes[node].input[1] in derived for node in picks)


def _is_added_to_scores(graph: Graph, name: str) -> bool:
    carrying = ops.REARRANGES | ops.family("Add Cast Concat Max Pad Where")
    values = origins.passed_on(graph, name, lambda n, _: graph.nodes[n].op_type in carrying)
    readers = {graph.nodes[n].op_type for value in values for n in graph.consumers.get(value, ())}
    return graph.outputs.isdisjoint(values) and readers - carrying - {"Shape"} == {"Softmax"}


def _weighs_a_mean(graph: Graph, name: str) -> bool:
    """Does it multiply other values, and is its own sum taken?"""
    picking = ops.REARRANGES | ops.family("Cast Pad Where")
    values = origins.passed_on(graph, name, lambda n, _: graph.nodes[n].op_type in picking)
    multiplies = origins.readers(graph, values, ("MatMul", "Mul"))
    return bool(multiplies and origins.readers(graph, values, ("ReduceSum",)))


def _padding_ids(facts: Facts) -> dict[str, float]:
    """Give the value that each row of integers is tested for."""
    graph, found = facts.graph, {}
    for name, domain in facts.domains.items():
        if domain.kind in ("count", "index"):
            for node in origins.readers(graph, origins.rearranged(graph, name), ("Equal",)):
                numbers = (scalar(graph.initializers.get(each)) for each in graph.reads[node])
                for number in (float(each) for each in numbers if each is not None):
                    if (domain.given or Interval()).holds(Interval(number, number)):
                        found[name] = number
    return found


def _leading(array: Any, share: float) -> Any:
    """Mark the first positions of the last axis that has several. A lone one counts by `share`."""
    shape = np.shape(array)
    axis = max((axis for axis, size in enumerate(shape) if size > 1), default=None)
    if axis is None:
        return share > 0
    places = np.arange(shape[axis]).reshape(-1, *[1] * len(shape[axis + 1 :]))
    return places < max(share * shape[axis], 1)


def _like(array: Any, values: Any) -> Any:
    return np.broadcast_to(values, np.shape(array)).astype(np.asarray(array).dtype)
