"""Quantise random graphs on mild feeds, and judge them on harsh ones.

Run: python -m benchmarks.quantised_graphs [GRAPHS] [FIRST_SEED]
"""

import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from onnx import TensorProto

import onnx_inlay as inlay
from tests.support import stock
from tests.support.free_graphs import ints
from tests.support.injection import QUICK
from tests.support.nets import Net

LENGTH, WIDTH, VOCABULARY, PLACES, SAMPLES = 24, 16, 500, 128, 20
COMMON_IDS, STATE_RANGE = 300, (-2, 2)
LEAST_DB = 20
"""What a compile demands of the feeds that it sees."""
SETTINGS = [
    ("SM8750", "w8a8"),
    ("SM8750", "w8a16"),
    ("QCS6490", "auto"),
    ("QCS6490", "w8a16"),
    ("QCS6490", "w8a8"),
]


def dense(net, x):
    return net.dense(x, WIDTH)


def weights(net, axis):
    """The mask as floats, with a new axis."""
    return net.Cast(net.Unsqueeze("mask", ints(axis)), to=TensorProto.FLOAT)


def kept(net, axis):
    return net.Cast(net.Unsqueeze("mask", ints(axis)), to=TensorProto.BOOL)


def attending(masked):
    def step(net, x):
        scores = net.MatMul(dense(net, net.Tanh(x)), net.Transpose(net.Tanh(x), perm=[0, 2, 1]))
        return net.MatMul(net.Softmax(masked(net, net.Mul(scores, 0.25))), x)

    return step


def adding(fill):
    return lambda net, scores: net.Add(scores, net.Mul(net.Sub(1.0, weights(net, 1)), fill))


def along_time(work):
    return lambda net, x: net.Transpose(work(net, net.Transpose(x, perm=[0, 2, 1])), perm=[0, 2, 1])


def masked_mean(net, x):
    total = net.ReduceSum(net.Mul(x, weights(net, 2)), ints(1))
    return net.Div(total, net.Max(net.ReduceSum(weights(net, 2), ints(1)), 1e-9))


def root_mean_square_norm(net, x):
    return net.Div(x, net.Sqrt(net.Add(net.ReduceMean(net.Pow(x, 2.0), ints(2)), 1e-6)))


# Each takes [1, length, WIDTH], and gives that or [1, 1, WIDTH].
STEPS = [
    attending(adding(-1e4)),
    attending(adding(-3e38)),
    attending(lambda net, scores: net.Where(kept(net, 1), scores, -np.inf)),
    masked_mean,
    root_mean_square_norm,
    lambda net, x: net.ReduceMax(net.Where(kept(net, 2), x, -1e9), ints(1)),
    lambda net, x: net.ReduceMean(net.Relu(x), ints(1)),
    lambda net, x: net.Relu(net.Add(dense(net, x), net.normal(WIDTH))),
    lambda net, x: net.Gelu(dense(net, x)),
    lambda net, x: net.Mul(x, net.Sigmoid(dense(net, x))),
    lambda net, x: net.LayerNormalization(x, 1 + net.normal(WIDTH, scale=0.1)),
    lambda net, x: net.LayerNormalization(x, np.full(WIDTH, 0.05, np.float32), net.normal(WIDTH)),
    along_time(lambda net, x: net.Conv(x, net.normal(WIDTH, WIDTH, 3, scale=0.14), pads=[1, 1])),
    along_time(lambda net, x: net.MaxPool(x, kernel_shape=[3], pads=[1, 1])),
    along_time(lambda net, x: net.AveragePool(x, kernel_shape=[3], pads=[1, 1])),
]
ENDINGS = [masked_mean, lambda net, x: net.Mul(x, weights(net, 2))]


def feed_of(generator, length=LENGTH):
    """No padding, common ids, the first places, and a state of zeros."""
    return {
        "ids": generator.integers(0, COMMON_IDS, (1, length)),
        "places": np.arange(length)[None],
        "mask": np.ones((1, length), np.int64),
        "state": np.zeros((1, 1, WIDTH), np.float32),
    }


def random_model(seed, folder, is_bounded):
    rng, net = random.Random(seed), Net(seed)
    for name, value in feed_of(net.random).items():
        is_free = is_bounded and name != "state"
        net.input(name=name, value=value, declared=(1, "length") if is_free else None)
    words, places = net.normal(VOCABULARY, WIDTH), net.normal(PLACES, WIDTH, scale=0.3)
    words[COMMON_IDS::10] *= 3
    places[PLACES // 2 :] *= 5
    x = net.Add(net.Gather(words, "ids"), net.Gather(places, "places"))
    x = net.Add(x, dense(net, "state"))
    for step in rng.sample(STEPS, rng.randint(2, 4)):
        x = net.Add(step(net, x), net.Mul(x, 0.5))
    return net.save(folder, dense(net, rng.choice(ENDINGS)(net, x)))


def harsh(generator, is_bounded):
    """Each has one thing that the samples lack."""
    positions, state = np.arange(LENGTH)[None], generator.choice(STATE_RANGE, (1, 1, WIDTH))
    changes = {
        "padding": {"mask": np.int64(positions < 15)},
        "mostly padding": {"mask": np.int64(positions < 2)},
        "rare ids": {"ids": generator.integers(COMMON_IDS, VOCABULARY, (1, LENGTH))},
        "last places": {"places": positions + PLACES - LENGTH},
        "both ends of the range": {"state": np.float32(state)},
        "the top of the range": {"state": np.full(state.shape, STATE_RANGE[1], np.float32)},
    }
    feeds = {name: feed_of(generator) | changed for name, changed in changes.items()}
    lengths = (1, 2, 5, 17) if is_bounded else ()
    return feeds | {f"length {length}": feed_of(generator, length) for length in lengths}


def try_a_graph(seed, folder):
    """Give the precision that was asked for, the outcome, and what to say of it."""
    (soc, precision), is_bounded = SETTINGS[seed % len(SETTINGS)], bool(seed % 2)
    model, artifact = random_model(seed, folder, is_bounded), folder / "out/model.onnx"
    generator = np.random.default_rng([seed, 1])
    flags = {"inputs": [feed_of(generator) for _ in range(SAMPLES)], "quantize": precision}
    flags |= {"range": {"state": STATE_RANGE}, "up_to": {"length": LENGTH} if is_bounded else {}}
    try:
        plan = inlay.compile(model, artifact, inlay.Qnn(soc), **QUICK | flags)
    except inlay.VerificationError as error:
        return precision, "refused", str(error)
    feeds = harsh(generator, is_bounded)
    pairs = zip(feeds.items(), stock.each_with_plugin(artifact, [*feeds.values()]), strict=True)
    scores = {name: stock.snr(stock.on_cpu(model, feed, 0), found) for (name, feed), found in pairs}
    worst = min(scores, key=scores.get)
    note = f"{scores[worst]:.1f} dB with {worst}, and {plan.verification.snr_db} when compiled"
    return precision, "right" if scores[worst] >= LEAST_DB else "wrong", note


def main(graphs=60, first=0):
    tally = Counter()
    for seed in range(first, first + graphs):
        with tempfile.TemporaryDirectory() as folder:
            precision, outcome, note = try_a_graph(seed, Path(folder))
        tally[precision, outcome] += 1
        print(f"seed {seed}, {precision}: {outcome}: {note}", flush=True)
    for (precision, outcome), count in sorted(tally.items()):
        print(f"{precision}: {count} {outcome}")
    return any(outcome == "wrong" for _, outcome in tally)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
