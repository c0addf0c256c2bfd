"""What the compiler needs from any accelerator. `abilities.py` has what one may add."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol
from urllib.parse import quote, unquote

import numpy as np

from onnx_inlay.formats.source import Skeleton
from onnx_inlay.ort.sessions import Feed

Host = Literal["npu", "emulator", "compile-only"]
"""Where this machine runs compiled models, if it can."""


@dataclass(frozen=True, slots=True)
class Group:
    """Nodes that a target runs together or not at all."""

    nodes: tuple[int, ...]
    fusion: str | None = None
    """The kind of fusion, or None for a lone unit."""
    refusal: str | None = None


class KernelError(NamedTuple):
    """What a right kernel's table or fit adds to rounding, as a root mean square."""

    absolute: float = 0
    of_input: float = 0
    """For each unit of its input's size."""


class BadRegion(NamedTuple):
    """Values of one input for which a kernel can be wrong."""

    op_type: str
    slot: int
    on_floats: bool
    low: float
    high: float

    def __str__(self) -> str:
        side = f"{self.low:,.0f} or more" if self.low > 0 else f"{self.high:,.0f} or less"
        return f"{side} in the {('first', 'second')[self.slot]} input of {self.op_type}"


@dataclass(frozen=True, slots=True)
class Arithmetic:
    """How a target computes, whatever types a model declares."""

    name: str
    """Of its floats, for people."""
    dtype: str
    """NumPy's name for them."""
    largest_integer: int
    weight_bits: int
    """A quantised activation in a weight's place is narrowed to this."""
    kernel_errors: Mapping[str, KernelError] = field(default_factory=dict)
    """By op type."""
    bad_regions: Sequence[BadRegion] = ()
    fixed_ranges: Mapping[tuple[str, int], tuple[float, float]] = field(default_factory=dict)
    """Of the quantised results that it allows one encoding, by op type and bits."""
    multiplier_bits: int = 24
    """Those that it keeps of the factor from a quantised product's sum to its result."""

    @property
    def largest(self) -> float:
        return float(np.finfo(self.dtype).max)

    @property
    def smallest_normal(self) -> float:
        return float(np.finfo(self.dtype).smallest_normal)

    @property
    def rounding(self) -> float:
        """The step between neighbouring floats, relative to their size."""
        return float(np.finfo(self.dtype).eps)


def node_name(position: int, user_node: str = "") -> str:
    """A piece's nodes are named by position, which is how a `Group` refers to them.

    In an artifact the user's name comes first, for a device's profile to show.
    """
    prefix = f"{quote(user_node, safe='/:#')}|" if user_node else ""
    return f"{prefix}inlay_node_{position}_"


def user_node_in(name: str) -> str | None:
    found = re.search(r"([^|]*)\|inlay_node_\d+_", name)
    return unquote(found[1]) if found else None


def node_position(name: str) -> int | None:
    """None for a node that ONNX Runtime added. One that it converts to NHWC gains a suffix."""
    ours = re.fullmatch(r"(?:[^|]*\|)?inlay_node_(\d+)_(?:_token_\d+)*", name)
    return int(ours[1]) if ours else None


class Target(Protocol):
    """Its methods are called in child processes, so they may crash or hang. It must pickle."""

    name: str
    soc: str
    arithmetic: Arithmetic
    highest_rank: int
    """Of most ops' tensors. It guides advice and rules, and decides nothing."""
    fast_rank: int
    """The highest at which it moves data at full speed."""
    largest_context: int
    """The bytes of weights that one partition may have."""

    @property
    def sdk_version(self) -> str:
        """Dotted numbers. Raises `TargetError` if the software is missing."""

    @property
    def options(self) -> Mapping[str, str]:
        """The provider options that it builds with."""

    @property
    def cache_key(self) -> str:
        """All else that decides what the methods below return."""

    def check(self) -> Host:
        """Start the software for this chip, or raise `TargetError`."""

    def survey(self, piece: Skeleton) -> list[Group]:
        """Say which disjoint groups the target forms, and which it refuses."""

    def build(self, piece: Skeleton, output: Path) -> list[Group]:
        """Write an EPContext model, side files beside it. Returns the fusions really built."""

    def run(self, model: Path, feeds: Sequence[Feed]) -> list[Feed]:
        """Run a built piece or an artifact as a user would. Returns each feed's outputs."""
