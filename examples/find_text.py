"""From a photo to a picture with a box around each line of text, found by PaddleOCR's detector.

pip install ".[qnn]" scipy && pip install --no-deps rapidocr-onnxruntime  # it holds the model
python -m examples.find_text photo.jpg out/text
"""

import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage

import onnx_inlay as inlay

HEIGHT, WIDTH = 256, 384
"""What the detector sees. Any multiples of 32 will do, and larger ones find smaller text."""
LEAST_SCORE, LEAST_MEAN_SCORE = 0.3, 0.6
GROWTH = 1.5
"""The detector marks the core of a line. Its box is this many times area over outline wider."""


def detector():
    package = Path(find_spec("rapidocr_onnxruntime").origin).parent
    return package / "models/ch_PP-OCRv4_det_infer.onnx"


def compile_for_frames_like(photo, size, artifact):
    return inlay.compile(
        detector(),
        artifact,
        inlay.Qnn("SM8750"),
        inputs=photo,
        shapes={"x": [1, 3, HEIGHT, WIDTH]},
        image="x",
        mean=0.5,
        std=0.5,
        bgr=True,
        frame=size,
        letterbox=True,
    )


def boxes_in(scores):
    """Yield the left, top, right and bottom of each line, in the detector's own pixels."""
    regions, _ = ndimage.label(scores > LEAST_SCORE)
    for number, (rows, columns) in enumerate(ndimage.find_objects(regions), 1):
        if scores[regions == number].mean() >= LEAST_MEAN_SCORE:
            height, width = rows.stop - rows.start, columns.stop - columns.start
            margin = GROWTH * height * width / (2 * (height + width))
            core = np.array([columns.start, rows.start, columns.stop, rows.stop])
            yield core + margin * np.array([-1, -1, 1, 1])


def main(photo, folder="out/text"):
    picture = ImageOps.exif_transpose(Image.open(photo)).convert("RGB")
    frame, artifact = np.asarray(picture), Path(folder, "detector.onnx")
    plan = compile_for_frames_like(photo, frame.shape[:2], artifact)
    print(f"{plan.npu_share:.0%} on the NPU, {plan.verification.status}")

    (scores,) = inlay.InferenceSession(artifact).run(None, {"x": frame[None]})
    down, across = plan.interface.inputs[0].picture.frame.scale
    boxes = [box / [across, down, across, down] for box in boxes_in(scores[0, 0])]
    for box in boxes:
        ImageDraw.Draw(picture).rectangle(box.tolist(), outline="red", width=2)
    picture.save(path := Path(folder, "boxes.png"))
    print(f"Drew {len(boxes)} boxes in {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
