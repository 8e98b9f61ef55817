"""A MindRecord row's two items: "raw" has its scalars, and "blob" its arrays and bytes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from .integers import pack_integers, unpack_integers
from .msgpack import Scalar, pack_map, unpack_map

LENGTH = 8  # bytes of the length before an item, and before each of a blob's several columns
Value = Scalar | bytes | np.ndarray

_NUMBERS = ("int32", "int64", "float32", "float64")


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    shape: tuple[int, ...] | None

    @classmethod
    def parse(cls, name: str, entry: Mapping[str, Any]) -> Column:
        if not re.fullmatch(r"\w+", name, re.ASCII):
            raise ValueError(f"the column name {name!r} is not of letters, digits and underscores")
        if not isinstance(entry, Mapping) or not {"type"} <= set(entry) <= {"type", "shape"}:
            raise ValueError(f"column {name!r} needs a 'type' and at most a 'shape', not {entry}")
        kind, shape = entry["type"], entry.get("shape")
        if kind not in (types := _NUMBERS if "shape" in entry else (*_NUMBERS, "string", "bytes")):
            raise ValueError(f"the type of column {name!r} is {kind!r}, and not one of {types}")
        if "shape" in entry and not is_shape(shape):
            raise ValueError(f"the shape of column {name!r} is {shape!r}, and not a list of sizes")
        return cls(name, kind, None if shape is None else tuple(shape))

    @property
    def in_blob(self) -> bool:
        return self.shape is not None or self.type == "bytes"

    @cached_property
    def is_packed(self) -> bool:
        return self.shape is not None and self.type.startswith("int")

    def checked(self, value: Any) -> Value:
        """A program's value as this column stores it. Only a float may lose digits."""
        if self.type == "string" and isinstance(value, str):
            return str(value)
        if self.type == "bytes" and isinstance(value, (bytes, bytearray, memoryview)):
            return bytes(value)
        given = np.asarray(value)
        if self.type in _NUMBERS and given.dtype.kind in "biuf":
            with np.errstate(invalid="ignore"):
                array = given.astype(self.type, copy=False)
            if array is given or array.dtype.kind == "f" or (array == given).all():
                if self.shape is None and not array.ndim:
                    return array.item()
                # MindSpore would read an empty array as one arbitrary number.
                if self.shape is not None and array.size and fits(array.size, self.shape):
                    return array.reshape(self.shape)
        wanted = self.type if self.shape is None else f"{self.type} of shape {list(self.shape)}"
        found = f"{given.dtype} of shape {list(given.shape)}" if given.ndim else f"{value!r:.40}"
        raise ValueError(f"column {self.name!r} takes {wanted}, which cannot hold {found}")

    def as_array(self, value: Value) -> np.ndarray:
        if isinstance(value, np.ndarray):
            return value
        if isinstance(value, bytes):
            return np.frombuffer(value, f"S{len(value)}") if value else np.array([b""])
        return np.array(value, str if self.type == "string" else self.type)


def is_shape(shape: object) -> bool:
    """Whether it lists sizes, of which one may be left open as -1."""
    return (
        isinstance(shape, (list, tuple))
        and all(isinstance(size, int) and (size > 0 or size == -1) for size in shape)
        and shape.count(-1) < 2
    )


def fits(size: int, shape: Sequence[int]) -> bool:
    known = abs(prod(shape))
    return size % known == 0 if -1 in shape else size == known


class Decoder:
    """Reads some columns from a row's items, which come with their lengths in front."""

    def __init__(
        self, columns: Sequence[Column], blob_order: Sequence[str], names: Sequence[str]
    ) -> None:
        by_name = {column.name: column for column in columns}
        self.columns = [by_name[name] for name in names]
        self.blob_order = blob_order
        self.needs_blob = any(column.in_blob for column in self.columns)
        self.needs_raw = not all(column.in_blob for column in self.columns)

    def __call__(self, raw: bytes, blob: bytes) -> list[Value]:
        scalars = unpack_map(raw, LENGTH) if raw else {}
        spans = self._spans(blob) if blob else {}
        values: list[Value] = []
        for column in self.columns:
            if column.name not in spans:
                values.append(scalars[column.name])
                continue
            start, stop = spans[column.name]
            if column.shape is None:
                values.append(blob[start:stop])
            elif column.is_packed:
                array = unpack_integers(blob, start, stop, column.type)
                values.append(array.reshape(column.shape))
            else:
                array = np.frombuffer(memoryview(blob)[start:stop], column.type)
                values.append(array.reshape(column.shape))
        return values

    def _spans(self, blob: bytes) -> dict[str, tuple[int, int]]:
        if len(self.blob_order) == 1:
            return {self.blob_order[0]: (LENGTH, len(blob))}
        spans, stop = {}, LENGTH
        for name in self.blob_order:
            start = stop + LENGTH
            stop = start + int.from_bytes(blob[stop:start], "big")
            spans[name] = start, stop
        if stop != len(blob):
            raise ValueError("a row's columns do not have the length that it states")
        return spans


@dataclass(frozen=True)
class Encoded:
    raw: bytes
    blob: bytes
    scalars: dict[str, Scalar]
    saved: int  # bytes, by packing integers


def encode(columns: Sequence[Column], blob_order: Sequence[str], row: Mapping[str, Any]) -> Encoded:
    scalars: dict[str, Scalar] = {}
    blobs, saved = {}, 0
    for column in columns:
        if column.name not in row:
            raise ValueError(f"it has no column {column.name!r}")
        value = column.checked(row[column.name])
        if isinstance(value, np.ndarray):
            blobs[column.name] = pack_integers(value) if column.is_packed else value.tobytes()
            saved += value.nbytes - len(blobs[column.name])
        elif isinstance(value, bytes):
            blobs[column.name] = value
        else:
            scalars[column.name] = value
    parts = [blobs[name] for name in blob_order]
    if len(parts) > 1:
        parts = [len(part).to_bytes(LENGTH, "big") + part for part in parts]
    # MindSpore expects these fillers where a row has nothing for one of its items.
    items = pack_map(scalars or {"id": 0}), b"".join(parts or [bytes(4)])
    raw, blob = (len(item).to_bytes(LENGTH, "little") + item for item in items)
    return Encoded(raw, blob, scalars, saved)
