"""The part of MessagePack that MindRecord uses: one map from names to numbers and strings."""

from __future__ import annotations

from collections.abc import Mapping
from struct import Struct

Scalar = int | float | str

_NUMBERS = {tag: Struct(f">{code}") for tag, code in enumerate("fdBHIQbhiq", 0xCA)}
_TEXT_LENGTHS = {tag: Struct(f">{code}") for tag, code in enumerate("BHI", 0xD9)}
_FLOAT64, _INT64, _TEXT32, _MAP16 = 0xCB, 0xD3, 0xDB, 0xDE


def unpack_map(data: bytes, at: int) -> dict[Scalar, Scalar]:
    """The map that runs from `at` to the end."""
    if data[at] == _MAP16:
        entries, at = int.from_bytes(data[at + 1 : at + 3], "big"), at + 3
    elif data[at] >> 4 == 8:
        entries, at = data[at] & 15, at + 1
    else:
        raise ValueError("a row's scalars are not a map")
    items: list[Scalar] = []
    for _ in range(2 * entries):
        tag, at = data[at], at + 1
        if tag >> 5 == 5:
            items.append(data[at : (at := at + (tag & 31))].decode())
        elif tag < 0x80 or tag >= 0xE0:
            items.append(tag if tag < 0x80 else tag - 256)
        elif form := _NUMBERS.get(tag):
            items += form.unpack_from(data, at)
            at += form.size
        elif form := _TEXT_LENGTHS.get(tag):
            start = at + form.size
            items.append(data[start : (at := start + form.unpack_from(data, at)[0])].decode())
        else:
            raise ValueError(f"a row has a scalar of the unknown kind {tag:#x}")
    if at != len(data):
        raise ValueError("a row's scalars do not have the length that it states")
    return dict(zip(items[::2], items[1::2]))


def _pack(value: Scalar) -> bytes:
    if isinstance(value, str):
        text = value.encode()
        if len(text) < 32:
            return bytes([0xA0 | len(text)]) + text
        return bytes([_TEXT32]) + _TEXT_LENGTHS[_TEXT32].pack(len(text)) + text
    if isinstance(value, int) and -32 <= value < 128:
        return bytes([value & 255])
    tag = _INT64 if isinstance(value, int) else _FLOAT64
    return bytes([tag]) + _NUMBERS[tag].pack(value)


def pack_map(values: Mapping[str, Scalar]) -> bytes:
    size = len(values)
    head = bytes([0x80 | size]) if size < 16 else bytes([_MAP16]) + size.to_bytes(2, "big")
    return head + b"".join(_pack(name) + _pack(value) for name, value in values.items())
