"""Choose among an artifact's variants by the shapes of a feed."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx_inlay.artifact.bounds import over_its_bound
from onnx_inlay.artifact.manifest import VariantFile
from onnx_inlay.errors import InputError


def variants_for(feed: Mapping[str, Any], variants: Sequence[VariantFile]) -> list[int]:
    """Those whose shapes fit, the ones with the fewest free sizes first."""
    shapes = {name: _shape(value) for name, value in feed.items()}
    fitting = [
        index
        for index, variant in sorted(enumerate(variants), key=lambda pair: _free_sizes(pair[1]))
        if all(_fits(shapes.get(name), shape) for name, shape in variant.shapes.items())
    ]
    if fitting:
        return fitting
    # The inputs that every variant would take are not the trouble.
    shown = [
        n
        for n in variants[0].shapes
        if not all(_fits(shapes.get(n), v.shapes[n]) for v in variants)
    ]
    sizes = "; ".join(_show(variant.shapes, shown) for variant in variants)
    raise InputError(
        f"no variant takes {_show(shapes, shown)}. There are: {sizes}. "
        "Pad the feed to one of those, or compile this size too."
    )


def beyond_bounds(
    feed: Mapping[str, Any], inputs: Sequence[Any], bounds: Mapping[str, int]
) -> str | None:
    """`inputs` are a session's."""
    for value in (value for value in inputs if value.name in feed):
        for dim, size in zip(value.shape, _shape(feed[value.name]), strict=False):
            if size > bounds.get(dim, size):
                return f"{over_its_bound(dim, bounds[dim])}, as {value.name!r} has {size}"
    return None


def _free_sizes(variant: VariantFile) -> int:
    return sum(size is None for shape in variant.shapes.values() for size in shape)


def _shape(value: Any) -> list[int]:
    import numpy as np

    return list(value.shape() if callable(getattr(value, "shape", None)) else np.shape(value))


def _fits(shape: Sequence[int] | None, wanted: Sequence[int | None]) -> bool:
    if shape is None:  # ONNX Runtime says that it is missing
        return True
    return len(shape) == len(wanted) and all(
        b in (a, None) for a, b in zip(shape, wanted, strict=True)
    )


def _show(shapes: Mapping[str, Sequence[int | None]], names: Sequence[str]) -> str:
    return ", ".join(f"{name!r} {list(shapes[name])}" for name in names if name in shapes)
