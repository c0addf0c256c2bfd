"""For each op, the sizes of its results, and what its inputs' sizes must satisfy."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from onnx_inlay.compiler.analysis.size_expressions import (
    Expression,
    Size,
    apply,
    at_most,
    broadcast,
    dtype_of,
    either,
    equal,
    less,
    maximum,
    product,
    quotient,
    quotient_rounded_up,
    where,
)
from onnx_inlay.compiler.analysis.size_view import Sizes, UnknownSizeError, View
from onnx_inlay.compiler.analysis.size_windows import runs_of, transposed_sizes, windows_of
from onnx_inlay.compiler.ir import ops

Results = Sequence[Sequence[Size]]
"""A shape for each output. The last serves for any further ones."""

ELEMENTWISE = ops.ELEMENTWISE | ops.family(
    """
    Acosh Asinh Atanh BiasGelu BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor FastGelu
    Identity QuickGelu Shrink Swish ThresholdedRelu
    """
)
REDUCTIONS = ops.family(
    """
    ArgMax ArgMin GlobalAveragePool GlobalLpPool GlobalMaxPool ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
    """
)
LAYER_NORMS = ops.family("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
_LIKE_THE_FIRST_INPUT = ops.family(
    """
    Bernoulli CastLike CumSum DequantizeLinear Dropout EyeLike Hardmax
    LRN LogSoftmax LpNormalization MeanVarianceNormalization QuantizeLinear
    RandomNormalLike RandomUniformLike ReverseSequence RotaryEmbedding ScatterElements ScatterND
    Softmax Trilu
    """
)


def reduced_axes(view: View) -> list[int]:
    op_type, rank = view.node.op_type, len(view.shape(0))
    if op_type in ops.RANKINGS:
        return [view.axis(0)]
    if op_type.startswith("Global"):
        return list(range(2, rank))
    everything = [] if view.attribute("noop_with_empty_axes") else range(rank)
    return [axis % rank for axis in view.constants("axes", 1) or everything]


def einsum_labels(view: View) -> list[list[Hashable]]:
    """Label the axes of each input, and then of the result. Unnamed ones count from the end."""
    left, arrow, right = view.attribute("equation").replace(" ", "").partition("->")
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))

    def labels(term: str, unnamed: int) -> list[Hashable]:
        before, dots, after = term.partition("...")
        return [*before, *range(-unnamed if dots else 0, 0), *after]

    terms = left.split(",")
    counts = [len(view.shape(slot)) - len(t.replace(".", "")) for slot, t in enumerate(terms)]
    return [*map(labels, terms, counts), labels(right, max(counts))]


def pad_amounts(view: View) -> dict[int, tuple[Size, Size]]:
    """Return what a Pad adds before and after each axis that it names."""
    rank, amounts = len(view.shape(0)), view.listed("pads", 1)
    axes = [axis % rank for axis in view.constants("axes", 3, range(rank))]
    pairs = zip(amounts[: len(axes)], amounts[len(axes) :], strict=True)
    return dict(zip(axes, pairs, strict=True))


def resize_scales(view: View) -> dict[int, Any] | None:
    """Return the scale for each axis that a Resize names, or None if it is given sizes."""
    slot = 1 if view.opset < 11 or view.node.op_type == "Upsample" else 2
    scales = view.listed("scales", slot)
    return dict(zip(_resized_axes(view), scales, strict=True)) if scales else None


def _resized_axes(view: View) -> list[int]:
    rank = len(view.shape(0))
    return [axis % rank for axis in view.attribute("axes", range(rank))]


def _broadcast(view: View, *shapes: Sequence[Size]) -> list[Size]:
    result = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        whole: Size = 1
        for size in sizes:
            view.require(either(equal(whole, size), either(equal(whole, 1), equal(size, 1))))
            whole = broadcast(whole, size)
        result.append(whole)
    return result[::-1]


def _same(view: View, *sizes: Size) -> Size:
    for size in sizes[1:]:
        view.require(equal(sizes[0], size))
    return next((size for size in sizes if isinstance(size, int)), sizes[0])


def _along(shape: Sizes, changed: Mapping[int, Size]) -> list[Size]:
    return [changed.get(axis, size) for axis, size in enumerate(shape)]


def _mat_mul(view: View) -> Results:
    first, second = view.shape(0), view.shape(3 if view.node.op_type == "QLinearMatMul" else 1)
    _same(view, first[-1], second[-min(len(second), 2)])
    columns = second[-1:] if len(second) > 1 else ()
    return [[*_broadcast(view, first[:-2], second[:-2]), *first[-2:-1], *columns]]


def _gemm(view: View) -> Results:
    rows, inner = view.shape(0)[:: -1 if view.attribute("transA") else 1]
    other_inner, columns = view.shape(1)[:: -1 if view.attribute("transB") else 1]
    _same(view, inner, other_inner)
    for size, bias in zip(
        (columns, rows), view.shape(2)[::-1] if view.has(2) else (), strict=False
    ):
        view.require(either(equal(bias, 1), equal(bias, size)))
    return [[rows, columns]]


def _einsum(view: View) -> Results:
    *terms, result = einsum_labels(view)
    sizes: dict[Hashable, Size] = {}
    for slot, term in enumerate(terms):
        for label, size in zip(term, view.shape(slot), strict=True):
            (sizes[label],) = _broadcast(view, [sizes.get(label, 1)], [size])
    return [[sizes[label] for label in result]]


def _convolution(view: View) -> Results:
    batch, channels = view.shape(0)[:2]
    filters, each = view.shape(3 if view.node.op_type == "QLinearConv" else 1)[:2]
    groups = view.attribute("group", 1)
    if view.node.op_type == "ConvTranspose":
        _same(view, channels, filters)
        return [[batch, each * groups, *transposed_sizes(view)]]
    _same(view, channels, each * groups)
    return [[batch, filters, *(windows.number for windows in windows_of(view))]]


def _reduction(view: View) -> Results:
    shape, axes = view.shape(0), reduced_axes(view)
    if not view.node.op_type.startswith("Reduce"):
        view.require(less(0, product(shape[axis] for axis in axes)))
    if view.attribute("keepdims", 1):
        return [_along(shape, dict.fromkeys(axes, 1))]
    return [[size for axis, size in enumerate(shape) if axis not in axes]]


def _top_k(view: View) -> Results:
    shape, axis, (count,) = view.shape(0), view.axis(-1), view.listed("k", 1)
    view.require(at_most(count, shape[axis]))
    return [_along(shape, {axis: count})]


def _layer_norm(view: View) -> Results:
    shape, first = view.shape(0), view.axis(-1)
    return [shape, _along(shape, dict.fromkeys(range(first, len(shape)), 1))]


def _instance_norm(view: View) -> Results:
    view.require(less(0, product(view.shape(0))))  # or ONNX Runtime crashes
    return [view.shape(0)]


def _skip_norm(view: View) -> Results:
    shape = _broadcast(view, view.shape(0), view.shape(1))
    return [shape, [*shape[:-1], 1], [*shape[:-1], 1], shape]


def _reshape(view: View) -> Results:
    sizes = view.listed("shape", 1)
    copies_zeros = not view.attribute("allowzero")
    if view.shape_of(view.node.input[0]) is None and -1 not in sizes and 0 not in sizes:
        for size in sizes:
            view.require(less(0, size))
        return [sizes]
    shape = view.shape(0)
    for axis, size in enumerate(sizes):
        if size == 0 and copies_zeros:
            sizes[axis] = shape[axis]
        elif isinstance(size, Expression):
            # A computed zero would copy another size, which no model means to happen.
            copied = shape[axis] if axis < len(shape) else 1
            may_be_empty = equal(copied, 0) if copies_zeros else True
            view.require(less(where(may_be_empty, -1, 0), size))
    if -1 in sizes:
        others = product(size for size in sizes if size != -1)
        view.require(less(0, others))
        sizes[sizes.index(-1)] = quotient(product(shape), others)
    _same(view, product(shape), product(sizes))
    return [sizes]


def _flatten(view: View) -> Results:
    shape, axis = view.shape(0), view.attribute("axis", 1)
    return [[product(shape[:axis]), product(shape[axis:])]]


def _squeeze(view: View) -> Results:
    shape = view.shape(0)
    axes = [axis % len(shape) for axis in view.constants("axes", 1)]
    if not axes:
        if any(isinstance(equal(size, 1), Expression) for size in shape):
            raise UnknownSizeError  # the rank varies
        axes = [axis for axis, size in enumerate(shape) if size == 1]
    _same(view, 1, *(shape[axis] for axis in axes))
    return [[size for axis, size in enumerate(shape) if axis not in axes]]


def _unsqueeze(view: View) -> Results:
    sizes, axes = list(view.shape(0)), view.constants("axes", 1)
    for axis in sorted([axis % (len(sizes) + len(axes)) for axis in axes]):
        sizes.insert(axis, 1)
    return [sizes]


def _transpose(view: View) -> Results:
    shape = view.shape(0)
    return [[shape[axis] for axis in view.attribute("perm", range(len(shape))[::-1])]]


def _concat(view: View) -> Results:
    by_axis = zip(*map(view.shape, view.slots), strict=True)
    joined = view.axis(0)
    return [[sum(s) if axis == joined else _same(view, *s) for axis, s in enumerate(by_axis)]]


def _split(view: View) -> Results:
    shape, axis, count = view.shape(0), view.axis(0), len(view.node.output)
    if not (parts := view.listed("split", 1)):
        parts = [quotient_rounded_up(shape[axis], count)] * count
        if view.attribute("num_outputs"):
            parts[-1] = shape[axis] - sum(parts[:-1])
    for part in parts:
        view.require(at_most(0, part))
    _same(view, shape[axis], sum(parts))
    return [_along(shape, {axis: part}) for part in parts]


def _gather(view: View) -> Results:
    shape = view.shape(0)
    axis = view.attribute("axis", view.attribute("gather_axis", 0)) % len(shape)
    return [[*shape[:axis], *view.shape(1), *shape[axis + 1 :]]]


def _gather_elements(view: View) -> Results:
    for axis, (size, taken) in enumerate(zip(view.shape(0), view.shape(1), strict=True)):
        view.require(axis == view.axis(0) or at_most(taken, size))
    return [view.shape(1)]


def _gather_nd(view: View) -> Results:
    *outer, depth = view.shape(1)
    if not isinstance(depth, int):
        raise UnknownSizeError
    return [[*outer, *view.shape(0)[view.attribute("batch_dims", 0) + depth :]]]


def _pad(view: View) -> Results:
    sizes, mode = list(view.shape(0)), view.attribute("mode", "constant")
    for axis, (before, after) in pad_amounts(view).items():
        most = maximum(before, after)
        if mode != "constant":
            needed = most if mode == "reflect" else 0
            view.require(either(at_most(most, 0), less(needed, sizes[axis])))
        sizes[axis] += before + after
    return [sizes]


def _range(view: View) -> Results:
    start, limit, delta = (view.content(slot).item() for slot in range(3))
    if dtype_of(start).kind == "f":
        distance = apply("ToDouble", apply("Sub", limit, start))
        steps = apply("Ceil", apply("Div", distance, apply("ToDouble", delta)))
        return [[maximum(apply("ToInteger", steps), 0)]]
    distance = where(less(delta, 0), start - limit, limit - start)
    return [[quotient_rounded_up(maximum(distance, 0), maximum(delta, 0 - delta))]]


def _resize(view: View) -> Results:
    shape = view.shape(0)
    if view.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnknownSizeError
    if (scales := resize_scales(view)) is None:
        sizes = dict(zip(_resized_axes(view), view.listed("sizes", 3), strict=True))
        for axis, size in sizes.items():
            view.require(equal(less(0, size), less(0, shape[axis])))
    else:
        sizes = {axis: _scaled(shape[axis], scale) for axis, scale in scales.items()}
    return [_along(shape, sizes)]


def _scaled(size: Size, scale: Any) -> Any:
    """Multiply in float32 and round down, as ONNX Runtime does."""
    return apply("ToInteger", apply("Mul", apply("ToFloat", size), apply("ToFloat", scale)))


def _blocks(view: View) -> Results:
    (batch, channels, *sides), block = view.shape(0), view.attribute("blocksize")
    if view.node.op_type == "DepthToSpace":
        return [[batch, quotient(channels, block**2), *(side * block for side in sides)]]
    for side in sides:
        _same(view, side, quotient(side, block) * block)
    return [[batch, channels * block**2, *(quotient(side, block) for side in sides)]]


def _recurrence(view: View) -> Results:
    first, second, _ = view.shape(0)
    directions, _, width = view.shape(2)
    # ONNX Runtime accepts an LSTM of zero steps. Other empty inputs can abort it.
    view.require(less(0, second if view.node.op_type == "LSTM" else first * second))
    if view.attribute("layout"):
        return [[first, second, directions, width], [first, directions, width]]
    _same(view, second, *(view.shape(slot)[1] for slot in (5, 6) if view.has(slot)))
    return [[first, directions, second, width], [directions, second, width]]


def _one_hot(view: View) -> Results:
    sizes = list(view.shape(0))
    depth = apply("ToInteger", view.content(1).item())
    sizes.insert(view.attribute("axis", -1) % (len(sizes) + 1), depth)
    return [sizes]


def _stft(view: View) -> Results:
    (batch, size, *_), step = view.shape(0), view.content(1).item()
    frame = view.content(3).item() if view.has(3) else view.shape(2)[0]
    view.require(at_most(frame, size))
    bins = quotient(frame, 2) + 1 if view.attribute("onesided", 1) else frame
    return [[batch, quotient(size - frame, step) + 1, bins, 2]]


def _tile(view: View) -> Results:
    pairs = zip(view.shape(0), view.listed("repeats", 1), strict=True)
    return [[size * count for size, count in pairs]]


def _shape(view: View) -> Results:
    return [[len(view.shape(0)[view.attribute("start", 0) : view.attribute("end")])]]


RULES: Mapping[str, Callable[[View], Results]] = {
    **dict.fromkeys(ELEMENTWISE, lambda v: [_broadcast(v, *map(v.shape, v.slots))]),
    **dict.fromkeys(_LIKE_THE_FIRST_INPUT, lambda v: [v.shape(0)]),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization"), _instance_norm),
    **dict.fromkeys(LAYER_NORMS, _layer_norm),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_norm),
    **dict.fromkeys(("Conv", "ConvInteger", "ConvTranspose", "QLinearConv"), _convolution),
    **dict.fromkeys(
        ("AveragePool", "LpPool", "MaxPool"),
        lambda v: [[*v.shape(0)[:2], *(windows.number for windows in windows_of(v))]],
    ),
    **dict.fromkeys(
        ops.family("DynamicQuantizeMatMul MatMul MatMulInteger MatMulIntegerToFloat QLinearMatMul"),
        _mat_mul,
    ),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _blocks),
    **dict.fromkeys(("Gather", "GatherBlockQuantized"), _gather),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrence),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "BatchNormalization": lambda v: [v.shape(0), v.shape(1)],
    "Concat": _concat,
    "ConstantOfShape": lambda v: [v.listed("input", 0)],
    "DynamicQuantizeLinear": lambda v: [v.shape(0), []],
    "Einsum": _einsum,
    "Expand": lambda v: [_broadcast(v, v.shape(0), v.listed("shape", 1))],
    "Flatten": _flatten,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "GridSample": lambda v: [[*v.shape(0)[:2], *v.shape(1)[1:-1]]],
    "MatMulNBits": lambda v: [[*v.shape(0)[:-1], v.attribute("N")]],
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "STFT": _stft,
    "Shape": _shape,
    "Size": lambda _: [[]],
    "Slice": lambda v: [_along(v.shape(0), {run.axis: run.number for run in runs_of(v)})],
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "TopK": _top_k,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
