"""What a value's errors are set against where a feed leaves it nearly silent."""

from collections.abc import Iterable, Sequence
from typing import Any

from onnx_inlay.compiler.analysis.gates import full_scale
from onnx_inlay.compiler.compare import metrics
from onnx_inlay.compiler.compare.marks import LEAST_THRESHOLD
from onnx_inlay.compiler.compare.metrics import Scale
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.ort.sessions import Feed

_SILENT = 2.0**-10
"""Of the loudest feed's size, or of a gate's. It is one step of fp16 there."""
_QUIETEST = 1 / 64
"""Of the samples' size. The answer to a witness that is quieter counts as silent."""


def scales(reference: Reference, values: Sequence[Feed], names: Iterable[str]) -> dict[str, Scale]:
    """Give each float its size over all the feeds, and what its structure allows."""
    graph = reference.graph

    def size_of(name: str) -> float:
        return _size([feed[name] for feed in reference.values([name])])

    def becomes_pixels(name: str) -> bool:
        return any(map(graph.converts_pixels, graph.consumers.get(name, ())))

    return {
        name: Scale(
            _size([feed[name] for feed in values]) / 2,
            LEAST_THRESHOLD * (1 if becomes_pixels(name) else full_scale(graph, name, size_of)),
        )
        for name in names
        if graph.values[name].is_float
    }


def for_witnesses(scale: Scale) -> Scale:
    """A witness is meant to be quieter than the samples, so it is held to more of its own size."""
    size = 2 * scale.least
    return scale._replace(least=max(_QUIETEST * size, min(size, _SILENT)))


def is_silent(scale: Scale, arrays: Iterable[Any]) -> bool:
    """Does no feed open its gate?"""
    quiet = LEAST_THRESHOLD * scale.threshold
    return quiet > 0 and all(abs(array).max(initial=0) < quiet for array in arrays)


def _size(arrays: Sequence[Any]) -> float:
    """Give the median root mean square of those that are not silent beside the loudest."""
    sizes = sorted(float(metrics.rms(array)) for array in arrays)
    audible = [size for size in sizes if size > _SILENT * sizes[-1]]
    return audible[(len(audible) - 1) // 2] if audible else 0.0
