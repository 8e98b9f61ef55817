"""One TFRecord file: records that each have a length, content, and a checksum of both."""

from __future__ import annotations

import gzip
import io
import zlib
from array import array
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from .crc32c import crc32c
from .damage import DAMAGE, unreadable

COMPRESSIONS = ("", "GZIP", "ZLIB")
_HEAD, _CHECKSUM = 12, 4  # bytes
_STEP = 2**20  # the most bytes read at once, so that only bytes that exist take memory


def _checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF).to_bytes(_CHECKSUM, "little")


@lru_cache(4096)
def _length(head: bytes) -> int:
    if len(head) < _HEAD:
        raise ValueError("it is cut short in the length of a record")
    if _checksum(head[:8]) != head[8:]:
        raise ValueError(
            "a record's length fails its checksum, so it is corrupt, is no TFRecord file, "
            "or needs another compression_type"
        )
    return int.from_bytes(head[:8], "little")


class _Inflated(io.RawIOBase):
    """The content of a zlib stream, for which the standard library has no file object."""

    def __init__(self, path: Path) -> None:
        self.file, self.state = path.open("rb"), zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data and not self.state.eof:
            packed = self.state.unconsumed_tail or self.file.read(2**16)
            data = self.state.decompress(packed, len(buffer))
            if not (packed or data or self.state.eof):
                raise ValueError("it is cut short")
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        if hasattr(self, "file"):
            self.file.close()
        super().close()


class TFFile:
    """It keeps nothing open, so it survives a fork."""

    def __init__(self, caller: str, path: Path, compression: str) -> None:
        self.caller, self.path, self.compression = caller, path, compression
        self._size = path.stat().st_size

    def _open(self) -> io.BufferedIOBase:
        if self.compression == "ZLIB":
            return io.BufferedReader(_Inflated(self.path))
        return gzip.open(self.path) if self.compression else self.path.open("rb")

    def _next_length(self, file: io.BufferedIOBase) -> int | None:
        if not (head := file.read(_HEAD)):
            return None
        length = _length(head)
        if not self.compression and file.tell() + length + _CHECKSUM > self._size:
            raise ValueError(f"it is cut short in a record of {length} bytes")
        return length

    @cached_property
    def offsets(self) -> array[int]:
        """Where each record of an uncompressed file starts."""
        found, at = array("q"), 0
        try:
            with self._open() as file:
                while (length := self._next_length(file)) is not None:
                    found.append(at)
                    at = file.seek(at + _HEAD + length + _CHECKSUM)
        except DAMAGE as error:
            raise unreadable(self.caller, self.path, error) from error
        return found

    @cached_property
    def rows(self) -> int:
        return sum(1 for _ in self.records()) if self.compression else len(self.offsets)

    def records(self, start: int = 0) -> Iterator[bytes]:
        """The contents of the records, from the one with this number on."""
        offset, skipped = (self.offsets[start], 0) if start and not self.compression else (0, start)
        try:
            with self._open() as file:
                if offset:
                    file.seek(offset)
                while (length := self._next_length(file)) is not None:
                    content = _content(file, length)
                    if skipped:
                        skipped -= 1
                    else:
                        yield content
        except DAMAGE as error:
            raise unreadable(self.caller, self.path, error) from error


def _content(file: io.BufferedIOBase, length: int) -> bytes:
    parts = []
    while length and (part := file.read(min(length, _STEP))):
        parts.append(part)
        length -= len(part)
    content, checksum = b"".join(parts), file.read(_CHECKSUM)
    if len(checksum) < _CHECKSUM:
        raise ValueError("it is cut short in a record")
    if checksum != _checksum(content):
        raise ValueError("a record fails its checksum")
    return content
