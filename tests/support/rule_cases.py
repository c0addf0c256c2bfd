"""For each rule, a function of the same name that builds a random model for it.

It gets a net and a `random.Random`, and returns the node's output. If the model goes on past that
node, it returns (that output, the model's outputs).
"""

import numpy as np
from onnx import TensorProto, helper

from tests.support.nets import Net

MS = {"domain": "com.microsoft"}


def ints(*values):
    return np.array(values, np.int64)


def sizes(rng, rank, least=1, most=4):
    return [rng.randint(least, most) for _ in range(rank)]


def integers(net, shape, low, high, name="i", dtype=np.int64):
    return net.input(name=name, value=np.asarray(net.random.integers(low, high, shape), dtype))


def scaled(net, shape, scale):
    return net.input(value=net.normal(*shape, scale=scale))


def normalisation(net, rng):
    shape = sizes(rng, rng.randint(2, 4), 2, 6)
    x, axis = scaled(net, shape, rng.choice([1e-3, 300])), rng.randrange(len(shape))
    if rng.random() < 0.3:
        x = net.Sub(x, net.ReduceMean(x, ints(axis)))
    spelling = rng.choice(["Pow", "Mul", "ReduceSumSquare", "ReduceL2"])
    if spelling in ("Pow", "Mul"):
        anchor = net.Pow(x, 2.0) if spelling == "Pow" else net.Mul(x, x)
        total = getattr(net, rng.choice(["ReduceMean", "ReduceSum"]))(anchor, ints(axis))
    else:
        anchor = total = getattr(net, spelling)(x, ints(axis))
    if spelling == "ReduceL2":
        size = net.Expand(net.Clip(total, 1e-12), ints(*shape))
    else:
        total = net.Add(net.Div(total, 3.0), rng.choice([1e-6, 0.1]))
        size = net.Sqrt(total) if rng.random() < 0.5 else net.Pow(total, 0.5)
    inverse = rng.choice([net.Reciprocal, lambda v: net.Div(2.0, v), None])
    y = net.Mul(inverse(size), x) if inverse else net.Div(x, size)
    return anchor, [net.Mul(y, net.normal(shape[-1])) if rng.random() < 0.5 else y]


def mask_fill(net, rng):
    length, lowest = rng.randint(2, 9), float(np.finfo(np.float32).min)
    keep = net.input(name="keep", value=net.random.random((length, length)) < rng.random() - 0.1)
    net.feed["keep"][0] = False
    if rng.random() < 0.5:
        mask = net.Where(keep, 0.0, lowest)
    else:
        mask = net.Mul(net.Sub(1.0, net.Cast(keep, to=TensorProto.FLOAT)), lowest)
    return mask, [net.Softmax(net.Add(net.input((3, length, length), name), mask)) for name in "xy"]


def scaling(net, rng):
    gain = rng.choice([1e5, 1e7, 1e-6])
    anchor = stream = net.MatMul(net.input((4, 16)), net.normal(16, 16, scale=gain))
    steps = [
        lambda x: net.Add(x, net.normal(16, scale=gain)),
        lambda x: net.Add(x, net.dense(net.Relu(x), 16)),
        lambda x: net.Sqrt(net.Add(net.Mul(x, x), gain**2)),
        lambda x: net.Gemm(x, net.normal(16, 16), net.normal(16, scale=gain)),
        lambda x: net.Sub(x, net.ReduceMean(x, ints(1))),
    ]
    for _ in range(rng.randint(1, 4)):
        stream = rng.choice(steps)(stream)
    if rng.random() < 0.5:
        return anchor, [net.LayerNormalization(stream, net.normal(16), epsilon=gain**2)]
    return anchor, [net.Tanh(net.Div(stream, 10 * gain))]


def _scale(net, scale, zero=128):
    return net.constant(np.float32(scale)), net.constant(np.uint8(zero))


def qoperator_as_qdq(net, rng):
    given, wanted = _scale(net, 0.03), _scale(net, 0.1, rng.randint(100, 140))
    x, kind = net.QuantizeLinear(net.input((1, 4, 6, 6)), *given), rng.randrange(5)
    weights = net.random.integers(-9, 9, (3, 4, 3, 3)).astype(np.int8)
    per_channel = np.float32([0.01, 0.02, 0.03]), np.zeros(3, np.int8)
    if kind == 0:
        y = net.QLinearConv(x, *given, weights, *per_channel, *wanted, np.int32([5, -90, 40]))
    elif kind == 1:
        y = net.QLinearMatMul(x, *given, np.resize(weights, (6, 3)), *per_channel, *wanted)
    elif kind == 2:
        y = rng.choice([net.QLinearAdd, net.QLinearMul])(x, *given, x, *given, *wanted, **MS)
    elif kind == 3:
        y = net.QLinearGlobalAveragePool(x, *given, *_scale(net, 0.003), channels_last=0, **MS)
    else:
        y = net.QLinearConcat(*wanted, x, *given, x, *wanted, axis=rng.randrange(4), **MS)
    return y


def movement_as_qdq(net, rng):
    x = net.QuantizeLinear(net.input((1, 2, 6, 6)), *_scale(net, 0.03))
    return rng.choice([net.Transpose, net.Flatten, lambda x: net.MaxPool(x, kernel_shape=[2, 2])])(
        x
    )


