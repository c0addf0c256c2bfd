"""Read flatbuffer tables, checking every offset. The Python library checks none."""

import struct
from collections.abc import Iterator
from typing import Self

from onnx_inlay.formats.limits import MalformedError
from onnx_inlay.formats.wire import Span


class _Buffer:
    """Offsets may alias, so a small file could describe an endless one. Reading has a budget."""

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self._bytes_left = 16 * len(data) + (1 << 16)

    def take(self, start: int, size: int) -> memoryview:
        self.check(start, size)
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise MalformedError("its tables refer to each other without end")
        return self.data[start : start + size]

    def check(self, start: int, size: int) -> None:
        if start < 0 or start + size > len(self.data):
            raise MalformedError(f"it refers to byte {start + size:,} of {len(self.data):,}")

    def integer(self, start: int, size: int, *, signed: bool = False) -> int:
        return int.from_bytes(self.take(start, size), "little", signed=signed)

    def follow(self, start: int) -> int:
        return start + self.integer(start, 4)

    def vector(self, start: int, item_size: int) -> Span:
        size = self.integer(start, 4) * item_size
        self.check(start + 4, size)
        return start + 4, start + 4 + size

    def string(self, start: int) -> bytes:
        return bytes(self.take(start + 4, self.integer(start, 4)))


class Table:
    """Fields are asked for by their position in the schema. Absent ones read as empty."""

    def __init__(self, buffer: _Buffer, start: int) -> None:
        self._buffer, self._start = buffer, start
        vtable = start - buffer.integer(start, 4, signed=True)
        slots = min(max(buffer.integer(vtable, 2) - 4, 0) // 2, 16)
        self._offsets = struct.unpack(f"<{slots}H", buffer.take(vtable + 4, 2 * slots))

    @classmethod
    def root(cls, data: memoryview) -> Self:
        buffer = _Buffer(data)
        return cls(buffer, buffer.follow(0))

    def scalar(self, slot: int, size: int) -> bytes:
        start = self._field(slot)
        return bytes(size) if start is None else bytes(self._buffer.take(start, size))

    def integer(self, slot: int, size: int) -> int:
        return int.from_bytes(self.scalar(slot, size), "little", signed=True)

    def string(self, slot: int) -> bytes | None:
        start = self._target(slot)
        return None if start is None else self._buffer.string(start)

    def table(self, slot: int) -> Self | None:
        start = self._target(slot)
        return None if start is None else type(self)(self._buffer, start)

    def required(self, slot: int, what: str) -> Self:
        if (table := self.table(slot)) is None:
            raise MalformedError(f"{what} is missing")
        return table

    def span(self, slot: int, item_size: int) -> Span:
        """Where a vector's items lie, without reading them."""
        start = self._target(slot)
        return (0, 0) if start is None else self._buffer.vector(start, item_size)

    def raw(self, slot: int, item_size: int) -> bytes:
        start, end = self.span(slot, item_size)
        return bytes(self._buffer.take(start, end - start))

    def int64s(self, slot: int) -> list[int]:
        return [value for (value,) in struct.iter_unpack("<q", self.raw(slot, 8))]

    def strings(self, slot: int) -> list[bytes]:
        return [self._buffer.string(start) for start in self._targets(slot)]

    def tables(self, slot: int) -> Iterator[Self]:
        return (type(self)(self._buffer, start) for start in self._targets(slot))

    def count(self, slot: int) -> int:
        return len(range(*self.span(slot, 4), 4))

    def _field(self, slot: int) -> int | None:
        offset = self._offsets[slot] if slot < len(self._offsets) else 0
        return self._start + offset if offset else None

    def _target(self, slot: int) -> int | None:
        start = self._field(slot)
        return None if start is None else self._buffer.follow(start)

    def _targets(self, slot: int) -> Iterator[int]:
        return map(self._buffer.follow, range(*self.span(slot, 4), 4))
