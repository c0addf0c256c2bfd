"""Limits on the sizes that a caller can give. Past them, a slip would take all memory or time."""

import math
from collections.abc import Sequence

from onnx_inlay.errors import InputError

LARGEST_VALUE = 4 << 30
"""Bytes. A device holds less than this in one context."""
LARGEST_DIMENSION = (1 << 31) - 1
LARGEST_BOUND = 1 << 24
"""For `--up-to`. A float32 counts no further exactly."""
MOST_VARIANTS = 64
MOST_JOBS = 64
LONGEST_CONTEXT = 1 << 17
LONGEST_PROMPT_CHUNK = 4096


def check_at_most(what: str, given: int, limit: int) -> None:
    """Raise if a number is past its limit. `what` is its flag."""
    if given > limit:
        raise InputError(f"{what} is {given:,}, past the limit of {limit:,}. Give that or less.")


def check_value_size(what: str, shape: Sequence[object] | None, bits: int) -> None:
    """Raise if a tensor of this shape is too large. A free dimension counts as one."""
    size = math.prod(dim for dim in shape or () if isinstance(dim, int)) * bits // 8
    if size > LARGEST_VALUE:
        shown = ", ".join("?" if dim is None else str(dim) for dim in shape or ())
        raise InputError(
            f"{what} has the shape [{shown}], which takes {size:,} bytes. The limit for one value "
            f"is {LARGEST_VALUE >> 30} GiB. Give smaller sizes."
        )


def check_variant_count(count: int) -> None:
    if count > MOST_VARIANTS:
        raise InputError(
            f"these sizes and feeds make {count:,} variants or more, past the limit of "
            f"{MOST_VARIANTS}. Give fewer sizes, or pass --up-to NAME=N for one that varies."
        )