def dynamic_quantisation_in_float(net, rng):
    x, scale, zero = net.DynamicQuantizeLinear(net.input((1, 4, 9)), outputs=3)
    is_conv, offset = rng.random() < 0.5, np.uint8(rng.randint(100, 150))
    weights = net.random.integers(0, 255, (3, 4, 3) if is_conv else (9, 5)).astype(np.uint8)
    sums = (net.ConvInteger if is_conv else net.MatMulInteger)(x, weights, zero, offset)
    total, factor = sums, net.constant(0.01)
    if is_conv and rng.random() < 0.5:
        steps = net.Floor(net.Div(net.normal(3), net.Mul(scale, factor)))
        total = net.Add(sums, net.Reshape(net.Cast(steps, to=TensorProto.INT32), ints(1, 3, 1)))
    return sums, [net.Mul(net.Cast(total, to=TensorProto.FLOAT), net.Mul(scale, factor))]


def dynamic_lstm_in_float(net, rng):
    ways, columns = rng.randint(1, 2), rng.choice([(), (16,)])
    weights = [net.random.integers(-60, 60, (ways, rows, 16)).astype(np.int8) for rows in (6, 4)]
    scale, zero = abs(net.normal(ways, *columns, scale=0.004)), np.zeros((ways, *columns), np.int8)
    given = net.input((5, 2, 6)), *weights, net.normal(ways, 32), "", "", "", ""
    settings = {"hidden_size": 4, "direction": ["forward", "bidirectional"][ways - 1]}
    outputs = net.DynamicQuantizeLSTM(*given, *[scale, zero] * 2, outputs=2, **settings, **MS)
    return outputs[0], outputs


def root_of_scaled_squares(net, rng):
    def square(x):
        return net.Pow(x, 2.0) if rng.random() < 0.5 else net.Mul(x, x)

    size = rng.choice([1e-5, 1, 3000])
    anchor = square(scaled(net, (4, 2, 8), size))
    if rng.random() < 0.4:
        return anchor, [net.Sqrt(net.ReduceSum(anchor, ints(1), keepdims=rng.randint(0, 1)))]
    other = square(net.input(name="y", value=net.normal(4, 2, 8, scale=size)))
    return anchor, [net.Sqrt(net.Add(net.Add(anchor, other), rng.choice([0.0, 1e-9])))]


def both_branches(net, rng):
    x, bodies = net.input(), {}
    for role in ("then_branch", "else_branch"):
        body = Net(rng.randrange(99), prefix=role)
        bodies[role] = body.graph(rng.choice([body.dense, body.Identity])(x))
    return net.If(net.Greater(net.ReduceMean(x), 0.0), **bodies)


def reshape_as_squeeze(net, rng):
    def with_ones(shape):
        return [size for n in shape for size in [1] * rng.randint(0, 1) + [n]]

    shape = sizes(rng, 2, 2)
    return net.Reshape(net.input([*with_ones(shape), 1]), ints(*with_ones(shape)))


def product_as_convolution(net, rng):
    rows, width = sizes(rng, 2, 2)
    x, weight = (
        net.Reshape(net.input([rows, 3, width]), ints(rows, 3 * width)),
        net.normal(3 * width, 6),
    )
    if rng.random() < 0.5:
        y = net.MatMul(x, weight)
    else:
        y = net.Gemm(x, weight.T.copy(), net.normal(6), transB=1)
    return y, [net.Reshape(y, ints(rows, 2, 3))]


def gelu_as_tanh(net, rng):
    x = scaled(net, (4, 8), rng.choice([0.01, 2, 500]))
    if rng.random() < 0.5:
        return net.Gelu(x, approximate=rng.choice(["none", "tanh"]))
    return rng.choice([net.BiasGelu, net.FastGelu])(x, net.normal(8), **MS)


def erf_as_tanh(net, rng):
    return net.Erf(scaled(net, sizes(rng, 2, 3, 8), rng.choice([0.01, 1, 500])))


def closed_form(net, rng):
    within_one = net.random.uniform(-0.999, 0.999, 64)
    wide = within_one * 10 ** net.random.uniform(-3, 4.5, 64)
    domains = dict.fromkeys(["Acos", "Asin", "Atanh", "Tan"], within_one)
    domains |= dict.fromkeys(
        ["Asinh", "Atan", "HardSwish", "Mish", "Reciprocal", "Softplus", "Softsign"], wide
    )
    domains |= {"Acosh": 1 + abs(wide), "Cosh": 11 * within_one, "Sinh": 11 * within_one}
    op_type = rng.choice(sorted(domains))
    return getattr(net, op_type)(net.input(value=np.float32(domains[op_type])))


def exp_with_a_floor(net, rng):
    return net.Exp(net.input(value=np.float32(net.random.uniform(-rng.choice([5, 500]), 5, 256))))


def min_and_max(net, rng):
    x, low, high = net.input(), rng.uniform(-1, 1), rng.uniform(-1, 1)
    if rng.random() < 0.3:
        return net.HardSigmoid(x, alpha=low, beta=high)
    net.opset = rng.choice([10, 13])
    return net.Clip(x, min=-abs(low), max=abs(high)) if net.opset == 10 else net.Clip(x, low, high)


def two_at_a_time(net, rng):
    inputs = [net.input((rng.choice([1, 3]), 4), f"x{n}") for n in range(rng.choice([1, 3, 4]))]
    return getattr(net, rng.choice(["Max", "Mean", "Min", "Sum"]))(*inputs)


def plain_power(net, rng):
    exponent = float(rng.randint(2, 4)) if rng.random() < 0.5 else net.random.integers(0, 5, 64)
    return net.Pow(net.input(), exponent)


def mod_by_division(net, rng):
    if rng.random() < 0.3:
        return net.Mod(scaled(net, (32,), 9), net.normal(32) + 5, fmod=1)
    divisors = net.random.choice([-4099, -7, -1, 1, 3, 5000], 32)
    return net.Mod(integers(net, 32, -(10**12), 10**12), divisors, fmod=rng.randint(0, 1))


