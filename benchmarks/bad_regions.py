"""Sweep the kernels, and hold `targets/qnn/bad_regions.py` against them.

Run: python -m benchmarks.bad_regions

A unary op gets every normal fp16 input. A binary or integer op gets a grid of sizes and signs. Sin
and Cos are left out, as rounding their input ruins them before the kernel does.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from onnx_inlay.targets.qnn.bad_regions import BAD_REGIONS
from tests.support import stock
from tests.support.nets import Net

UNARY = """
    Abs Atan Ceil Elu Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Log Neg Reciprocal Relu Round
    Selu Sigmoid Sign Softplus Sqrt Tanh
"""
BINARY = "Add Div Equal Greater Less Max Min Mul Sub"
SHARE, FLOOR = 0.03, 0.03
"""A result is wrong if it is off by more than this share of itself, and this much besides."""


def sizes(octaves, dtype):
    positive = np.unique(np.outer(2.0**octaves, [1, 1.37]).astype(dtype))
    return np.concatenate([-positive[::-1], positive])


def cases(stride):
    """Ops with their inputs. A scalar is a constant, for which the NPU has other kernels."""
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    every = np.append(every[np.isfinite(every) & (abs(every) >= 2.0**-14)][::stride], np.float32(0))
    floats = sizes(np.arange(-14, 16), np.float16).astype(np.float32)
    integers = sizes(np.arange(15), np.int32)
    yield from ((op_type, [every]) for op_type in UNARY.split())
    for op_type in BINARY.split():
        yield from ((op_type, np.meshgrid(values, values)) for values in (floats, integers))
        yield from (
            (op_type, [values, values.dtype.type(n)])
            for values in (floats, integers)
            for n in (7, 8)
        )
    yield "Pow", np.meshgrid(floats[floats > 0], floats)
    yield "Mod", [integers, np.int32(7)]
    yield "OneHot", [np.arange(-40, 40), np.int64(16), np.float32([0, 1])]


def differences(folder, stride=1):
    """What the table gets wrong: errors outside its regions, and regions with none."""
    net, swept, outputs = Net(), list(cases(stride)), []
    for index, (op_type, operands) in enumerate(swept):
        given = (
            net.input(name=f"{index}.{slot}", value=x) if x.size > 2 else x
            for slot, x in enumerate(operands)
        )
        outputs.append(getattr(net, op_type)(*given))
    model, shown = net.save(folder, *outputs), set()
    results = stock.on_cpu(model, net.feed, level=0), stock.with_plugin(model, net.feed)
    for (op_type, operands), expected, actual in zip(swept, *results, strict=True):
        on_floats, rounds = operands[0].dtype.kind == "f", expected.dtype.kind == "f"
        expected = expected.astype(np.float64)
        with np.errstate(invalid="ignore"):
            is_right = abs(actual - expected) <= rounds * (SHARE * abs(expected) + FLOOR)
        is_wrong = ~is_right & (abs(expected) < (65000 if on_floats else np.inf))
        unlisted = is_wrong = is_wrong.reshape(*operands[0].shape, -1).any(axis=-1)
        for region in (r for r in BAD_REGIONS if (r.op_type, r.on_floats) == (op_type, on_floats)):
            inside = (region.low <= operands[region.slot]) & (operands[region.slot] <= region.high)
            unlisted = unlisted & ~inside
            shown.update([region] * bool((is_wrong & inside).any()))
        if unlisted.any():
            at = [np.broadcast_to(x, unlisted.shape)[unlisted][0].item() for x in operands[:2]]
            yield f"{op_type} is wrong at {at}, and {unlisted.sum() - 1} more that are not listed"
    yield from (f"it is right with {region}" for region in BAD_REGIONS if region not in shown)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit("\n".join(differences(Path(name))) or 0)
