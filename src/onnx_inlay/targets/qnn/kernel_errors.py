"""What the NPU's right kernels add to fp16's rounding. `benchmarks/kernels.py` measures it."""

from onnx_inlay.targets.protocol import KernelError

MEASURED = {
    "Atan": KernelError(1.9e-04, 2.1e-04),
    "Cos": KernelError(3.9e-05, 8.5e-04),
    "Elu": KernelError(7.1e-05),
    "Gelu": KernelError(1.2e-04, 1.9e-04),
    "HardSigmoid": KernelError(0, 1.2e-05),
    "HardSwish": KernelError(6.8e-05, 1.3e-04),
    "Selu": KernelError(1.2e-04, 1.3e-05),
    "Sigmoid": KernelError(2.7e-03),
    "Sin": KernelError(7.5e-05, 3.2e-04),
    "Softplus": KernelError(1.1e-02),
}
KERNEL_ERRORS = MEASURED | {
    "FastGelu": MEASURED["Gelu"],
    # It runs only inside a fused Gelu, which multiplies it by half of its input.
    "Erf": KernelError(2 * MEASURED["Gelu"].of_input),
    "QuickGelu": KernelError(0, MEASURED["Sigmoid"].absolute),
    "Tan": MEASURED["Sin"],
}
