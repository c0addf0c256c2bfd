"""The least and the greatest of positions that are counted from sizes.

A model fails where it looks a position up beyond a table's end. Knowing that ties dimensions that
no shape does, such as a cache's length and its mask's.
"""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import NamedTuple

from onnx_inlay.compiler.analysis.size_expressions import (
    Size,
    at_most,
    both,
    dtype_of,
    either,
    equal,
    less,
    maximum,
    minimum,
    product,
)
from onnx_inlay.compiler.analysis.size_view import UnknownSizeError, View
from onnx_inlay.compiler.ir import ops
from onnx_inlay.formats.elements import INT32, INT64

_KEEP_EVERY_ELEMENT = ops.RESHAPES | ops.family("Expand Tile Transpose")


class Extremes(NamedTuple):
    """A tensor that is not empty holds both."""

    least: Size
    greatest: Size


class Positions:
    def __init__(self) -> None:
        self._extremes: dict[str, Extremes] = {}
        self._columns: dict[str, list[Extremes | None]] = {}
        """For indices that are joined along their last axis, as GatherND's are."""

    def visit(self, view: View) -> None:
        """Follow positions through a node, and require that those it looks up exist."""
        node, result = view.node, view.node.output[0]
        is_integer_cast = node.op_type == "Cast" and view.attribute("to") in (INT32, INT64)
        if node.op_type in ("Gather", "GatherElements"):
            self._require_within(view, self._of(view, 1), view.shape(0)[view.axis(0)])
        elif node.op_type == "GatherND":
            sizes = view.shape(0)[view.attribute("batch_dims", 0) :]
            for column, size in zip(self._columns.get(node.input[1], ()), sizes, strict=False):
                self._require_within(view, column, size)
        elif node.op_type == "Concat" and view.axis(0) == len(view.shape(0)) - 1:
            if all(view.shape(slot)[-1] == 1 for slot in view.slots):
                self._columns[result] = [self._of(view, slot) for slot in view.slots]
        elif node.op_type in _KEEP_EVERY_ELEMENT or is_integer_cast:
            if found := self._of(view, 0):
                self._extremes[result] = found
        elif node.op_type == "Range":
            self._extremes[result] = _of_range(view)
        elif node.op_type in _ARITHMETIC:
            first, second = self._of(view, 0), self._of(view, 1)
            if first and second and _meet_in_every_pair(view, first, second):
                corners = [_ARITHMETIC[node.op_type](a, b) for a in first for b in second]
                self._extremes[result] = _among(corners)

    def _of(self, view: View, slot: int) -> Extremes | None:
        name = view.node.input[slot]
        if (content := view.content_of(name)) is None:
            return self._extremes.get(name)
        is_integer = content.size and dtype_of(content.flat[0]).kind == "i"
        return _among(list(content.flat)) if is_integer else None

    @staticmethod
    def _require_within(view: View, indices: Extremes | None, size: Size) -> None:
        if indices:
            fit = both(at_most(0 - size, indices.least), less(indices.greatest, size))
            view.require(either(equal(product(view.shape(1)), 0), fit))


_ARITHMETIC: Mapping[str, Callable[[Size, Size], Size]] = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "Sub": lambda a, b: a - b,
}


def _among(sizes: list[Size]) -> Extremes:
    distinct = list(dict.fromkeys(sizes))
    return Extremes(reduce(minimum, distinct), reduce(maximum, distinct))


def _of_range(view: View) -> Extremes:
    start, delta = view.content(0).item(), view.content(2).item()
    if dtype_of(start).kind != "i" or (shape := view.shape_of(view.node.output[0])) is None:
        raise UnknownSizeError
    return _among([start, start + delta * maximum(shape[0] - 1, 0)])


def _meet_in_every_pair(view: View, first: Extremes, second: Extremes) -> bool:
    """Does broadcasting pair each value of one operand with each of the other?"""
    if first.least == first.greatest or second.least == second.greatest:
        return True
    return all(1 in pair for pair in zip(view.shape(0)[::-1], view.shape(1)[::-1], strict=False))
