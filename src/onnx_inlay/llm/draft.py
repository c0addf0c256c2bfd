"""A model that is being written, in floats. `fixed_point.py` writes the same in integers.

Each value has a *role*, which is the same in every model that holds it, whatever the number of
tokens or the form of attention. Calibration notes ranges by role.
"""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnx_inlay.compiler.ir.order import tidy
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import FLOAT, FLOAT16, element_of
from onnx_inlay.formats.outline import SMALLEST_WEIGHT
from onnx_inlay.formats.schema import AttributeProto, ModelProto, NodeProto, Shape, TensorProto
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.llm.network import Network, Packed
from onnx_inlay.storage.stamps import digest

ON_HOST = ".host"
"""It ends the name of each node that stays on the CPU."""
CACHE = "cache"
"""The role of keys and values, as genai keeps them."""
_OPSETS = {"": 23, "com.microsoft": 1}
_IR_VERSION = 11


def origin_of(name: str) -> str:
    """Name the user's node that a node of a draft was written for. Bookkeeping has none."""
    return name.rpartition("#")[0]


class Draft:
    """Its weights go into `folder`, each in a file named by its content."""

    def __init__(self, network: Network, folder: Path, pinned: Collection[str] = ()) -> None:
        self.network, self._folder, self._pinned = network, folder, pinned
        opsets = [{"domain": domain, "version": version} for domain, version in _OPSETS.items()]
        self._model = ModelProto(ir_version=_IR_VERSION, opset_import=opsets)
        self._graph = self._model.graph
        self._graph.name = "decoder"
        self.origin = ""
        """The user's node that is being written."""
        self.roles: dict[str, str] = {}
        """Of each value that has one of its own."""

    def op(self, op_type: str, *operands: Any, role: str = "", **attributes: Any) -> str:
        """Add a node for the NPU. With no `role`, its result is held as its first operand is."""
        return self.node(op_type, operands, [role], _made(attributes))[0]

    def split(self, value: str, sizes: Sequence[int], axis: int) -> list[str]:
        if len(sizes) == 1:
            return [value]
        operands = [value, np.array(sizes, np.int64)]
        return self.node("Split", operands, [""] * len(sizes), _made({"axis": axis}))

    def reshape(self, value: str, *shape: int) -> str:
        return self.op("Reshape", value, np.array(shape, np.int64))

    def node(
        self,
        op_type: str,
        operands: Sequence[Any],
        roles: Sequence[str],
        attributes: Iterable[AttributeProto] = (),
        domain: str = "",
    ) -> list[str]:
        """As `op`, with one result for each role."""
        results = self.plain_node(op_type, operands, len(roles), attributes, domain)
        return [self.result(value, role) for value, role in zip(results, roles, strict=True)]

    def product(self, value: str, source: NodeProto) -> str:
        """Multiply by the weights of one of the source's MatMuls."""
        return self.op("MatMul", value, self.network.operand(source, 1), role=source.output[0])

    def result(self, value: str, role: str) -> str:
        """Give a float32 value as the NPU holds it."""
        if role:
            self.roles[value] = role
        return value

    def stored_type(self, role: str) -> int:
        """Give the element type in which a value crosses between devices."""
        return FLOAT

    def store(self, value: str, role: str, *, on_host: bool = False) -> str:
        """Bring a value into that type."""
        if self.stored_type(role) == FLOAT:
            return value
        return self.plain_op("Cast", value, on_host=on_host, to=self.stored_type(role))

    def load(self, stored: str, role: str, *, on_host: bool = False) -> str:
        """Undo `store`."""
        if self.stored_type(role) == FLOAT:
            return stored
        return self.plain_op("Cast", stored, on_host=on_host, to=FLOAT)

    def host(self, op_type: str, *operands: Any, **attributes: Any) -> str:
        """Add a node for the CPU's bookkeeping."""
        return self.plain_op(op_type, *operands, on_host=True, **attributes)

    def plain_op(self, op_type: str, *operands: Any, on_host: bool = False, **settings: Any) -> str:
        """Add one with a single result. On the host, it stands for none of the user's nodes."""
        origin, self.origin = self.origin, "" if on_host else self.origin
        (result,) = self.plain_node(op_type, operands, 1, _made(settings), on_host=on_host)
        self.origin = origin
        return result

    def plain_node(
        self,
        op_type: str,
        operands: Sequence[Any],
        count: int,
        attributes: Iterable[AttributeProto] = (),
        domain: str = "",
        *,
        on_host: bool = False,
    ) -> list[str]:
        """Add a node just as it is given. An operand that is no name becomes a constant."""
        inputs = [each if isinstance(each, str) else self._constant(each) for each in operands]
        number = len(self._graph.node)
        ending = ON_HOST if on_host or self.origin in self._pinned else ""
        outputs = [f"inlay/{op_type}_{number}_{index}" for index in range(count)]
        node = self._graph.node.add(op_type=op_type, domain=domain, input=inputs, output=outputs)
        node.name = f"{self.origin}#{number}{ending}"
        node.attribute.extend(attributes)
        return outputs

    def input(self, name: str, element: int, shape: Shape) -> str:
        self._graph.input.append(schema.tensor_info(name, element, shape))
        return name

    def output(self, value: str, name: str, element: int, shape: Shape) -> None:
        for names in (each for node in self._graph.node for each in (node.input, node.output)):
            if value in names:
                names[:] = [name if each == value else each for each in names]
        self._graph.output.append(schema.tensor_info(name, element, shape))

    def skeleton(self, exposed: Iterable[str] = ()) -> Skeleton:
        """Finish the model. With `exposed` values, those are its only outputs."""
        if outputs := [schema.ValueInfoProto(name=name) for name in exposed]:
            del self._graph.output[:]
            self._graph.output.extend(outputs)
        tidy(self._model)
        return Skeleton(self._model.SerializeToString(), self._folder)

    def _constant(self, value: Any) -> str:
        if not isinstance(value, Packed):
            array = np.asarray(value)
            value = Packed(element_of(array.dtype.name), array.shape, array.ravel().view(np.uint8))
        name = f"inlay/constant_{len(self._graph.initializer)}"
        tensor = self._graph.initializer.add(name=name, data_type=value.element, dims=value.shape)
        if value.data.size < SMALLEST_WEIGHT:
            tensor.raw_data = value.data.tobytes()
            return name
        file = self._folder / f"{digest(memoryview(value.data))}.weights"
        if not file.exists():
            file.write_bytes(memoryview(value.data))
        tensor.data_location = TensorProto.EXTERNAL
        place = {"location": file.name, "offset": 0, "length": value.data.size}
        for key, text in place.items():
            tensor.external_data.add(key=key, value=str(text))
        return name


class HalfDraft(Draft):
    """For an NPU that computes in fp16, and so gains nothing from a wider cache."""

    def stored_type(self, role: str) -> int:
        return FLOAT16 if role == CACHE else FLOAT


class RoundingDraft(HalfDraft):
    """For the CPU, to round and overflow as that NPU does."""

    def __init__(self, network: Network, folder: Path, floats: Collection[str]) -> None:
        """`floats` are the roles of values that are floats."""
        super().__init__(network, folder)
        self._floats = floats

    def result(self, value: str, role: str) -> str:
        if role not in self._floats:
            return value
        return self.plain_op("Cast", self.plain_op("Cast", value, to=FLOAT16), to=FLOAT)


def _made(attributes: dict[str, Any]) -> list[AttributeProto]:
    return [schema.make_attribute(name, value) for name, value in attributes.items()]
