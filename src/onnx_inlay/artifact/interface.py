"""What an artifact takes and gives, and how that differs from its source."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Frame:
    """How a camera's frame becomes the source's picture. Each pair is a height and a width."""

    size: list[int]
    source_size: list[int]
    resized: list[int]
    """The part of `source_size` that the frame fills, from the top left. The rest is black."""
    scale: list[float]
    """The source's pixels for each of the frame's. Divide a box by it to map it back."""
    letterbox: bool
    has_alpha: bool


@dataclass(frozen=True, slots=True)
class Picture:
    """The source's values are `(pixel / 255 - mean) / std`, in the order of its own channels."""

    mean: list[float]
    std: list[float]
    bgr: bool
    channels_first: bool
    """In the source."""
    source_dtype: str
    frame: Frame | None = None

    @property
    def channels(self) -> int:
        """Of the artifact's pixels."""
        return 4 if self.frame and self.frame.has_alpha else len(self.mean)


@dataclass(frozen=True, slots=True)
class Edge:
    """An input or an output."""

    name: str
    dtype: str
    shape: list[int | str | None] | None
    scale: float | None = None
    zero_point: int | None = None
    """An integer stands for `(integer - zero_point) * scale`."""
    picture: Picture | None = None
    channels_last: bool = False
    """Was the source's second axis moved last?"""


@dataclass(frozen=True, slots=True)
class Conversion:
    """The edges that are not as the source has them, by name."""

    pictures: Mapping[str, Picture] = field(default_factory=dict)
    channels_last: Mapping[str, int] = field(default_factory=dict)
    """With the number of axes of each."""
    integers: Mapping[str, Edge] = field(default_factory=dict)
    """Known only once an artifact is built."""

    @property
    def changes_the_source(self) -> bool:
        return bool(self.pictures or self.channels_last)


@dataclass(frozen=True, slots=True)
class Interface:
    inputs: list[Edge]
    outputs: list[Edge]

    @property
    def conversion(self) -> Conversion:
        edges = [*self.inputs, *self.outputs]
        return Conversion(
            {edge.name: edge.picture for edge in edges if edge.picture},
            {edge.name: len(edge.shape or ()) for edge in edges if edge.channels_last},
            {edge.name: edge for edge in edges if edge.scale is not None and not edge.picture},
        )


@dataclass(frozen=True, slots=True)
class InterfaceAdvice:
    """Flags for an input that looks like a picture."""

    input: str
    flags: str
    saved_us: int | None
    """By the estimate of the first layers. None if no estimate was made."""
