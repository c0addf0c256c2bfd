"""Small models whose samples hide something that a later feed shows.

Each case takes a `Net`, and gives its output, a maker of samples, the later feeds and any flags.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from tests.support.free_graphs import ints

LENGTH, WIDTH, SAMPLES = 16, 16, 20
CASES = {}


class Case(NamedTuple):
    output: str
    sample: Callable[[], dict]
    later: list[dict]
    flags: dict = {}  # noqa: RUF012


def case(make):
    CASES[make.__name__] = make
    return make


def dense(net, x):
    return net.dense(x, WIDTH)


def floats(net, x):
    return net.Cast(x, to=TensorProto.FLOAT)


def signal(net, length=LENGTH):
    return net.normal(1, length, WIDTH)


def leading(count, dtype=np.int64):
    return (np.arange(LENGTH)[None] < count).astype(dtype)


def attention(net, x, masked):
    scores = net.MatMul(dense(net, x), net.Transpose(dense(net, x), perm=[0, 2, 1]))
    return dense(net, net.MatMul(net.Softmax(masked(net.Mul(scores, 0.25))), x))


def with_masks(net, output, name, mask_of):
    """The samples have no padding."""
    net.input(name=name, value=mask_of(LENGTH))
    later = [{"x": signal(net), name: mask_of(count)} for count in (1, 3, 9, LENGTH)]
    return Case(output, lambda: {"x": signal(net), name: mask_of(LENGTH)}, later)


@case
def added_mask_of_zeros(net):
    y = attention(net, net.input((1, LENGTH, WIDTH)), lambda scores: net.Add(scores, "bias"))
    return with_masks(net, y, "bias", lambda n: np.float32(np.where(leading(n), 0, -1e9)))


@case
def mask_that_marks_the_padding(net):
    y = attention(net, net.input((1, LENGTH, WIDTH)), lambda s: net.Where("padding", -np.inf, s))
    return with_masks(net, y, "padding", lambda count: ~leading(count, bool))


@case
def mask_from_a_length(net):
    def masked(scores):
        keep = floats(net, net.Less(np.arange(LENGTH), "length"))
        return net.Add(scores, net.Mul(net.Sub(1.0, keep), -1e4))

    return with_masks(net, attention(net, net.input((1, LENGTH, WIDTH)), masked), "length", ints)


@case
def mean_under_a_float_mask(net):
    x, mask = net.Relu(dense(net, net.input((1, LENGTH, WIDTH)))), net.Unsqueeze("mask", ints(2))
    total = net.ReduceSum(net.Mul(x, mask), ints(1))
    y = dense(net, net.Div(total, net.Max(net.ReduceSum(mask, ints(1)), 1e-9)))
    return with_masks(net, y, "mask", lambda count: leading(count, np.float32))


@case
def mask_from_a_padding_id(net):
    ids = net.input(name="ids", value=leading(LENGTH))
    fills = net.Mul(floats(net, net.Equal(ids, np.int64(0))), -1e4)
    y = attention(net, net.Gather(net.normal(50, WIDTH), ids), lambda s: net.Add(s, fills))

    def feed(count=LENGTH):
        return {"ids": net.random.integers(1, 50, (1, LENGTH)) * leading(count)}

    return Case(y, feed, [feed(2), feed(9), feed()])


@case
def second_segment(net):
    x = net.input((1, LENGTH, WIDTH))
    types = net.input(name="types", value=leading(0))
    table = net.normal(2, WIDTH) * np.float32([[0.1], [4]])
    y = dense(net, net.Add(x, net.Gather(table, types)))
    later = [{"x": signal(net), "types": 1 - leading(count)} for count in (0, 8, LENGTH)]
    return Case(y, lambda: {"x": signal(net), "types": leading(0)}, later)


@case
def last_positions(net):
    x, start = net.input((1, LENGTH, WIDTH)), net.input(name="start", value=ints(0))
    table = net.normal(256, WIDTH) * np.linspace(0.2, 5, 256, dtype=np.float32)[:, None]
    y = dense(net, net.Add(x, net.Gather(table, net.Add(np.arange(LENGTH), start))))
    later = [{"x": signal(net), "start": ints(start)} for start in (0, 100, 256 - LENGTH)]
    return Case(y, lambda: {"x": signal(net), "start": ints(0)}, later)


@case
def rare_row_of_a_large_table(net):
    table = net.normal(20000, WIDTH)
    table[17777] *= 8
    ids = net.input(name="ids", value=ints(0))
    y = dense(net, net.Relu(dense(net, net.Gather(table, ids))))
    later = [{"ids": ints(row)} for row in (5, 12345, 17777)]
    return Case(y, lambda: {"ids": net.random.integers(0, 100, 1)}, later, {"quantize": "w8a16"})


@case
def angle_of_a_late_step(net):
    x, step = net.input((1, LENGTH, WIDTH)), net.input(name="step", value=ints(0))
    angles = net.Mul(floats(net, step), np.geomspace(1, 1e-3, WIDTH, dtype=np.float32))
    y = dense(net, net.Add(net.Mul(dense(net, x), net.Sin(angles)), net.Cos(angles)))
    later = [{"x": signal(net), "step": ints(step)} for step in (0, 40, 999)]
    return Case(y, lambda: {"x": signal(net), "step": ints(0)}, later)


@case
def place_of_a_late_peak(net):
    x = net.input((8, 200))
    place = floats(net, net.ArgMax(net.Mul(x, 2.0), axis=1))
    y = dense(net, net.Mul(place, net.normal(WIDTH, scale=0.01)))

    def feed(first, last):
        peaks = np.eye(200, dtype=np.float32)[net.random.integers(first, last, 8)]
        return {"x": net.normal(8, 200, scale=0.05) + peaks}

    return Case(y, lambda: feed(0, 20), [feed(0, 200), feed(180, 200)], {"quantize": "w8a16"})


@case
def state_with_a_range(net):
    x, state = net.input((4, WIDTH)), net.input((4, WIDTH), "state")
    y = dense(net, net.Add(dense(net, x), dense(net, state)))
    states = (net.random.uniform(-6, 6, (4, WIDTH)), np.full((4, WIDTH), 6), np.zeros((4, WIDTH)))

    def feed(state=states[-1]):
        return {"x": net.normal(4, WIDTH), "state": np.float32(state)}

    return Case(y, feed, [*map(feed, states)], {"range": {"state": (-6, 6)}})


@case
def range_beyond_the_samples(net):
    y = dense(net, net.Relu(dense(net, net.input((8, WIDTH)))))

    def feed(low=0, high=1):
        return {"x": np.float32(net.random.uniform(low, high, (8, WIDTH)))}

    later = [feed(), feed(-20, 20), feed(19, 20), {"x": 20 * np.sign(net.normal(8, WIDTH))}]
    return Case(y, feed, later, {"range": {"x": (-20, 20)}, "quantize": "w8a16"})


def plain(net, output, scale=1.0, **flags):
    def feed():
        return {name: net.normal(*array.shape, scale=scale) for name, array in net.feed.items()}

    return Case(output, feed, [feed(), feed()], flags)


@case
def convolution_with_a_large_bias(net):
    weight = net.normal(8, 8, 3, scale=1e-3)
    y = net.Conv(net.input((1, 8, LENGTH)), weight, net.normal(8, scale=50))
    return plain(net, y, 0.01, quantize="w8a16")


@case
def two_activations_with_a_large_bias(net):
    y = net.Gemm(net.input((8, WIDTH)), net.input((WIDTH, 8), "other"), net.normal(8, scale=20))
    return plain(net, y, 0.1, quantize="w8a16")


@case
def norm_of_a_faint_input_with_a_large_bias(net):
    x = net.input((1, 8, LENGTH))
    y = net.InstanceNormalization(x, 1 + net.normal(8, scale=0.1), net.normal(8, scale=3))
    return plain(net, y, 0.02, quantize="w8a16")


@case
def softmax_of_a_vector(net):
    return plain(net, net.Softmax(dense(net, net.input((WIDTH,))), axis=0), quantize="w8a16")


@case
def softmax_of_columns(net):
    y = dense(net, net.Softmax(dense(net, net.input((8, WIDTH))), axis=0))
    return plain(net, y, quantize="w8a16")


def padded(net, work, bound=64, offset=0.0):
    """The samples are all at the bound."""
    y = work(net.input((1, bound, WIDTH), declared=(1, "length", WIDTH)))

    def feed(length=bound):
        return {"x": signal(net, length) + np.float32(offset)}

    later = [feed(length) for length in (1, 2, 7, bound * 2 // 3, bound)]
    return Case(y, feed, later, {"up_to": {"length": bound}})


@case
def padded_minimum(net):
    return padded(net, lambda x: dense(net, net.ReduceMin(dense(net, x), ints(1))))


@case
def padded_log_of_energy(net):
    """The padding's logarithm is far below every real one."""

    def work(x):
        return dense(net, net.Log(net.Add(net.Mul(x, x), 1e-30)))

    return padded(net, work, offset=6)


