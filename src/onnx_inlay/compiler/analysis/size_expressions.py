"""Sizes as expressions of the bounded dimensions.

Bounds make the set of sizes finite, so an expression carries its value at every point of that set.
Two expressions that agree everywhere become one object, and one that never varies becomes a number.
`==` on sizes is therefore a proof, also through floors, minima and rounded floats, where algebra
gives up.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onnx_inlay.storage.stamps import digest

DIMENSION = "Dimension"
_UNFORESEEN = "these sizes are unlike any that the compile tried. Give lower bounds, or use --dim"
CASTS: Mapping[str, Any] = {
    "ToBool": np.bool_,
    "ToDouble": np.float64,
    "ToFloat": np.float32,
    "ToInteger": np.int64,
}


def _divide(a: Any, b: Any) -> Any:
    """ONNX's Div rounds integers toward zero."""
    return np.divide(a, b) if np.asarray(a).dtype.kind == "f" else (a - np.fmod(a, b)) // b


_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Div": _divide,
    "Equal": np.equal,
    "Floor": np.floor,
    "Less": np.less,
    "Mod": np.mod,
    "Mul": np.multiply,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Round": np.rint,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
    **CASTS,
}
"""Each is the ONNX op of its name, so the artifact computes exactly what the analysis did."""


@dataclass(frozen=True, eq=False, slots=True)
class Expression:
    """A number or a truth value that varies with the bounded dimensions."""

    domain: "Domain"
    op: str
    operands: tuple[Any, ...]
    """Expressions and numbers, or a dimension's name."""
    values: Any
    """One for each point of the domain."""

    def __add__(self, other: "Size") -> "Size":
        return self if other == 0 else apply("Add", self, other)

    def __sub__(self, other: "Size") -> "Size":
        return self if other == 0 else apply("Sub", self, other)

    def __rsub__(self, other: int) -> "Size":
        return apply("Sub", other, self)  # type: ignore[no-any-return]

    def __mul__(self, other: "Size") -> "Size":
        return self if other == 1 else apply("Mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


Size: TypeAlias = int | Expression
Truth: TypeAlias = bool | Expression
Point = Mapping[str, int]
"""A size for each bounded dimension."""


class Condition(NamedTuple):
    holds: Truth
    failure: str
    """What to say when it does not."""


class Domain:
    """The points at which expressions are known, and what must hold for the results to apply.

    A *sampled* domain has only some of the points. Whatever is concluded from it becomes a
    condition, for the artifact to check at the size that it is given.
    """

    def __init__(
        self, points: Mapping[str, Any], is_sampled: bool, wider: "Domain | None" = None
    ) -> None:
        self.points, self.is_sampled, self.wider = points, is_sampled, wider
        self.conditions: dict[Truth, Condition] = {}
        self.valid = np.ones(len(next(iter(points.values()), [0])), bool)
        """The points that meet the conditions so far."""
        self._by_form: dict[object, Any] = {}
        self._by_values: dict[object, Expression] = {}
        self.dimensions: dict[str, Size] = {
            name: self._known(Expression(self, DIMENSION, (name,), values))
            for name, values in points.items()
        }

    def apply(self, op: str, operands: tuple[Any, ...]) -> Any:
        form = op, operands, tuple(map(type, operands))
        if form not in self._by_form:
            values = _compute(op, [_values(operand) for operand in operands])
            self._by_form[form] = self._known(Expression(self, op, operands, values))
        return self._by_form[form]

    def require(self, holds: Truth, failure: str) -> None:
        """Rule out the points at which something does not hold."""
        remaining = self.valid & _values(holds)
        if (remaining != self.valid).any() or (self.is_sampled and holds is not True):
            self.conditions.setdefault(holds, Condition(holds, failure))
        self.valid = remaining

    def narrowed(self) -> "Domain":
        """Return the domain of the valid points, on which more sizes are the same."""
        points = {name: values[self.valid] for name, values in self.points.items()}
        return Domain(points, self.is_sampled, self)

    def largest(self, size: Expression) -> int:
        most = int(size.values.max())
        if self.is_sampled:
            less(size, most + 1)
        return most

    def _known(self, new: Expression) -> Any:
        """Return the number or the earlier expression that always equals this one, or else it."""
        values = new.values
        if (values == values[0]).all():
            known = _number(values[0])
        else:
            known = self._by_values.setdefault((values.dtype, digest(values.tobytes())), new)
        if self.is_sampled and known is not new:
            nothing = np.zeros(0, bool)  # only the artifact evaluates these
            assumed = Expression(self, "Equal", (replace(new, values=nothing), known), nothing)
            self.conditions[assumed] = Condition(assumed, _UNFORESEEN)
        return known


def apply(op: str, *operands: Any) -> Any:
    """Apply an ONNX op to expressions and numbers of one type."""
    for operand in operands:
        if isinstance(operand, Expression):
            return operand.domain.apply(op, operands)
    return _number(_compute(op, operands))


def dtype_of(value: Any) -> np.dtype[Any]:
    return np.asarray(_values(value)).dtype


def less(a: Any, b: Any) -> Truth:
    return apply("Less", a, b)  # type: ignore[no-any-return]


def equal(a: Any, b: Any) -> Truth:
    return True if a == b else apply("Equal", a, b)


def negation(a: Truth) -> Truth:
    return apply("Not", a)  # type: ignore[no-any-return]


def at_most(a: Any, b: Any) -> Truth:
    return negation(less(b, a))


def either(a: Truth, b: Truth) -> Truth:
    if isinstance(a, bool):
        return a or b
    return (b or a) if isinstance(b, bool) else apply("Or", a, b)


def both(a: Truth, b: Truth) -> Truth:
    if isinstance(a, bool):
        return a and b
    return (b and a) if isinstance(b, bool) else apply("And", a, b)


def where(condition: Truth, a: Any, b: Any) -> Any:
    if isinstance(condition, bool):
        return a if condition else b
    if dtype_of(a).kind == "b":  # which ONNX Runtime's Where does not take
        return either(both(condition, a), both(negation(condition), b))
    return a if a == b else apply("Where", condition, a, b)


def minimum(a: Any, b: Any) -> Any:
    return where(less(a, b), a, b)


def maximum(a: Any, b: Any) -> Any:
    return where(less(a, b), b, a)


def quotient(a: Size, b: Size) -> Size:
    """Divide, rounding toward zero. A divisor of zero counts as one."""
    return a if b == 1 else apply("Div", a, where(equal(b, 0), 1, b))


def quotient_rounded_up(a: Size, b: Size) -> Size:
    """Divide by a positive size."""
    return quotient(where(less(0, a), a + (b - 1), a), b)


def remainder(a: Size, b: Size) -> Size:
    """It has the divisor's sign. A divisor of zero counts as one."""
    return apply("Mod", a, where(equal(b, 0), 1, b))  # type: ignore[no-any-return]


def product(sizes: Iterable[Size]) -> Size:
    listed = list(sizes)
    fixed: Size = math.prod(size for size in listed if isinstance(size, int))
    free = (size for size in listed if isinstance(size, Expression))
    return reduce(lambda total, size: total * size, free, fixed)


def broadcast(a: Size, b: Size) -> Size:
    """Return the size that two axes give together, where they fit."""
    if isinstance(b, int) and b != 1:
        return b
    return where(equal(a, 1), b, a)  # type: ignore[no-any-return]


def largest(size: Size) -> int:
    return size if isinstance(size, int) else size.domain.largest(size)


def evaluate(size: Any, point: Point, memo: dict[Expression, Any] | None = None) -> Any:
    """Compute an expression at one point. `memo` is shared by calls for that point."""
    if not isinstance(size, Expression):
        return size
    memo = {} if memo is None else memo
    if size.op == DIMENSION:
        return point[size.operands[0]]
    if size not in memo:
        operands = [evaluate(operand, point, memo) for operand in size.operands]
        memo[size] = _number(_compute(size.op, operands))
    return memo[size]


def _values(operand: Any) -> Any:
    return operand.values if isinstance(operand, Expression) else operand


def _compute(op: str, operands: Iterable[Any]) -> Any:
    with np.errstate(all="ignore"):  # a point that the source refuses can give anything
        return np.asarray(_FUNCTIONS[op](*operands))


def _number(value: Any) -> Any:
    """Integers and truth values become Python's, and floats keep their width."""
    return value[()] if value.dtype.kind == "f" else value.item()
