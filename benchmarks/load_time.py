"""Load time by kind of model, also from disk. Run: python -m benchmarks.load_time [PART...]

It needs Linux, which can drop a file from the page cache and count the bytes read.
"""

import os
import statistics
from pathlib import Path

import numpy as np
import psutil

import onnx_inlay as inlay
from benchmarks import models
from benchmarks.figures import at_least, at_most, run_parts, show
from onnx_inlay.artifact.publishing import files_of
from onnx_inlay.feeds.files import write_feed
from onnx_inlay.formats.source import Source
from onnx_inlay.measure.comparison import Loading, job_for, measure, probe, reply
from tests.support import stock


def from_disk(model, feed_file, loading, files):
    """Seconds to load, and bytes read and resident after one run."""
    job = job_for(model, feed_file, loading)  # first, since it reads the model
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with probe(job) as process:
        seconds, measured = reply(process)["load_seconds"], psutil.Process(process.pid)
        return seconds, measured.io_counters().read_bytes, measured.memory_info().rss


def compare(name, model, feed, folder, exact, limits=None):
    def judge(what, value):
        title = f"{name}, exact={exact}: {what}"
        at_most(title, value, limits[what]) if what in (limits or ()) else show(title, value)

    ways = Loading(), Loading({"exact": exact})
    before = set(folder.rglob("entries/*/*"))
    theirs, ours = measure(model, feed, dict(enumerate(ways)), loads=9, turns=60).values()
    sources, entry = files_of(Source.from_file(model)), set(folder.rglob("entries/*/*")) - before
    judge("stock's seconds", theirs.load_seconds)
    judge("load time", ours.load_seconds / theirs.load_seconds)
    judge("latency", ours.latency_seconds / theirs.latency_seconds)
    judge("private memory", ours.private_growth / theirs.private_growth)
    sizes = [sum(file.stat().st_size for file in files) for files in (entry, sources)]
    judge("cache's size", sizes[0] / sizes[1])
    write_feed(feed_file := folder / "feed.npz", feed)
    rounds = [
        [from_disk(model, feed_file, way, [*sources, *entry]) for way in ways] for _ in range(3)
    ]
    for index, what in enumerate(("load time from disk", "bytes read", "resident memory")):
        judge(what, statistics.median(mine[index] / other[index] for other, mine in rounds))


def inexact(name, model, feed, folder):
    limits = {"load time": 0.2, "latency": 1.05, "cache's size": 1.15, "bytes read": 1.15}
    compare(name, model, feed(32), folder, False, limits)
    ways = {"stock": Loading(), "ours": Loading({"exact": False})}
    theirs, ours = measure(model, feed(256), ways, loads=1, turns=30).values()
    title = f"{name}, exact=False"
    at_most(f"{title}: latency at 256 tokens", ours.latency_seconds / theirs.latency_seconds, 1.15)
    outputs = inlay.InferenceSession(model, exact=False).run(None, feed(32))
    at_least(f"{title}: dB", stock.snr(stock.on_cpu(model, feed(32)), outputs), 90)


def minilm(folder):
    compare("MiniLM", models.minilm(), models.minilm_feed(), folder, True)
    inexact("MiniLM", models.minilm(), models.minilm_feed, folder)


def distilbert(folder):
    from benchmarks import exports

    feed = exports.distilbert_of_any_length(model := folder / "model.onnx")
    compare("DistilBERT", model, feed(32), folder, True)
    inexact("DistilBERT", model, feed, folder)


def chat(folder):
    from benchmarks import chat

    model = Path(chat.built(folder, "-m", chat.MODEL), "model.onnx")
    empty = np.zeros((1, 3, 0, 64), np.float32)
    feed = {value.name: empty for value in stock.session(model).get_inputs()}
    feed |= dict.fromkeys(("input_ids", "attention_mask"), np.ones((1, 32), np.int64))
    compare("chat, int4", model, feed, folder, True)


if __name__ == "__main__":
    run_parts(minilm, distilbert, chat)
