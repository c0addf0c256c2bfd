"""Real networks, on the stock plugin and compiled. Run: python -m benchmarks.networks [NAME...]

Each is compiled with one feed, and judged on stock ONNX Runtime with another.
"""

import json
from pathlib import Path

import numpy as np

from benchmarks import exports
from benchmarks.figures import at_least, at_most, run_parts, show
from benchmarks.processes import STOCK, timed
from tests.support import stock


def on_the_plugin(model, unseen, expected):
    printed, seconds = timed("-c", STOCK, model, unseen, outputs := unseen.with_name("outputs.npz"))
    return None if printed is None else stock.snr(expected, np.load(outputs).values()), seconds


def compiled(model, artifact, feed, flags):
    """The plan, and the CPU time that it took."""
    command = "compile", model, "-o", artifact, "--soc", "SM8750", "--inputs", feed, "--json"
    printed, seconds = timed("-m", "onnx_inlay", *command, *flags)
    return json.loads(printed), seconds


def network(export, *trials, tuned_share=1, time_ratio=None):
    """A part of the benchmark. Each trial is the least score, and the flags to compile with."""

    def part(folder):
        name, model = export.__name__, folder / "model.onnx"
        feeds = export(model)
        seen, unseen = (folder / f"{kind}.npz" for kind in ("seen", "unseen"))
        np.savez(seen, **feeds[0])
        np.savez(unseen, **feeds[1])
        expected = stock.on_cpu(model, feeds[1], level=0)
        score, stock_seconds = on_the_plugin(model, unseen, expected)
        show(f"{name}: the stock plugin, dB", score or np.nan, "it fails" * (score is None))
        for least, *flags in trials:
            title, artifact = " ".join([name, *flags]), Path(folder, "out", "model.onnx")
            plan, seconds = compiled(model, artifact, seen, flags)
            devices, speed = [each["device"] for each in plan["partitions"]], plan["speed"]
            at_most(f"{title}: NPU partitions", devices.count("npu"), 1)
            at_most(f"{title}: hazards", len(plan["verification"]["hazards"]), 0)
            at_least(f"{title}: dB", on_the_plugin(artifact, unseen, expected)[0], least)
            show(f"{title}: estimate, us", speed["estimate_us"], f"untuned {speed['untuned_us']}")
            share = speed["estimate_us"] / speed["untuned_us"]
            at_most(f"{title}: tuned over untuned", share, tuned_share)
            print("  rules:", sorted({rewrite["rule"] for rewrite in plan["rewrites"]}), devices)
            if time_ratio and not flags:
                ratio = seconds / stock_seconds
                at_most(f"{title}: CPU time against stock's compile and run", ratio, time_ratio)

    part.__name__ = export.__name__
    return part


if __name__ == "__main__":
    run_parts(
        network(exports.t5_encoder, [45]),
        network(exports.flan_t5_encoder, [45]),
        network(exports.smollm2, [45]),
        network(exports.gpt2, [45], tuned_share=0.53),
        network(exports.decoder_step, [45], tuned_share=0.5),
        network(exports.magika, [45]),
        network(exports.distilbert, [24], [38, "--min-snr", "42"]),
        network(exports.dinov2, [27], [33, "--min-snr", "36"], time_ratio=5),
        network(exports.silero, [30, "--const", "sr=16000"]),
    )
