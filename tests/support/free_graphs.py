"""Random graphs over a free length, and their padded forms. Nothing here needs the plugin.

The long run: python -m tests.support.free_graphs [GRAPHS] [FIRST_SEED]
"""

import random
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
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
HEAVY = {
    "AveragePool",
    "Conv",
    "ConvTranspose",
    "Einsum",
    "Gemm",
    "GRU",
    "LSTM",
    "MatMul",
    "MaxPool",
}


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
    room = net.Mod(net.Sub(ints(4000), length(net, x)), ints(4))
    longer = net.Pad(x, net.Concat(ints(0, 0, 0, 0), room, ints(0), axis=0))
    windows = net.Softmax(net.Reshape(longer, ints(-1, 4, WIDTH)), axis=1)
    return net.Slice(net.Reshape(windows, ints(1, -1, WIDTH)), ints(0), length(net, x), ints(1))


def minus(op_type):
    return lambda net, x: net.Sub(x, getattr(net, op_type)(x, ints(1)))


def pool(op_type, size, stride, **attributes):
    return along_time(
        lambda net, x: getattr(net, op_type)(x, kernel_shape=[size], strides=[stride], **attributes)
    )


def scaled(scale, mode="linear", coordinates="half_pixel", **attributes):
    settings = {"mode": mode, "coordinate_transformation_mode": coordinates, **attributes}
    return along_time(lambda net, x: net.Resize(x, "", np.float32([1, 1, scale]), **settings))


def with_a_skip(net, x):
    low = net.AveragePool(x, kernel_shape=[2], strides=[2], ceil_mode=1)
    return net.Add(x, net.Resize(low, "", "", net.Shape(x), mode="linear"))


def rolled(net, x):
    head, tail = net.Slice(x, ints(0), ints(2), ints(1)), net.Slice(x, ints(2), ints(END), ints(1))
    return net.Concat(tail, head, axis=1)


def second_half_first(net, x):
    return net.Concat(*net.Split(x, axis=1, num_outputs=2, outputs=2)[::-1], axis=1)


def pairs(net, x):
    rows = net.Reshape(x, ints(1, -1, 2 * WIDTH))
    return net.MatMul(rows, net.normal(2 * WIDTH, WIDTH, scale=0.3))


def all_pairs(net, x):
    grid = net.Add(net.Unsqueeze(x, ints(1)), net.Unsqueeze(net.Tanh(x), ints(2)))
    flat = net.Softmax(net.Reshape(grid, ints(1, -1, WIDTH)), axis=1)
    return net.ReduceSum(net.Reshape(flat, net.Shape(grid), allowzero=1), ints(1), keepdims=0)


def broadcast_at_odd_lengths(net, x):
    is_even = net.Equal(net.Mod(length(net, x), ints(2)), ints(0))
    end = net.Where(is_even, length(net, x), ints(1))
    return net.Add(x, net.Slice(net.Tanh(x), ints(0), end, ints(1)))


def whole_numbers(net, x, element):
    return net.Cast(net.Floor(net.Mul(net.Sigmoid(x), 3.9)), to=element)


def least_of_large_integers(net, x):
    large = net.Add(whole_numbers(net, x, TensorProto.INT64), np.int64(2**40))
    least = net.Sub(net.ReduceMin(large, ints(1)), np.int64(2**40))
    return net.Add(x, net.Cast(least, to=TensorProto.FLOAT))


def pooled_bytes(element):
    def work(net, x):
        pooled = net.MaxPool(whole_numbers(net, x, element), kernel_shape=[3], pads=[1, 1])
        return net.Add(x, net.Cast(pooled, to=TensorProto.FLOAT))

    return along_time(work)


def last_of_the_best(element):
    def work(net, x):
        ranked = whole_numbers(net, x, element)
        ranked = (
            net.Log(net.Floor(net.Div(ranked, 3.0))) if element == TensorProto.FLOAT else ranked
        )
        return net.Add(x, net.Cast(net.ArgMax(ranked, axis=1, select_last_index=1), to=1))

    return work


def row_that_the_data_pick(net, x):
    """It is the third from one end or the other, which a shorter input lacks."""
    is_positive = net.Greater(net.ReduceSum(net.Tanh(x), keepdims=0), 0.0)
    return net.Add(x, net.Gather(x, net.Where(is_positive, np.int64(2), np.int64(-3)), axis=1))


def places(net, x):
    """Indices for the ND ops: every second row of the one batch."""
    rows = net.Unsqueeze(
        net.Slice(positions(net, x), ints(0), ints(END), ints(0), ints(2)), ints(1)
    )
    return net.Concat(net.Mul(rows, ints(0)), rows, axis=1)


def every_other_assigned(net, x):
    indices = places(net, x)
    return net.ScatterND(x, indices, net.Neg(net.GatherND(x, indices)))


