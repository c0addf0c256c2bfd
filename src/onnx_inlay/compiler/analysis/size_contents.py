"""Carry the elements of the small tensors with which a graph works out sizes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis.size_expressions import (
    Expression,
    apply,
    at_most,
    both,
    dtype_of,
    either,
    equal,
    less,
    maximum,
    minimum,
    negation,
    product,
    quotient,
    remainder,
    where,
)
from onnx_inlay.compiler.analysis.size_rules import reduced_axes
from onnx_inlay.compiler.analysis.size_view import UnknownSizeError, View
from onnx_inlay.compiler.analysis.size_windows import runs_of
from onnx_inlay.compiler.ir import ops
from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import NodeProto, TensorProto

MOST_ELEMENTS = 64
"""Of a tensor that is followed. Pads for eight axes have 16."""
_CASTS = {
    TensorProto.BOOL: "ToBool",
    TensorProto.DOUBLE: "ToDouble",
    TensorProto.FLOAT: "ToFloat",
    TensorProto.INT32: "ToInteger",
    TensorProto.INT64: "ToInteger",
}
_Shape = Sequence[int]


def tensor_of_constant(node: NodeProto) -> TensorProto | None:
    """Return a Constant node's value, unless it is sparse or text."""
    (given,) = node.attribute
    numbers = {
        "value_float": np.array(given.f, np.float32),
        "value_floats": np.array(given.floats, np.float32),
        "value_int": np.array(given.i, np.int64),
        "value_ints": np.array(given.ints, np.int64),
    }
    if given.name in numbers:
        return schema.make_tensor("", numbers[given.name])
    return given.t if given.name == "value" else None


def content_of_tensor(tensor: TensorProto) -> Any:
    """Return a small constant's elements, or None."""
    is_small = np.prod(tensor.dims) <= MOST_ELEMENTS and not tensor.external_data
    if not is_small or tensor.data_type not in _CASTS:
        return None
    array = schema.array_of(tensor)
    return objects(array.flat if array.dtype.kind == "f" else array.ravel().tolist(), array.shape)


def objects(elements: Any, shape: _Shape) -> Any:
    return np.fromiter(elements, object).reshape(shape)


def _each(function: Callable[..., Any], view: View, shape: _Shape) -> Any:
    operands = (np.broadcast_to(view.content(slot), shape).flat for slot in view.slots)
    return objects(map(function, *operands), shape)


def _cast(view: View, shape: _Shape) -> Any:
    if view.attribute("to") not in _CASTS:
        raise UnknownSizeError
    return _each(partial(apply, _CASTS[view.attribute("to")]), view, shape)


def _cast_like(view: View, shape: _Shape) -> Any:
    casts = {"b": "ToBool", "i": "ToInteger", "f": "ToFloat"}
    dtype = dtype_of(view.content(1).flat[0])
    cast = "ToDouble" if dtype == np.float64 else casts[dtype.kind]
    return objects(map(partial(apply, cast), view.content(0).flat), shape)


def _divide(a: Any, b: Any) -> Any:
    return apply("Div", a, b) if dtype_of(a).kind == "f" else quotient(a, b)


def _mod(view: View, shape: _Shape) -> Any:
    def truncated(a: Any, b: Any) -> Any:
        if dtype_of(a).kind == "f":
            raise UnknownSizeError
        return a - quotient(a, b) * b

    return _each(truncated if view.attribute("fmod") else remainder, view, shape)


def _negative(a: Any) -> Any:
    return apply("Sub", apply("Sub", a, a), a)


def _clip(view: View, shape: _Shape) -> Any:
    if view.opset < 11:
        raise UnknownSizeError
    elements = list(view.content(0).flat)
    for slot, limit in ((1, maximum), (2, minimum)):
        if view.has(slot):
            elements = [limit(element, view.content(slot).item()) for element in elements]
    return objects(elements, shape)


