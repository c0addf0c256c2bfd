"""What the compiler and the loader need from an accelerator."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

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

    def check(self) -> Host:
        """Start the software for this chip, or raise `TargetError`."""

    def survey(self, piece: Skeleton) -> list[Group]:
        """Say which disjoint groups the target forms, and which it refuses."""

    def build(self, piece: Skeleton, output: Path) -> list[Group]:
        """Write an EPContext model, side files beside it. Returns the fusions really built."""

    def run(self, model: Path, feeds: Sequence[Feed]) -> list[Feed]:
        """Run a built piece or an artifact as a user would. Returns each feed's outputs."""

    def attach(self, options: Any, provider_options: Mapping[str, Mapping[str, str]]) -> None:
        """Add the provider to `SessionOptions`, with whatever the caller asked of it by name."""
