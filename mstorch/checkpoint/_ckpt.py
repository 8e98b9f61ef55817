"""MindSpore's `.ckpt` files: protobuf entries, each a name, dimensions, a type and raw bytes.

The entry of a slice has one more field, which says where the slice belongs, and the first entry
may have one with notes for resuming. MindSpore skips both.
"""

from __future__ import annotations

import json
import warnings
from dataclasses import replace
from itertools import groupby
from typing import Any, BinaryIO, NamedTuple

import torch

from ._disk import Extent, FileReader, Sink
from ._protobuf import field, fields_of, text_of, varint
from ._stored import Slice, Values, bytes_of

_NAMES = "Float16 Float32 Float64 BFloat16 Int8 Int16 Int32 Int64 UInt8 UInt16 UInt32 UInt64 Bool"
_DTYPES = {n: getattr(torch, n.lower()) for n in (*_NAMES.split(), "Complex64", "Complex128")}
NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_DTYPES["Int4"] = torch.int8  # As in MindSpore, each element is a byte that holds two values.

_ENTRY = 1
_NAME, _TENSOR, _MAP, _SLICE, _RESUME = 1, 2, 3, 1000, 1001  # the fields of an entry
_DIMS, _TYPE, _CONTENT = 1, 2, 3  # and of its tensor
_MOST_BYTES = 2**29  # in one entry; a larger tensor goes on in the next
_CRC_MARK, _CRC_SIZE = b"crc_num", 17


def write(file: BinaryIO, values: Values, crc: bool, resume: str) -> None:
    sink = Sink(file)
    out = sink if crc else file
    for name, value in values.items():
        entry = field(_NAME, name.encode())
        if resume:
            entry, resume = entry + field(_RESUME, resume.encode()), ""
        if isinstance(value, str):
            dims: Any = [0]
            kind, data = "str", memoryview((value or "\0").encode("utf-32-le"))
        else:
            dims, kind, data = value.shape, NAMES[value.dtype], bytes_of(value.read())
            if value.slice_of:
                entry += field(_SLICE, json.dumps(value.slice_of.to_json()).encode())
        head = b"".join(varint(_DIMS << 3) + varint(n) for n in dims)
        head += field(_TYPE, kind.encode())
        for start in range(0, len(data) or 1, _MOST_BYTES):
            size = min(_MOST_BYTES, len(data) - start)
            tensor = field(_TENSOR, head + field(_CONTENT, b"", size), size)
            out.write(field(_ENTRY, entry + tensor, size))
            out.write(data[start : start + size])
        del data  # before the next tensor is read
    if crc:
        file.write(_CRC_MARK + sink.crc.to_bytes(10, "big"))


class _Entry(NamedTuple):
    name: str
    kind: str
    dims: tuple[int, ...]
    note: str
    content: Extent
    resume: str


def _entry(source: FileReader, extent: Extent) -> _Entry:
    entry = fields_of(source, extent, {_NAME, _TENSOR, _MAP, _SLICE, _RESUME})
    name = text_of(source, *entry[_NAME])
    if entry[_MAP]:
        raise ValueError(f"{name} is a MapParameter, which mstorch does not have")
    tensor = fields_of(source, entry[_TENSOR][0], {_DIMS, _TYPE, _CONTENT})
    note = text_of(source, *entry[_SLICE]) if entry[_SLICE] else ""
    (content,) = tensor[_CONTENT]
    resume = source.read(*entry[_RESUME]).decode() if entry[_RESUME] else ""
    return _Entry(
        name, text_of(source, *tensor[_TYPE]), tuple(tensor[_DIMS]), note, content, resume
    )


def _end_of_entries(source: FileReader, crc: bool) -> int:
    end = source.size - _CRC_SIZE
    trailer = source.read(Extent(end, _CRC_SIZE)) if end >= 0 else b""
    if not trailer.startswith(_CRC_MARK):
        if crc:
            warnings.warn(f"{source.path} has no checksum to check.", stacklevel=2)
        return source.size
    if source.crc(end) != int.from_bytes(trailer.removeprefix(_CRC_MARK), "big"):
        raise ValueError("it fails its CRC check")
    return end


def read(source: FileReader, crc: bool) -> Values:
    extents = fields_of(source, Extent(0, _end_of_entries(source, crc)), {_ENTRY})[_ENTRY]
    entries = [_entry(source, extent) for extent in extents]
    values: Values = {}
    for (name, kind, dims, note), run in groupby(entries, lambda entry: entry[:4]):
        data = [entry.content for entry in run]
        if kind == "str":
            values[name] = b"".join(map(source.read, data)).decode("utf-32-le").rstrip("\0")
            continue
        if kind not in _DTYPES:
            raise source.unknown_type(name, kind)
        shape = () if dims == (0,) and data[0].size else dims  # MindSpore 1's scalar
        stored = source.tensor(name, _DTYPES[kind], shape, data)
        slice_of = Slice.from_json(json.loads(note), shape) if note else None
        values[name] = replace(stored, slice_of=slice_of, resume=entries[0].resume)
    return values