@case
def padded_attention_and_mean(net):
    return padded(net, lambda x: net.ReduceMean(net.Add(x, attention(net, x, str)), ints(1)))


@case
def padded_log_softmax(net):
    return padded(net, lambda x: net.LogSoftmax(dense(net, x), axis=1), bound=32)._replace(
        later=[{"x": signal(net, length)} for length in (2, 7, 32)]
    )


@case
def mean_of_thousands(net):
    return padded(net, lambda x: dense(net, net.ReduceMean(net.Relu(x), ints(1))), bound=3000)


@case
def causal_and_padding_masks(net):
    """As transformers exports them: two lowest floats, joined by a Where."""
    lowest = float(np.finfo(np.float32).min)
    causal = np.triu(np.full((1, LENGTH, LENGTH), lowest, np.float32), 1)
    wide = net.Expand(net.Unsqueeze("mask", ints(1)), ints(1, LENGTH, LENGTH))
    is_padding = net.Cast(net.Sub(1.0, floats(net, wide)), to=TensorProto.BOOL)
    fills = net.Where(is_padding, lowest, causal)
    y = attention(net, net.input((1, LENGTH, WIDTH)), lambda scores: net.Add(scores, fills))
    return with_masks(net, y, "mask", leading)


@case
def masked_softmax_spelt_out(net):
    x = net.input((1, LENGTH, WIDTH))
    scores = net.Where(
        net.Unsqueeze("mask", ints(2)), net.MatMul(x, net.normal(WIDTH, 1) / 4), -1e9
    )
    powers = net.Exp(net.Sub(scores, net.ReduceMax(scores, ints(1))))
    y = net.Div(net.ReduceSum(net.Mul(x, powers), ints(1)), net.ReduceSum(powers, ints(1)))
    found = with_masks(net, dense(net, y), "mask", lambda count: leading(count, bool))
    return found._replace(flags={"quantize": "w8a16"})


