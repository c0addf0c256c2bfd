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
    """For each op: its error where the input is within one of zero, and for each unit beyond.

    Each runs alone, and after a product, into which the NPU may fuse it. The worse one counts.
    """
    net, x = Net(), every_input()
    x = x[len(x) % 64 :].reshape(-1, 64)
    outputs = []
    for op_type in op_types:
        alone, fused = (net.input(name=f"{op_type} {how}", value=x) for how in ("alone", "fused"))
        operands = alone, net.MatMul(fused, np.eye(64, dtype=np.float32))
        outputs += (getattr(net, op_type)(operand) for operand in operands)
    model = net.save(folder, *outputs)
    expected, actual = stock.on_cpu(model, net.feed, level=0), stock.with_plugin(model, net.feed)
    octaves = np.sign(x) * (np.floor(np.log2(abs(x))) + 20)
    for index, op_type in enumerate(op_types):
        exact, pair = expected[2 * index], np.array(actual[2 * index : 2 * index + 2])
        excess = np.maximum(abs(pair - exact).max(axis=0) - ROUNDING * abs(exact), 0)
        bins = [octaves == octave for octave in np.unique(octaves)]
        sizes = np.array([abs(x[each]).mean() for each in bins])
        errors = np.array([np.sqrt(np.square(excess[each]).mean()) for each in bins])
        absolute = errors[sizes < 1].max()
        yield op_type, absolute, max(((errors - absolute) / sizes).max(), 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for op_type, absolute, of_input in kernel_errors([*MEASURED, "Tanh"], Path(name)):
            print(f'    "{op_type}": KernelError({absolute:.1e}, {of_input:.1e}),')
