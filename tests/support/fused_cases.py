"""For each fused op, a function of its name that builds a random model, as in `rule_cases`.

It returns the outputs. Where the CPU has no kernel, it returns them with their values by NumPy.
"""

# ruff: noqa: N802

import math

import numpy as np

from tests.support.rule_cases import MS, integers, sizes


def _mask(net, rng, batch, length, keys):
    kind = rng.choice(["none", "ends", "both ends", "keys", "rows"])
    if kind == "none":
        return ""
    ends = net.random.integers(2, keys + 1, batch)
    value = {
        "ends": ends,
        "both ends": np.concatenate([ends, ends // 3]),
        "keys": net.random.integers(0, 3, (batch, keys)) * (net.normal(batch, 1) > -0.5),
        "rows": net.random.integers(0, 2, (batch, length, keys)),
    }[kind]
    return net.input(name="mask", value=np.int32(value))


def Attention(net, rng):
    (batch, heads, length), earlier = sizes(rng, 3, 2), rng.choice([0, 0, 3])
    widths = [heads * 4] * 2 + [heads * (4 if earlier else rng.choice([4, 6]))]
    x, keys = net.input((batch, length, heads * 4)), length + earlier
    weights = net.normal(heads * 4, sum(widths), scale=0.4), net.normal(sum(widths))
    mask = _mask(net, rng, batch, length, keys)
    past = net.input((2, batch, heads, earlier, 4), "past") if earlier else ""
    extra = net.input((1, heads, length, keys), "extra") if rng.random() < 0.3 and not past else ""
    settings = {"unidirectional": rng.randint(0, 1), "scale": rng.choice([0.0, 0.2])}
    settings |= {"num_heads": heads, "qkv_hidden_sizes": widths, "outputs": 1 + bool(past)}
    return net.Attention(x, *weights, mask, past, extra, **settings, **MS)


def MultiHeadAttention(net, rng):
    (batch, heads, length), kind = sizes(rng, 3, 2), rng.choice(["plain", "cache", "cross"])
    query, earlier = net.input((batch, length, heads * 4)), 3 * (kind == "cache")
    shape = (batch, heads, length, 4) if kind == "cross" else (batch, length, heads * 4)
    parts = [net.input(shape, name) for name in "kv"]
    bias = net.normal(heads * 12) if rng.random() < 0.5 else ""
    mask = _mask(net, rng, batch, length, length + earlier)
    if mask and net.feed[mask].shape == (2 * batch,):
        mask = ""
    caches = [net.input((batch, heads, earlier, 4), name) for name in "KV" if earlier]
    settings = {"unidirectional": rng.randint(0, 1), "mask_filter_value": rng.choice([-3.0, -1e30])}
    settings |= {"num_heads": heads, "outputs": 1 + len(caches)}
    return net.MultiHeadAttention(query, *parts, bias, mask, "", *caches, **settings, **MS)


def packed_heads(net, rng):
    """As the optimiser writes a diffusion model's attention."""
    batch, heads, length = sizes(rng, 3, 2)
    packed = net.normal(batch, length, heads, 3, 4)
    if rng.random() < 0.5:
        given = [net.input(value=packed)]
    else:
        query = net.input(value=packed[..., 0, :].reshape(batch, length, -1))
        given = [query, net.input(name="kv", value=packed[..., 1:, :].copy())]
    query, key, value = packed.transpose(3, 0, 2, 1, 4)
    result = _softmax(query @ key.swapaxes(2, 3) / 2, 3) @ value
    y = net.MultiHeadAttention(*given, num_heads=heads, **MS)
    return {y: result.swapaxes(1, 2).reshape(batch, length, -1)}


def _int8(net, *shape):
    return net.random.integers(-60, 60, shape).astype(np.int8)


def QAttention(net, rng):
    batch, heads, length = sizes(rng, 3, 2)
    x, scale, zero = net.DynamicQuantizeLinear(net.input((batch, length, heads * 4)), outputs=3)
    weights = _int8(net, heads * 4, heads * 12), net.normal(heads * 12)
    mask = integers(net, batch, 1, length + 1, dtype=np.int32)
    return net.QAttention(x, *weights, scale, 0.01, mask, zero, np.int8(0), num_heads=heads, **MS)


def _tokens(net, rng):
    shape = sizes(rng, 2, 2, 6)
    ids, segments = (
        integers(net, shape, 0, high, name, np.int32) for name, high in (("ids", 20), ("kinds", 2))
    )
    mask = np.arange(shape[1]) < net.random.integers(1, shape[1] + 1, (shape[0], 1))
    return ids, segments, net.input(name="mask", value=np.int32(mask))


def EmbedLayerNormalization(net, rng):
    ids, segments, mask = _tokens(net, rng)
    segments, kinds = rng.choice([("", ""), (segments, net.normal(2, 8))])
    tables = net.normal(20, 8), net.normal(9, 8), kinds, net.normal(8), net.normal(8)
    places = rng.choice(["", net.random.integers(0, 9, net.feed[ids].shape, np.int32)])
    mask = rng.choice([mask, mask, ""])
    return net.EmbedLayerNormalization(ids, segments, *tables, mask, places, outputs=3, **MS)


def QEmbedLayerNormalization(net, rng):
    ids, segments, mask = _tokens(net, rng)
    shapes = (20, 8), (9, 8), (2, 8), (8,), (8,)
    tables = [net.random.integers(0, 255, shape).astype(np.uint8) for shape in shapes]
    scales = [rng.uniform(0.01, 0.03) for _ in shapes]
    zeros = [np.uint8(rng.randint(100, 150)) for _ in shapes]
    given = ids, segments, *tables, mask, *scales, *zeros
    return net.QEmbedLayerNormalization(*given, outputs=2, **MS)


def DynamicQuantizeMatMul(net, rng):
    scale = rng.choice([0.01, abs(net.normal(5))])
    extras = [np.zeros(np.shape(scale), np.int8), net.normal(5)][: rng.randint(0, 2)]
    return net.DynamicQuantizeMatMul(net.input((2, 3, 8)), _int8(net, 8, 5), scale, *extras, **MS)


def MatMulIntegerToFloat(net, rng):
    x, scale, zero = net.DynamicQuantizeLinear(net.input((2, 3, 8)), outputs=3)
    extras = [zero, np.int8(3), net.normal(5)][: rng.randint(1, 3)]
    return net.MatMulIntegerToFloat(x, _int8(net, 8, 5), scale, 0.01, *extras, **MS)


def FusedConv(net, rng):
    net.opset = rng.choice([10, 17])
    numbers = {"Relu": [], "Sigmoid": [], "Clip": [-0.5, 1.0], "HardSigmoid": [0.3, 0.4]}
    kind = rng.choice([*numbers, "LeakyRelu"])
    settings = {"activation_params": own} if (own := numbers.get(kind, [0.2])) else {}
    x, weight = net.input((1, 4, 6, 6)), net.normal(4, 2, 3, 3)
    extras = [net.normal(4), net.input((1, 4, 6, 6), "z")][: rng.randint(0, 2)]
    return net.FusedConv(
        x, weight, *extras, activation=kind, group=2, pads=[1] * 4, **settings, **MS
    )


def FusedGemm(net, rng):
    settings = rng.choice(
        [{"activation": "Tanh"}, {"activation": "LeakyRelu", "activation_alpha": 0.3}]
    )
    settings |= {"transB": rng.randint(0, 1), "alpha": rng.random()}
    return net.FusedGemm(net.input((3, 5)), net.normal(5, 5), net.normal(5), **settings, **MS)


def FusedMatMul(net, rng):
    names = ["transA", "transB", "transBatchA", "transBatchB"]
    settings = {name: rng.randint(0, 1) for name in names} | {"alpha": rng.choice([1.0, 0.3])}
    shape = [3] * rng.randint(3, 4)
    return net.FusedMatMul(net.input(shape), net.input(shape, "b"), **settings, **MS)


def TransposeMatMul(net, rng):
    settings = {"transA": rng.randint(0, 1), "transB": rng.randint(0, 1)}
    return net.TransposeMatMul(net.input((2, 4, 4)), net.normal(4, 4), **settings, **MS)


def QuickGelu(net, rng):
    return net.QuickGelu(net.input(), alpha=rng.choice([1.0, 1.702]), **MS)


def _softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def _by_groups(x, gamma, beta, groups, activation):
    """With the channels last."""
    grouped = x.reshape(len(x), -1, groups, x.shape[3] // groups)
    centred = grouped - grouped.mean((1, 3), keepdims=True)
    y = (centred / np.sqrt(grouped.var((1, 3), keepdims=True) + 1e-3)).reshape(x.shape)
    y = y * gamma + beta
    return y / (1 + np.exp(-y)) if activation else y


def GroupNorm(net, rng):
    x, weights = net.normal(*sizes(rng, 3, 2), 6), (net.normal(6), net.normal(6))
    groups, activation, is_last = rng.choice([1, 2, 3]), rng.randint(0, 1), rng.randint(0, 1)
    order = [0, 1, 2, 3] if is_last else [0, 3, 1, 2]
    settings = {"groups": groups, "activation": activation, "channels_last": is_last}
    y = net.GroupNorm(net.input(value=x.transpose(order)), *weights, epsilon=1e-3, **settings, **MS)
    return {y: _by_groups(x, *weights, groups, activation).transpose(order)}


def SkipGroupNorm(net, rng):
    x, (gamma, beta, bias) = net.normal(2, 3, 4, 6), net.normal(3, 6)
    skip = net.normal(*rng.choice([x.shape, (2, 1, 1, 6), (2, 6)]))
    given = net.input(value=x), gamma, beta, net.input(name="skip", value=skip), bias
    y, total = net.SkipGroupNorm(*given, groups=2, activation=1, epsilon=1e-3, outputs=2, **MS)
    summed = x + bias + (skip if skip.ndim == 4 else skip[:, None, None])
    return {y: _by_groups(summed, gamma, beta, 2, 1), total: summed}


def BiasAdd(net, rng):
    (x, skip), bias = net.normal(2, *sizes(rng, 2), 6), net.normal(6)
    y = net.BiasAdd(net.input(value=x), bias, net.input(name="skip", value=skip), **MS)
    return {y: x + bias + skip}


def BiasSplitGelu(net, rng):
    x, bias = net.normal(*sizes(rng, 2), 12), net.normal(12)
    left, right = np.split(x + bias, 2, axis=2)
    gate = right * (1 + np.vectorize(math.erf)(right / 2**0.5)) / 2
    return {net.BiasSplitGelu(net.input(value=x), bias, **MS): left * gate}


def BiasSoftmax(net, rng):
    x, bias, axis = net.normal(2, 3, 4, 5), net.normal(2, 1, 4, 5), rng.choice([2, 3, -1])
    y = net.BiasSoftmax(net.input(value=x), bias, axis=axis, is_inner_broadcast=1, **MS)
    return {y: _softmax(x + bias, tuple(range(axis % 4, 4)))}


def GemmFastGelu(net, rng):
    x, weight, bias = net.normal(*sizes(rng, 2), 6), net.normal(6, 5), net.normal(5)
    u = x @ weight + bias
    expected = u * (1 + np.tanh((2 / np.pi) ** 0.5 * (u + 0.044715 * u**3))) / 2
    return {net.GemmFastGelu(net.input(value=x), weight, bias, **MS): expected}


def NhwcConv(net, rng):
    x, weight, bias = net.normal(1, 7, 8, 3), net.normal(4, 2, 3, 3), net.normal(4)
    step = rng.randint(1, 2)
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 3), (1, 2))[:, ::step, ::step]
    y = net.NhwcConv(net.input(value=x), weight, bias, strides=[step] * 2, **MS)
    return {y: np.einsum("nyxchw,mhwc->nyxm", windows, weight) + bias}


def RelativePositionBias(net, rng):
    length, both_ways, table = rng.randint(2, 40), rng.randint(0, 1), net.normal(3, 16)

    def bucket(offset):
        count, distance = (8, abs(offset)) if both_ways else (16, max(-offset, 0))
        if distance >= count // 2:
            share = math.log(distance / (count // 2)) / math.log(30 / (count // 2))
            distance = min(count // 2 + int(share * (count // 2)), count - 1)
        return distance + 8 * (both_ways and offset > 0)

    buckets = [[bucket(key - query) for key in range(length)] for query in range(length)]
    given = table.reshape(16, 3), net.input(value=np.array(length)), "x"
    y = net.RelativePositionBias(*given, max_distance=30, is_bidirectional=both_ways, **MS)
    return {y: table[None, :, np.array(buckets)]}
