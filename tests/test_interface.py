"""The flags that change an interface, and pictures as feeds. Nothing here needs the plugin."""

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import onnx_inlay as inlay
from onnx_inlay.cli import inlay as cli
from onnx_inlay.compiler.interface.flags import read_flags
from onnx_inlay.compiler.jobs import read_jobs
from onnx_inlay.feeds.conversions import feed_for_source
from onnx_inlay.ort.sessions import run_on_cpu
from tests.support import stock
from tests.support.nets import Net
from tests.support.pictures import MEAN, STD, backbone, photo, planes

FREE = "batch", 3, "height", "width"
DEFAULTS = dict.fromkeys(("mean", "std", "frame")) | {"bgr": False, "letterbox": False}


def jobs_of(model, inputs=None, dims=None, shapes=None, up_to=None, **flags):
    interface = read_flags(**DEFAULTS | {"image": (), "channels_last": ()} | flags)
    return read_jobs(model, dims, shapes, inputs, up_to=up_to, interface=interface)


def fed(model, path, **flags):
    (job,) = jobs_of(model, path, **{"image": "images"} | flags)
    return job.feeds[0]["images"][0]


def copying(folder, shape, opset=17, dtype=np.float32):
    net = Net(opset=opset)
    net.Identity(net.input(name="images", value=np.zeros(shape, dtype)))
    net.nodes[-1].output[0] = "copy"
    return net.save(folder, "copy")


sides = st.tuples(st.integers(4, 60), st.integers(4, 60))


@settings(max_examples=40)
@given(sides, sides, st.booleans(), st.booleans(), st.booleans(), st.sampled_from([11, 13, 21]))
def test_the_graph_and_the_oracle_convert_a_frame_as_pillow_does(
    tmp_path_factory, frame, size, letterbox, bgr, has_alpha, opset
):
    model = copying(tmp_path_factory.mktemp("frame"), (1, 3, *size), opset)
    flags = {"frame": (*frame, 3 + has_alpha), "letterbox": letterbox, "bgr": bgr}
    (job,) = jobs_of(model, image="images", mean=MEAN, std=STD, **flags)
    pixels = np.dstack([photo(*frame), photo(*frame, 1)])[..., : 3 + has_alpha]
    scale = min(size[0] / frame[0], size[1] / frame[1])
    filled = tuple(max(round(side * scale), 1) for side in frame) if letterbox else size
    expected = planes(pixels, MEAN, STD, bgr, filled, size)
    feed = {"images": pixels[None]}
    np.testing.assert_allclose(feed_for_source(job.conversion, feed)["images"], expected, atol=1e-3)
    (found,) = run_on_cpu(job.skeleton, [feed])
    np.testing.assert_allclose(found["copy"], expected, atol=0.51 / 255 / min(STD))


@pytest.mark.parametrize(
    ("shape", "opset", "dtype"),
    [
        ((1, 3, 5, 7), 7, np.float32),
        ((1, 5, 7, 3), 13, np.float32),
        ((1, 3, 5, 7), 13, np.float16),
        ((2, 1, 5, 7), 13, np.float32),
    ],
)
def test_a_picture_comes_back_as_it_went_in(tmp_path, shape, opset, dtype):
    is_grey = 3 not in shape
    flags = {"mean": 0.5, "std": 0.25} if is_grey else {"mean": MEAN, "std": STD, "bgr": True}
    (job,) = jobs_of(copying(tmp_path, shape, opset, dtype), image=["images", "copy"], **flags)
    pixels = np.stack([photo(5, 7)[..., : 1 if is_grey else 3]] * shape[0])
    np.testing.assert_equal(run_on_cpu(job.skeleton, [{"images": pixels}]), [{"copy": pixels}])


def test_channels_go_last_at_any_rank_and_keep_their_type(tmp_path):
    model = copying(tmp_path, (1, 2, 3, 4, 5), dtype=np.int32)
    x = np.arange(120, dtype=np.int32).reshape(1, 2, 3, 4, 5)
    (job,) = jobs_of(model, {"images": x}, channels_last="images")
    assert job.feeds[0]["images"].shape == (1, 3, 4, 5, 2)
    assert "had the source's layout" in job.notes[0]
    np.testing.assert_equal(run_on_cpu(job.skeleton, job.feeds), [{"copy": x}])


