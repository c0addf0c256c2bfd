"""What each kernel adds to fp16's rounding. Run: python -m benchmarks.kernels

It prints the table in `targets/qnn/kernel_errors.py`, from every fp16 input up to 64 in size.
"""

import tempfile
from pathlib import Path

import numpy as np

from onnx_inlay.targets.qnn.kernel_errors import MEASURED
from tests.support import stock
from tests.support.nets import Net

ROUNDING = 2.0**-10


def every_input():
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    return np.sort(values[(abs(values) <= 64) & (abs(values) >= 2.0**-14)])


def kernel_errors(op_types, folder):
    """For each op: its error where the input is within one of zero, and for each unit beyond."""
    net, x = Net(), every_input()
    net.input(value=x)
    operands = {"Log": net.input(name="size", value=abs(x))}
    model = net.save(folder, *(getattr(net, op)(operands.get(op, "x")) for op in op_types))
    results = stock.on_cpu(model, net.feed, level=0), stock.with_plugin(model, net.feed)
    octaves = np.sign(x) * (np.floor(np.log2(abs(x))) + 20)
    for op_type, exact, found in zip(op_types, *results, strict=True):
        excess = np.maximum(abs(found - exact) - ROUNDING * abs(exact), 0)
        bins = [octaves == octave for octave in np.unique(octaves)]
        sizes = np.array([abs(x[each]).mean() for each in bins])
        errors = np.array([np.sqrt(np.square(excess[each]).mean()) for each in bins])
        absolute = errors[sizes < 1].max()
        yield op_type, absolute, max(((errors - absolute) / sizes).max(), 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for op_type, absolute, of_input in kernel_errors([*MEASURED, "Log", "Tanh"], Path(name)):
            print(f'    "{op_type}": KernelError({absolute:.1e}, {of_input:.1e}),')
