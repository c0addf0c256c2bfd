"""What the compiler and the loader need from an accelerator."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from onnx_inlay.formats.source import Skeleton
from onnx_inlay.ort.sessions import Feed

Host = Literal["npu", "emulator", "compile-only"]
"""Where this machine runs compiled models, if it can."""
Objection = Literal["op", "variable input", "other"]
"""What a refusal is about: the op itself, an input that must be constant, or anything else."""


@dataclass(frozen=True, slots=True)
class Group:
    """Nodes that a target runs together or not at all."""

    nodes: tuple[int, ...]
    fusion: str | None = None
    """The kind of fusion, or None for a lone unit."""
    refusal: str | None = None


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


def node_name(position: int) -> str:
    """A piece's nodes are named by position, which is how a `Group` refers to them."""
    return f"inlay_node_{position}_"


def node_position(name: str) -> int | None:
    """None for a node that ONNX Runtime added. One that it converts to NHWC gains a suffix."""
    ours = re.fullmatch(r"inlay_node_(\d+)_(?:_token_\d+)*", name)
    return int(ours[1]) if ours else None


class Target(Protocol):
    """The compiler calls `check`, `survey`, `build` and `run` in child processes.

    They may therefore crash or hang. A target must pickle, from an importable module.
    """

    @property
    def name(self) -> str: ...

    @property
    def soc(self) -> str: ...

    @property
    def sdk_version(self) -> str:
        """Dotted numbers. Raises `TargetError` if the software is missing."""

    @property
    def cache_key(self) -> str:
        """All else that decides what the methods below return."""

    @property
    def arithmetic(self) -> Arithmetic: ...

    @property
    def highest_rank(self) -> int:
        """Of most ops' tensors. It guides advice and rules, and decides nothing."""

    @property
    def largest_context(self) -> int:
        """The bytes of weights that one partition may have."""

    @property
    def takes_attention(self) -> bool:
        """Is attention with a cache meant to run on it?"""

    def with_attention(self) -> "Target":
        """The same target, but that it is."""

    def genai_provider(self) -> dict[str, dict[str, str]]:
        """Its entry in the `provider_options` of a `genai_config.json`."""

    def on_a_device(self) -> bool:
        """Does this machine have the real thing?"""

    def objection(self, refusal: str) -> Objection: ...

    def check(self) -> Host:
        """Start the software for this chip, or raise `TargetError`."""

    def survey(self, piece: Skeleton) -> list[Group]:
        """Say which disjoint groups the target forms, and which it refuses."""

    def build(self, piece: Skeleton, output: Path) -> list[Group]:
        """Write an EPContext model, side files beside it. Returns the fusions really built."""

    def build_together(
        self, pieces: Sequence[Skeleton], outputs: Sequence[Path], feeds: Sequence[Sequence[Feed]]
    ) -> list[list[Feed]]:
        """Build the pieces over one set of weights, and run each on its feeds at once."""

    def run(self, model: Path, feeds: Sequence[Feed]) -> list[Feed]:
        """Run a built piece or an artifact as a user would. Returns each feed's outputs."""

    def attach(self, options: Any, provider_options: Mapping[str, Mapping[str, str]]) -> None:
        """Add the provider to `SessionOptions`, with whatever the caller asked of it by name."""
