"""Artifacts that take and give a camera's bytes, on the real plugin.

Expected values are the source's on stock ONNX Runtime, with preprocessing of the tests' own.
"""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

import onnx_inlay as inlay
from onnx_inlay.compiler.interface import converting
from onnx_inlay.report import text
from onnx_inlay.report.page import page
from tests.support import stock
from tests.support.compiling import CHIP, artifact_of, command
from tests.support.nets import Net
from tests.support.pictures import MEAN, STD, backbone, conv, photo, photos, planes, upscaler

pytestmark = pytest.mark.plugin
IMAGENET = {"image": "images", "mean": MEAN, "std": STD}
FREE = "batch", 3, "height", "width"


def compiled(model, target=CHIP, **options):
    plan = inlay.compile(model, artifact_of(model), target, **{"speed": "off"} | options)
    assert plan.verification.status == "verified"
    return plan, artifact_of(model)


def op_types(artifact):
    return [node.op_type for node in onnx.load(artifact, load_external_data=False).graph.node]


def stored_interface(artifact):
    metadata = {each.key: each.value for each in onnx.load(artifact).metadata_props}
    return json.loads(metadata["onnx_inlay.artifact"])["interface"]


def score(model, values, artifact, pixels):
    expected = stock.on_cpu(model, {"images": values})
    return stock.snr(expected, stock.with_plugin(artifact, {"images": pixels}))


def test_a_letterboxed_frame_with_alpha_is_converted_on_the_npu(tmp_path):
    model, saved = backbone(tmp_path), tmp_path / "graph.onnx"
    flags = IMAGENET | {"bgr": True, "frame": (50, 100, 4), "letterbox": True}
    plan, artifact = compiled(model, inputs=photos(tmp_path, 20, 30, 2), save_graph=saved, **flags)
    frame = np.dstack([photo(50, 100, 7), photo(50, 100, 8)[..., 0]])
    values = planes(frame, MEAN, STD, bgr=True, size=(24, 48), within=(32, 48))
    assert op_types(artifact) == ["EPContext"]
    assert score(model, values, artifact, frame[None]) > 40
    assert stock.signature(stock.session(saved))[0][0] == [
        ("images", "tensor(uint8)", [1, 50, 100, 4])
    ]
    (stored,) = stored_interface(artifact)["inputs"]
    assert (stored["dtype"], stored["picture"]["frame"]["scale"]) == ("uint8", [0.48, 0.48])
    assert [(r.low, r.high, r.source) for r in plan.verification.ranges] == [(0, 255, "structure")]
    assert "letterboxed to 50x100" in plan.notes[0]
    assert all("scaled by 0.48 to 24x48" in report for report in (text.overview(plan), page(plan)))
    assert inlay.verify(artifact, model, inputs=tmp_path / "photos/1.png").status == "verified"


@pytest.mark.slow
def test_an_upscaler_takes_and_gives_pictures(tmp_path):
    model = upscaler(tmp_path)
    flags = {"image": ["small", "large"], "mean": MEAN, "std": STD, "bgr": True}
    _, artifact = compiled(model, **flags)
    Image.fromarray(small := photo(24, 32)).save(tmp_path / "small.PNG")
    command("run", artifact, "--inputs", tmp_path / "small.PNG", "-o", tmp_path / "large.png")
    (values,) = stock.on_cpu(model, {"small": planes(small, MEAN, STD, bgr=True)})
    expected = (255 * (values[0].transpose(1, 2, 0) * STD + MEAN)).clip(0, 255)[..., ::-1]
    assert op_types(artifact) == ["EPContext"]
    assert stock.snr([expected], [np.asarray(Image.open(tmp_path / "large.png"))]) > 42


@pytest.mark.parametrize("chip", ["SM8750", pytest.param("QCS6490", marks=pytest.mark.slow)])
def test_a_quantised_artifact_takes_pixels_and_gives_integers(tmp_path, chip):
    model, target = backbone(tmp_path), inlay.Qnn(chip)
    flags = IMAGENET | {"quantize": "w8a8", "integer_io": True}
    plan, artifact = compiled(model, target, inputs=photos(tmp_path, 32, 48), **flags)
    (edge,), pixels = stored_interface(artifact)["outputs"], photo(32, 48, 9)
    (integers,) = inlay.InferenceSession(artifact).run(None, {"images": pixels[None]})
    expected = stock.on_cpu(model, {"images": planes(pixels, MEAN, STD)})
    assert (op_types(artifact), integers.dtype, edge["dtype"]) == (["EPContext"], "uint8", "uint8")
    assert stock.snr(expected, [(np.int32(integers) - edge["zero_point"]) * edge["scale"]]) > 25
    assert [partition.device for partition in plan.partitions] == ["npu"]


