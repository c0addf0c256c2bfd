"""Measure ways of loading one model side by side, each in fresh processes."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from onnx_inlay.artifact.manifest import MANIFEST_KEY, Manifest
from onnx_inlay.errors import InlayError, InputError
from onnx_inlay.feeds.files import write_feed
from onnx_inlay.formats.source import Source
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed

_SECONDS_PER_TURN = 0.05


@dataclass(frozen=True, slots=True)
class Loading:
    """One way to load a model."""

    ours: Mapping[str, Any] | None = None
    """Keywords for our session, or None for stock's."""
    entries: Mapping[str, str] = field(default_factory=dict)
    as_buffer: bool = False


@dataclass(frozen=True, slots=True)
class Measurement:
    stages: dict[str, dict[str, int]]
    """Private and peak bytes at each stage."""
    load_seconds: float
    latency_seconds: float | None
    workers_pss_bytes: int | None
    checksums: list[int]

    @property
    def private_growth(self) -> int:
        before, after = (self.stages[at]["private_bytes"] for at in ("baseline", "first run"))
        return max(after - before, 0)


def measure(
    model: Path,
    feed: Feed,
    loadings: Mapping[str, Loading],
    *,
    workers: int = 0,
    loads: int = 3,
    turns: int = 20,
    progress: Callable[[str], None] = lambda _: None,
) -> dict[str, Measurement]:
    """The first load of each kind is not counted: it fills the page cache, and ours."""
    with tempfile.TemporaryDirectory() as folder:
        write_feed(feed_file := Path(folder, "feed.npz"), feed)
        jobs = {name: job_for(model, feed_file, loading) for name, loading in loadings.items()}
        reports: dict[str, list[Any]] = {name: [] for name in jobs}
        for _ in range(1 + loads):
            for name, job in jobs.items():
                progress(f"loading: {name}")
                with probe(job) as process:
                    reports[name].append(reply(process))
        _require_room(workers, [each[-1]["stages"]["first run"] for each in reports.values()])
        progress("timing runs")
        latencies = {}
        for name, (latency, memory) in _steady_states(jobs, turns).items() if turns else ():
            latencies[name], reports[name][-1]["stages"]["many runs"] = latency, memory
        totals = {}
        for name, job in jobs.items() if workers else ():
            progress(f"starting {workers} workers: {name}")
            totals[name] = _total_pss(job, workers)
    return {
        name: Measurement(
            counted[-1]["stages"],
            statistics.median(report["load_seconds"] for report in counted),
            latencies.get(name),
            totals.get(name),
            counted[-1]["checksums"],
        )
        for name, (_, *counted) in reports.items()
    }


def _require_room(workers: int, stages: list[dict[str, int]]) -> None:
    """Refuse more workers than fit, as the system would then kill some process of its choice."""
    each = max(stage["peak_bytes"] for stage in stages)
    available = psutil.virtual_memory().available
    if workers * each > available:
        raise InputError(
            f"{workers} workers of up to {each >> 20:,} MiB each do not fit in the "
            f"{available >> 20:,} MiB that are free. Pass --workers {available // each} or fewer."
        )


def job_for(model: Path, feed_file: Path, loading: Loading) -> str:
    record = Source.from_file(model).outline.metadata.get(MANIFEST_KEY)
    manifest = Manifest.loads(record, str(model)) if record else None
    return json.dumps(
        {
            "model": str(model),
            "feed": str(feed_file),
            "ours": loading.ours,
            "entries": loading.entries,
            "as_buffer": loading.as_buffer,
            "target": [manifest.target, manifest.soc] if manifest and manifest.contexts else None,
        }
    )


@contextlib.contextmanager
def probe(job: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("probe.py"), job],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"},
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def reply(process: subprocess.Popen[bytes]) -> Any:
    last_words = b""
    for line in process.stdout or ():
        if line.startswith(b"reply:"):
            return json.loads(line.removeprefix(b"reply:"))
        last_words = line.strip() or last_words
    cause = plain_message(last_words.decode(errors="replace")) or f"exit status {process.wait()}"
    raise InlayError(f"a measured process failed: {cause}. Try the model with `inlay run`.")


def _steady_states(jobs: Mapping[str, str], turns: int) -> dict[str, tuple[float, dict[str, int]]]:
    """Latency, then memory. The processes take turns, so that a busy machine slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(probe(job)) for name, job in jobs.items()}
        for process in processes.values():
            reply(process)
        for _ in range(turns):
            for name, process in processes.items():
                time.sleep(0.05)  # the last one's threads spin for a while
                times[name] += _ask(process, _SECONDS_PER_TURN)
        return {name: (_undisturbed(times[name]), _ask(processes[name], 0)) for name in jobs}


def _undisturbed(times: list[float]) -> float:
    """The tenth percentile. Other work on the machine only ever adds time."""
    return sorted(times)[len(times) // 10]


def _ask(process: subprocess.Popen[bytes], seconds: float) -> Any:
    assert process.stdin is not None
    process.stdin.write(b"%f\n" % seconds)
    process.stdin.flush()
    return reply(process)


def _total_pss(job: str, workers: int) -> int:
    """Pss divides each shared page among its users. A system without it leaves them out."""
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(probe(job)) for _ in range(workers)]
        for process in processes:
            reply(process)
        usage = [psutil.Process(process.pid).memory_full_info() for process in processes]
    return sum(getattr(memory, "pss", memory.uss) for memory in usage)