@case
def cache_up_to_a_place(net):
    """The samples are all of the first two steps."""
    x, place = net.input((1, LENGTH, WIDTH)), net.input(name="place", value=ints(0))
    is_past = net.LessOrEqual(np.arange(LENGTH), place)
    y = attention(net, x, lambda scores: net.Where(is_past, scores, -np.inf))
    later = [{"x": signal(net), "place": ints(place)} for place in (0, 7, LENGTH - 1)]
    return Case(y, lambda: {"x": signal(net), "place": net.random.integers(0, 2, 1)}, later)


@case
def rare_code_of_a_codebook(net):
    book, x = net.normal(64, WIDTH), net.input((8, 64))
    book[60:] *= 6
    y = dense(net, net.Gather(book, net.ArgMax(net.Relu(x), axis=1, keepdims=0)))

    def feed(first=0, last=60):
        return {"x": np.eye(64, dtype=np.float32)[net.random.integers(first, last, 8)]}

    return Case(y, feed, [feed(), feed(58, 64)])


@case
def count_with_a_range(net):
    x, age = net.input((4, WIDTH)), net.input(name="age", value=ints(1))
    y = dense(net, net.Add(x, net.Mul(floats(net, age), net.normal(WIDTH, scale=0.02))))

    def feed(age=1):
        return {"x": net.normal(4, WIDTH), "age": ints(age)}

    return Case(y, feed, [feed(0), feed(77), feed(200)], {"range": {"age": (0, 200)}})


@case
def recurrent_state_with_a_range(net):
    x, state = net.input((2, 1, WIDTH)), net.input((1, 1, WIDTH), "state")
    weights = (net.normal(1, 3 * WIDTH, WIDTH, scale=0.25) for _ in "WR")
    y = dense(net, net.GRU(x, *weights, "", "", state, hidden_size=WIDTH, linear_before_reset=1))

    def feed(size=0.0):
        return {"x": net.normal(2, 1, WIDTH), "state": size * np.tanh(net.normal(1, 1, WIDTH) * 3)}

    flags = {"range": {"state": (-1, 1)}, "quantize": "w8a16"}
    return Case(y, feed, [feed(), feed(1.0)], flags)


@case
def gemm_with_one_large_bias(net):
    """A Relu drops that channel, so the others must not suffer."""
    bias = np.float32([-1e6, *net.normal(WIDTH - 1)])
    y = net.Relu(net.Gemm(net.input((8, WIDTH)), net.normal(WIDTH, WIDTH, scale=0.25), bias))
    return plain(net, y, quantize="w8a16")


@case
def batch_norm_with_a_large_bias(net):
    settings = np.full(8, 0.02, np.float32), net.normal(8, scale=8), net.normal(8), np.ones(8, "f")
    y = net.BatchNormalization(net.Tanh(net.input((1, 8, 4, 4))), *settings)
    return plain(net, y, quantize="w8a16")


@case
def padded_top_of_negative_scores(net):
    return padded(net, lambda x: net.TopK(net.Sub(x, 5.0), ints(1), axis=1, outputs=2)[0])


@case
def padded_instance_norm(net):
    def work(x):
        channels = net.Transpose(dense(net, x), perm=[0, 2, 1])
        return net.InstanceNormalization(channels, np.ones(WIDTH, "f"), net.normal(WIDTH))

    found = padded(net, work)
    return found._replace(later=found.later[2:])
