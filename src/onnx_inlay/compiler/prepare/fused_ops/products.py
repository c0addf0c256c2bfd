"""Products that are fused with a layout, a scale, a bias or an activation."""

from onnx_inlay.compiler.prepare.fused_ops.writer import Writer

_PARAMETERS = {"Clip": ("min", "max"), "HardSigmoid": ("alpha", "beta"), "LeakyRelu": ("alpha",)}
"""What a FusedConv's `activation_params` are."""
_CLIP_TAKES_INPUTS = 11


def fused_conv(w: Writer) -> list[str]:
    *operands, residual = w.inputs(4)
    y = w.plus(w.op("Conv", *filter(None, operands), **w.settings(without="activation")), residual)
    kind, numbers = w.get("activation"), w.get("activation_params", [])
    if kind == "Clip" and w.opset >= _CLIP_TAKES_INPUTS:
        return [w.op(kind, y, *numbers)]
    settings = dict(zip(_PARAMETERS.get(kind, ()), numbers, strict=False))
    return [w.op(kind, y, **settings) if kind else y]


def nhwc_conv(w: Writer) -> list[str]:
    """Its weight has its channels last too."""
    x, weight, bias = w.inputs(3)
    spatial = range(1, w.rank(weight) - 1)
    first = (w.op("Transpose", each, perm=[0, len(spatial) + 1, *spatial]) for each in (x, weight))
    y = w.op("Conv", *first, *filter(None, [bias]), **w.settings())
    return [w.op("Transpose", y, perm=[0, *(axis + 1 for axis in spatial), 1])]


def fused_gemm(w: Writer) -> list[str]:
    y = w.op("Gemm", *w.node.input, **w.settings(without="activation"))
    own = (name for name in w.settings() if name.startswith("activation_"))
    settings = {name.removeprefix("activation_"): w.get(name) for name in own}
    return [w.op(w.get("activation"), y, **settings)]


def fused_matmul(w: Writer) -> list[str]:
    factors = (_transposed(w, x, side) for x, side in zip(w.node.input, "AB", strict=True))
    y, alpha = w.op("MatMul", *factors), w.get("alpha", 1)
    return [y if alpha == 1 else w.op("Mul", y, alpha)]


def gemm_fast_gelu(w: Writer) -> list[str]:
    x, weight, bias = w.inputs(3)
    return [w.contrib("FastGelu", w.plus(w.op("MatMul", x, weight), bias))]


def quick_gelu(w: Writer) -> list[str]:
    (x,), alpha = w.node.input, w.get("alpha", 1.702)
    return [w.op("Mul", x, w.op("Sigmoid", x if alpha == 1 else w.op("Mul", x, alpha)))]


def bias_add(w: Writer) -> list[str]:
    return [w.plus(*w.node.input)]


def bias_split_gelu(w: Writer) -> list[str]:
    total, half = w.plus(*w.node.input), w.fixed_size(w.node.input[1], 0) // 2
    gate = w.contrib("Gelu", w.part(total, -1, half, 2 * half))
    return [w.op("Mul", w.part(total, -1, 0, half), gate)]


def bias_softmax(w: Writer) -> list[str]:
    """It is over all the axes from its own on."""
    total, axis, rank = w.plus(*w.node.input), w.get("axis", 1), w.rank(w.node.input[0])
    if axis % rank == rank - 1:
        return [w.op("Softmax", total, axis=rank - 1)]
    rows = w.op("Softmax", w.op("Flatten", total, axis=axis % rank), axis=1)
    return [w.op("Reshape", rows, w.op("Shape", total))]


def dynamic_quantise_matmul(w: Writer) -> list[str]:
    x, weight, weight_scale, weight_zero, bias = w.inputs(5)
    name = w.op("DynamicQuantizeLinear", x)
    scale, zero = f"{name}/scale", f"{name}/zero_point"
    w.nodes[-1].output.extend([scale, zero])
    return [integer_product(w, name, weight, scale, weight_scale, zero, weight_zero, bias)]


def matmul_integer_to_float(w: Writer) -> list[str]:
    return [integer_product(w, *w.inputs(7))]


def integer_product(
    w: Writer, a: str, b: str, a_scale: str, b_scale: str, a_zero: str, b_zero: str, bias: str
) -> str:
    """Spell it as ONNX Runtime's quantiser does, which the plugin and the rules know."""
    sums = w.as_float(w.op("MatMulInteger", a, b, a_zero, b_zero))
    return w.plus(w.op("Mul", sums, w.op("Mul", a_scale, b_scale)), bias)


def _transposed(w: Writer, x: str, side: str) -> str:
    moves_batch, swaps = w.get(f"transBatch{side}"), w.get(f"trans{side}")
    if not (moves_batch or swaps) or w.rank(x) < 2:
        return x
    order = list(range(w.rank(x)))
    if moves_batch:
        order = [*order[1:-1], 0, order[-1]]
    if swaps:
        order = [*order[:-2], order[-1], order[-2]]
    return w.op("Transpose", x, perm=order)