def one_hot_by_comparing(net, rng):
    depth, rank = rng.randint(2, 9), rng.randint(1, 3)
    indices = integers(net, sizes(rng, rank), -depth - 1, depth + 2)
    return net.OneHot(
        indices, np.array(depth), np.float32([2, 5]), axis=rng.randint(-rank - 1, rank)
    )


def gather_nd_as_gather(net, rng):
    shape, batch_axes = sizes(rng, 4, 2), rng.randint(0, 1)
    depth = rng.randint(1, 3)
    limits = np.array(shape[batch_axes : batch_axes + depth])
    indices = integers(net, [*shape[:batch_axes], *sizes(rng, 2), depth], -limits, limits)
    return net.GatherND(net.input(shape), indices, batch_dims=batch_axes)


def gather_planes(net, rng):
    shape = sizes(rng, rng.randint(3, 4), 2)
    indices = integers(net, sizes(rng, 1), 0, shape[-2])
    return net.Gather(net.input(shape), indices, axis=-2)


def indices_from_the_start(net, rng):
    x, axis = net.input((4, 4)), rng.randint(-2, 1)
    distinct = net.random.permutation(4) - 4 * net.random.integers(0, 2, 4)
    if rng.random() < 0.3:
        return net.ScatterND(x, net.input(name="i", value=distinct[:2, None]), net.normal(2, 4))
    indices = net.input(name="i", value=np.moveaxis(distinct[:3, None], 0, axis))
    if rng.random() < 0.5:
        return net.GatherElements(x, indices, axis=axis)
    return net.ScatterElements(x, indices, net.normal(*net.feed["i"].shape), axis=axis)


def trilu_as_where(net, rng):
    k = rng.choice([np.array(rng.randint(-3, 3)), None])
    k = integers(net, (), -3, 3) if k is None else k
    return net.Trilu(net.input(sizes(rng, rng.randint(2, 4), 1, 5)), k, upper=rng.randint(0, 1))


def blocks_by_transposing(net, rng):
    block, (batch, channels, height, width) = rng.randint(2, 3), sizes(rng, 4, 1, 3)
    if rng.random() < 0.5:
        return net.SpaceToDepth(
            net.input((batch, channels, height * block, width * block)), blocksize=block
        )
    x = net.input((batch, channels * block**2, height, width))
    return net.DepthToSpace(x, blocksize=block, mode=rng.choice(["CRD", "DCR"]))


def plain_reduction(net, rng):
    rank, kind = (
        rng.randint(1, 5),
        rng.choice(["L1", "L2", "LogSum", "LogSumExp", "Prod", "SumSquare"]),
    )
    x = net.input(value=np.float32(net.random.uniform(0.6, 1.5, sizes(rng, rank, 1, 3))))
    axes = ints(*rng.sample(range(-rank, 0), rng.randint(0, rank)))
    return getattr(net, f"Reduce{kind}")(x, axes, keepdims=rng.randint(0, 1))


def divide_by_norm(net, rng):
    x = net.input(sizes(rng, 3, 2))
    net.feed["x"][0] = 0
    return net.LpNormalization(x, axis=rng.randint(-3, 2), p=rng.randint(1, 2))


def last_index_from_first(net, rng):
    x = integers(net, sizes(rng, 3), 0, 3, dtype=np.float32)
    settings = {"axis": rng.randint(-3, 2), "keepdims": rng.randint(0, 1), "select_last_index": 1}
    return rng.choice([net.ArgMax, net.ArgMin])(x, **settings)


def hardmax_by_argmax(net, rng):
    net.opset = rng.choice([11, 13])
    return net.Hardmax(
        integers(net, sizes(rng, 3), 0, 4, dtype=np.float32), axis=rng.randint(-3, 2)
    )


def norm_on_rows(net, rng):
    net.opset, shape = 23, sizes(rng, rng.randint(2, 5), 2)
    axis = rng.randrange(len(shape))
    scale = net.normal(*shape[rng.randint(axis, len(shape) - 1) :])
    if rng.random() < 0.4:
        return net.RMSNormalization(net.input(shape), scale, axis=axis, epsilon=0.1)
    outputs = net.LayerNormalization(net.input(shape), scale, scale + 1, axis=axis, outputs=3)
    return outputs[0], outputs


def add_then_norm(net, rng):
    shape = sizes(rng, 3, 2, 6)
    weights = [net.normal(shape[2]) for _ in range(rng.randint(1, 2))]
    kind = rng.choice([net.SkipLayerNormalization, net.SkipSimplifiedLayerNormalization])
    y, _, _, total = kind(net.input(shape), net.input(shape, "skip"), *weights, outputs=4, **MS)
    net.nodes[-1].output[1:3] = ["", ""]
    return y, [y, total]


def rotary_by_halves(net, rng):
    net.opset, (batch, heads, length), half = 23, sizes(rng, 3), rng.choice([2, 4])
    x = net.input(rng.choice([(batch, heads, length, 8), (batch, length, heads * 8)]))
    tables, positions = (
        (net.normal(16, half), net.normal(16, half)),
        integers(net, (batch, length), 0, 16),
    )
    settings = {
        "interleaved": rng.randint(0, 1),
        "num_heads": heads,
        "rotary_embedding_dim": 2 * half,
    }
    if rng.random() < 0.5:
        return net.RotaryEmbedding(x, *tables, positions, **settings)
    return net.RotaryEmbedding(x, positions, *tables, **settings, **MS)


