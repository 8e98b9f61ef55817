"""The protobuf wire format, as far as MindSpore's files use it."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from ._disk import Extent, FileReader

_MOST_TEXT = 2**22


def varint(value: int) -> bytes:
    out = bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes([*out, value])


def field(number: int, data: bytes, following: int = 0) -> bytes:
    """A field that holds `data` and as many `following` bytes."""
    return varint(number << 3 | 2) + varint(len(data) + following) + data


def _next_varint(source: FileReader, start: int, stop: int) -> tuple[int, int]:
    value = 0
    for i, byte in enumerate(source.read(Extent(start, min(10, stop - start)))):
        value |= (byte & 127) << 7 * i
        if byte < 128:
            return value, start + i + 1
    raise ValueError(f"the number at byte {start} has no end")


def fields_of(source: FileReader, message: Extent, known: set[int]) -> dict[int, list[Any]]:
    """By field number, the integers of a message and the extents of its other fields."""
    fields: dict[int, list[Any]] = defaultdict(list)
    at = message.start
    while at < message.stop:
        key, after = _next_varint(source, at, message.stop)
        if key >> 3 not in known or key & 7 not in (0, 2):
            raise ValueError(f"byte {at} starts no field of this format")
        value, at = _next_varint(source, after, message.stop)
        if key & 7 == 0:
            fields[key >> 3].append(value)
        elif value > message.stop - at:
            raise ValueError(f"{value} bytes should follow byte {at}, and {message.stop - at} do")
        else:
            fields[key >> 3].append(Extent(at, value))
            at += value
    return fields


def text_of(source: FileReader, extent: Extent) -> str:
    if extent.size > _MOST_TEXT:
        raise ValueError(f"the name at byte {extent.start} takes {extent.size} bytes")
    return source.read(extent).decode()
