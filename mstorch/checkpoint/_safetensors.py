"""`.safetensors` files: a JSON header, then raw bytes. All else goes in its metadata."""

from __future__ import annotations

import json
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, BinaryIO

import torch

from ._disk import Extent, FileReader
from ._stored import Slice, StoredTensor, Values, bytes_of

_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_MOST_HEADER = 10**8  # the format's own limit
_STRINGS, _SLICES, _RESUME = "mstorch_strings", "mstorch_slices", "mstorch_resume"


def _crc(name: str, tensor: torch.Tensor, before: int) -> int:
    """MindSpore's checksum runs over names and data, in the order of the names."""
    value = zlib.crc32(name.encode(), before)
    count = tensor.item() if tensor.ndim == 0 else None
    if type(count) is not int or not 0 <= count < 2**32:
        return zlib.crc32(bytes_of(tensor), value)
    for start in range(0, count, 2**16):  # It takes an integer for that many zero bytes.
        value = zlib.crc32(bytes(min(2**16, count - start)), value)
    return value


def header_entries(tensors: Mapping[str, StoredTensor]) -> dict[str, dict[str, object]]:
    """In the order of the data. With the widest types first, every tensor is aligned."""
    entries, end = dict[str, dict[str, object]](), 0
    for name, tensor in sorted(tensors.items(), key=lambda pair: -pair[1].dtype.itemsize):
        span = end, (end := end + tensor.nbytes)
        entries[name] = {"dtype": NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    return entries


def write(file: BinaryIO, values: Values, crc: bool, resume: str) -> None:
    """The tensors are read in the order of their names."""
    tensors = {name: value for name, value in values.items() if isinstance(value, StoredTensor)}
    notes = {
        _STRINGS: {name: value for name, value in values.items() if isinstance(value, str)},
        _SLICES: {name: t.slice_of.to_json() for name, t in tensors.items() if t.slice_of},
        _RESUME: resume,
    }
    metadata = {"format": "ms", **{key: json.dumps(note) for key, note in notes.items() if note}}
    header: dict[str, Any] = {"__metadata__": metadata, **header_entries(tensors)}
    room = len(json.dumps(header)) + crc * len(f', "crc_num": "{2**32}"')
    room, checksum = room + -room % 8, 0
    for name in sorted(tensors):
        data = tensors[name].read()
        file.seek(8 + room + header[name]["data_offsets"][0])
        file.write(bytes_of(data))
        checksum = _crc(name, data, checksum) if crc else 0
        del data  # before the next tensor is read
    if crc:
        metadata["crc_num"] = str(checksum)
    file.seek(0)
    file.write(room.to_bytes(8, "little") + json.dumps(header).encode().ljust(room))


def _verify(tensors: Mapping[str, StoredTensor], expected: int) -> None:
    checksum = 0
    for name, stored in tensors.items():
        checksum = zlib.crc32(name.encode(), checksum)
        for _, piece in stored.pieces():
            checksum = _crc("", piece, checksum)
    if checksum != expected:
        raise ValueError("it fails its CRC check")


def read(source: FileReader, crc: bool) -> Values:
    room = int.from_bytes(source.read(Extent(0, 8)), "little")
    if room > _MOST_HEADER or source.read(Extent(8, 1)) != b"{":
        raise ValueError("it does not start with a safetensors header")
    header = json.loads(source.read(Extent(8, room)))
    metadata = header.pop("__metadata__", None) or {}
    slices = json.loads(metadata.get(_SLICES, "{}"))
    resume = str(json.loads(metadata.get(_RESUME, '""')))
    tensors, end = {}, 8 + room
    for name, entry in sorted(header.items(), key=lambda pair: pair[1]["data_offsets"]):
        start, stop = (8 + room + offset for offset in entry["data_offsets"])
        if start != end:
            raise ValueError(f"{name} does not start where the tensor before it ends")
        if entry["dtype"] not in _DTYPES:
            raise source.unknown_type(name, entry["dtype"])
        shape, end = tuple(entry["shape"]), stop
        stored = source.tensor(name, _DTYPES[entry["dtype"]], shape, [Extent(start, stop - start)])
        slice_of = Slice.from_json(slices[name], shape) if name in slices else None
        tensors[name] = replace(stored, slice_of=slice_of, resume=resume)
    if end != source.size:
        raise ValueError(f"{source.size - end} bytes follow its last tensor")
    tensors = dict(sorted(tensors.items()))
    if "crc_num" in metadata:
        _verify(tensors, int(metadata["crc_num"]))
    elif crc:
        warnings.warn(f"{source.path} has no checksum to check.", stacklevel=2)
    return {**tensors, **json.loads(metadata.get(_STRINGS, "{}"))}