def group_query_attention(net, rng):
    groups, share, length = sizes(rng, 2, 1, 3) + sizes(rng, 1, 2, 6)
    counts = {"q": groups * share, "k": groups, "v": groups}
    parts = [net.input((1, length, count * 16), name) for name, count in counts.items()]
    parts = [net.Concat(*parts, axis=2), "", ""] if rng.random() < 0.5 else parts
    lengths, tables = (
        (np.int32([length - 1]), np.int32(length)),
        (net.normal(8, 8), net.normal(8, 8)),
    )
    settings = {"num_heads": counts["q"], "kv_num_heads": groups, "softcap": rng.choice([0.0, 2.0])}
    settings |= {"rotary_interleaved": rng.randint(0, 1), "local_window_size": rng.choice([-1, 2])}
    caches = "", ""
    if rng.random() < 0.5:
        last = rng.randint(length - 1, 7)
        earlier = np.arange(8)[:, None] <= last - length
        caches = [
            net.input(name=name, value=net.normal(1, groups, 8, 16) * earlier) for name in "KV"
        ]
        lengths = net.input(name="last", value=np.int32([last])), np.int32(8)
    outputs = net.GroupQueryAttention(
        *parts, *caches, *lengths, *tables, do_rotary=1, outputs=3, **settings, **MS
    )
    return outputs[0], outputs