def _reduce(function: Callable[[Any, Any], Any], view: View, shape: _Shape) -> Any:
    content = view.content(0)
    if not content.size or np.prod(shape) != 1 or not (reduced_axes(view) or content.size == 1):
        raise UnknownSizeError
    return objects([reduce(function, content.flat)], shape)


def _gather(view: View, shape: _Shape) -> Any:
    indices = np.array(view.constants("indices", 1), np.int64)
    return view.content(0).take(indices, view.axis(0), mode="wrap").reshape(shape)


def _slice(view: View, _shape: _Shape) -> Any:
    content = view.content(0)
    for axis, first, step, number in runs_of(view):
        if isinstance(first, Expression) or isinstance(number, Expression):
            raise UnknownSizeError
        content = content.take(first + step * np.arange(number), axis)
    return content


def _split(view: View, shapes: Sequence[_Shape]) -> list[Any]:
    axis = view.axis(0)
    return np.split(view.content(0), np.cumsum([shape[axis] for shape in shapes[:-1]]), axis)


def _filled(view: View, shape: _Shape) -> Any:
    tensor = view.attribute("value", schema.make_tensor("", np.zeros(1, np.float32)))
    if (value := content_of_tensor(tensor)) is None:
        raise UnknownSizeError
    return np.broadcast_to(value.reshape(()), shape)


def _range(view: View, shape: _Shape) -> Any:
    start, delta = view.content(0).item(), view.content(2).item()
    if dtype_of(start).kind == "f":
        raise UnknownSizeError
    return objects((start + delta * step for step in range(shape[0])), shape)


def _folding(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: reduce(function, operands)


_ELEMENTWISE: Mapping[str, Callable[..., Any]] = {
    **{op: partial(apply, op) for op in ops.family("Add Ceil Floor Mul Round Sqrt Sub")},
    "Abs": lambda a: maximum(a, _negative(a)),
    "And": both,
    "Div": _divide,
    "Equal": equal,
    "Greater": lambda a, b: less(b, a),
    "GreaterOrEqual": lambda a, b: at_most(b, a),
    "Less": less,
    "LessOrEqual": at_most,
    "Max": _folding(maximum),
    "Min": _folding(minimum),
    "Neg": _negative,
    "Not": negation,
    "Or": either,
    "Reciprocal": lambda a: apply("Div", dtype_of(a).type(1), a),
    "Relu": lambda a: maximum(a, apply("Sub", a, a)),
    "Where": where,
}
_RULES: Mapping[str, Callable[[View, _Shape], Any]] = {
    **{op: partial(_each, function) for op, function in _ELEMENTWISE.items()},
    **dict.fromkeys(ops.RESHAPES, lambda v, shape: v.content(0).reshape(shape)),
    "Cast": _cast,
    "CastLike": _cast_like,
    "Clip": _clip,
    "Concat": lambda v, _: np.concatenate([*map(v.content, v.slots)], v.axis(0)),
    "ConstantOfShape": _filled,
    "Expand": lambda v, shape: np.broadcast_to(v.content(0), shape),
    "Gather": _gather,
    "Mod": _mod,
    "Range": _range,
    "ReduceMax": partial(_reduce, maximum),
    "ReduceMin": partial(_reduce, minimum),
    "ReduceProd": partial(_reduce, partial(apply, "Mul")),
    "ReduceSum": partial(_reduce, partial(apply, "Add")),
    "Shape": lambda v, s: objects(v.shape(0)[v.attribute("start", 0) : v.attribute("end")], s),
    "Size": lambda v, shape: objects([product(v.shape(0))], shape),
    "Slice": _slice,
    "Tile": lambda v, _: np.tile(v.content(0), v.constants("repeats", 1)),
    "Transpose": lambda v, _: v.content(0).transpose(v.attribute("perm")),
}


def contents_of(view: View, shapes: Sequence[_Shape]) -> list[Any]:
    """Return the elements of each result, given their shapes. Raises if they are not known."""
    if view.node.op_type == "Split":
        return _split(view, shapes)
    if view.node.op_type not in _RULES:
        raise UnknownSizeError
    return [_RULES[view.node.op_type](view, shapes[0])]
