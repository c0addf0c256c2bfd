"""Unpooling by a MaxPool's indices, from comparisons. No index is ever computed."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import UnfitError, require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.rules.pools import window_places
from onnx_inlay.compiler.rewrite.shapes import cast, reshape, take
from onnx_inlay.compiler.rewrite.views import Node, Tensor

_UNPOOLING = ops.family("MaxUnpool Scatter ScatterElements ScatterND")
_ON_INDICES = ops.RESHAPES | ops.family("Add Cast Mod Sub")
"""They keep each index in its place, as when it is made to count within its own plane."""
_FIRST_WITH_RESIZE_MODES = 11


class _Windows(NamedTuple):
    """Along one axis. Each array has a row for each window, and a column for each of its taps."""

    places: Any
    """A tap in the padding repeats one that is not."""
    inside: Any


@rule(" ".join({"MaxPool", *_UNPOOLING}))
def unpool_by_comparing(node: Node, op: Builder) -> Replacement:
    """Each value goes to the first place in its window that held the maximum."""
    pool = node if node.op_type == "MaxPool" else _pool_behind(node.inputs[1])
    require(len(pool.outputs) == 2 and not pool.get("storage_order"), "a pool with indices")
    require(pool.x.is_float, "floats")
    unpoolers = [*_unpoolers(pool.outputs[1])]
    require(unpoolers, "a node that unpools")
    windows = [_Windows(*each) for each in window_places(pool)]
    op.standing_for = pool
    pooled = op.MaxPool(pool.x, **pool.attributes)
    winners = _winners(op, pool.x, pooled, windows)
    results = {pool.y: pooled}
    for unpooler in unpoolers:
        op.standing_for = unpooler
        _require_unpooling(op, unpooler, pool, windows)
        given = unpooler.x if unpooler.op_type == "MaxUnpool" else unpooler.inputs[2]
        values = reshape(op, results.get(given, given), pooled.shape)
        results[unpooler.y] = _unpooled(op, unpooler, pool, values, winners, windows)
    return results


def _pool_behind(indices: Tensor) -> Node:
    while (maker := indices.producer) and maker.op_type in _ON_INDICES:
        indices = next(each for each in maker.inputs if not each.is_constant)
    if not maker or maker.op_type != "MaxPool":
        raise UnfitError("it needs a MaxPool's indices")
    return maker


def _unpoolers(indices: Tensor) -> Iterator[Node]:
    for reader in indices.readers:
        if reader.op_type in _ON_INDICES and reader.y.size == indices.size:
            yield from _unpoolers(reader.y)
        else:
            require(reader.op_type in _UNPOOLING, "indices that serve only to unpool")
            yield reader


def _require_unpooling(op: Builder, node: Node, pool: Node, windows: Sequence[_Windows]) -> None:
    """Whichever tap wins, the node must write to that tap's own place."""
    is_scatter = node.op_type != "MaxUnpool"
    if is_scatter:
        is_blank = node.x.is_constant and not node.x.value.any()
        require(is_blank and node.get("reduction", "none") == "none", "a write into zeros")
    require(node.y.size == pool.x.size, "as many places as were pooled")
    numbers = np.arange(pool.x.size).reshape(pool.x.shape)
    for taps in product(*(each.places.T for each in windows)):
        chosen = numbers[(..., *np.ix_(*taps))]
        indices = _evaluated(op, node.inputs[1], {pool.outputs[1]: op.constant(chosen)}).value
        written = _flat_places(node, indices) if is_scatter else indices
        require(np.array_equal(written.ravel(), chosen.ravel()), "indices that keep their meaning")


def _evaluated(op: Builder, x: Tensor, known: dict[Tensor, Tensor]) -> Tensor:
    if x.is_constant or x in known:
        return known.get(x, x)
    maker = x.producer
    if not maker or x.is_float:
        raise UnfitError("it needs indices that follow from the pool's alone")
    if maker.op_type == "MaxPool":  # PyTorch finds where each plane starts with windows of one
        require(x.size == maker.x.size and max(maker.get("kernel_shape")) == 1, "a single pool")
        return op.constant(np.arange(x.size).reshape(x.shape))
    return op.copy(maker, {each: _evaluated(op, each, known) for each in maker.inputs})[0]


def _flat_places(scatter: Node, indices: Any) -> Any:
    shape = scatter.x.shape
    if scatter.op_type == "ScatterND":
        require(indices.shape[-1] == len(shape), "an index for each element")
        coordinates = list(np.moveaxis(indices, -1, 0))
    else:
        coordinates = list(np.indices(indices.shape))
        coordinates[scatter.get("axis")] = indices
    return np.ravel_multi_index(coordinates, shape, mode="wrap")


def _winners(op: Builder, x: Tensor, pooled: Tensor, windows: Sequence[_Windows]) -> Tensor:
    """Lay the windows side by side, with a one at the first maximum of each."""
    kernel = [each.places.shape[1] for each in windows]
    for axis, each in enumerate(windows, 2):
        x = take(op, x, axis, each.places.ravel())
    earliness = np.arange(math.prod(kernel), 0, -1).reshape(kernel)
    is_inside = _outer([each.inside.ravel() for each in windows])
    ranks = (np.tile(earliness, pooled.shape[2:]) * is_inside).astype(x.dtype)
    held = cast(op, op.Equal(x, _repeated(op, pooled, kernel)), x.dtype) * ranks
    first = op.MaxPool(held, kernel_shape=kernel, strides=kernel)
    return cast(op, op.Equal(held, _repeated(op, first, kernel)), x.dtype)


def _unpooled(
    op: Builder,
    node: Node,
    pool: Node,
    values: Tensor,
    winners: Tensor,
    windows: Sequence[_Windows],
) -> Tensor:
    """Where windows overlap, the last one to write a place keeps it."""
    sizes = pool.x.shape[2:]
    written = _repeated(op, values, [each.places.shape[1] for each in windows]) * winners
    result = None
    for turn in product(*(_writers(*pair) for pair in zip(windows, sizes, strict=True))):
        new, wins = (_at(op, x, turn) for x in (written, winners))
        result = result * (1.0 - wins) + new if result else new
    assert result is not None
    return reshape(op, result, node.y.shape)


def _writers(windows: _Windows, size: int) -> list[Any]:
    """For each place of the axis, the first tap that lies on it, the second, and so on, or -1."""
    taps: list[list[int]] = [[] for _ in range(size)]
    for tap in np.flatnonzero(windows.inside):
        taps[windows.places.flat[tap]].append(int(tap))
    turns = range(max(map(len, taps)))
    return [np.array([own[turn] if turn < len(own) else -1 for own in taps]) for turn in turns]


def _at(op: Builder, x: Tensor, taps: Sequence[Any]) -> Tensor:
    for axis, own in enumerate(taps, 2):
        x = take(op, x, axis, np.maximum(own, 0))
    is_real = _outer([own >= 0 for own in taps])
    return x if is_real.all() else x * is_real.astype(x.dtype)


def _repeated(op: Builder, x: Tensor, counts: Sequence[int]) -> Tensor:
    if x.rank == 4 and op.opsets[""] >= _FIRST_WITH_RESIZE_MODES:
        modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        no_crop, scales = np.zeros(0, np.float32), np.array([1, 1, *counts], np.float32)
        return op.Resize(x, no_crop, scales, mode="nearest", **modes)
    for axis, count in enumerate(counts, 2):
        x = take(op, x, axis, np.repeat(np.arange(x.shape[axis]), count))
    return x


def _outer(lines: Sequence[Any]) -> Any:
    return reduce(np.multiply.outer, lines)
