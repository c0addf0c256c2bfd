"""Inject faults into random graphs through the Target protocol, and count those that are caught.

The long run, on the real plugin: python -m tests.support.injection [FAULTS] [RIGHT_RUNS]
"""

import random
import sys
import tempfile
from collections import Counter
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from itertools import chain, count, islice
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnx_inlay as inlay
from tests.support import stock
from tests.support.cpu_target import without_children
from tests.support.nets import Net
from tests.support.quantising import quantise

SHAPE = (16, 32)
KINDS = ("channel", "border", "constant", "index", "zeros", "swap")
QUICK = {"cache": False, "jobs": 1, "speed": "off"}
STEPS = [
    lambda net, x, y: net.dense(x, 32),
    lambda net, x, y: net.Add(net.dense(x, 32), net.normal(32, scale=0.2)),
    lambda net, x, y: net.Add(x, net.Mul(net.dense(y, 32), 0.03)),  # a small residual branch
    lambda net, x, y: net.Mul(net.Tanh(x), y),
    lambda net, x, y: net.Mul(net.Sigmoid(x), x),
    lambda net, x, y: net.Max(x, y),
    lambda net, x, y: net.Relu(x),
    lambda net, x, y: net.Gelu(x),
    lambda net, x, y: net.Mul(net.Softmax(x), 8.0),
    lambda net, x, y: net.LayerNormalization(x, 1 + net.normal(32, scale=0.1)),
    lambda net, x, y: net.Sub(x, net.ReduceMean(y, np.array([0]))),
    lambda net, x, y: net.Reshape(net.Transpose(x), np.array(SHAPE)),
    lambda net, x, y: net.Reshape(
        net.Conv(
            net.Reshape(x, np.array([1, 8, 8, 8])), net.normal(8, 8, 3, 3, scale=0.12), pads=[1] * 4
        ),
        np.array(SHAPE),
    ),
]
ENDINGS = [
    lambda net, x: x,
    lambda net, x: net.Concat(net.Mul(net.Sigmoid(net.input(SHAPE, "boxes")), 640.0), x, axis=1),
    lambda net, x: net.Add(x, net.input(name="bias", value=_mask(net))),
    lambda net, x: net.Softmax(net.Add(x, net.input(name="bias", value=_mask(net)))),
    lambda net, x: net.ArgMax(net.dense(x, 32), axis=1),
]


def _mask(net):
    return np.float32(np.where(net.random.random(SHAPE) < 0.3, -1e4, 0))


def random_model(seed, folder):
    """Returns its path and a feed. One in four is quantised, with 8 or 16 bits."""
    rng, net = random.Random(seed), Net(seed)
    values = [net.input(SHAPE), net.input(SHAPE, "y")]
    for _ in range(rng.randint(3, 10)):
        values.append(rng.choice(STEPS)(net, values[-1], rng.choice(values[:-1])))
    path = net.save(folder, rng.choice(ENDINGS)(net, values[-1]))
    if rng.random() < 0.25:
        path = quantise(path, folder / "quantised.onnx", [net.feed], rng.choice([8, 16]))
    return path, net.feed


class Fault:
    """A `tamper` that spoils one value, in whatever model computes it.

    The result of a Q node is spoilt as a float, and quantised again.
    """

    def __init__(self, name, example, kind, seed):
        self.name, self.kind, self.injected = name, kind, False
        rng, flat = np.random.default_rng(seed), np.arange(example.size).reshape(example.shape)
        self._shape, self._order = example.shape, flat.copy()
        self._factor = np.ones_like(example)
        axis = max(range(example.ndim), key=lambda axis: example.shape[axis] + rng.random())
        order, factor = (np.moveaxis(array, axis, 0) for array in (self._order, self._factor))
        one, other = rng.choice(len(order), 2, replace=False)
        if kind == "channel":
            factor[one] = -1
        elif kind == "border":
            factor[-1] = 0
        elif kind == "constant":
            factor *= np.asarray(
                rng.choice([0.5, 0.9, 1.1, 2]) if example.dtype.kind == "f" else 2, example.dtype
            )
        elif kind == "index":
            order[:] = np.roll(order, 1, axis=0)
        elif kind == "zeros":
            factor[:] = 0
        else:
            order[[one, other]] = order[[other, one]]

    def __call__(self, model):
        graph = model.graph
        for node in [node for node in graph.node if self.name in node.output]:
            self.injected, node.output[0] = True, "fault/right"
            constants = {"flat": np.array([-1]), "order": self._order, "factor": self._factor}
            graph.initializer.extend(
                numpy_helper.from_array(v, f"fault/{k}") for k, v in constants.items()
            )
            steps = [("Reshape", "fault/flat"), ("Gather", "fault/order"), ("Mul", "fault/factor")]
            if node.op_type == "QuantizeLinear":
                scale = node.input[1:]
                steps = [("DequantizeLinear", *scale), *steps, ("QuantizeLinear", *scale)]
            names = ["fault/right", *(f"fault/{n}" for n in range(len(steps) - 1)), self.name]
            for n, (op_type, *operands) in enumerate(steps):
                graph.node.append(helper.make_node(op_type, [names[n], *operands], [names[n + 1]]))


