"""What a reader returns: a serialised ONNX model with a gap wherever a weight goes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from onnx_inlay.formats import elements, wire
from onnx_inlay.formats.numbers import Pair, Tensor

SMALLEST_WEIGHT = 1024
"""Smaller tensors stay in the graph, where shape inference can read them."""
SPARSE = "sparse, and ONNX Runtime makes them dense"
_LARGEST_INDEX_LIST = 1 << 16


class Weight(NamedTuple):
    """A tensor's bytes, and where they lie."""

    header: bytes
    """The tensor's name, type and shape, serialised."""
    element: int
    location: str | None
    """An external file as the model names it, or None for the model's own bytes."""
    offset: int
    size: int
    depth: int | None
    """0 in the main graph and more in a subgraph. None where ONNX Runtime needs it inline."""
    packed: tuple[tuple[int, int], ...] = ()
    """The offset and size of each pre-packed form, in a model that ONNX Runtime saved."""

    def at(self, location: str, offset: int) -> bytes:
        """The serialised tensor, with its data in a file."""
        entries = {"location": location, "offset": str(offset), "length": str(self.size)}
        pairs = (wire.encode(Pair.KEY, k) + wire.encode(Pair.VALUE, v) for k, v in entries.items())
        external = b"".join(wire.encode(Tensor.EXTERNAL_DATA, pair) for pair in pairs)
        return self.header + external + wire.encode(Tensor.DATA_LOCATION, 1)

    def holding(self, data: bytes | memoryview) -> bytes:
        """The serialised tensor, with its data inline."""
        return b"".join((self.header, wire.header(Tensor.RAW_DATA, len(data)), data))


class Message(NamedTuple):
    """A field whose length is known only once the weights in it are placed."""

    number: int
    parts: Sequence["Part"]


Part: TypeAlias = bytes | Weight | Message


@dataclass(slots=True)
class Outline:
    parts: list[Part] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    inline_bytes: dict[str, int] = field(default_factory=dict)
    """Tensor bytes that are part of the graph, by the reason."""
    nodes: int = 0
    initializers: list[str] = field(default_factory=list)
    free_dims: list[tuple[str, str]] = field(default_factory=list)
    """The name and denotation of each free input dimension. Either may be empty."""
    metadata: dict[str, str] = field(default_factory=dict)
    optimisation_level: int | None = None
    """The most that may be applied, for a format that holds an already optimised graph."""

    def render(self, place: Callable[[Weight], bytes]) -> bytes:
        """Serialise the model, with each weight as `place` serialises it."""
        return _render(self.parts, place)

    def count_inline(self, size: int, reason: str = "too small to map") -> None:
        self.inline_bytes[reason] = self.inline_bytes.get(reason, 0) + size


def worth_mapping(element: int, rank: int, size: int) -> bool:
    if element == elements.INT64 and rank == 1:  # may be a long list of split sizes
        return size > _LARGEST_INDEX_LIST
    return size >= SMALLEST_WEIGHT


def _render(parts: Sequence[Part], place: Callable[[Weight], bytes]) -> bytes:
    return b"".join(
        wire.encode(part.number, _render(part.parts, place))
        if isinstance(part, Message)
        else place(part)
        if isinstance(part, Weight)
        else part
        for part in parts
    )
