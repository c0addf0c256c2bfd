"""Small vision models, made-up photos, and preprocessing that shares no code with the product."""

from itertools import pairwise

import numpy as np
from PIL import Image

from tests.support.nets import Net

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def photo(height, width, seed=0):
    """Give smooth colours with some grain."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    return (smooth + random.normal(0, 6, smooth.shape)).clip(0, 255).astype(np.uint8)


def photos(folder, height, width, count=6):
    (folder := folder / "photos").mkdir()
    for seed in range(count):
        Image.fromarray(photo(height, width, seed)).save(folder / f"{seed}.png")
    return folder


def planes(pixels, mean=0.0, std=1.0, bgr=False, size=None, within=None):
    """Give a source's input. The picture is resized to `size`, and padded to `within`."""
    colours = pixels[..., :3] / 255
    if size:  # Pillow's transform is bilinear with no smoothing, as OpenCV's resize is
        box, bilinear = (0, 0, *pixels.shape[1::-1]), Image.Resampling.BILINEAR
        images = (Image.fromarray(np.float32(plane)) for plane in colours.transpose(2, 0, 1))
        resized = (each.transform(size[::-1], Image.EXTENT, box, bilinear) for each in images)
        colours = np.dstack([*resized])
    if within:
        colours = np.pad(colours, [(0, within[0] - size[0]), (0, within[1] - size[1]), (0, 0)])
    colours = colours[..., ::-1] if bgr else colours
    return np.float32((colours - mean) / std).transpose(2, 0, 1)[None]


def conv(net, x, inputs, outputs, stride=1, **attributes):
    weight = net.normal(outputs, inputs, 3, 3, scale=(2 / 9 / inputs) ** 0.5)
    attributes = attributes or {"pads": [1] * 4}
    return net.Conv(x, weight, net.normal(outputs, scale=0.1), strides=[stride] * 2, **attributes)


def backbone(folder, size=(32, 48), widths=(3, 8, 16), declared=None, opset=17):
    """Strided Convs, from "images" to "features"."""
    net = Net(opset=opset)
    x = net.input((1, widths[0], *size), "images", declared=declared)
    for inputs, outputs in pairwise(widths):
        x = net.Relu(conv(net, x, inputs, outputs, 2))
    net.nodes[-1].output[0] = "features"
    return net.save(folder, "features")


def upscaler(folder, size=(24, 32), declared=None, mode="CRD"):
    """From "small" to "large": each pixel twice each way, and a little detail."""
    net = Net(opset=17)
    x = net.input((1, 3, *size), "small", declared=declared)
    both = net.Concat(x, net.Relu(conv(net, x, 3, 8)), axis=1)
    weight = net.normal(12, 11, 3, 3, scale=0.01)
    for channel in range(12):
        weight[channel, channel // 4 if mode == "CRD" else channel % 3, 1, 1] += 1
    net.DepthToSpace(net.Conv(both, weight, pads=[1] * 4), blocksize=2, mode=mode)
    net.nodes[-1].output[0] = "large"
    return net.save(folder, "large")
