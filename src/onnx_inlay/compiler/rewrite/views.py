"""Nodes and values as a rule sees them."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from onnx_inlay.compiler.ir.graph import Graph, Value
from onnx_inlay.compiler.rewrite import operators
from onnx_inlay.compiler.rewrite.errors import UnfitError, require
from onnx_inlay.formats import schema


class Maker(Protocol):
    """The part of the builder that its tensors and nodes call back."""

    graph: Graph
    opsets: dict[str, int]

    def tensor(self, name: str) -> "Tensor": ...

    def constant(self, value: Any) -> "Tensor": ...

    def call(self, op_type: str, *inputs: Any, **settings: Any) -> Sequence["Tensor"]: ...


class Tensor:
    """A value of the old graph or a new one. Arithmetic on it adds nodes."""

    __array_ufunc__ = None  # so that `array * tensor` comes here too

    def __init__(
        self, maker: Maker, name: str, info: Value, read: Callable[[], Any] | None = None
    ) -> None:
        require(info.fixed and info.element, "tensors of fixed shape")
        self.maker, self.name, self.info, self._read = maker, name, info, read
        self.shape: list[int] = info.dims
        self.rank, self.size = len(self.shape), math.prod(self.shape)
        self.dtype, self.is_float = info.dtype, info.is_float
        self.is_constant = read is not None

    @cached_property
    def value(self) -> Any:
        """A constant's array."""
        if self._read is None:
            raise UnfitError("it needs a constant where the model computes a value")
        return self._read()

    @property
    def number(self) -> float | None:
        """The one number that a small constant holds throughout."""
        if not (self.is_constant and 0 < self.size <= 4096):
            return None
        return float(self.value.flat[0]) if len(np.unique(self.value)) == 1 else None

    @property
    def producer(self) -> "Node | None":
        index = self.maker.graph.producer.get(self.name)
        return None if index is None or self.is_constant else Node(self.maker, index)

    @property
    def readers(self) -> list["Node"]:
        return [Node(self.maker, node) for node in self.maker.graph.consumers.get(self.name, ())]

    @property
    def is_output(self) -> bool:
        return self.name in self.maker.graph.outputs

    def axis(self, axis: int) -> int:
        return axis + self.rank if axis < 0 else axis

    def _binary(self, op_type: str, left: Any, right: Any) -> "Tensor":
        return self.maker.call(op_type, left, right)[0]

    def __add__(self, other: Any) -> "Tensor":
        return self._binary("Add", self, other)

    def __sub__(self, other: Any) -> "Tensor":
        return self._binary("Sub", self, other)

    def __rsub__(self, other: Any) -> "Tensor":
        return self._binary("Sub", other, self)

    def __mul__(self, other: Any) -> "Tensor":
        return self._binary("Mul", self, other)

    def __truediv__(self, other: Any) -> "Tensor":
        return self._binary("Div", self, other)

    def __rtruediv__(self, other: Any) -> "Tensor":
        return self._binary("Div", other, self)

    def __matmul__(self, other: Any) -> "Tensor":
        return self._binary("MatMul", self, other)

    def __neg__(self) -> "Tensor":
        return self.maker.call("Neg", self)[0]

    __radd__, __rmul__ = __add__, __mul__


class Node:
    """A node of the old graph."""

    def __init__(self, maker: Maker, index: int) -> None:
        self._maker, self.index = maker, index
        self.proto = maker.graph.nodes[index]
        self.op_type = self.proto.op_type

    @property
    def inputs(self) -> list[Tensor]:
        """Those that are present."""
        return [self._maker.tensor(name) for name in self.proto.input if name]

    @property
    def outputs(self) -> list[Tensor]:
        return [self._maker.tensor(name) for name in self.proto.output if name]

    @property
    def x(self) -> Tensor:
        return self._maker.tensor(self.proto.input[0])

    @property
    def y(self) -> Tensor:
        return self.outputs[0]

    @cached_property
    def schema(self) -> Any:
        return operators.schema_of(self.proto.domain, self.op_type, self._maker.opsets)

    def input(self, name: str) -> Tensor | None:
        """By its name in the op's specification."""
        given = dict(
            zip((formal.name for formal in self.schema.inputs), self.proto.input, strict=False)
        )
        return self._maker.tensor(given[name]) if given.get(name) else None

    def required(self, name: str) -> Tensor:
        tensor = self.input(name)
        if tensor is None:
            raise UnfitError(f"it needs the input {name}")
        return tensor

    def typed_as(self, data: Tensor) -> list[Tensor]:
        """The inputs that the op wants in the same type as this one."""
        formals, names = self.schema.inputs, list(self.proto.input)
        kinds = [formals[min(slot, len(formals) - 1)].typeStr for slot in range(len(names))]
        wanted = kinds[names.index(data.name)]
        pairs = zip(names, kinds, strict=True)
        return [self._maker.tensor(name) for name, kind in pairs if name and kind == wanted]

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute or a constant input: opsets differ in which of the two a setting is."""
        for attribute in self.proto.attribute:
            if attribute.name == name:
                return schema.attribute_value(attribute)
        if (tensor := self.input(name)) is not None:
            return tensor.value.tolist() if tensor.size else default
        specified = operators.default_value(self.schema, name)
        return default if specified is None else specified

    @property
    def attributes(self) -> dict[str, Any]:
        return {given.name: schema.attribute_value(given) for given in self.proto.attribute}
