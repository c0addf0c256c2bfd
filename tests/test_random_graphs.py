"""Random float and QDQ graphs on the real plugin. INLAY_RANDOM_GRAPHS sets how many."""

import os
import random

import numpy as np
import pytest

from tests.support.compiling import compiled
from tests.support.nets import Net

pytestmark = pytest.mark.plugin

COUNT = int(os.environ.get("INLAY_RANDOM_GRAPHS", 8))
ONCE_FAILED = [33]  # the search tries a part of which the plugin takes nothing

# Each keeps the shape [4, 64], and keeps values small enough for 16 bits.
STEPS = [
    lambda net, x, y: net.dense(x),
    lambda net, x, y: net.Add(net.dense(x), net.normal(64, scale=0.2)),
    lambda net, x, y: net.Mul(net.Add(x, y), 0.6),
    lambda net, x, y: net.Mul(net.Tanh(x), y),
    lambda net, x, y: net.Max(x, y),
    lambda net, x, y: net.Where(net.Greater(net.input(name=f"c{len(net.nodes)}"), 0.0), x, y),
    lambda net, x, y: net.LeakyRelu(x),
    lambda net, x, y: net.Sigmoid(x),
    lambda net, x, y: net.Mul(net.Softmax(net.Mul(x, 0.5)), 16.0),
    lambda net, x, y: net.Reshape(net.Transpose(x), np.array([4, 64])),
    lambda net, x, y: net.Concat(
        net.Split(x, np.array([24, 40]), axis=1, outputs=2)[1],
        net.Slice(y, *np.array([[0], [24], [1]])),
        axis=1,
    ),
    lambda net, x, y: net.Flatten(net.conv(net.Reshape(x, np.array([4, 4, 4, 4])), 4, 4)),
    lambda net, x, y: net.gelu(x),
    lambda net, x, y: net.gelu(x, 0.7),
    lambda net, x, y: net.hard_swish(x),
    lambda net, x, y: net.blocker(x),
    lambda net, x, y: net.Trilu(x),
    lambda net, x, y: net.Mul(x, net.Cosh(net.ReduceMin(net.Tanh(y)))),
]
FLOAT_STEPS = [lambda net, x, y: net.layer_norm(x)]
QDQ_STEPS = [
    lambda net, x, y: net.lpbq_matmul(x),
    lambda net, x, y: net.lpbq_matmul(x, from_float=True),
    lambda net, x, y: net.lpbq_gemm(x),
]


@pytest.mark.parametrize(
    "seed",
    [
        0,
        1,
        *(
            pytest.param(n, marks=pytest.mark.slow)
            for n in sorted({*range(2, COUNT), *ONCE_FAILED})
        ),
    ],
)
def test_a_random_graph_compiles_to_what_the_cpu_computes(tmp_path, seed):
    rng, quantised = random.Random(seed), seed % 2
    net = Net(seed, opset=21 if quantised else 14)
    values = [net.input(), net.input(name="y")]
    for _ in range(rng.randint(3, 12)):
        step = rng.choice(STEPS + (2 * QDQ_STEPS if quantised else FLOAT_STEPS))
        value = step(net, rng.choice(values[-2:]), rng.choice(values))
        values.append(net.qdq(value) if quantised and rng.random() < 0.7 else value)
    outputs = dict.fromkeys([values[-1], values[-2], rng.choice(values[2:])])
    plan = compiled(net.save(tmp_path, *outputs), net.feed, least_snr=30)
    assert [node.name for node in plan.nodes] == [node.name for node in net.nodes]
    partition = {node.name: node.partition for node in plan.nodes}
    for fusion in plan.fusions:
        assert fusion.status == "demoted" or len({partition[name] for name in fusion.nodes}) == 1
