"""What a target may be able to do beyond compiling. Callers ask with `isinstance`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, runtime_checkable

from onnx_inlay.formats.source import Skeleton
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.targets.protocol import Target

if TYPE_CHECKING:
    from onnx_inlay.formats.schema import ModelProto

ProviderOptions = Mapping[str, Mapping[str, str]]
"""What a caller asked of each provider, by its name."""
Objection = Literal["op", "variable input", "other"]
"""What a refusal is about: the op itself, an input that must be constant, or anything else."""


class Timing(NamedTuple):
    """One node of a profile."""

    node: str
    """As it was named when it was built."""
    time: float
    """In one run."""
    unit: str


class Misfit(NamedTuple):
    why: str
    """It follows the artifact's name."""
    is_usable: bool


class Estimate(NamedTuple):
    """Of one piece, on the reference chip."""

    microseconds: int
    spilt_bytes: int
    """Written out of the fast memory and read back, for want of room."""
    uncosted_ops: int
    """Of the target's own, which its model of time knows nothing about."""
    uncosted_nodes: Sequence[int]
    """Those that it names for them."""


class Workload(NamedTuple):
    """What a chip's time is in proportion to."""

    float_us: float
    """The estimate of the partitions that work on floats."""
    quantised_us: float
    light_elements: float
    """Millions that quantised ops write, other than products. The estimate rates them low."""
    calls: int


class DeviceTime(NamedTuple):
    """Milliseconds."""

    low: float
    typical: float
    high: float


@runtime_checkable
class Loads(Target, Protocol):
    """Its artifacts open in our sessions, on this machine."""

    def attach(self, options: Any, asked: ProviderOptions) -> None:
        """Add the provider to `SessionOptions`, with whatever the caller asked of it by name."""

    def context_path(self, folder: Path) -> str:
        """The session entry with which it finds the contexts in this folder."""

    def loadable(self, artifact: bytes) -> bytes:
        """An artifact's graph, in a form that this machine loads."""

    def open(self, model: Path) -> Any:
        """A stock session on a built piece or an artifact."""

    def on_a_device(self) -> bool:
        """Does this machine have the real thing?"""

    def own_chip(self) -> str | None:
        """This machine's, named as `soc` would be. None off a device, or if it is unknown."""

    def misfit(self, asked: ProviderOptions, uses_floats: bool | None) -> Misfit | None:
        """Of what was built for `soc`, here and with these options. An old artifact gives None."""

    def start_failure(self, asked: ProviderOptions) -> str | None:
        """The software's own words, if it cannot start with these options."""

    def read_profile(self, path: Path) -> list[Timing]: ...


@runtime_checkable
class Advises(Protocol):
    """It helps reports to say what to change."""

    def objection(self, refusal: str) -> Objection: ...

    def computes_floats(self) -> bool:
        """Or only quantised ops?"""


@runtime_checkable
class Estimates(Protocol):
    """It says how long a piece would take, with no device."""

    reference_chip: str

    def on_the_reference_chip(self) -> Target:
        """Which has floats, whether or not `soc` does."""

    def estimate(self, piece: Skeleton) -> Estimate: ...

    def device_time(self, work: Workload) -> DeviceTime | None:
        """On `soc`. None for a chip with no data."""


@runtime_checkable
class AdjustsArtifacts(Protocol):
    """It has workarounds for a model into which its pieces are spliced."""

    def adjust(self, artifact: "ModelProto", pieces: Sequence["ModelProto"]) -> str | None:
        """Returns a note for the plan."""


@runtime_checkable
class SharesWeights(Protocol):
    def build_together(
        self,
        pieces: Sequence[Skeleton],
        outputs: Sequence[Path],
        feeds: Sequence[Sequence[Feed]],
        content: str,
    ) -> list[list[Feed]]:
        """Build the pieces over one set of weights, and run each on its feeds at once.

        `content` is a digest of all that goes into the result, to keep its names apart from others.
        """


@runtime_checkable
class SpansChips(Protocol):
    """It can build one binary for several chips, of which `soc` is the first."""

    @property
    def lacking_floats(self) -> Sequence[str]:
        """Of the chips that it stands in for."""

    def each_chip(self) -> Sequence[Target]:
        """The same target, for each alone."""

    def standing_in(self) -> Target:
        """The same for the least able alone, but that it takes only what all of them take."""


@runtime_checkable
class GuidesApps(Protocol):
    """It says what a program needs to know that loads its artifacts without onnx-inlay."""

    def part_names(self) -> Mapping[str, str]:
        """Its chips, by each name that a device may have for them."""

    def load_options(self) -> Mapping[str, str]:
        """The provider's. None of them names a library."""


@runtime_checkable
class ServesChat(Loads, Protocol):
    takes_attention: bool
    """Is attention with a cache meant to run on it?"""

    def with_attention(self) -> Target:
        """The same target, but that it is."""

    def with_blocked_weights(self) -> Target:
        """The same target, set to take 4-bit blocks between 16-bit integers as they are."""

    def chat_times(self, step: Workload, chunk: Workload) -> tuple[DeviceTime, DeviceTime] | None:
        """Of a language model's passes on `soc`, from their estimates, if it has data."""

    def genai_provider(self) -> dict[str, dict[str, str]]:
        """Its entry in the `provider_options` of a `genai_config.json`."""


def chips_of(target: Target) -> Sequence[Target]:
    return target.each_chip() if isinstance(target, SpansChips) else [target]


def takes_attention(target: Target) -> bool:
    return isinstance(target, ServesChat) and target.takes_attention
