"""Read stored JSON into the frozen dataclasses that wrote it."""

from dataclasses import fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin


def read_record(kind: Any, data: Any) -> Any:
    """A field that an earlier release lacked takes its default. A later release's is ignored."""
    if data is None:
        return None
    if get_origin(kind) is list:
        (item,) = get_args(kind)
        return [read_record(item, row) for row in data]
    if get_origin(kind) is UnionType:
        return read_record(get_args(kind)[0], data)
    if not (isinstance(kind, type) and is_dataclass(kind)):
        return data
    present = (each for each in fields(kind) if each.init and each.name in data)
    return kind(**{each.name: read_record(each.type, data[each.name]) for each in present})
