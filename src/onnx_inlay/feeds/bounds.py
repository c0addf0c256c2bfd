"""Read `--up-to`: the bounds of each variant, and which feeds are within them."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from onnx_inlay.errors import InputError
from onnx_inlay.feeds.interface import Input
from onnx_inlay.feeds.limits import LARGEST_BOUND, check_at_most
from onnx_inlay.formats.schema import GraphProto
from onnx_inlay.ort.sessions import Feed

UpTo = Mapping[str, int | Sequence[int]]


def free_dims(inputs: Sequence[Input]) -> dict[str, tuple[str, int]]:
    """An input and an axis that have each name."""
    shapes = ((value.name, value.shape or ()) for value in inputs if value.required)
    return {d: (n, a) for n, shape in shapes for a, d in enumerate(shape) if isinstance(d, str)}


def check_bounds(up_to: UpTo, graph: GraphProto, dims: Mapping[str, object]) -> None:
    nodes = {node.name for node in graph.node}
    for name, bounds in up_to.items():
        if name not in dims and name not in nodes:
            known = f"Its inputs have {', '.join(map(repr, dims))}" if dims else "It names none"
            raise InputError(f"the model has no free dimension or node {name!r}. {known}.")
        sizes = np.ravel(np.asarray(bounds, object)).tolist()
        if not (sizes and all(isinstance(n, int | np.integer) and n > 0 for n in sizes)):
            raise InputError(f"--up-to {name} is {bounds!r}. Give whole numbers above zero.")
        check_at_most(f"--up-to {name}", max(sizes), LARGEST_BOUND)


def with_followers(
    bounds: Mapping[str, int], dims: Mapping[str, tuple[str, int]], feeds: Sequence[Feed]
) -> dict[str, int]:
    """Other dimensions may be a constant away from a bounded one, as a cache's mask is.

    The feeds show that, or the model declares it, as in "past + 1".
    """
    sizes = {
        dim: np.array([np.shape(f[name])[axis] for f in feeds])
        for dim, (name, axis) in dims.items()
    }
    found = dict(bounds)
    for leader in (name for name in bounds if name in dims):
        for dim in (dim for dim in dims if dim not in found):
            declared = re.fullmatch(rf"{re.escape(leader)} ?\+ ?(\d+)", dim)
            gaps = {*(sizes[dim] - sizes[leader]).tolist()}
            if declared or (len(gaps) == 1 and len({*sizes[leader]}) > 1):
                found[dim] = bounds[leader] + (int(declared[1]) if declared else gaps.pop())
    return found


def excess(
    feed: Feed, bounds: Mapping[str, int], dims: Mapping[str, tuple[str, int]]
) -> str | None:
    """The first size that is beyond its bound."""
    sizes = {dim: np.shape(feed[name])[axis] for dim, (name, axis) in dims.items() if dim in bounds}
    return next((f"{dim}={size}" for dim, size in sizes.items() if size > bounds[dim]), None)