def best_row(net, x):
    best = net.ArgMax(net.ReduceSum(x, ints(2), keepdims=0), axis=1)
    return net.Add(x, net.GatherND(x, net.Concat(ints(0)[None], best, axis=1)))


def first_row_assigned(net, x):
    return net.ScatterElements(
        x, np.zeros((1, 1, WIDTH), np.int64), net.ReduceMax(x, ints(1)), axis=1
    )


def spectrum(net, x):
    frames = net.STFT(net.Reshape(x, ints(1, -1, 1)), np.int64(6), np.hanning(6).astype(np.float32))
    return net.Reshape(frames, ints(1, -1, WIDTH))


def heads_padded_to_a_multiple(net, x):
    heads = net.Transpose(net.Reshape(x, ints(-1, 2, WIDTH // 2)), perm=[1, 0, 2])
    room = net.Mod(net.Neg(length(net, x)), ints(3))
    longer = net.Pad(heads, net.Concat(ints(0), room, ints(0, 0, 0, 0), axis=0))
    return net.Reshape(net.Transpose(longer, perm=[1, 0, 2]), ints(1, -1, WIDTH))


def instance_norm(net, x, channels=WIDTH):
    """An empty input would crash it, so a pool that refuses one comes first."""
    x = net.Add(x, net.GlobalAveragePool(x))
    return net.InstanceNormalization(x, net.normal(channels), net.normal(channels), epsilon=0.1)


def in_groups(net, x):
    return net.Reshape(instance_norm(net, net.Reshape(x, ints(1, 2, -1)), 2), net.Shape(x))


def shuffled_pixels(net, x):
    pixels = net.DepthToSpace(net.Unsqueeze(x, ints(2)), blocksize=2)
    halves = net.Reshape(pixels, ints(1, WIDTH // 2, -1))
    return net.Concat(halves, net.Neg(halves), axis=1)


# Each takes and gives [1, some length, WIDTH].
STEPS = {
    "dense": lambda net, x: net.Tanh(net.Add(net.dense(x, WIDTH), net.normal(WIDTH))),
    "attention": attention,
    "causal attention": lambda net, x: attention(net, x, is_causal=True),
    "heads as rows": heads_as_rows,
    "recurrence": both_ways,
    "windows": to_a_multiple,
    **{op: minus(op) for op in ("ReduceMean", "ReduceMax", "ReduceMin", "ReduceLogSumExp")},
    "unit rows": lambda net, x: net.Div(x, net.Add(net.ReduceL2(x, ints(2)), 0.1)),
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
        x, net.Gather(net.normal(1000, WIDTH), positions(net, x))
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
    "instance norm": along_time(instance_norm),
    "repeated": along_time(lambda net, x: net.Resize(x, "", np.float32([1, 1, 2]))),
    "interpolated": along_time(
        lambda net, x: net.Resize(x, "", np.float32([1, 1, 2]), mode="linear")
    ),
    "plain max pool": pool("MaxPool", 2, 2),
    "max pool that rounds up": pool("MaxPool", 5, 5, pads=[2, 2], ceil_mode=1),
    "dilated max pool": pool("MaxPool", 2, 3, dilations=[2], pads=[0, 1]),
    "same max pool": pool("MaxPool", 3, 2, auto_pad="SAME_LOWER"),
    "plain average pool": pool("AveragePool", 3, 3),
    "average without pads": pool("AveragePool", 3, 1, pads=[1, 1]),
    "average that rounds up": pool(
        "AveragePool", 3, 2, pads=[1, 1], ceil_mode=1, count_include_pad=1
    ),
    "same average pool": pool("AveragePool", 4, 2, auto_pad="SAME_UPPER"),
    "pool of norms": pool("LpPool", 3, 2, pads=[1, 1]),
    "pooled uint8": pooled_bytes(TensorProto.UINT8),
    "pooled int8": pooled_bytes(TensorProto.INT8),
    "valid convolution": along_time(lambda net, x: net.Conv(x, *kernel(net, 3), auto_pad="")),
    "same convolution": along_time(
        lambda net, x: net.Conv(x, *kernel(net, 5), auto_pad="SAME_UPPER", strides=[3])
    ),
    "halved as PyTorch": scaled(0.5, coordinates="pytorch_half_pixel"),
    "aligned corners": scaled(2, coordinates="align_corners"),
    "stretched": scaled(1.5, "nearest", "asymmetric", nearest_mode="floor"),
    "shrunk": scaled(0.7),
    "with a skip": along_time(with_a_skip),
    "rolled": rolled,
    "second half first": second_half_first,
    "first four": lambda net, x: net.Slice(x, ints(0), ints(4), ints(1)),
    "reflected": lambda net, x: net.Pad(x, ints(0, 2, 0, 0, 1, 0), mode="reflect"),
    "cropped by Pad": lambda net, x: net.Pad(x, ints(0, -1, 0, 0, 1, 0)),
    "pairs": pairs,
    "all pairs": all_pairs,
    "broadcast at odd lengths": broadcast_at_odd_lengths,
    "least of large integers": least_of_large_integers,
    "last of the best floats": last_of_the_best(TensorProto.FLOAT),
    "last of the best integers": last_of_the_best(TensorProto.INT32),
    "top three": lambda net, x: net.TopK(x, ints(3), axis=1, outputs=2)[0],
    "third": lambda net, x: net.Add(x, net.Gather(x, np.int64(2), axis=1)),
    "row that the data pick": row_that_the_data_pick,
    "best elements": lambda net, x: net.Add(
        x, net.GatherElements(x, net.ArgMax(x, axis=1), axis=1)
    ),
    "every other assigned": every_other_assigned,
    "first row assigned": first_row_assigned,
    "best row": best_row,
    "spectrum": spectrum,
    "heads padded to a multiple": heads_padded_to_a_multiple,
    "in groups": along_time(in_groups),
    "shuffled pixels": along_time(shuffled_pixels),
}


def free_model(folder, steps, seed=0):
    net = Net(seed)
    x = net.input((1, 6, WIDTH), declared=(1, "length", WIDTH))
    for step in (STEPS["dense"], *steps, STEPS["dense"]):
        x = step(net, x)
    return net.save(folder, x), net.feed


def feed_of(size, seed=1):
    return {"x": np.random.default_rng(seed).standard_normal((1, size, WIDTH), np.float32)}


class Padded(NamedTuple):
    session: object
    causes: list[str]
    """Why any of its nodes cannot have fixed shapes."""
    heavy: list[str]
    """The products and pools that it keeps on the CPU."""


def padded(model, feed, **up_to):
    (job,) = read_jobs(model, None, None, feed, up_to=up_to)
    with without_children(), open_store(False) as store:
        cpu = Cpu(60)
        job = at_several_lengths(job, cpu) if up_to else job
        prepared = Preparer(job, store, cpu).prepare(Recipe(job.sizes))
        graph, held = prepared.graph, prepared.held
        reasons = (held[node.name] for node in graph.nodes if node.name in held)
        causes = [reason.cause for reason in reasons if reason.blocks]
        heavy = []
        for index in graph.live:
            node, names = graph.nodes[index], (*graph.reads[index], *graph.writes[index])
            free = [f"{name} is free" for name in names if not graph.values[name].fixed]
            causes += [] if node.name in held else free
            heavy += [node.op_type] if node.op_type in HEAVY and (free or node.name in held) else []
        return Padded(open_literally(graph.skeleton()), causes, heavy)


def outcome(session, feed):
    """Return a run's first output, or None if it fails."""
    try:
        return session.run(None, feed)[0]
    except Exception:
        return None


def assert_same(expected, actual, where):
    """Both must fail, or both must give the same."""
    assert (expected is None) == (actual is None), f"only one fails at {where}"
    if expected is not None:
        np.testing.assert_allclose(actual, expected, atol=2e-3, err_msg=f"at {where}", strict=True)


def check_every_length(model, feed):
    found, source = padded(model, feed, length=BOUND), stock.session(model, 0)
    for size in range(BOUND + 1):
        actual = outcome(found.session, feed_of(size))
        if size or actual is not None:  # an empty input can crash the source
            assert_same(outcome(source, feed_of(size)), actual, f"length {size}")
    return found


def random_model(folder, seed):
    """Draw steps until they fit together at two lengths or more. Return their names too."""
    rng = random.Random(seed)
    while True:
        names = rng.sample(sorted(STEPS), rng.randint(2, 5))
        model, _ = free_model(folder, [STEPS[name] for name in names], seed)
        taken = _lengths_taken(model)
        if len(taken) > 1 and 2 * taken[-1] - taken[-2] > BOUND:
            return names, model, feed_of(taken[len(taken) // 2])


def _lengths_taken(model):
    source = stock.session(model, 0)
    return [size for size in range(1, BOUND + 1) if outcome(source, feed_of(size)) is not None]


def main(graphs=500, first=0):
    onnxruntime.set_default_logger_severity(4)
    right = whole = 0
    for seed in range(first, first + graphs):
        with tempfile.TemporaryDirectory() as folder:
            names, model, feed = random_model(Path(folder), seed)
            try:
                found = check_every_length(model, feed)
            except Exception as error:
                print(f"seed {seed} {names} is WRONG: {' '.join(str(error).split())[:200]}")
                continue
        right, whole = right + 1, whole + (not found.heavy)
        if found.causes:
            print(f"seed {seed} {names}: {found.causes[0]}", flush=True)
    print(f"Of {graphs} graphs, {right} are right at every size.")
    print(f"{whole} have no product or pool on the CPU.")
    return right < graphs or whole < 0.95 * graphs


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
