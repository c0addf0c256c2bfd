"""Where a session's weights ended up. It is measured, because ONNX Runtime falls back silently."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from typing import Any

from onnx_inlay.memory import file_ranges
from onnx_inlay.runtime.routes import Layout, Observation

# What a session takes without any weights. Growth past this can only be copies.
_BASE_OVERHEAD = 6 << 20
_OVERHEAD_PER_NODE = 12 << 10
_UNKNOWN = "unknown: offered for mapping, which cannot be measured here"
_TRANSFORMED = "packed or rewritten by ONNX Runtime, which the packed cache would share"


@dataclass(frozen=True, slots=True)
class MemoryReport:
    """Bytes of weights, as the session holds them. Packing can make them larger than the file's."""

    mapped_bytes: int
    """Used straight from a file, and shared with every process that maps it."""
    borrowed_bytes: int
    """Used straight from the caller's buffer."""
    copied_bytes: int
    """In this process's private memory."""
    copies: Mapping[str, int]
    """`copied_bytes` by the reason for the copy."""
    private_bytes: int
    """How much the process's private memory grew during the load, graph included."""
    cache: str
    """"hit", "built" or "unused"."""
    cache_reason: str | None
    """Why the packed cache is unused."""
    unknown_bytes: int = 0
    """Offered for mapping, on a system that does not show whether they were mapped."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        rows = [
            (self.mapped_bytes, "mapped"),
            (self.borrowed_bytes, "borrowed"),
            *[(self.unknown_bytes, _UNKNOWN)] * bool(self.unknown_bytes),
            *((size, f"copied: {reason}") for reason, size in self.copies.items()),
            (self.private_bytes, "growth in private memory during the load"),
        ]
        cache = f"packed cache: {self.cache}" + (f" ({r})" if (r := self.cache_reason) else "")
        return "\n".join([*(f"{size / 2**20:9.1f} MiB {what}" for size, what in rows), cache])


def account(layout: Layout, seen: Observation, cache: str, reason: str | None) -> MemoryReport:
    offered = sum(size for ranges in layout.ranges.values() for _, size in ranges)
    present = file_ranges(seen.new_mappings or set())
    mapped = sum(_covered(r, present.get(path, [])) for path, r in layout.ranges.items())
    borrowed, unknown = layout.borrowed, offered if seen.new_mappings is None else 0
    copies = dict(layout.copies)
    transformed = offered - mapped - unknown
    overhead = _BASE_OVERHEAD + _OVERHEAD_PER_NODE * layout.nodes
    unexplained = seen.growth - overhead - sum(copies.values()) - transformed
    if unexplained > 0 and borrowed:  # no list of mappings can show these
        transformed += min(unexplained, borrowed)
        borrowed -= min(unexplained, borrowed)
    elif unexplained > max(overhead, transformed) and not unknown:
        copies["made by ONNX Runtime in addition to what it maps"] = unexplained
    copies[_TRANSFORMED if reason else "unpacked again by kernels that share nothing"] = transformed
    copies = {why: size for why, size in copies.items() if size}
    return MemoryReport(
        mapped, borrowed, sum(copies.values()), copies, max(seen.growth, 0), cache, reason, unknown
    )


def _covered(wanted: Sequence[Sequence[int]], present: list[tuple[int, int]]) -> int:
    """The total size of the wanted (offset, size) ranges that lie within a present one."""
    present = sorted(present)
    starts = [start for start, _ in present]
    reach = [0, *accumulate((end for _, end in present), max)]
    return sum(size for start, size in wanted if reach[bisect_right(starts, start)] >= start + size)
