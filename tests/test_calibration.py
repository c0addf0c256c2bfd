"""`--quantize` knows more than its samples show. These run on the CPU, with no plugin."""

import numpy as np
import pytest

import onnx_inlay as inlay
from onnx_inlay.report import text
from tests.support import stock
from tests.support.compiling import artifact_of
from tests.support.cpu_target import CpuTarget
from tests.support.free_graphs import STEPS, feed_of, free_model, ints
from tests.support.nets import Net
from tests.support.range_cases import CASES, SAMPLES, WIDTH, dense, floats

pytestmark = pytest.mark.usefixtures("in_process")
QUICK = {"quantize": "w8a8", "cache": False, "jobs": 1, "speed": "off", "verify": False}
LEAST_DB = 22
"""A range that is cut short or ruined by a fill gives under 15."""


def worst_score(model, samples, later, **flags):
    inlay.compile(model, artifact_of(model), CpuTarget(), inputs=samples, **QUICK | flags)
    pairs = zip(later, CpuTarget().run(artifact_of(model), later), strict=True)
    return min(stock.snr(stock.on_cpu(model, feed, 0), found.values()) for feed, found in pairs)


@pytest.mark.parametrize("name", CASES)
def test_a_feed_unlike_any_sample_is_right(tmp_path, name):
    case = CASES[name](net := Net())
    model, samples = net.save(tmp_path, case.output), [case.sample() for _ in range(SAMPLES)]
    assert worst_score(model, samples, case.later, **case.flags) > LEAST_DB


@pytest.mark.parametrize(
    "steps",
    [
        ("plain max pool", "cropped by Pad"),
        ("max pool that rounds up", "best elements"),
        ("plain max pool", "rolled"),
    ],
)
def test_the_fill_of_a_padded_pool_sets_no_range(tmp_path, steps):
    model, _ = free_model(tmp_path, [STEPS[name] for name in steps])
    samples, later = [feed_of(14, seed) for seed in range(5)], [feed_of(4, 9), feed_of(14, 9)]
    assert worst_score(model, samples, later, up_to={"length": 14}, quantize="w8a16") > 35


def with_a_second_input(folder, value):
    net = Net()
    x, other = net.input((4, WIDTH)), net.input(name="other", value=value)
    y = dense(net, net.Add(x, other if value.dtype.kind == "f" else floats(net, other)))
    return net.save(folder, y), [net.feed | {"x": net.normal(4, WIDTH)} for _ in range(5)]


@pytest.mark.parametrize(
    ("value", "said"),
    [
        (np.zeros((4, WIDTH), np.float32), "0 throughout"),
        (np.ones(1, np.float32), "1 throughout"),
        (ints(7), "7 throughout"),
        (np.linspace(0, 0.01, WIDTH, dtype=np.float32), "the same"),
    ],
)
def test_an_input_that_never_varies_stops_the_compile(tmp_path, value, said):
    model, samples = with_a_second_input(tmp_path, value)
    with pytest.raises(inlay.InputError, match=f"'other' is {said} .* --range other=LOW:HIGH"):
        inlay.plan(model, CpuTarget(), inputs=samples, quantize="auto")
    later = [samples[0] | {"other": np.full_like(value, 8)}]
    assert worst_score(model, samples, later, range={"other": (0, 8)}) > LEAST_DB


def test_a_given_range_is_scored(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.Tanh(dense(net, net.input((4, WIDTH)))))
    samples = [{"x": net.normal(4, WIDTH)} for _ in range(10)]
    flags = QUICK | {"quantize": "w8a16", "verify": True, "range": {"x": (-50, 50)}}
    plan = inlay.compile(model, artifact_of(model), CpuTarget(), inputs=samples, **flags)
    assert plan.verification.status == "verified"
    assert "x over its whole range" in " ".join(text.overview(plan).split())


def test_a_table_of_one_row_does_not_hide_the_mask(tmp_path):
    net = Net()
    x = net.input((1, 8, WIDTH), declared=(1, "length", WIDTH))
    for name in ("types", "mask"):
        net.input(name=name, value=np.ones((1, 8), np.int64), declared=(1, "length"))
    x = net.Add(x, net.Gather(net.normal(1, WIDTH), "types"))
    fills = net.Mul(net.Sub(1.0, floats(net, net.Unsqueeze("mask", ints(1)))), -1e4)
    scores = net.Add(
        net.Mul(net.MatMul(dense(net, x), net.Transpose(x, perm=[0, 2, 1])), 0.2), fills
    )
    model = net.save(tmp_path, net.MatMul(net.Softmax(scores), x))

    def feed(real=8):
        mask = np.int64(np.arange(8)[None] < real)
        return {"x": net.normal(1, 8, WIDTH), "types": 0 * mask, "mask": mask}

    samples = [feed() for _ in range(SAMPLES)]
    assert worst_score(model, samples, [feed(3)], up_to={"length": 8}) > LEAST_DB
