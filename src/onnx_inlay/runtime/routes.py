"""The ways to hand a model to ONNX Runtime, and where each expects the weights to end up."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx_inlay.formats.source import Source
from onnx_inlay.ort.sessions import WEIGHTS_FOLDER
from onnx_inlay.ort.versions import can_borrow_buffers
from onnx_inlay.runtime import config_entries


class Layout(NamedTuple):
    ranges: Mapping[str, Sequence[Sequence[int]]]
    """The offset and size of each weight that should be mapped, by file."""
    borrowed: int
    copies: Mapping[str, int]
    nodes: int


class Route(NamedTuple):
    model: str | bytes
    entries: Mapping[str, str]
    layout: Layout
    level: int | None = None
    """The most optimisation that the model may be given."""
    buffer: memoryview | None = None
    """Stands in for the file named `BUFFER`."""


class Observation(NamedTuple):
    """What a load did to the process."""

    growth: int
    new_mappings: set[bytes] | None


BUFFER = "buffer"
PACKED_MODEL, PACKED_WEIGHTS = "model.onnx", "weights"
"""The files of an entry in the packed cache."""
POINTWISE = "inlay_pointwise_"
"""Starts the names in the forms that `exact=False` allows."""


def from_files(source: Source, *, copy_own: bool = False) -> Route:
    """Map the weights that are in files. Any in a buffer are copied.

    With `copy_own`, only external data is mapped, as stock does.
    """
    outline, skeleton = source.outline, source.skeleton(copy_own=copy_own)
    ranges: dict[str, list[tuple[int, int]]] = {}
    copies = dict(outline.inline_bytes)
    for weight in outline.weights:
        if weight.depth is None:
            _add(copies, "too small to map", weight.size)
        elif copy_own and source.path and weight.location is None:
            _add(copies, "in the model's own file, which only cache=False maps", weight.size)
        elif file := source.file_of(weight):
            ranges.setdefault(str(file), []).append((weight.offset, weight.size))
        else:
            _add(copies, "in a buffer that ONNX Runtime cannot borrow from here", weight.size)
    layout = Layout(ranges, 0, copies, outline.nodes)
    changes = {WEIGHTS_FOLDER: str(skeleton.folder), **_as_saved(source)}
    return Route(skeleton.model, changes, layout, outline.optimisation_level)


def from_buffer(source: Source, *, borrow: bool) -> Route:
    """Use the weights in the caller's buffer. ONNX Runtime cannot mix that with files."""
    import numpy as np

    from onnx_inlay.formats.elements import bits
    from onnx_inlay.formats.outline import Weight

    outline = source.outline
    external = sum(weight.size for weight in outline.weights if weight.location)
    if 2 * external >= sum(weight.size for weight in outline.weights):
        return from_files(source)
    address = np.frombuffer(source.data, np.uint8).ctypes.data
    copies = dict(outline.inline_bytes)
    borrowed = []

    def place(weight: Weight) -> bytes:
        if weight.location or weight.depth != 0:
            _add(copies, "in a subgraph or another file, beside a buffer", weight.size)
            return weight.holding(source.view(weight))
        if not borrow:
            _add(copies, "the buffer may change after loading", weight.size)
        elif not can_borrow_buffers():
            _add(copies, "this ONNX Runtime cannot borrow a buffer", weight.size)
        elif (address + weight.offset) % max(bits(weight.element) // 8, 1):
            _add(copies, "not aligned in the buffer (those in a .ort are)", weight.size)
        else:
            borrowed.append(weight.size)
        return weight.at(BUFFER, weight.offset)

    model = outline.render(place)
    layout = Layout({}, sum(borrowed), copies, outline.nodes)
    changes = {config_entries.BORROW_BUFFERS: str(int(borrow)), **_as_saved(source)}
    return Route(model, changes, layout, outline.optimisation_level, source.data)


def _as_saved(source: Source) -> dict[str, str]:
    """Stock refuses a `.ort` with an op that has no kernel, where it would expand it in ONNX."""
    is_ort = source.outline.optimisation_level is not None
    return {"session.function_expansion_node_limit": "1"} if is_ort else {}


def _add(copies: dict[str, int], reason: str, size: int) -> None:
    copies[reason] = copies.get(reason, 0) + size
