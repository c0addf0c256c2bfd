"""Random graphs over a free length, and their padded forms. Nothing here needs the plugin.

The long run: python -m tests.support.free_graphs [GRAPHS] [FIRST_SEED]
"""

import random
import sys
import tempfile
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from onnx_inlay.compiler.execution.cache import open_store
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.jobs import read_jobs
from onnx_inlay.compiler.padding.lengths import at_several_lengths
from onnx_inlay.compiler.prepare.prepared import Preparer
from onnx_inlay.compiler.recipe import Recipe
from onnx_inlay.ort.sessions import open_literally
from tests.support import stock
from tests.support.cpu_target import without_children
from tests.support.nets import Net

WIDTH, BOUND, END = 8, 13, 2**63 - 1


def ints(*values):
    return np.array(values, np.int64)


def length(net, x):
    return net.Gather(net.Shape(x), ints(1))


def positions(net, x):
    count = net.Gather(net.Shape(x), np.int64(1))
    return net.Range(np.int64(0), count, np.int64(1))


def along_time(work):
    return lambda net, x: net.Transpose(work(net, net.Transpose(x, perm=[0, 2, 1])), perm=[0, 2, 1])


def kernel(net, size):
    return net.normal(WIDTH, WIDTH, size, scale=0.3), net.normal(WIDTH)


def attention(net, x, is_causal=False):
    def heads(order):
        shape = net.Concat(ints(1), length(net, x), ints(2, -1), axis=0)
        return net.Transpose(net.Reshape(net.dense(x, WIDTH), shape), perm=order)

    scores = net.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
    if is_causal:
        seen = net.GreaterOrEqual(net.Unsqueeze(places := positions(net, x), ints(1)), places)
        scores = net.Where(seen, scores, -1e9)
    mixed = net.MatMul(net.Softmax(scores), heads([0, 2, 1, 3]))
    return net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), ints(1, -1, WIDTH))


