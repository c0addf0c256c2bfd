"""What the compiler and the loader need from an accelerator."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol
from urllib.parse import quote, unquote

import numpy as np

from onnx_inlay.formats.source import Skeleton
from onnx_inlay.ort.sessions import Feed

if TYPE_CHECKING:
    from onnx_inlay.formats.schema import NodeProto

Host = Literal["npu", "emulator", "compile-only"]
"""Where this machine runs compiled models, if it can."""
ProviderOptions = Mapping[str, Mapping[str, str]]
"""What a caller asked of each provider, by its name."""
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


class Timing(NamedTuple):
    """One node of a profile."""

    node: str
    """As it was named when it was built."""
    time: float
    """In one run."""
    unit: str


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
    def options(self) -> Mapping[str, str]:
        """The provider options that it builds with."""

    def unknown_options(self) -> list[str]:
        """Those of `options` that the software would pass over in silence."""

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

    def own_chip(self) -> str | None:
        """This machine's, named as `soc` would be. None off a device, or if it is unknown."""

    def misfit(self, asked: ProviderOptions) -> str | None:
        """Why what was built for `soc` must not run here with these options."""

    def start_failure(self, asked: ProviderOptions) -> str | None:
        """The software's own words, if it cannot start with these options."""

    def computes_floats(self) -> bool:
        """Or only quantised ops?"""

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

    def join(self, contexts: Sequence["NodeProto"]) -> str | None:
        """Adjust the EPContext nodes that go into one model. Returns a note for the plan."""

    def loadable(self, artifact: bytes) -> bytes:
        """An artifact's graph, in a form that this machine loads."""

    def read_profile(self, path: Path) -> list[Timing]: ...

    def open(self, model: Path) -> Any:
        """A stock session on a built piece or an artifact."""

    def run(self, model: Path, feeds: Sequence[Feed]) -> list[Feed]:
        """Run a built piece or an artifact as a user would. Returns each feed's outputs."""

    def attach(self, options: Any, asked: ProviderOptions) -> None:
        """Add the provider to `SessionOptions`, with whatever the caller asked of it by name."""
