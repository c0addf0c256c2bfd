"""ONNX's protobuf classes, and a few helpers for models held as skeletons."""

import copyreg
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import TYPE_CHECKING, Any

from google.protobuf.message import DecodeError

from onnx_inlay.errors import ModelError
from onnx_inlay.formats.elements import ELEMENTS, element_of

if TYPE_CHECKING or "onnx" in sys.modules or hasattr(sys, "frozen"):  # that has no source files
    from onnx import onnx_ml_pb2 as _generated
else:
    # `import onnx` would cost each child of a compile half a second, so `onnx.helper` is not
    # used, and only the generated module is loaded. Protobuf hands out the same classes if
    # `onnx` is imported later.
    _file = Path(find_spec("onnx").origin).with_name("onnx_ml_pb2.py")
    _generated = module_from_spec(spec_from_file_location("onnx_ml_pb2", _file))
    _generated.__spec__.loader.exec_module(_generated)

AttributeProto = _generated.AttributeProto
FunctionProto = _generated.FunctionProto
GraphProto = _generated.GraphProto
ModelProto = _generated.ModelProto
NodeProto = _generated.NodeProto
TensorProto = _generated.TensorProto
TensorShapeProto = _generated.TensorShapeProto
TypeProto = _generated.TypeProto
ValueInfoProto = _generated.ValueInfoProto

Shape = tuple[int | str | None, ...]
_FIELDS: dict[int, tuple[str, Callable[[Any], Any]]] = {
    AttributeProto.FLOAT: ("f", float),
    AttributeProto.INT: ("i", int),
    AttributeProto.STRING: ("s", str.encode),
    AttributeProto.FLOATS: ("floats", lambda values: [float(value) for value in values]),
    AttributeProto.INTS: ("ints", lambda values: [int(value) for value in values]),
    AttributeProto.STRINGS: ("strings", lambda values: [value.encode() for value in values]),
}
_KINDS: dict[type, int] = {float: AttributeProto.FLOAT, str: AttributeProto.STRING}


def _unpickled(kind: str, data: bytes) -> Any:
    return getattr(_generated, kind).FromString(data)


def _pickled(message: Any) -> tuple[Any, tuple[str, bytes]]:
    """Pickle's own way would import `onnx` to find the class."""
    return _unpickled, (type(message).__name__, message.SerializeToString())


for _kind in (ModelProto, NodeProto, TensorProto):
    copyreg.pickle(_kind, _pickled)


def parse(model: bytes, name: str = "the model") -> ModelProto:
    try:
        return ModelProto.FromString(model)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise ModelError(
                f"{name} has subgraphs nested too deeply for protobuf, which stops at about 32. "
                "Export it with fewer levels of control flow."
            ) from None
        raise ModelError(f"{name} is damaged: {error}. Download or export it again.") from None


def tensor_info(name: str, element: int, shape: Shape | None) -> ValueInfoProto:
    info = ValueInfoProto(name=name)
    info.type.tensor_type.elem_type = element
    if shape is not None:
        info.type.tensor_type.shape.SetInParent()
    for size in shape or ():
        dim = info.type.tensor_type.shape.dim.add()
        if isinstance(size, int):
            dim.dim_value = size
        elif size:
            dim.dim_param = size
    return info


def shape_of(info: ValueInfoProto) -> Shape | None:
    """None where even the rank is unknown. Some exporters write a free dimension as -1."""
    if not info.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in info.type.tensor_type.shape.dim
    )


def make_node(
    op_type: str, inputs: Iterable[str], outputs: Iterable[str], **attributes: Any
) -> NodeProto:
    made = [make_attribute(name, value) for name, value in attributes.items()]
    return NodeProto(op_type=op_type, input=inputs, output=outputs, attribute=made)


def make_attribute(name: str, value: Any, kind: int | None = None) -> AttributeProto:
    """Make one of numbers or text. Without a `kind`, a list is taken to hold integers."""
    of_integers = AttributeProto.INTS if isinstance(value, Iterable) else AttributeProto.INT
    kind = kind or _KINDS.get(type(value), of_integers)
    field, convert = _FIELDS[kind]
    return AttributeProto(name=name, type=kind, **{field: convert(value)})  # type: ignore[arg-type]


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    """Give the value of a node's attribute. An empty text or list counts as absent."""
    for each in node.attribute:
        if each.name == name:
            value = attribute_value(each)
            return default if value is None or value in ("", []) else value
    return default


def attribute_value(given: AttributeProto) -> Any:
    """Give a number, a text, a list of either or a tensor. Anything else gives None."""
    if given.type not in _FIELDS:
        return given.t if given.HasField("t") else None
    value = getattr(given, _FIELDS[given.type][0])
    if given.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, int | float) else list(value)


def make_tensor(name: str, array: Any) -> TensorProto:
    element = element_of(array.dtype.name)
    return TensorProto(name=name, data_type=element, dims=array.shape, raw_data=array.tobytes())


def array_of(tensor: TensorProto) -> Any:
    """Of a tensor of plain numbers that holds its own data."""
    import numpy as np

    dtype = np.dtype(ELEMENTS[tensor.data_type].numpy)
    if tensor.raw_data:
        return np.frombuffer(tensor.raw_data, dtype).reshape(tensor.dims)
    if dtype == np.float16:
        return np.array(tensor.int32_data, np.uint16).view(dtype).reshape(tensor.dims)
    integers = tensor.int32_data or tensor.int64_data or tensor.uint64_data
    return np.array(tensor.float_data or tensor.double_data or integers, dtype).reshape(tensor.dims)


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for body in subgraphs(node):
            yield from all_graphs(body)


def all_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    for body in all_graphs(graph):
        yield from body.initializer
        for node in body.node:
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def initializer_names(graph: GraphProto) -> set[str]:
    sparse = {tensor.values.name for tensor in graph.sparse_initializer}
    return sparse | {tensor.name for tensor in graph.initializer}


def reads(node: NodeProto) -> list[str]:
    """A node's inputs, then the outer values that its subgraphs capture. No name repeats."""
    names = list(node.input)
    for body in subgraphs(node):
        own = initializer_names(body) | {value.name for value in body.input}
        own.update(name for inner in body.node for name in inner.output)
        used = [name for inner in body.node for name in reads(inner)]
        names += (name for name in used + [v.name for v in body.output] if name not in own)
    return [name for name in dict.fromkeys(names) if name]