def test_a_source_that_is_quantised_already_loses_its_float_edges(tmp_path):
    net = Net()
    y = net.lpbq_matmul(net.input())
    model = net.save(tmp_path, y)
    _, artifact = compiled(model, integer_io=True, save_graph=tmp_path / "graph.onnx")
    feed = {"x": np.uint16(np.rint(net.feed["x"] / 2.5e-4) + 32768)}
    assert op_types(artifact) == ["EPContext"]
    for (found,) in stock.with_plugin(artifact, feed), stock.on_cpu(tmp_path / "graph.onnx", feed):
        assert stock.snr(stock.on_cpu(model, net.feed), [(np.int32(found) - 32768) * 2.5e-4]) > 50
    assert [inlay.verify(artifact, model, inputs=each).status for each in (feed, net.feed)] == [
        "verified"
    ] * 2


def test_a_mistake_in_the_conversion_is_caught(tmp_path, monkeypatch, in_process, cache_folder):
    monkeypatch.setattr(converting, "_order", lambda _picture, _channels: np.eye(3))
    with pytest.raises(inlay.VerificationError, match="changed its answers"):
        compiled(backbone(tmp_path), image="images", bgr=True)


@pytest.mark.slow
def test_an_input_that_looks_like_a_picture_gets_advice_with_its_gain(tmp_path):
    model = backbone(tmp_path, (360, 640), (3, 16, 32))
    plan = inlay.plan(model, CHIP, speed="estimate")
    saved = {each.flags: each.saved_us for each in plan.interface_advice}
    after = inlay.plan(model, CHIP, speed="tune", **IMAGENET)
    really = plan.speed.estimate_us - after.speed.estimate_us
    assert saved["--image images"] == pytest.approx(really, rel=0.3)
    assert "--channels-last images saves an estimated" in " ".join(text.overview(plan).split())
    assert [each.rule for each in after.rewrites] == ["fourth_channel"]
    assert not after.interface_advice


@pytest.mark.slow
def test_each_variant_gets_the_pictures_at_its_own_size(tmp_path):
    model, dims = backbone(tmp_path, declared=FREE), {"height": [16, 32], "width": [24, 48]}
    plan, artifact = compiled(model, inputs=photos(tmp_path, 40, 40, 2), dims=dims, **IMAGENET)
    assert [each.dims["width"] for each in plan.variants] == [24, 48]
    for size, shown in ((16, 24), "[1, 16, 4, 6]"), ((50, 50), "[1, 16, 8, 12]"):
        Image.fromarray(photo(*size)).save(tmp_path / "one.jpg")
        assert shown in command("run", artifact, "--inputs", tmp_path / "one.jpg").stdout


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "w8a16"])
def test_pictures_of_any_size_up_to_a_bound(tmp_path, quantize):
    model = upscaler(tmp_path, declared=(1, 3, "height", "width"))
    flags = {"image": ["small", "large"], "mean": 0.5, "std": 0.5, "quantize": quantize}
    inputs, bounds = photos(tmp_path, 60, 60), {"height": 24, "width": 32}
    _, artifact = compiled(model, inputs=inputs, up_to=bounds, **flags)
    small = photo(13, 30, 9)
    (values,) = stock.on_cpu(model, {"small": planes(small, 0.5, 0.5)})
    expected = (127.5 * (values.transpose(0, 2, 3, 1) + 1)).clip(0, 255)
    assert stock.snr([expected], stock.with_plugin(artifact, {"small": small[None]})) > 38


@pytest.mark.slow
def test_integer_edges_of_any_length_with_their_channels_last(tmp_path):
    net = Net(opset=17)
    x = net.input((1, 4, 6, 8), declared=(1, 4, 6, "length"))
    y = net.Tanh(conv(net, x, 4, 8))
    model, samples = net.save(tmp_path, y), [{"x": net.normal(1, 4, 6, 8)} for _ in range(6)]
    flags = {"quantize": "w8a16", "integer_io": True, "channels_last": ["x", y]}
    plan, artifact = compiled(model, inputs=samples, up_to={"length": 12}, **flags)
    (taken,), (given,), x = plan.interface.inputs, plan.interface.outputs, net.normal(1, 4, 6, 5)
    fed = np.uint16(np.rint(x.transpose(0, 2, 3, 1) / taken.scale) + taken.zero_point)
    (found,) = stock.with_plugin(artifact, {"x": np.ascontiguousarray(fed)})
    values = (np.int32(found) - given.zero_point) * given.scale
    assert stock.snr(stock.on_cpu(model, {"x": x}), [values.transpose(0, 3, 1, 2)]) > 35


@pytest.mark.slow
def test_a_quantised_source_takes_frames_on_a_chip_without_floats(tmp_path):
    model, saved = backbone(tmp_path), tmp_path / "quantised" / "model.onnx"
    samples = [{"images": planes(photo(32, 48, seed), MEAN, STD)} for seed in range(6)]
    compiled(model, inputs=samples, quantize="w8a8", save_graph=saved)
    flags = IMAGENET | {"frame": "64x96", "integer_io": True}
    _, artifact = compiled(saved, inlay.Qnn("QCS6490"), inputs=photos(tmp_path, 64, 96, 2), **flags)
    assert op_types(artifact) == ["EPContext"]
