"""Real networks with `--up-to`. Run: python -m benchmarks.lengths [NAME...]

Each is compiled with one feed, and judged on stock ONNX Runtime with feeds of other lengths.
"""

import numpy as np

import onnx_inlay as inlay
from benchmarks import models
from benchmarks.figures import at_least, at_most, run_parts, show
from examples import piper as voice
from tests.support import stock
from tests.support.compiling import CHIP


def judge(name, model, folder, feeds, least_db, most_partitions, **flags):
    artifact, (sample, *unseen) = folder / "out/model.onnx", feeds
    plan = inlay.compile(model, artifact, CHIP, inputs=sample, timeout=3600, **flags)
    show(f"{name}: share on the NPU", plan.npu_share, plan.verification.status)
    at_most(f"{name}: NPU partitions", len(plan.npu_partitions), most_partitions)
    show(f"{name}: estimate, us", plan.speed.estimate_us)
    pairs = zip(unseen, stock.each_with_plugin(artifact, unseen), strict=True)
    scores = [stock.snr(stock.on_cpu(model, feed), actual) for feed, actual in pairs]
    at_least(f"{name}: dB on the worst feed", min(scores), least_db)


def minilm(folder):
    feeds = [models.minilm_feed(tokens) for tokens in (11, 3, 40, 64)]
    judge("MiniLM", models.minilm(), folder, feeds, 30, 1, up_to={"sequence_length": 64})


def piper(folder):
    feeds = [
        voice.feed_for(text, noise=0) for text in ("həlˈoʊ wˈɜːld.", "jˈɛs.", voice.GOOD_MORNING)
    ]
    judge("Piper", voice.voice(), folder, feeds, 20, 4, up_to=voice.BOUNDS)


def kokoro(_folder):
    """Only planned. Its waveform does not survive rounding, so a score would say nothing."""
    feed = models.kokoro_feed()
    bounds = {"sequence_length": 2 * np.size(feed["input_ids"]), "/encoder/Range": 128}
    plan = inlay.plan(models.kokoro(), CHIP, inputs=feed, up_to=bounds)
    show("Kokoro: share on the NPU", plan.npu_share)
    show("Kokoro: NPU partitions", len(plan.npu_partitions))


if __name__ == "__main__":
    run_parts(minilm, piper, kokoro)