def test_pictures_are_read_as_they_are_shown(tmp_path):
    model, pixels = backbone(tmp_path), photo(32, 48)
    image, grey = Image.fromarray(pixels), np.dstack([pixels[..., 0]] * 3)
    (turned := Image.Exif())[0x0112] = 6
    palette = image.quantize(16)
    cases = {
        "upper.PNG": (image, pixels, {}),
        "grey.png": (Image.fromarray(grey[..., 0]), grey, {}),
        "deep.png": (Image.fromarray(np.uint16(grey[..., 0]) * 257), grey, {}),
        "alpha.png": (Image.fromarray(np.dstack([pixels, pixels[..., 1]])), pixels, {}),
        "grey_alpha.png": (Image.fromarray(pixels[..., :2]), grey, {}),
        "palette.png": (palette, np.asarray(palette.convert("RGB")), {"transparency": 3}),
        "turned.png": (Image.fromarray(np.rot90(pixels)), pixels, {"exif": turned}),
        "turned.JPeG": (Image.fromarray(np.rot90(pixels)), pixels, {"exif": turned}),
        "print.jpg": (image.convert("CMYK"), pixels, {}),
    }
    for name, (stored, expected, options) in cases.items():
        stored.save(tmp_path / name, quality=100, subsampling=0, **options)
        (job,) = jobs_of(model, tmp_path / name, image="images")
        assert stock.snr([expected[None]], [job.feeds[0]["images"]]) > 40, name
        assert not job.notes, name


def test_a_picture_of_another_size_is_fitted_as_the_flags_say(tmp_path):
    model, path = backbone(tmp_path), tmp_path / "white.png"
    Image.new("RGB", (10, 20), "white").save(path)
    assert fed(model, path).min() == 255
    boxed = fed(model, path, frame="40x60", letterbox=True)
    assert (boxed.shape, boxed[:, :20].min(), boxed[:, 20:].max()) == ((40, 60, 3), 255, 0)
    assert jobs_of(model, path, image="images")[0].notes == [
        "A picture of another size was stretched to 32x48."
    ]


def test_free_sizes_come_from_the_flags_or_else_from_the_first_picture(tmp_path):
    model = backbone(tmp_path, declared=FREE)
    (folder := tmp_path / "photos").mkdir()
    for number, size in enumerate([(20, 30), (50, 10)]):
        Image.fromarray(photo(*size)).save(folder / f"{number}.jpg")

    def sizes(**flags):
        jobs = jobs_of(model, folder, image="images", **flags)
        return [[feed["images"].shape[:3] for feed in job.feeds] for job in jobs]

    assert sizes() == [[(1, 20, 30)] * 2]
    assert sizes(shapes={"images": [2, 3, 8, 9]}) == [[(2, 8, 9)] * 2]
    assert sizes(shapes={"images": [2, 8, 9, 3]}) == [[(2, 8, 9)] * 2]
    assert sizes(dims={"height": [8, 16], "width": 9}) == [[(1, 8, 9)] * 2, [(1, 16, 9)] * 2]
    assert sizes(up_to={"height": 25, "width": 40}) == [[(1, 20, 30), (1, 25, 5)]]
    assert sizes(frame="40x60", dims={"height": 8, "width": 9}) == [[(1, 40, 60)] * 2]


def test_the_sources_own_feeds_are_turned_back_into_pixels(tmp_path):
    model, pixels = backbone(tmp_path), photo(32, 48)
    np.savez(path := tmp_path / "old.npz", images=planes(pixels, MEAN, STD, bgr=True))
    np.testing.assert_equal(fed(model, path, mean=MEAN, std=STD, bgr=True), pixels)
    with pytest.raises(inlay.InputError, match="no picture gives with this --mean"):
        fed(model, path)


def test_a_feed_of_several_inputs_is_a_folder_with_a_file_for_each(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.Mul(net.input((1, 3, 4, 4), "images"), net.input((1,), "gain")))
    (folder := tmp_path / "feed").mkdir()
    Image.fromarray(photo(4, 4)).save(folder / "images.png")
    np.save(folder / "gain.npy", np.float32([2]))
    np.testing.assert_equal(fed(model, folder), photo(4, 4))
    with pytest.raises(inlay.InputError, match="'gain' is missing"):
        fed(model, folder / "images.png")


