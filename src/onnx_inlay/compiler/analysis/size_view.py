"""One node, as a rule for sizes sees it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from onnx_inlay.compiler.analysis.size_expressions import Domain, Size, Truth
from onnx_inlay.formats.schema import AttributeProto, NodeProto

Sizes = tuple[Size, ...]
"""One for each axis."""


class UnknownSizeError(Exception):
    """Something that a rule needs does not follow from the bounded dimensions."""


class View(NamedTuple):
    node: NodeProto
    opset: int
    domain: Domain
    shape_of: Callable[[str], Sizes | None]
    content_of: Callable[[str], Any]
    """Gives a small value's elements as an array of expressions and numbers, or None."""

    def has(self, slot: int) -> bool:
        return any(self.node.input[slot : slot + 1])

    @property
    def slots(self) -> list[int]:
        return [slot for slot, name in enumerate(self.node.input) if name]

    def shape(self, slot: int) -> Sizes:
        if not self.has(slot) or (shape := self.shape_of(self.node.input[slot])) is None:
            raise UnknownSizeError
        return shape

    def content(self, slot: int) -> Any:
        if not self.has(slot) or (content := self.content_of(self.node.input[slot])) is None:
            raise UnknownSizeError
        return content

    def attribute(self, name: str, default: Any = None) -> Any:
        """An empty string or list counts as absent."""
        for each in (each for each in self.node.attribute if each.name == name):
            if each.type == AttributeProto.INT:
                return each.i
            if each.type == AttributeProto.FLOAT:
                return each.f
            if each.type == AttributeProto.TENSOR:
                return each.t
            return each.s.decode() or list(each.ints) or list(each.floats) or default
        return default

    def listed(self, name: str, slot: int, default: Sequence[Any] = ()) -> list[Any]:
        """Read an attribute or an input: opsets differ in which of the two it is."""
        if self.has(slot):
            return list(self.content(slot).flat)
        value = self.attribute(name, default)
        return [value] if isinstance(value, int) else list(value)

    def constants(self, name: str, slot: int, default: Sequence[int] = ()) -> list[int]:
        """As `listed`, for integers that must not vary."""
        values = self.listed(name, slot, default)
        if not all(isinstance(value, int) for value in values):
            raise UnknownSizeError
        return values

    def axis(self, default: int) -> int:
        return int(self.attribute("axis", default)) % len(self.shape(0))

    def require(self, holds: Truth) -> None:
        """Note that the node fails wherever this does not hold."""
        self.domain.require(holds, f"the source's {self.node.op_type} does not take these sizes")
