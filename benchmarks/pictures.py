"""What each interface for a picture costs. Run: python -m benchmarks.pictures [NAME...]

Each artifact is judged on stock ONNX Runtime, with a picture that it was not compiled with.
"""

import numpy as np
import onnx

import onnx_inlay as inlay
from benchmarks.figures import at_least, at_most, run_parts, show
from tests.support import stock
from tests.support.compiling import CHIP
from tests.support.pictures import MEAN, STD, backbone, photo, photos, planes, upscaler

SIZE, WIDTHS = (360, 640), (3, 16, 32, 64, 128)
IMAGENET = {"image": "images", "mean": MEAN, "std": STD}


def compiled(name, model, most_us=None, **flags):
    plan = inlay.compile(model, artifact := model.parent / "out/model.onnx", CHIP, **flags)
    if most_us:
        at_most(f"{name}: estimate, us", plan.speed.estimate_us, most_us)
    else:
        show(f"{name}: estimate, us", plan.speed.estimate_us)
    at_most(f"{name}: nodes", len(onnx.load(artifact, load_external_data=False).graph.node), 1)
    return plan, artifact


def frames(folder):
    model = backbone(folder, SIZE, WIDTHS)
    for name, flags, least_db, most_us in [
        ("floats, channels first", {}, 45, None),
        ("--channels-last", {"channels_last": "images"}, 45, 340),
        ("--image", IMAGENET, 45, 770),
        ("--frame 360x640x4", IMAGENET | {"frame": "360x640x4"}, 45, 550),
        ("--frame 720x1280", IMAGENET | {"frame": "720x1280"}, 35, 1450),
    ]:
        plan, artifact = compiled(name, model, most_us, **flags)
        _, *size, channels = plan.interface.inputs[0].shape if "image" in flags else (1, *SIZE, 3)
        pixels = np.dstack([photo(*size, 1), photo(*size, 2)])[..., :channels]
        fed = values = planes(pixels, MEAN, STD, size=SIZE)
        if flags:
            fed = pixels[None] if "image" in flags else values.transpose(0, 2, 3, 1)
        found = stock.with_plugin(artifact, {"images": np.ascontiguousarray(fed)})
        at_least(f"{name}: dB", stock.snr(stock.on_cpu(model, {"images": values}), found), least_db)


def integers(folder):
    model, pixels = backbone(folder, SIZE, WIDTHS), photo(*SIZE, 99)
    flags = IMAGENET | {"quantize": "w8a8", "integer_io": True}
    plan, artifact = compiled("w8a8 --integer-io", model, inputs=photos(folder, *SIZE, 10), **flags)
    (edge,), (found,) = (
        plan.interface.outputs,
        stock.with_plugin(artifact, {"images": pixels[None]}),
    )
    expected = stock.on_cpu(model, {"images": planes(pixels, MEAN, STD)})
    values = (np.int32(found) - edge.zero_point) * edge.scale
    at_least(f"w8a8 --integer-io, as {found.dtype}: dB", stock.snr(expected, [values]), 25)


def upscaling(folder):
    model, pixels = upscaler(folder, (180, 320)), photo(180, 320, 1)
    _, artifact = compiled("upscaler", model, image=["small", "large"], mean=MEAN, std=STD)
    (values,) = stock.on_cpu(model, {"small": planes(pixels, MEAN, STD)})
    expected = (255 * (values.transpose(0, 2, 3, 1) * STD + MEAN)).clip(0, 255)
    found = stock.with_plugin(artifact, {"small": pixels[None]})
    at_least("upscaler: dB", stock.snr([expected], found), 42)


if __name__ == "__main__":
    run_parts(frames, integers, upscaling)
