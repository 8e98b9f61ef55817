"""TensorFlow's `Example` message: named lists of bytes, of floats or of integers."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

_BYTES, _FLOATS, _INTEGERS = 1, 2, 3  # the fields of a Feature
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise ValueError("a record has a number of more than ten bytes")


def _fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each field's number and bytes. Those of a repeated number join to its packed form."""
    at = 0
    while at < len(data):
        key, start = _varint(data, at)
        if key & 7 == 2:
            size, start = _varint(data, start)
            at = start + size
        elif key & 7 == 0:
            at = _varint(data, start)[1]
        elif key & 7 in _FIXED_SIZES:
            at = start + _FIXED_SIZES[key & 7]
        if not start <= at <= len(data):
            raise ValueError("a record is not an Example message")
        yield key >> 3, data[start:at]


def _integers(packed: bytes) -> np.ndarray:
    data = np.frombuffer(packed, np.uint8)
    if packed.isascii():
        return data.astype(np.int64)
    ends = np.flatnonzero(data < 128) + 1
    starts = np.concatenate([[0], ends[:-1]])
    if packed[-1] >= 128 or (ends - starts).max() > 10:
        raise ValueError("a record has an integer without an end")
    shifts = 7 * (np.arange(len(data)) - starts.repeat(ends - starts))
    return np.add.reduceat((data & 127).astype(np.int64) << shifts, starts)


def features(record: bytes) -> dict[str, bytes]:
    """Each name's Feature message, still encoded."""
    entries = _fields(b"".join(part for number, part in _fields(record) if number == 1))
    pairs = (dict(_fields(entry)) for number, entry in entries if number == 1)
    return {pair.get(1, b"").decode(): pair.get(2, b"") for pair in pairs}


def values_of(feature: bytes) -> list[bytes] | np.ndarray:
    for kind, content in _fields(feature):
        parts = [part for number, part in _fields(content) if number == 1]
        if kind == _BYTES:
            return parts
        if kind == _FLOATS:
            return np.frombuffer(b"".join(parts), "<f4")
        if kind == _INTEGERS:
            return _integers(b"".join(parts))
    return []
