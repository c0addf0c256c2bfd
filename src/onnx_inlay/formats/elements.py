"""ONNX's element types."""

from collections.abc import Iterable
from typing import NamedTuple

from onnx_inlay.formats.limits import LARGEST_TENSOR, MalformedError, check_limit


class Element(NamedTuple):
    name: str
    """As ONNX Runtime prints it."""
    bits: int
    numpy: str | None = None


FLOAT, INT32, INT64, STRING, BOOL, FLOAT16, DOUBLE = 1, 6, 7, 8, 9, 10, 11

ELEMENTS = {
    FLOAT: Element("float", 32, "float32"),
    2: Element("uint8", 8, "uint8"),
    3: Element("int8", 8, "int8"),
    4: Element("uint16", 16, "uint16"),
    5: Element("int16", 16, "int16"),
    INT32: Element("int32", 32, "int32"),
    INT64: Element("int64", 64, "int64"),
    STRING: Element("string", 0, "object"),
    BOOL: Element("bool", 8, "bool"),
    FLOAT16: Element("float16", 16, "float16"),
    DOUBLE: Element("double", 64, "float64"),
    12: Element("uint32", 32, "uint32"),
    13: Element("uint64", 64, "uint64"),
    14: Element("complex64", 64),
    15: Element("complex128", 128),
    16: Element("bfloat16", 16),
    17: Element("float8e4m3fn", 8),
    18: Element("float8e4m3fnuz", 8),
    19: Element("float8e5m2", 8),
    20: Element("float8e5m2fnuz", 8),
    21: Element("uint4", 4),
    22: Element("int4", 4),
    23: Element("float4e2m1", 4),
    24: Element("float8e8m0", 8),
    25: Element("uint2", 2),
    26: Element("int2", 2),
    27: Element("float6e2m3", 6),
    28: Element("float6e3m2", 6),
}
TENSOR_TYPES = {f"tensor({element.name})": code for code, element in ELEMENTS.items()}
"""Element codes by ONNX Runtime's name for a value's type."""


def element_of(numpy_type: str) -> int:
    return next(code for code, element in ELEMENTS.items() if element.numpy == numpy_type)


def bits(element: int) -> int:
    """Zero for strings, and for types newer than this table."""
    return ELEMENTS[element].bits if element in ELEMENTS else 0


def byte_size(element: int, dims: Iterable[int], limit: int = LARGEST_TENSOR) -> int:
    dims = list(dims)
    if min(dims, default=0) < 0:
        raise MalformedError(f"a tensor has the negative dimension {min(dims)}")
    size = 0 if 0 in dims else bits(element)
    for dim in dims:
        size *= dim
        check_limit("a tensor's declared size in bytes", size // 8, limit)
    return (size + 7) // 8
