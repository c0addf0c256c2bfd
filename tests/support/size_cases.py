"""Small models whose sizes a few sample runs would get wrong.

To compile each for the NPU, and judge it at its sizes: python -m tests.support.size_cases [NAME...]
"""

import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

import onnx_inlay as inlay
from tests.support import stock
from tests.support.compiling import CHIP
from tests.support.free_graphs import END, HEAVY, WIDTH, ints, kernel, length, positions
from tests.support.nets import Net


class Case(NamedTuple):
    build: Callable
    """Takes a net and its inputs, and returns the output."""
    inputs: Mapping[str, object]
    """A float input's shape, or a function from the sizes to an integer input's value."""
    up_to: Mapping[str, int]
    sizes: Sequence[Mapping[str, int]]
    """The first are the sample's."""

    def feed(self, sizes):
        random = np.random.default_rng(list(sizes.values()))
        return {
            name: np.asarray(form(sizes), np.int64)
            if callable(form)
            else random.standard_normal([sizes.get(size, size) for size in form], np.float32)
            for name, form in self.inputs.items()
        }

    def save(self, folder):
        net, sample = Net(), self.feed(self.sizes[0])
        for name, form in self.inputs.items():
            net.input(name=name, value=sample[name], declared=None if callable(form) else form)
        return net.save(folder, self.build(net, *self.inputs)), sample


CASES = {}
SOUND, ROWS = {"x": (1, WIDTH, "length")}, {"x": (1, "length", WIDTH)}


def case(inputs, up_to, *sizes):
    def add(build):
        names = [*up_to, "offset"]
        points = [dict(zip(names, np.ravel(each).tolist(), strict=False)) for each in sizes]
        CASES[build.__name__] = Case(build, inputs, up_to, points)

    return add


def conv(net, x, **attributes):
    return net.Conv(x, *kernel(net, 3), **attributes or {"pads": [1, 1]})


def conv_2d(net, x, **attributes):
    weights = net.normal(4, 4, 3, 3, scale=0.2), net.normal(4)
    return net.Conv(x, *weights, **attributes or {"pads": [1] * 4})


def attend(net, queries, keys):
    scores = net.MatMul(net.dense(queries, WIDTH), net.Transpose(keys, perm=[0, 2, 1]))
    return net.MatMul(net.Softmax(scores), keys)


@case(SOUND, {"length": 24}, 16, 1, 2, 7, 23, 24)
def strides_padded_as_tensorflow_does(net, x):
    x = net.Relu(conv(net, x, auto_pad="SAME_UPPER", strides=[2]))
    return conv(net, net.MaxPool(x, kernel_shape=[3], strides=[2], auto_pad="SAME_UPPER"))


@case(SOUND, {"length": 20}, 12, 1, 2, 5, 19, 20)
def average_pool_that_skips_its_pads(net, x):
    pool = {"kernel_shape": [3], "strides": [2], "pads": [1, 1], "ceil_mode": 1}
    return conv(net, net.AveragePool(conv(net, x), **pool))


@case(
    {"x": (1, 4, "height", "width")}, {"height": 12, "width": 14}, (8, 8), (2, 3), (7, 13), (12, 14)
)
def u_net_resized_to_its_skip(net, x):
    skip = net.Relu(conv_2d(net, x))
    low = conv_2d(net, net.MaxPool(skip, kernel_shape=[2, 2], strides=[2, 2]))
    up = net.Resize(low, "", "", net.Shape(skip), mode="linear")
    return conv_2d(net, net.Add(up, skip))


@case(SOUND, {"length": 16}, 8, 1, 2, 9, 16)
def doubled_with_aligned_corners(net, x):
    corners = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    return conv(net, net.Resize(conv(net, x), "", np.float32([1, 1, 2]), **corners))


@case({"x": (1, 4, "height", "width")}, {"height": 18, "width": 18}, (8, 8), (4, 16), (16, 4))
def patches_under_a_bound_that_they_do_not_divide(net, x):
    sides = net.Div(net.Shape(x, start=2), ints(4))
    rows, columns = net.Split(sides, num_outputs=2, outputs=2)
    cut = net.Reshape(x, net.Concat(ints(4), rows, ints(4), columns, ints(4), axis=0))
    patches = net.Reshape(net.Transpose(cut, perm=[1, 3, 0, 2, 4]), ints(1, -1, 64))
    tokens = net.MatMul(patches, net.normal(64, WIDTH, scale=0.1))
    return attend(net, tokens, tokens)


@case(
    {"x": ("queries", WIDTH), "y": ("rows", WIDTH)},
    {"queries": 5, "rows": 5},
    (3, 3),
    (1, 4),
    (5, 1),
    (5, 5),
)
def one_query_against_many_rows(net, x, y):
    return net.dense(net.Tanh(net.Mul(net.dense(x, WIDTH), net.dense(y, WIDTH))), WIDTH)


@case(
    {"past": (1, "past", WIDTH), "x": (1, "new", WIDTH)},
    {"past": 6, "new": 4},
    (5, 1),
    (0, 1),
    (0, 4),
    (2, 3),
    (6, 4),
)
def sliding_cache(net, past, x):
    keys = net.Concat(past, net.dense(x, WIDTH), axis=1)
    return attend(net, x, net.Slice(keys, ints(-6), ints(END), ints(1)))


