"""Choose among an artifact's variants by the shapes of a feed."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx_inlay.artifact.manifest import VariantFile
from onnx_inlay.errors import InputError


def variant_for(feed: Mapping[str, Any], variants: Sequence[VariantFile]) -> int:
    shapes = {name: _shape(value) for name, value in feed.items()}
    for index, variant in sorted(enumerate(variants), key=lambda pair: _free_sizes(pair[1])):
        if all(
            _fits(shapes[name], shape) for name, shape in variant.shapes.items() if name in shapes
        ):
            return index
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
