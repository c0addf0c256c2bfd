"""Protobuf's wire format. The library would copy each weight, and cannot say where one lies."""

from collections.abc import Iterator

from onnx_inlay.formats.limits import MOST_FIELDS, MalformedError, check_limit

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5

Span = tuple[int, int]
Field = tuple[int, int, int, int, int]
"""A field's number and wire type, then where its tag starts, its value starts, and it ends."""


def fields(data: memoryview, position: int, end: int) -> Iterator[Field]:
    """Walk one message. Every field yielded lies within it."""
    for _ in range(MOST_FIELDS):
        if position >= end:
            return
        start = position
        tag, position = _varint(data, position, end)
        kind, value = tag & 7, position
        if kind == BYTES:
            length, value = _varint(data, position, end)
            position = value + length
        elif kind == VARINT:
            _, position = _varint(data, position, end)
        elif kind in (FIXED32, FIXED64):
            position += 4 if kind == FIXED32 else 8
        if tag < 8 or (position == value and kind != BYTES):
            raise MalformedError(f"byte {start:,} does not start a protobuf field")
        if position > end:
            raise MalformedError(f"the field at byte {start:,} ends {position - end:,} bytes late")
        yield tag >> 3, kind, start, value, position
    check_limit("the number of fields in one message", MOST_FIELDS + 1, MOST_FIELDS)


def integers(data: memoryview, position: int, end: int) -> Iterator[int]:
    """Signed varints. A field's value reads the same way whether it is packed or not."""
    while position < end:
        value, position = _varint(data, position, end)
        value &= (1 << 64) - 1
        yield value - (1 << 64) if value >> 63 else value


def children(data: memoryview, span: Span, number: int) -> list[Span]:
    """The values of one length-delimited field."""
    return [(v, e) for n, kind, _, v, e in fields(data, *span) if n == number and kind == BYTES]


def text(data: memoryview, span: Span, number: int) -> str:
    """A string field. Bytes that are not UTF-8 survive a trip through `encode`."""
    start, end = [(0, 0), *children(data, span, number)][-1]
    return str(data[start:end], "utf-8", "surrogateescape")


def header(number: int, length: int) -> bytes:
    return _encode_varint(number << 3 | BYTES) + _encode_varint(length)


def encode(number: int, value: int | str | bytes | None) -> bytes:
    """One field, or nothing for None."""
    if value is None:
        return b""
    if isinstance(value, int):
        return _encode_varint(number << 3) + _encode_varint(value & (1 << 64) - 1)
    if isinstance(value, str):
        value = value.encode("utf-8", "surrogateescape")
    return header(number, len(value)) + value


def encode_fixed32(number: int, value: bytes) -> bytes:
    return _encode_varint(number << 3 | FIXED32) + value


def _varint(data: memoryview, position: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while position < end and shift < 70:
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise MalformedError(f"the number at byte {position:,} has no end")


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
