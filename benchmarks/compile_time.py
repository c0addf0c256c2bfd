"""What a verified compile costs. Run: python -m benchmarks.compile_time [NAME...]

Each figure is the CPU time of the whole command with an empty cache, over that of the stock plugin
building the model and running it once at its largest size. They take turns, and the median counts.
"""

import json
import os
import shutil
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import numpy as np
import onnx
from PIL import Image, ImageDraw

from benchmarks.figures import at_least, at_most, run_parts, show
from benchmarks.processes import STOCK, timed
from tests.support import stock
from tests.support.nets import Net

TURNS = int(os.environ.get("INLAY_TURNS", 3))
WORDS = ["harbour", "sixty", "quiet", "bridge", "oxygen", "velvet", "margin", "copper"]


def measure(name, model, feeds, most, *flags, least_db=30):
    """The first feed is the largest, and the last is kept to judge the artifact with."""
    folder, (*seen, unseen) = model.parent, feeds
    shutil.rmtree(samples := folder / "samples", ignore_errors=True)
    samples.mkdir()
    for number, feed in enumerate(seen):
        np.savez(samples / f"{number:02}.npz", **feed)
    baseline = "-c", STOCK, with_fixed_sizes(model, seen[0]), samples / "00.npz", folder / "y.npz"
    command = "compile", model, "-o", folder / "out/model.onnx", "--soc", "SM8750", "--json"
    command = "-m", "onnx_inlay", *command, "--inputs", samples, *flags
    ratios = []
    for _ in range(TURNS):
        shutil.rmtree(cache := folder / "cache", ignore_errors=True)
        os.environ["INLAY_CACHE_DIR"] = str(cache)
        (ran, stock_seconds), (printed, seconds) = timed(*baseline), timed(*command)
        assert ran is not None
        assert json.loads(printed)["verification"]["status"] == "verified"
        ratios.append(seconds / stock_seconds)
    show(f"{name}: CPU seconds", seconds, f"stock takes {stock_seconds:.1f}")
    at_most(f"{name}: over stock", median(ratios), most)
    show(f"{name}: again, over stock", timed(*command)[1] / stock_seconds)
    actual = stock.with_plugin(folder / "out/model.onnx", unseen)
    at_least(f"{name}: dB on a new feed", stock.snr(stock.on_cpu(model, unseen), actual), least_db)


def with_fixed_sizes(model, feed):
    """The stock plugin takes no node with a free size."""
    fixed = onnx.load(model)
    for value in fixed.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, feed[value.name].shape, strict=True):
            dim.dim_value = size
    onnx.save(fixed, path := model.with_name("fixed.onnx"))
    return path


def from_paddle(folder, name):
    models = Path(find_spec("rapidocr_onnxruntime").origin).parent / "models"
    return Path(shutil.copyfile(models / f"{name}_infer.onnx", folder / "model.onnx"))


def printed_text(width, height, seed):
    picture, rng = Image.new("RGB", (width, height), "white"), np.random.default_rng(seed)
    for top in range(6, height - 30, 60):
        ImageDraw.Draw(picture).text(
            (4, top), " ".join(rng.choice(WORDS, 3)), "black", font_size=28
        )
    return {"x": np.float32(np.moveaxis(np.asarray(picture), 2, 0)[None] / 127.5 - 1)}


def ocr_detector(folder):
    model = from_paddle(folder, "ch_PP-OCRv4_det")
    feeds = [printed_text(256, 192, seed) for seed in range(2)]
    measure("OCR detector", model, feeds, 4)
    measure("OCR detector, quick", model, feeds, 2, "--effort", "quick")


def ocr_reader(folder):
    model = from_paddle(folder, "ch_PP-OCRv4_rec")
    feeds = [printed_text(width, 48, width) for width in (160, *range(60, 155, 5), 131)]
    width = onnx.load(model).graph.input[0].type.tensor_type.shape.dim[3].dim_param
    measure("OCR reader", model, feeds, 6, "--up-to", f"{width}=160", least_db=20)


def embedder(folder):
    from benchmarks import exports  # it imports torch

    feed_of = exports.embedder(model := folder / "model.onnx")
    feeds = [feed_of(tokens) for tokens in (64, *range(8, 46, 2), 23)]
    measure("Embedder", model, feeds, 8, "--up-to", "length=64")


def small_cnn(folder):
    net = Net()
    x = net.input((1, 3, 64, 64))
    for inputs, outputs in ((3, 16), (16, 32), (32, 64), (64, 64)):
        kernels = net.normal(outputs, inputs, 3, 3, scale=(2 / 9 / inputs) ** 0.5)
        x = net.Conv(x, kernels, net.normal(outputs, scale=0.1), pads=[1] * 4)
        x = net.MaxPool(net.Relu(x), kernel_shape=[2, 2], strides=[2, 2])
    scores = net.MatMul(net.Flatten(net.GlobalAveragePool(x)), net.normal(64, 10, scale=0.12))
    feeds = [{"x": Net(seed).normal(1, 3, 64, 64)} for seed in range(21)]
    measure("Small CNN", net.save(folder, scores), feeds, 8, "--quantize", "auto", least_db=27)


if __name__ == "__main__":
    run_parts(ocr_detector, ocr_reader, embedder, small_cnn)