def test_a_picture_beside_arrays_is_passed_over_unless_the_model_takes_pictures(tmp_path):
    model = backbone(tmp_path)
    Image.fromarray(photo(32, 48)).save(tmp_path / "preview.png")
    np.savez(tmp_path / "sample.npz", images=planes(photo(32, 48)))
    assert jobs_of(model, tmp_path)[0].feed_labels == ["sample.npz"]
    assert len(jobs_of(model, tmp_path, image="images")[0].feeds) == 2
    with pytest.raises(inlay.InputError, match="compile it with --image images"):
        jobs_of(model, tmp_path / "preview.png")


@pytest.mark.parametrize(("length", "cause"), [(0, "not a JPEG"), (200, "cannot be read")])
def test_a_damaged_picture_is_named(tmp_path, length, cause):
    Image.fromarray(photo(32, 48)).save(path := tmp_path / "cut.png")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(inlay.InputError, match=f"cut.png.*{cause}"):
        fed(backbone(tmp_path), path)


@pytest.mark.parametrize(
    ("shape", "flags", "cause"),
    [
        ((1, 3, 8, 8), {"image": "image"}, "takes 'images', and gives 'copy'"),
        ((1, 3, 8, 8), {"image": (), "mean": 0.5}, "--mean describes a picture"),
        ((1, 3, 8, 8), {"letterbox": True}, "--frame HxW"),
        ((1, 3, 8, 8), {"mean": "0.5,0.5"}, "one number, or three"),
        ((1, 3, 8, 8), {"mean": "nan"}, "one number, or three"),
        ((1, 3, 8, 8), {"mean": [123.7, 116.3, 103.5]}, "divide both by 255"),
        ((1, 3, 8, 8), {"std": 0}, "above zero"),
        ((1, 3, 8, 8), {"frame": "720"}, "such as 720x1280"),
        ((1, 3, 8, 8), {"frame": "8x8x2"}, "such as 720x1280"),
        ((1, 3, 8, 8), {"frame": "99999x99999"}, "limit"),
        ((1, 3, 8, 8), {"image": "copy", "frame": "8x8"}, "only outputs"),
        ((1, 3, 8, 8), {"channels_last": "images"}, "last already"),
        ((1, 5, 8, 8), {}, "3 channels or 1"),
        ((3, 8, 8), {}, "four axes"),
        ((1, 1, 8, 8), {"bgr": True}, "grey"),
        ((1, 1, 8, 8), {"mean": MEAN}, "grey"),
        ((4, 8), {"image": (), "channels_last": "images"}, "three axes or more"),
    ],
)
def test_a_flag_that_does_not_fit_says_why(tmp_path, shape, flags, cause):
    with pytest.raises(inlay.InputError, match=cause):
        jobs_of(copying(tmp_path, shape), **{"image": "images"} | flags)


def test_a_frame_needs_one_size_to_be_resized_to(tmp_path):
    model = backbone(tmp_path, declared=FREE)
    for sizes in ({"dims": {"height": [8, 16]}}, {"up_to": {"width": 64}}):
        with pytest.raises(inlay.InputError, match="--frame resizes to one size"):
            jobs_of(model, image="images", frame="40x60", **sizes)


def test_a_config_has_each_flag(tmp_path, monkeypatch):
    seen = {}

    def stop(*_arguments, **keywords):
        seen.update(keywords)
        raise SystemExit

    monkeypatch.setattr(inlay, "plan", stop)
    (config := tmp_path / "inlay.toml").write_text(
        'soc = "SM8750"\nimage = "images"\nmean = [0.1, 0.2, 0.3]\nstd = 0.5\nbgr = true\n'
        "frame = [720, 1280, 4]\nletterbox = true\nchannels_last = []\ninteger_io = false"
    )
    CliRunner().invoke(cli, ["explain", str(backbone(tmp_path)), "--config", str(config)])
    flags = read_flags(**{name: seen[name] for name in (*DEFAULTS, "image", "channels_last")})
    assert flags == (["images"], [0.1, 0.2, 0.3], [0.5], True, (720, 1280), True, True, [])