def heads_as_rows(net, x):
    heads = net.Transpose(net.Reshape(x, ints(-1, 2, WIDTH // 2)), perm=[1, 0, 2])
    rows = net.dense(net.Reshape(heads, ints(-1, WIDTH // 2)), WIDTH // 2)
    heads = net.Reshape(net.Softmax(rows, axis=0), ints(2, -1, WIDTH // 2))
    return net.Reshape(net.Transpose(heads, perm=[1, 0, 2]), ints(1, -1, WIDTH))


def both_ways(net, x):
    weights = net.normal(2, 16, WIDTH, scale=0.4), net.normal(2, 16, 4, scale=0.4)
    steps = net.Transpose(x, perm=[1, 0, 2])
    y = net.LSTM(steps, *weights, hidden_size=4, direction="bidirectional")
    return net.Reshape(y, ints(1, -1, WIDTH))


def ones_like(net, x):
    one = helper.make_tensor("", TensorProto.FLOAT, [1], [1.0])
    return net.ConstantOfShape(net.Shape(x), value=one)


def to_a_multiple(net, x):
    room = net.Mod(net.Sub(ints(400), length(net, x)), ints(4))
    longer = net.Pad(x, net.Concat(ints(0, 0, 0, 0), room, ints(0), axis=0))
    windows = net.Softmax(net.Reshape(longer, ints(-1, 4, WIDTH)), axis=1)
    return net.Slice(net.Reshape(windows, ints(1, -1, WIDTH)), ints(0), length(net, x), ints(1))


def minus(op_type):
    return lambda net, x: net.Sub(x, getattr(net, op_type)(x, ints(1)))


# Each takes and gives [1, some length, WIDTH].
STEPS = {
    "dense": lambda net, x: net.Tanh(net.Add(net.dense(x, WIDTH), net.normal(WIDTH))),
    "attention": attention,
    "causal attention": lambda net, x: attention(net, x, is_causal=True),
    "heads as rows": heads_as_rows,
    "recurrence": both_ways,
    "windows": to_a_multiple,
    **{op: minus(op) for op in ("ReduceMean", "ReduceMax", "ReduceMin", "ReduceLogSumExp")},
    "unit rows": lambda net, x: net.Div(x, net.ReduceL2(x, ints(2))),
    "layer norm": lambda net, x: net.LayerNormalization(x, net.normal(WIDTH), net.normal(WIDTH)),
    "log softmax": lambda net, x: net.LogSoftmax(x, axis=1),
    "sums from the end": lambda net, x: net.CumSum(x, np.int64(1), reverse=1),
    "gram": lambda net, x: net.MatMul(x, net.Einsum(x, net.Tanh(x), equation="bti,btj->bij")),
    "last": lambda net, x: net.Add(x, net.Gather(x, np.int64(-1), axis=1)),
    "best": lambda net, x: net.Add(x, net.Cast(net.ArgMax(net.Round(x), axis=1), to=1)),
    "top": lambda net, x: net.Add(x, net.TopK(x, ints(1), axis=1, outputs=2)[0]),
    "reversed": lambda net, x: net.Slice(x, ints(-1), ints(-END), ints(1), ints(-1)),
    "every other": lambda net, x: net.Slice(x, ints(0), ints(END), ints(1), ints(2)),
    "tail": lambda net, x: net.Slice(x, ints(-3), ints(END), ints(1)),
    "shifted": lambda net, x: net.Slice(
        net.Pad(x, ints(0, 1, 0, 0, 0, 0)), ints(0), ints(-1), ints(1)
    ),
    "edges": lambda net, x: net.Pad(x, ints(0, 1, 0, 0, 2, 0), mode="edge"),
    "margins": lambda net, x: net.Pad(x, ints(0, 1, 0, 0, 2, 0), 0.5),
    "with a token first": lambda net, x: net.Concat(net.normal(1, 1, WIDTH), x, axis=1),
    "with a token last": lambda net, x: net.Concat(x, net.normal(1, 2, WIDTH), axis=1),
    "twice": lambda net, x: net.Concat(x, net.Neg(x), axis=1),
    "tiled": lambda net, x: net.Tile(x, ints(1, 2, 1)),
    "halves": lambda net, x: net.Concat(
        *net.Split(x, axis=2, num_outputs=2, outputs=2)[::-1], axis=2
    ),
    "embedded positions": lambda net, x: net.Add(
        x, net.Gather(net.normal(500, WIDTH), positions(net, x))
    ),
    "over the length": lambda net, x: net.Div(x, net.Cast(length(net, x), to=TensorProto.FLOAT)),
    "plus ones": lambda net, x: net.Add(x, ones_like(net, x)),
    "broadcast": lambda net, x: net.Mul(
        x, net.Expand(net.Tanh(net.ReduceSum(x, ints(1))), net.Shape(x))
    ),
    "convolution": along_time(
        lambda net, x: net.Conv(x, *kernel(net, 3), pads=[2, 2], dilations=[2])
    ),
    "strided": along_time(lambda net, x: net.Conv(x, *kernel(net, 3), pads=[1, 1], strides=[2])),
    "upsampled": along_time(
        lambda net, x: net.ConvTranspose(x, *kernel(net, 4), pads=[1, 1], strides=[2])
    ),
    "pooled": along_time(lambda net, x: net.MaxPool(x, kernel_shape=[3], pads=[1, 1], strides=[2])),
    "smoothed": along_time(
        lambda net, x: net.AveragePool(x, kernel_shape=[3], pads=[1, 1], count_include_pad=1)
    ),
    "squeezed and excited": along_time(lambda net, x: net.Mul(x, net.GlobalAveragePool(x))),
    "instance norm": along_time(
        lambda net, x: net.InstanceNormalization(
            x, net.normal(WIDTH), net.normal(WIDTH), epsilon=0.1
        )
    ),
    "repeated": along_time(lambda net, x: net.Resize(x, "", np.float32([1, 1, 2]))),
    "interpolated": along_time(
        lambda net, x: net.Resize(x, "", np.float32([1, 1, 2]), mode="linear")
    ),
}


def free_model(folder, steps, seed=0):
    net = Net(seed)
    x = net.input((1, 5, WIDTH), declared=(1, "length", WIDTH))
    for step in (STEPS["dense"], *steps, STEPS["dense"]):
        x = step(net, x)
    return net.save(folder, x), net.feed


def feed_of(size, seed=1):
    return {"x": np.random.default_rng(seed).standard_normal((1, size, WIDTH), np.float32)}


def padded(model, feed, **up_to):
    """A session on the padded graph, and why any of its nodes cannot have fixed shapes."""
    (job,) = read_jobs(model, None, None, feed, up_to=up_to)
    with without_children(), open_store(False) as store:
        job = at_several_lengths(job, cpu := Cpu(60))
        prepared = Preparer(job, store, cpu).prepare(Recipe(job.sizes))
        graph, held = prepared.graph, prepared.held
        reasons = (held[node.name] for node in graph.nodes if node.name in held)
        causes = [reason.cause for reason in reasons if reason.blocks]
        working = (n for n in graph.live if graph.nodes[n].name not in held)
        names = (name for n in working for name in (*graph.reads[n], *graph.writes[n]))
        causes += [f"{name} is free" for name in names if not graph.values[name].fixed]
        return open_literally(graph.skeleton()), causes


def check_every_length(model, feed):
    session, causes = padded(model, feed, length=BOUND)
    source = stock.session(model, 0)
    for size in range(1, BOUND + 1):
        (expected,), (actual,) = (each.run(None, feed_of(size)) for each in (source, session))
        np.testing.assert_allclose(actual, expected, atol=2e-3, err_msg=f"at length {size}")
    return causes


def random_steps(seed):
    rng = random.Random(seed)
    return rng.sample(sorted(STEPS), rng.randint(2, 5))


def main(graphs=300, first=0):
    failures = 0
    for seed in range(first, first + graphs):
        with tempfile.TemporaryDirectory() as folder:
            steps = [STEPS[name] for name in random_steps(seed)]
            try:
                causes = check_every_length(*free_model(Path(folder), steps, seed))
            except Exception as error:
                causes, failures = [f"WRONG: {' '.join(str(error).split())[:200]}"], failures + 1
        if causes:
            print(f"seed {seed} {random_steps(seed)}: {causes[0]}", flush=True)
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