class TamperedQnn(inlay.Qnn):
    def __init__(self, tamper=None):
        super().__init__("SM8750")
        self.tamper = tamper

    def build(self, piece, output):
        model = onnx.load_from_string(piece.model)
        if self.tamper:
            self.tamper(model)
        return super().build(piece._replace(model=model.SerializeToString()), output)


def changes(expected, actual):
    """A label differs, or a number by more than 1% and 0.01."""
    return not np.allclose(actual, expected, rtol=0.01, atol=0.01)


def try_a_fault(seed, folder, make_target):
    """Was it caught, missed or inconclusive? None if it changes no output, or was never built."""
    path, feed = random_model(seed, folder)
    rng, model = random.Random(-seed), onnx.load(path)
    quantisers = [node for node in model.graph.node if node.op_type == "QuantizeLinear"]
    nodes = quantisers or model.graph.node
    node = nodes[-1] if rng.random() < 0.3 else rng.choice(nodes)
    probe = onnx.load(path)
    probe.graph.output.add(name=node.input[0] if quantisers else node.output[0])
    expected, example = stock.on_cpu(probe.SerializeToString(), feed, level=0)
    fault = Fault(node.output[0], example, KINDS[seed % len(KINDS)], seed)
    fault(model)
    if not changes(expected, stock.on_cpu(model.SerializeToString(), feed, level=0)[0]):
        return None
    fault.injected = False
    options = {"inputs": feed, "strict": True, "rewrite": False, **QUICK}
    try:
        inlay.compile(path, folder / "out.onnx", make_target(tamper=fault), **options)
        outcome = "missed"
    except inlay.VerificationError as error:
        if is_refused(error):
            return None
        outcome = "inconclusive" if "is inconclusive" in str(error) else "caught"
    return f"{'quantised' if quantisers else 'float'} {outcome}" if fault.injected else None


def try_a_right_run(seed, folder, make_target):
    path, feed = random_model(seed, folder)
    kind = "quantised" if path.stem == "quantised" else "float"
    try:
        plan = inlay.compile(path, folder / "out.onnx", make_target(), inputs=feed, **QUICK)
    except inlay.VerificationError as error:
        return f"{kind} with a ruinous scale" if is_refused(error) else f"{kind} failed: {error}"
    faults = [repair.fault for repair in plan.repairs]
    if not faults:
        return f"{kind} {plan.verification.status}"
    if all("building it failed" in fault for fault in faults):
        return f"{kind} unbuildable"
    is_hazard = all(fault.startswith("with ") for fault in faults)
    return f"{kind} {'with a hazard' if is_hazard else 'repaired'}: {plan.repairs[0]}"


def is_refused(error):
    return "is wrong on any device" in str(error)


def _trial(function, seed):
    with tempfile.TemporaryDirectory() as name, without_children():
        return function(seed, Path(name), TamperedQnn)


def results(function, seeds):
    """The plugin shares a trial's process, so a crash ends that trial. It is not counted."""
    pool = ProcessPoolExecutor(1)
    for seed in seeds:
        try:
            yield seed, pool.submit(_trial, function, seed).result()
        except BrokenProcessPool:
            pool = ProcessPoolExecutor(1)
            print(f"crashed: seed {seed}", flush=True)
    pool.shutdown()


def main(faults=500, right_runs=300):
    faulty = (trial for trial in results(try_a_fault, count()) if trial[1])
    right = results(try_a_right_run, count(10_000))
    tally = Counter()
    for seed, outcome in chain(islice(faulty, faults), islice(right, right_runs)):
        tally[outcome.partition(":")[0]] += 1
        if not outcome.endswith(("caught", "verified")):
            print(f"seed {seed}, {KINDS[seed % len(KINDS)]}: {outcome}", flush=True)
    print(dict(sorted(tally.items())))
    return (
        tally["float missed"] + tally["quantised missed"] > faults / 100 or tally["float repaired"]
    )


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
