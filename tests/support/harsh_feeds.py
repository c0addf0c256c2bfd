"""Compile random graphs on a mild feed, and judge them on harsh ones.

The long run: python -m tests.support.harsh_feeds [GRAPHS] [FIRST_SEED]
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
from tests.support.compiling import CHIP
from tests.support.injection import results
from tests.support.nets import Net

ROWS, WIDTH = 8, 32
LEAST_DB = 20
MS = {"domain": "com.microsoft"}


def ints(*values):
    return np.array(values, np.int64)


def floats(net, x):
    return net.Cast(x, to=TensorProto.FLOAT)


def shaped(net, x, *shape):
    return net.Reshape(x, ints(*shape or (ROWS, WIDTH)))


def on_image(work):
    return lambda net, x: shaped(net, work(net, shaped(net, x, 1, 4, 8, 8)))


def attend(net, x, masked):
    scores = net.Mul(net.MatMul(net.Tanh(x), net.Transpose(net.Tanh(net.dense(x, WIDTH)))), 0.2)
    return net.MatMul(masked(scores), x)


def safe_softmax(net, scores):
    weights = net.Softmax(net.Add(scores, net.Where("keep", 0.0, -np.inf)))
    return net.Where(net.IsNaN(weights), 0.0, weights)


def multi_head(net, x):
    mask = net.Cast(net.Slice("keep", ints(0), ints(1), ints(0)), to=TensorProto.INT32)
    query, value = (shaped(net, each, 1, ROWS, WIDTH) for each in (net.Tanh(x), x))
    return shaped(net, net.MultiHeadAttention(query, query, value, "", mask, num_heads=2, **MS))


def recurrent(net, x):
    weights = (net.normal(1, 3 * WIDTH, WIDTH, scale=0.1) for _ in "WR")
    return shaped(net, net.GRU(shaped(net, x, ROWS, 1, WIDTH), *weights, hidden_size=WIDTH))


def unary(op_type):
    return lambda net, x: getattr(net, op_type)(x)


# Each takes and gives [ROWS, WIDTH].
STEPS = [
    *map(
        unary,
        [
            "Asinh",
            "Atan",
            "Elu",
            "Gelu",
            "HardSwish",
            "Mish",
            "Relu",
            "Softplus",
            "Softsign",
            "Tanh",
            "Trilu",
        ],
    ),
    lambda net, x: net.dense(x, WIDTH),
    lambda net, x: net.Einsum(x, net.normal(WIDTH, WIDTH, scale=0.2), equation="ij,kj->ik"),
    lambda net, x: net.Mul(x, net.Sigmoid(x)),
    lambda net, x: net.Exp(net.Neg(net.Mul(x, x))),
    lambda net, x: net.Log(
        net.Max(
            net.ReduceSumSquare(
                shaped(net, net.Tile(x, ints(1, 4)), ROWS, 4, WIDTH), ints(1), keepdims=0
            ),
            1e-10,
        )
    ),
    lambda net, x: net.Atanh(
        net.Clip(net.Round(net.Mul(net.Tanh(net.Cast("ids", to=1)), 0.6)), -0.999999, 0.999999)
    ),
    lambda net, x: net.Div(net.Mul(x, 1000.0), "area"),
    lambda net, x: net.Div(x, net.Max(net.ReduceL2(x, ints(1)), 1e-12)),
    lambda net, x: net.Mul(
        x, net.Pow(net.Add(net.ReduceMean(net.Pow(x, 2.0), ints(1)), 1e-5), -0.5)
    ),
    lambda net, x: net.LayerNormalization(x, 1 + net.normal(WIDTH, scale=0.1)),
    lambda net, x: net.Mul(net.CumSum(x, np.int64(1)), 0.2),
    lambda net, x: net.Sub(x, net.ReduceLogSumExp(x, ints(1))),
    lambda net, x: net.Add(x, floats(net, net.Div("ids", np.int64(4)))),
    lambda net, x: net.Add(x, floats(net, net.Mod("ids", np.int64(5)))),
    lambda net, x: net.Add(
        x, net.OneHot(shaped(net, "ids", ROWS), np.int64(WIDTH), np.float32([0, 3]))
    ),
    lambda net, x: net.Gather(x, shaped(net, net.Mod("ids", np.int64(ROWS), fmod=1), ROWS)),
    lambda net, x: net.Where(
        net.And(net.Less("ids", np.int64(5)), net.Greater("area", 0.0)), x, net.Neg(x)
    ),
    lambda net, x: attend(net, x, lambda scores: safe_softmax(net, scores)),
    lambda net, x: attend(net, x, lambda scores: net.Softmax(net.Where("keep", scores, -1e9))),
    lambda net, x: attend(
        net,
        x,
        lambda scores: net.Softmax(
            net.Add(scores, net.Mul(net.Sub(1.0, floats(net, "keep")), -3e38))
        ),
    ),
    multi_head,
    recurrent,
    on_image(lambda net, x: net.Conv(x, net.normal(4, 4, 3, 3, scale=0.17), pads=[1] * 4)),
    on_image(lambda net, x: net.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4)),
    on_image(lambda net, x: net.Add(x, net.GlobalAveragePool(x))),
    on_image(lambda net, x: net.DepthToSpace(x, blocksize=2)),
    on_image(
        lambda net, x: net.Resize(
            net.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2]),
            "",
            np.float32([1, 1, 2, 2]),
            mode="linear",
        )
    ),
]


def random_model(seed, folder):
    rng, net = random.Random(seed), Net(seed)
    x = net.dense(net.input((ROWS, WIDTH)), WIDTH)
    net.input(
        name="ids",
        value=net.random.integers(0, 2, (ROWS, 1)) * net.random.integers(0, 20, (ROWS, 1)),
    )
    net.input(name="area", value=np.float32(net.random.uniform(500, 2500, (ROWS, 1))))
    net.input(name="keep", value=np.ones((ROWS, ROWS), bool))
    for step in rng.sample(STEPS, rng.randint(2, 4)):
        x = net.Add(step(net, x), net.Mul(x, 0.25))
    return net.save(folder, net.dense(x, WIDTH)), net.feed


def harsh(mild, seed):
    """Each has one thing that the mild feed lacks."""
    generator = np.random.default_rng(seed)
    x, rows = generator.standard_normal((ROWS, WIDTH), np.float32), np.arange(ROWS)[:, None]
    changes = {
        "loud": {"x": 10 * x},
        "quiet": {"x": x / 30},
        "silent rows": {"x": np.float32(x * (rows % 2))},
        "negative ids": {"ids": generator.integers(-30, 30, (ROWS, 1))},
        "large ids": {"ids": generator.integers(2000, 5000, (ROWS, 1))},
        "large areas": {"area": 12 * mild["area"]},
        "padding": {"keep": np.tile(rows.T < 5, (ROWS, 1))},
        "masked rows": {"keep": (rows.T < 5) & (rows % 3 > 0)},
    }
    return {name: mild | {"x": x} | changed for name, changed in changes.items()}


def wrong_on(model, artifact, feeds):
    session, actual = stock.session(model, 0), stock.each_with_plugin(artifact, [*feeds.values()])
    for (name, feed), (found,) in zip(feeds.items(), actual, strict=True):
        (expected,) = session.run(None, feed)
        is_right = np.isfinite(found).all() and stock.snr([expected], [found]) >= LEAST_DB
        if np.isfinite(expected).all() and not is_right:
            yield name


def try_a_graph(seed, folder, make_target):
    model, mild = random_model(seed, folder)
    artifact, feeds = folder / "out/model.onnx", harsh(mild, seed)
    try:
        plan = inlay.compile(model, artifact, make_target(), inputs=mild, cache=False, jobs=1)
    except inlay.VerificationError as error:
        return f"refused: {error}"
    if troubles := list(wrong_on(model, artifact, feeds)):
        return f"wrong: {', '.join(troubles)}"
    if len(plan.npu_partitions) == 1:
        return "right"
    return f"right in pieces: {plan.repairs[0].fault if plan.repairs else plan.blockers[0].cause}"


def _outcome(seed):
    """Children are slow to start, so they are used only where the plugin crashes."""
    for _, outcome in results(try_a_graph, [seed]):
        return outcome
    with tempfile.TemporaryDirectory() as name:
        return try_a_graph(seed, Path(name), lambda: CHIP)


def main(graphs=300, first=0):
    tally = Counter()
    for seed in range(first, first + graphs):
        outcome = _outcome(seed)
        tally[outcome.partition(":")[0]] += 1
        if outcome != "right":
            print(f"seed {seed}: {outcome}", flush=True)
    print(dict(sorted(tally.items())))
    return tally["wrong"] + tally["refused"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