def unrolled_steps(net, rng):
    kind, gates, functions = rng.choice([("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3)])
    direction = rng.choice(["forward", "reverse", "bidirectional"])
    (steps, batch, size, width), ways = sizes(rng, 4), 1 + (direction == "bidirectional")
    optional = [
        lambda: net.normal(ways, 2 * gates * width),
        lambda: integers(net, batch, 0, steps + 1, dtype=np.int32),
        lambda: net.input((ways, batch, width), "hidden"),
        lambda: net.input((ways, batch, width), "cell"),
        lambda: net.normal(ways, 3 * width),
    ][: 5 if kind == "LSTM" else 3]
    names = ["Relu", "Sigmoid", "Tanh", "HardSigmoid"][: 3 if kind == "RNN" else 4]
    settings = {"clip": rng.uniform(0.5, 2), "activations": rng.choices(names, k=functions * ways)}
    settings |= {"GRU": {"linear_before_reset": 1}, "LSTM": {"input_forget": 1}}.get(kind, {})
    outputs = getattr(net, kind)(
        net.input((steps, batch, size)),
        *(net.normal(ways, gates * width, columns, scale=0.5) for columns in (size, width)),
        *(make() if rng.random() < 0.5 else "" for make in optional),
        **{name: value for name, value in settings.items() if rng.random() < 0.5},
        direction=direction,
        hidden_size=width,
        outputs=rng.randint(2, 2 + (kind == "LSTM")),
    )
    return outputs[0], outputs


def einsum_as_matmul(net, rng):
    size = dict(zip("abcdef", sizes(rng, 6, 1, 3), strict=True))
    terms = ["".join(rng.choices("abcdef", k=rng.randint(1, 4))) for _ in range(rng.randint(1, 3))]
    used, batch = sorted({*"".join(terms)}), sizes(rng, rng.randint(0, 2))
    result = "".join(rng.sample(used, rng.randint(0, len(used))))
    dots = "..." * bool(batch)
    equation = ",".join(dots + term for term in terms) + rng.choice([f"->{dots}{result}", ""])
    inputs = [net.input(batch + [size[c] for c in term], f"x{n}") for n, term in enumerate(terms)]
    return net.Einsum(*inputs, equation=equation)


def dft_as_matmul(net, rng):
    parts, axis = rng.randint(1, 2), rng.randint(1, 2)
    settings = {"onesided": rng.randint(0, 1)} if parts == 1 else {"inverse": rng.randint(0, 1)}
    x = net.input([*sizes(rng, 3, 2, 9), parts])
    return net.DFT(x, np.array(rng.randint(2, 12)), np.array(axis), **settings)


def stft_as_matmul(net, rng):
    length, x = rng.randint(4, 16), net.input((rng.randint(1, 2), 50, 1))
    window = rng.choice([lambda: net.normal(length), lambda: net.input((length,), "window")])()
    return net.STFT(
        x, np.array(rng.randint(1, 9)), window, np.array(length), onesided=rng.randint(0, 1)
    )


def _convolution(net, rng, **settings):
    count = rng.randint(1, 2)
    x, weight = (
        net.input([1, 4, *sizes(rng, count, 8, 11)]),
        net.normal(4, 2, *sizes(rng, count, 2, 3)),
    )
    lists = {name: sizes(rng, count * n, *limits) for name, (n, *limits) in settings.items()}
    kind = rng.choice([net.Conv, net.ConvTranspose])
    return kind(x, weight, net.normal(4), group=2, strides=sizes(rng, count, 1, 2), **lists)


def zeros_for_dilation(net, rng):
    return _convolution(net, rng, dilations=(1, 2, 3), pads=(2, 0, 1))


def padding_apart(net, rng):
    return _convolution(net, rng, dilations=(1, 1, 2), pads=(2, 1, 2))


def _pool(net, rng, kind, **settings):
    count = rng.randint(1, 3)
    settings |= {"kernel_shape": sizes(rng, count, 2, 3), "strides": sizes(rng, count, 1, 2)}
    if rng.random() < 0.3:
        settings["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        settings |= {"pads": sizes(rng, 2 * count, 0, 1), "dilations": sizes(rng, count, 1, 2)}
    return kind(net.input([1, 2, *sizes(rng, count, 6, 9)]), **settings)


def norm_by_the_batch(net, rng):
    shape = sizes(rng, rng.randint(2, 4), 3, 5)
    scale, bias, mean, variance = (abs(net.normal(shape[1])) for _ in range(4))
    settings = {"training_mode": 1, "momentum": rng.choice([0.9, 0.5]), "outputs": 3}
    results = net.BatchNormalization(net.input(shape), scale, bias, mean, variance, **settings)
    return results[0], results


def max_pool_by_axis(net, rng):
    return _pool(net, rng, net.MaxPool)


def indices_by_comparing(net, rng):
    x = net.input([2, 3, *sizes(rng, 2, 4, 7)])
    window = {"kernel_shape": sizes(rng, 2, 2, 3), "strides": sizes(rng, 2, 1, 2)}
    settings = {"pads": sizes(rng, 4, 0, 1), "storage_order": rng.randint(0, 1), "outputs": 2}
    results = net.MaxPool(x, **window, **settings)
    return results[0], results


def lp_pool_as_sums(net, rng):
    return _pool(net, rng, net.LpPool, p=rng.randint(1, 3))


def axis_by_axis(net, rng):
    kind = rng.randrange(3)
    if kind == 0:
        return _pool(net, rng, net.AveragePool, count_include_pad=rng.randint(0, 1))
    x = net.input([1, 2, rng.randint(4, 9), rng.choice([5, 300])])
    if kind == 1:
        mode = rng.choice(["constant", "edge", "reflect", "wrap"])
        return net.Pad(
            x, ints(0, 0, *sizes(rng, 2, 0, 3), 0, 0, *sizes(rng, 2, 0, 3)), 1.5, mode=mode
        )
    mode = rng.choice(["nearest", "linear", "cubic"])
    settings = {"mode": mode, "antialias": rng.randint(0, mode != "nearest")}
    settings["coordinate_transformation_mode"] = rng.choice(
        ["half_pixel", "align_corners", "asymmetric"]
    )
    return net.Resize(
        x, "", np.float32([1, 1, rng.uniform(0.5, 2), rng.uniform(0.5, 2)]), **settings
    )


def linear_map(net, rng):
    if rng.random() < 0.5:
        grid = np.float32(net.random.uniform(-1.2, 1.2, (1, 3, 4, 2)))
        return net.GridSample(net.input((1, 2, 4, 5)), grid, mode=rng.choice(["nearest", "cubic"]))
    side = rng.randint(3, 6)
    return net.Col2Im(net.input((1, 8, (side - 1) ** 2)), ints(side, side), ints(2, 2))


def fewer_axes(net, rng):
    shape = sizes(rng, rng.randint(6, 8), 1, 3)
    anchor = x = net.Reshape(net.input([int(np.prod(shape))]), ints(*shape))
    for _ in range(rng.randint(1, 4)):
        axis, order, step = (
            rng.randrange(len(shape)),
            rng.sample(range(len(shape)), len(shape)),
            rng.randrange(8),
        )
        if step == 0:
            x, shape = net.Transpose(x, perm=order), [shape[axis] for axis in order]
        elif step == 1:
            x = net.Mul(x, net.normal(*[rng.choice([1, size]) for size in shape[axis:]]))
        elif step == 2:
            x = net.Softmax(x, axis=axis)
        elif step == 3:
            x, shape[axis] = net.Gather(x, ints(-1, 0), axis=axis), 2
        elif step == 4:
            x, shape[axis] = net.ReduceSum(x, ints(axis)), 1
        elif step == 5:
            x, shape[axis] = net.Concat(x, net.Neg(x), axis=axis), 2 * shape[axis]
        elif step == 6:
            x = net.Slice(x, ints(-1), ints(-99), ints(axis), ints(-1))
        else:
            weight = net.normal(*rng.choice([[], [shape[-3]]]), shape[-1], 3)
            x, shape[-1] = net.MatMul(x, weight), 3
    return anchor, [net.Reshape(x, ints(-1))]


def logic_as_arithmetic(net, rng):
    a, b = (integers(net, shape, 0, 2, name, bool) for name, shape in (("a", (4, 8)), ("b", (8,))))
    return rng.choice([net.And, net.Or, net.Xor, lambda a, b: net.Not(a)])(a, b)


def cast_in_two_steps(net, rng):
    x = scaled(net, (32,), 5)
    net.feed["x"][:4] = 0
    return net.Cast(x, to=rng.choice([TensorProto.INT64, TensorProto.BOOL, TensorProto.INT16]))


def other_type(net, rng):
    x = integers(net, (4, 5), 0, 100, dtype=rng.choice([bool, np.int8, np.int64, np.float64]))
    return rng.choice(
        [
            net.Transpose,
            lambda x: net.GatherND(x, ints([1], [3])),
            lambda x: net.Concat(x, x, axis=0),
        ]
    )(x)


def definition(net, rng):
    net.opset, x = rng.choice([10, 17, 23, 23, 23]), net.input(sizes(rng, 4, 2))
    if net.opset < 18:  # before these had bodies
        return rng.choice([net.Shrink, net.ThresholdedRelu, net.Selu, net.Softsign])(x)
    return rng.choice(
        [
            lambda: net.Celu(x, alpha=rng.uniform(0.5, 2)),
            lambda: net.Shrink(x, lambd=rng.random()),
            lambda: net.ThresholdedRelu(x, alpha=rng.random()),
            lambda: net.Attention(x, x, x, is_causal=rng.randint(0, 1)),
            lambda: net.AffineGrid(net.input((2, 2, 3), "theta"), ints(2, 1, *sizes(rng, 2, 2))),
        ]
    )()


def axes_within_the_limit(net, rng):
    return fewer_axes(net, rng)


def gelu_by_sigmoid(net, rng):
    x = scaled(net, (4, 8), rng.choice([0.5, 2, 500]))
    spelling = rng.choice(["op", "erf", "power", "products"])
    if spelling == "op":
        return net.Gelu(x, approximate=rng.choice(["none", "tanh"]))
    if spelling == "erf":
        y = net.gelu(x)
        return y, [y]
    cube = net.Pow(x, 3.0) if spelling == "power" else net.Mul(net.Mul(x, x), x)
    curve = net.Tanh(net.Mul(net.Add(x, net.Mul(cube, 0.044715)), (2 / np.pi) ** 0.5))
    return cube, [net.Neg(net.Mul(net.Mul(x, 0.5), net.Add(curve, 1.0)))]


gelu_by_swish = gelu_by_sigmoid


def _keep(net, rng, shape):
    """A mask with one row that is all masked, as an input or a constant."""
    keep = net.random.random(shape) < 0.7
    keep[..., 0, :] = rng.random() < 0.3
    return net.input(name="keep", value=keep) if rng.random() < 0.7 else net.constant(keep)


def without_nan_guard(net, rng):
    length, fill = rng.randint(2, 6), rng.choice([-np.inf, float(np.finfo("f").min), -100.0])
    scores = net.dense(net.input((3, length, length)), length)
    keep = _keep(net, rng, (length, length))
    if rng.random() < 0.5:
        scores = net.Add(scores, net.Where(keep, 0.0, fill))
    elif rng.random() < 0.7:
        scores = net.Where(keep, scores, fill)
    if fill == -np.inf and rng.random() < 0.5:
        scores = net.Where(np.arange(length) < length - 1, scores, fill)
    weights = net.Softmax(scores)
    return net.Where(net.IsNaN(weights), 0.0, weights)


def mask_by_arithmetic(net, rng):
    length, fill = rng.randint(2, 6), rng.choice([float(np.finfo("f").min), -1e4, -3.0])
    scores = net.Div(net.dense(net.input((3, length, length)), length), 8.0)
    keep = _keep(net, rng, (length, length))
    masked = net.Where(keep, scores, fill) if rng.random() < 0.5 else net.Where(keep, fill, scores)
    return masked, [net.Softmax(masked)]


def grouped_queries(net, rng):
    batch, groups, rows, length, size = sizes(rng, 5, 1, 3)
    repeats = rng.randint(2, 3)
    keys = net.input((batch, groups, length, size), "k")
    spelling = rng.choice(["Expand", "Tile", "Gather"])
    if spelling == "Gather":
        keys = net.Gather(keys, np.repeat(np.arange(groups), repeats), axis=1)
    else:
        keys = getattr(net, spelling)(net.Unsqueeze(keys, ints(2)), ints(1, 1, repeats, 1, 1))
        keys = net.Reshape(keys, ints(batch, -1, length, size))
    if transposed := rng.random() < 0.5:
        keys = net.Mul(net.Transpose(keys, perm=[0, 1, 3, 2]), 0.3)
    return net.MatMul(
        net.input((batch, groups * repeats, rows, size if transposed else length)), keys
    )


def transpose_the_smaller(net, rng):
    batch = sizes(rng, rng.randint(0, 2))
    order = [*range(len(batch)), len(batch) + 1, len(batch)]
    keys = net.Transpose(net.input((*batch, 30, 8), "k"), perm=order)
    return net.MatMul(net.input((*batch, rng.randint(1, 3), 8)), keys)


def attention_by_head(net, rng):
    shape = *[1] * rng.randint(0, 1), 2, 1024, rng.randint(1, 4)
    query, value = net.input(shape), net.input(shape, "v")
    scores = net.MatMul(query, net.input((*shape[:-2], shape[-1], 1024), "k"))
    bias = net.input(rng.choice([(1024,), (2, 1, 1024)]), "bias")
    weights = net.Softmax(net.Add(net.Mul(scores, 0.3), bias))
    return weights, [net.MatMul(weights, value)]


def tall_as_wide(net, rng):
    x, reach = net.input((rng.randint(1, 2), 2, 40, 1)), rng.randint(1, 3)
    settings = {
        "dilations": [reach, 1],
        "pads": [reach, 0, rng.randint(0, 2), 0],
        "strides": [2, 1],
    }
    first = rng.choice([net.Conv, net.ConvTranspose])(
        x, net.normal(2, 2, 3, 1), net.normal(2), **settings
    )
    y = net.Mul(net.LeakyRelu(first), net.normal(2, 1, 1))
    return first, [net.MaxPool(net.Add(y, first), kernel_shape=[3, 1]), y]


def pixels(net, rng, channels):
    x = integers(net, (rng.randint(1, 2), channels, *sizes(rng, 2, 5, 9)), 0, 256, dtype=np.uint8)
    return net.DequantizeLinear(x, 1 / 255, np.uint8(0))


def first_layer(net, rng, x, is_padded):
    padding = rng.choice([{"pads": sizes(rng, 4, 0, 2)}, {"auto_pad": "SAME_LOWER"}])
    constants = [net.normal(8, 3, *sizes(rng, 2, 1, 3)), net.normal(8)][: rng.randint(1, 2)]
    return net.Conv(x, *constants, strides=sizes(rng, 2, 1, 2), **padding if is_padded else {})


def colours_into_first_weights(net, rng):
    channels, has_mean = rng.choice([3, 4]), rng.random() < 0.5
    x = net.Conv(
        pixels(net, rng, channels), net.normal(3, channels, 1, 1), net.normal(3) * has_mean
    )
    return first_layer(net, rng, x, not has_mean)


def fourth_channel(net, rng):
    x = pixels(net, rng, channels := rng.choice([3, 4]))
    if channels == 4 or rng.random() < 0.5:
        x = net.Conv(x, net.normal(3, channels, 1, 1), net.normal(3))
    return first_layer(net, rng, x, True)


def colours_into_last_weights(net, rng):
    x, block = net.input((1, 5, *sizes(rng, 2, 3, 6))), rng.randint(1, 3)
    if rng.random() < 0.5:
        y = net.Conv(x, net.normal(3 * block**2, 5, 3, 3), net.normal(3 * block**2), pads=[1] * 4)
    else:
        y = net.ConvTranspose(x, net.normal(5, 3 * block**2, 2, 2), strides=[2, 2])
    if block > 1:
        y = net.DepthToSpace(y, blocksize=block, mode=rng.choice(["CRD", "DCR"]))
    return net.Conv(y, net.normal(3, 3, 1, 1), net.normal(3))


def table_in_tiles(net, rng):
    ids = integers(net, sizes(rng, rng.randint(0, 2)), -4096, 4096)
    return net.Gather(net.normal(4096, 64), ids)


def log_with_its_floor(net, rng):
    power = net.Relu(net.input())
    floor = rng.choice([1e-10, 1e-6])
    return net.Log(net.Max(power, floor) if rng.random() < 0.5 else net.Add(power, floor))


def below_every_score(net, rng):
    scores = np.where(net.normal(4, 8) > 0, net.normal(4, 8, scale=1000), -np.inf)
    return net.Equal(*rng.sample([net.input(value=scores), net.constant(-np.inf)], 2))


def smaller_divisor(net, rng):
    divisors = net.normal(4, 1, scale=rng.choice([1e-3, 3e4]))
    return net.Div(net.input(), net.input(name="by", value=divisors))


def divide_the_sizes(net, rng):
    dtype, most = rng.choice([(np.int32, 10**9), (np.int64, 10**12), (np.int64, 9)])
    divisors = net.random.choice([-4096, -7, -1, 1, 4], 32).astype(dtype)
    return net.Div(integers(net, 32, -most, most, dtype=dtype), divisors)


def centre_then_scale(net, rng):
    x = net.input(sizes(rng, 4, 2))
    return net.MeanVarianceNormalization(x, axes=rng.choice([[0, 2, 3], [1, 2, 3], [2, 3]]))


def pool_as_reduction(net, rng):
    shape = sizes(rng, rng.randint(3, 5), 2)
    op_type = rng.choice(["AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"])
    window = {} if "Global" in op_type else {"kernel_shape": shape[2:]}
    return getattr(net, op_type)(net.input(shape), **window)


def without_empty_parts(net, rng):
    x = net.Relu(net.input())
    nothing = net.Gather(x, ints())
    joined = net.Concat(nothing, *[x] * rng.randint(1, 2), axis=0)
    return rng.choice([nothing, joined]), [joined]


def sample_then_convolve(net, rng):
    (batch, group, planes), kernel, pads = (
        sizes(rng, 3, 1, 2),
        sizes(rng, 2, 1, 3),
        sizes(rng, 4, 0, 1),
    )
    size, strides, dilations = (
        np.array(sizes(rng, 2, 5, 7)),
        sizes(rng, 2, 1, 2),
        sizes(rng, 2, 1, 2),
    )
    reach = (np.array(kernel) - 1) * dilations + 1
    result, taps = (size + pads[:2] + pads[2:] - reach) // strides + 1, np.prod(kernel)
    offsets = net.input(name="by", value=net.normal(batch, 2 * planes * taps, *result, scale=2))
    extras = [net.normal(2 * group), net.input((batch, planes * taps, *result), "mask")]
    settings = {"pads": pads, "strides": strides, "dilations": dilations, "group": group}
    x, weight = net.input((batch, 4, *size)), net.normal(2 * group, 4 // group, *kernel)
    given = extras[: rng.randint(0, 2)]
    return net.DeformConv(x, weight, offsets, *given, offset_group=planes, **settings)


def unrolled_loop(net, rng):
    steps, is_scan, body = rng.randint(1, 5), rng.random() < 0.5, Net(prefix="body/")
    sequence, start = net.input((steps, 4)), net.input((4,), "start")
    if not is_scan:
        index = body.input(name="index", value=np.array(0))
        going = body.Identity(body.input(name="going", value=np.array(True)))
    state = body.input((4,), "state")
    item = body.input((4,), "item") if is_scan else body.Gather(sequence, index)
    following = body.Tanh(body.Add(body.dense(state, 4), item))
    graph = body.graph(*[] if is_scan else [going])
    for name in (following, body.Neg(following)):
        graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [4]))
    graph.node.append(body.nodes[-1])
    if is_scan:
        outputs = net.Scan(start, sequence, body=graph, num_scan_inputs=1, outputs=2)
    else:
        outputs = net.Loop(np.array(steps), np.array(True), start, body=graph, outputs=2)
    return outputs[0], outputs


def rows_as_image(net, rng):
    x = net.input(rng.choice([(256, 8), (1, 384, 8), (2, 192, 8)]))
    anchor = net.dense(x, 8)
    hidden = net.Gelu(net.Add(anchor, net.normal(*rng.choice([(8,), (1, 8)]))))
    y = net.Add(net.dense(net.Mul(hidden, anchor), 8), x)
    return anchor, [net.Softmax(y, axis=0), hidden]


def alone_on_fewer_axes(net, rng):
    x, kind = net.input([rng.randint(1, 2), 4, *sizes(rng, 3, 3, 6)]), rng.randrange(6)
    if kind == 0:
        norm, count = rng.choice([(net.InstanceNormalization, 2), (net.BatchNormalization, 4)])
        return norm(x, *(abs(net.normal(4)) for _ in range(count)))
    if kind == 1:
        return net.GroupNormalization(x, net.normal(4), net.normal(4), num_groups=2)
    if kind == 2:
        pads = ints(0, 0, *sizes(rng, 3, 0, 2), 0, 0, *sizes(rng, 3, 1, 2))
        return net.Pad(x, pads, 1.5, mode=rng.choice(["constant", "edge", "reflect"]))
    if kind == 3:
        windows = {"kernel_shape": sizes(rng, 3, 2, 3), "strides": sizes(rng, 3, 1, 2)}
        return rng.choice([net.AveragePool, net.MaxPool])(x, pads=sizes(rng, 6, 0, 1), **windows)
    modes = {"mode": rng.choice(["nearest", "linear"])}
    modes["coordinate_transformation_mode"] = rng.choice(["half_pixel", "align_corners"])
    if kind == 4:
        return net.Resize(x, "", "", ints(*net.feed[x].shape[:2], *sizes(rng, 3, 7, 9)), **modes)
    return net.Resize(x, "", np.float32([1, 1, *rng.choices([0.7, 1.5, 2], k=3)]), **modes)


def sample_every_plane(net, rng):
    batch, reach = rng.randint(1, 2), rng.choice([1, 1.5, 4])
    grid = np.float32(net.random.uniform(-reach, reach, (batch, *sizes(rng, 3, 2), 3)))
    x = net.input((batch, rng.randint(1, 3), *sizes(rng, 3, 2, 5)))
    settings = {"mode": rng.choice(["linear", "linear", "nearest"])}
    settings["padding_mode"] = rng.choice(["zeros", "border", "reflection"])
    grid = net.input(name="grid", value=grid)
    return net.GridSample(x, grid, align_corners=rng.randint(0, 1), **settings)


gather_the_corners = sample_every_plane


def write_by_slices(net, rng):
    shape, reduction = sizes(rng, rng.randint(2, 5), 2, 5), rng.choice(["none", "none", "add"])
    x = net.input(shape) if rng.random() < 0.7 else np.zeros(shape, np.float32)
    box = [np.arange(n)[rng.randint(0, 1) :: rng.choice([1, 1, 2])] - n * (n == 3) for n in shape]
    if rng.random() < 0.3:
        axis = rng.randrange(len(shape))
        line = box[axis].reshape([-1] + [1] * (len(shape) - axis - 1))
        indices = np.broadcast_to(line, [*shape[:axis], line.size, *shape[axis + 1 :]])
        updates = net.input(indices.shape, "new")
        return net.ScatterElements(x, indices, updates, axis=axis, reduction=reduction)
    depth = rng.randint(1, len(shape))
    indices = np.stack(np.meshgrid(*box[:depth], indexing="ij"), axis=-1)
    if rng.random() < 0.3:
        indices = net.random.permutation(indices.reshape(-1, depth))[:5]
    updates = net.input((*indices.shape[:-1], *shape[depth:]), "new")
    y = net.ScatterND(x, indices, updates, reduction=reduction)
    return y, [net.ScatterND(y, ints([0]), net.input((1, *shape[1:]), "first"))]


def scatter_by_comparing(net, rng):
    shape, points = sizes(rng, rng.randint(1, 4), 2), rng.randint(1, 9)
    x, reduction = net.input(shape), rng.choice(["add", "add", "max", "min"])
    if rng.random() < 0.3:
        limits = np.array(shape[: rng.randint(1, len(shape))])
        indices = integers(net, (points, len(limits)), -limits, limits)
        updates = net.input((points, *shape[len(limits) :]), "new")
        return net.ScatterND(x, indices, updates, reduction=reduction)
    axis = rng.randrange(len(shape))
    full = [*shape[:axis], points, *shape[axis + 1 :]]
    few = [size if each == axis else rng.choice([1, size]) for each, size in enumerate(full)]
    indices = net.Expand(integers(net, few, -shape[axis], shape[axis]), ints(*full))
    return net.ScatterElements(x, indices, net.input(full, "new"), axis=axis, reduction=reduction)


def sum_by_cell(net, rng):
    cells, points = rng.randint(2, 200), rng.choice([5, 400])
    places, updates = net.random.integers(0, cells, (points, 1)), net.input((points, 3), "new")
    x = net.input((cells, 3)) if rng.random() < 0.5 else np.zeros((cells, 3), np.float32)
    if rng.random() < 0.5:
        return net.ScatterND(x, places, updates, reduction="add")
    return net.ScatterElements(x, places.repeat(3, axis=1), updates, reduction="add")


def unpool_by_comparing(net, rng):
    count, size = rng.randint(1, 3), rng.randint(2, 3)
    shape = [rng.randint(1, 2), 2, *sizes(rng, count, 5, 8)]
    x = net.Relu(net.input(shape))  # for its ties
    windows = {"kernel_shape": [size] * count, "strides": [rng.randint(2, size)] * count}
    windows["pads"] = [rng.randint(0, 1)] * (2 * count)
    pooled, indices = net.MaxPool(x, outputs=2, **windows)
    values = rng.choice([pooled, net.Add(pooled, 1.0)])
    if rng.random() < 0.5:
        y = net.MaxUnpool(values, indices, ints(*shape), **windows)
    else:  # as PyTorch exports it, with indices that count within each plane
        _, own = net.MaxPool(x, kernel_shape=[1] * count, outputs=2)
        starts = net.Slice(own, ints(*[0] * count), ints(*[1] * count), ints(*range(2, 2 + count)))
        flat = (net.Reshape(each, ints(0, 0, -1)) for each in (net.Sub(indices, starts), values))
        zeros = np.zeros((*shape[:2], np.prod(shape[2:])), np.float32)
        y = net.ScatterElements(zeros, *flat, axis=2)
    return rng.choice([pooled, y]), [y]


def divide_by_two_roots(net, rng):
    signs = np.float32([[rng.choice([-1, 1])] for _ in range(4)])
    divisor = net.input(name="divisor", value=signs * 10 ** np.float32(rng.uniform(-3, 7)))
    return net.Div(net.dense(net.input()), divisor)
