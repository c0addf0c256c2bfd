"""Decide whether a caller's buffer is borrowed, snapshotted or only read during the load."""

from typing import TYPE_CHECKING, Any, NamedTuple

from onnx_inlay.runtime import config_entries
from onnx_inlay.runtime.settings import entry

if TYPE_CHECKING:
    from typing_extensions import Buffer


class HeldBuffer(NamedTuple):
    data: bytes | memoryview
    """A view pins the caller's buffer, which then cannot be freed or resized."""
    is_borrowed: bool
    """May the session's weights point into it?"""
    is_kept: bool
    """Is it held after the load, so that the session can load again?"""


def hold(buffer: "Buffer", options: Any, *, in_place: bool) -> HeldBuffer:
    """Take hold of a model's buffer. One that can change is borrowed only if the caller asks."""
    directly = entry(options, config_entries.USE_BYTES_DIRECTLY) == "1"
    for_life = directly and entry(options, config_entries.USE_BYTES_FOR_INITIALIZERS) == "1"
    with memoryview(buffer) as view:
        if not (view.nbytes and view.c_contiguous and (view.readonly or directly)):
            return HeldBuffer(view.tobytes(), is_borrowed=True, is_kept=True)
        # A read-only view may still show a file, or a buffer that its owner can write to.
        is_immutable = isinstance(view.obj, bytes)
        is_borrowed = is_immutable or for_life or (in_place and view.readonly)
        return HeldBuffer(view.cast("B"), is_borrowed, is_kept=is_borrowed or view.readonly)
