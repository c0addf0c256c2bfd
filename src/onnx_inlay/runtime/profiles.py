"""Give the sessions behind one `InferenceSession` a profile each, and join those at the end."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from onnx_inlay.forking import no_forking
from onnx_inlay.ort.sessions import StockSession
from onnx_inlay.runtime.options import lent_property


@contextlib.contextmanager
def own_profile(options: Any, label: str) -> Iterator[None]:
    """Label the profile of a session made in this block. The time alone may not tell it apart."""
    if options is None or not options.enable_profiling:
        yield
        return
    with no_forking():
        prefix = f"{options.profile_file_prefix}_{label}"
        with lent_property(options, "profile_file_prefix", prefix):
            yield


def end_as_one(sessions: Sequence[Any]) -> str:
    """End each session's profile, and return the path of one file with all their events."""
    ended = [(StockSession.end_profiling(s), s.get_profiling_start_time_ns()) for s in sessions]
    profiles = [(Path(name), start) for name, start in ended if name]
    if len(profiles) < 2:
        return str(profiles[0][0]) if profiles else ""
    joined, first_start = profiles[0]
    events = []
    for path, start in profiles:
        for event in json.loads(path.read_bytes()):
            event["ts"] += (start - first_start) // 1000  # each counts microseconds from its start
            events.append(json.dumps(event))
    joined.write_text("[\n" + ",\n".join(events) + "\n]\n", encoding="utf-8")
    for path, _ in profiles[1:]:
        path.unlink()
    return str(joined)