@case(
    {**ROWS, "offset": lambda sizes: sizes["offset"]},
    {"length": 8},
    (4, 3),
    (1, 0),
    (8, 92),
    (5, 40),
)
def positions_of_a_chunk_of_any_length(net, x, offset):
    start = net.Unsqueeze(offset, ints(0))
    table = net.Slice(net.normal(1, 100, WIDTH), start, net.Add(start, length(net, x)), ints(1))
    x = net.Add(x, net.dense(table, WIDTH))
    return attend(net, x, x)


@case({"x": (1, 40, WIDTH), "offset": lambda sizes: sizes["offset"]}, {}, 2, 0, 9)
def block_chosen_by_an_input(net, x, offset):
    start = net.Reshape(net.Mul(offset, np.int64(4)), ints(1))
    end = net.Reshape(net.Mul(net.Add(offset, np.int64(1)), np.int64(4)), ints(1))
    block = net.Slice(net.Tanh(net.dense(x, WIDTH)), start, end, ints(1))
    return attend(net, block, block)


@case({"x": (1, 4, WIDTH), "offset": lambda sizes: sizes["offset"]}, {}, 2, 0, 60)
def positions_counted_from_an_input(net, x, offset):
    places = net.Range(offset, net.Add(offset, np.int64(4)), np.int64(1))
    x = net.Add(x, net.Gather(net.normal(64, WIDTH), places))
    return attend(net, x, x)


@case(ROWS, {"length": 15}, 8, 2, 3, 14, 15)
def first_half_attends_to_the_second(net, x):
    first, second = net.Split(net.dense(x, WIDTH), axis=1, num_outputs=2, outputs=2)
    return attend(net, first, second)


@case(ROWS, {"length": 12}, 9, 1, 2, 4, 12)
def mean_of_the_best_few(net, x):
    count = net.Min(length(net, x), ints(4))
    best, _ = net.TopK(net.dense(x, WIDTH), count, axis=1, outputs=2)
    return net.dense(net.ReduceMean(best, ints(1)), WIDTH)


@case({"x": ("length", "batch", WIDTH)}, {"length": 6, "batch": 3}, (4, 2), (1, 1), (3, 3), (6, 1))
def last_state_of_a_batch(net, x):
    weights = (net.normal(1, 3 * WIDTH, WIDTH, scale=0.3) for _ in "WR")
    return net.dense(net.GRU(x, *weights, hidden_size=WIDTH, outputs=2)[1], WIDTH)


@case(ROWS, {"length": 10}, 6, 1, 2, 10)
def relative_positions_shifted_by_a_reshape(net, x):
    size = length(net, x)
    reach = net.Sub(ints(21), size), net.Add(ints(20), size)
    table = net.dense(net.Slice(net.normal(1, 41, WIDTH), *reach, ints(1)), WIDTH)
    scores = net.MatMul(net.dense(x, WIDTH), net.Transpose(table, perm=[0, 2, 1]))
    padded = net.Pad(scores, ints(0, 0, 1, 0, 0, 0))
    turned = net.Reshape(padded, net.Concat(ints(1, -1), size, axis=0))
    shifted = net.Reshape(net.Slice(turned, ints(1), ints(END), ints(1)), net.Shape(scores))
    return net.MatMul(net.Softmax(net.Slice(shifted, ints(0), size, ints(2))), x)


@case({"x": (1, 1, "length")}, {"length": 400_000}, 4000, 400, 719, 720, 399_999)
def long_sound_in_overlapping_frames(net, x):
    frames = net.Conv(x, net.normal(WIDTH, 1, 400, scale=0.05), strides=[320])
    return net.GlobalAveragePool(conv(net, net.Relu(frames)))


@case(ROWS, {"length": 14}, 8, 1, 5, 13, 14)
def slowed_by_a_factor_in_float(net, x):
    size = net.Cast(length(net, x), to=TensorProto.FLOAT)
    frames = net.Cast(net.Ceil(net.Mul(size, 1.3)), to=TensorProto.INT64)
    sizes = net.Concat(ints(1), frames, ints(WIDTH), axis=0)
    y = net.Resize(net.dense(x, WIDTH), "", "", sizes, mode="nearest")
    y = net.Add(y, net.Gather(net.normal(20, WIDTH), positions(net, y)))
    return attend(net, y, y)


def judge(name, folder):
    """Return what is amiss with a case on the NPU, or None."""
    each, artifact = CASES[name], folder / "out/model.onnx"
    model, sample = each.save(folder)
    plan = inlay.compile(model, artifact, CHIP, inputs=sample, up_to=each.up_to, speed="off")
    feeds = [each.feed(sizes) for sizes in each.sizes]
    pairs = zip(feeds, stock.each_with_plugin(artifact, feeds), strict=True)
    worst = min(stock.snr(stock.on_cpu(model, feed), actual) for feed, actual in pairs)
    heavy = [n.op_type for n in plan.nodes if n.device == "cpu" and n.op_type in HEAVY]
    status, partitions = plan.verification.status, len(plan.npu_partitions)
    if status == "verified" and worst >= 30 and partitions == 1 and not heavy:
        return None
    return f"{status}, {worst:.0f} dB, {partitions} partitions, {heavy} on the CPU"


def main(*names):
    faults = 0
    for name in names or CASES:
        with tempfile.TemporaryDirectory() as folder:
            try:
                fault = judge(name, Path(folder))
            except Exception as error:
                fault = " ".join(str(error).split())[:300]
        print(f"{name}: {fault or 'right and whole'}", flush=True)
        faults += fault is not None
    return faults > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
