"""`--quantize` beside ORT's recipe and AIMET. Run: python -m benchmarks.quantising [NAME...]

All calibrate on the same feeds. Each QDQ model then runs on the stock plugin with three others.
AIMET is left out unless aimet-onnx is installed.
"""

import contextlib
import os
import re
import subprocess
from importlib.util import find_spec
from pydoc_data.topics import topics

import numpy as np
import onnx
import transformers
from skimage import data, transform

import onnx_inlay as inlay
from benchmarks import exports, models, vision
from benchmarks.figures import at_least, run_parts, show
from tests.support import stock
from tests.support.compiling import CHIP
from tests.support.quantising import quantise

SAMPLES, UNSEEN = 32, 3


def crops(name, side):
    """Of scikit-image's photographs. The unseen ones are from a picture of their own."""
    generator = np.random.default_rng(0)
    seen = [data.astronaut(), data.coffee(), data.rocket(), data.hubble_deep_field()]
    for picture in [*seen * (SAMPLES // len(seen)), *[data.cat()] * UNSEEN]:
        size = generator.integers(150, 300)
        top, left = (generator.integers(length - size + 1) for length in picture.shape[:2])
        crop = transform.resize(picture[top : top + size, left : left + size], (side, side))
        yield {name: np.float32([np.moveaxis(crop - 0.45, 2, 0) / 0.225])}


def sentences(tokens):
    """Of Python's own documentation."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    found = re.findall(r"[A-Z][a-z ,]{20,200}\.", " ".join(" ".join(topics.values()).split()))
    for text in [*dict.fromkeys(found)][: SAMPLES + UNSEEN]:
        yield dict(tokenizer(text, padding="max_length", max_length=tokens, return_tensors="np"))


def ours(model, path, feeds, bits):
    flags = {"quantize": f"w8a{bits}", "verify": False, "save_graph": path}
    inlay.compile(model, path.parent.with_name("artifact") / path.name, CHIP, inputs=feeds, **flags)


def aimet(model, path, feeds, bits):
    import aimet_onnx

    settings = {"activation_type": f"int{bits}", "param_type": "int8", "config_file": "htp_v79"}
    simulation = aimet_onnx.QuantizationSimModel(onnx.load(model), **settings)
    simulation.compute_encodings(feeds)
    onnx.save(simulation.to_onnx_qdq(prequantize_constants=True), path)


def compare(name, model, feeds, bits):
    samples, unseen, scores = feeds[:SAMPLES], feeds[SAMPLES:], {}
    tools = {"ours": ours, "ORT": quantise} | ({"AIMET": aimet} if find_spec("aimet_onnx") else {})
    for tool, work in tools.items():
        (folder := model.parent / tool).mkdir()
        start, title = sum(os.times()[:4]), f"{name}, w8a{bits}, {tool}"
        work(model, path := folder / "model.onnx", samples, bits)
        show(f"{title}: CPU seconds to quantise", sum(os.times()[:4]) - start)
        scores[tool] = -np.inf
        with contextlib.suppress(subprocess.CalledProcessError):  # the plugin may fail on it
            pairs = zip(unseen, stock.each_with_plugin(path, unseen), strict=True)
            scores[tool] = min(_score(model, feed, actual) for feed, actual in pairs)
            estimate = stock.estimate(path)
            show(
                f"{title}: estimate, us", estimate["us"], f"in {estimate['partitions']} partitions"
            )
        show(f"{title}: dB on the worst feed", scores[tool])
    at_least(
        f"{name}: dB over the best of the others", scores.pop("ours") - max(scores.values()), 0
    )


def _score(model, feed, actual):
    real = feed["attention_mask"] > 0 if "attention_mask" in feed else ...
    return stock.snr([stock.on_cpu(model, feed)[0][real]], [np.nan_to_num(actual[0][real])])


def resnet18(folder):
    import timm

    vision.export(
        timm.create_model("resnet18.a1_in1k", pretrained=True), model := folder / "float.onnx"
    )
    compare("ResNet-18", model, [*crops("x", 224)], 8)


def dinov2(folder):
    exports.dinov2(model := folder / "float.onnx")
    compare("DINOv2", model, [*crops("pixel_values", 112)], 16)


def minilm(folder):
    from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed

    fixed = onnx.load(models.minilm())
    for dim, size in (("batch_size", 1), ("sequence_length", 64)):
        make_dim_param_fixed(fixed.graph, dim, size)
    onnx.save(fixed, model := folder / "float.onnx")
    compare("MiniLM", model, [*sentences(64)], 16)


if __name__ == "__main__":
    run_parts(resnet18, dinov2, minilm)
