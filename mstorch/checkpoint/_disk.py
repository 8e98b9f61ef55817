"""Reading files that may be damaged, and writing files atomically."""

from __future__ import annotations

import fcntl
import os
import re
import socket
import time
import uuid
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from .._runtime.base import user_line
from .._sharding.layout import Box, Shape
from ._stored import CheckpointError, StoredTensor, bytes_of, shape_of

_MOST_OPEN = 256
_FILE_DRAFT = re.compile(r"(.+\.(?:ckpt|safetensors))\.([0-9a-f]{12})\.tmp")
_IDLE_SECONDS = 3600
FROM_BAD_DATA = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError
_open: weakref.WeakSet[FileReader] = weakref.WeakSet()


class MissingCheckpointError(CheckpointError, FileNotFoundError):
    pass


class Extent(NamedTuple):
    start: int
    size: int

    @property
    def stop(self) -> int:
        return self.start + self.size


class FileReader:
    """A file as it was when it was opened. It is held open, so a later save may replace it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self._held = os.path.abspath(path), None
        with self._descriptor() as descriptor:
            self._stamp = _stamp(descriptor)
            if len(_open) < _MOST_OPEN:
                self._held = os.dup(descriptor)
                weakref.finalize(self, os.close, self._held)
                _open.add(self)
        self.size = self._stamp[0]

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        try:
            if self._held is not None:
                yield self._held
            else:
                with open(self.path, "rb", buffering=0) as file:
                    yield file.fileno()
        except OSError as error:
            kind = MissingCheckpointError if type(error) is FileNotFoundError else CheckpointError
            raise kind(f"{self.path}, read at {user_line()}: {error.strerror}.") from error

    def read_into(self, out: memoryview, start: int) -> None:
        with self._descriptor() as descriptor:
            while out and (count := os.preadv(descriptor, [out[: 2**30]], start)):
                out, start = out[count:], start + count
            if out or _stamp(descriptor) != self._stamp:
                raise CheckpointError(
                    f"{self.path}, read at {user_line()}, has changed since it was opened."
                )

    def read(self, extent: Extent) -> bytes:
        self.require(extent)
        out = bytearray(extent.size)
        self.read_into(memoryview(out), extent.start)
        return bytes(out)

    def read_all(self) -> bytes:
        return self.read(Extent(0, self.size))

    def require(self, extent: Extent) -> None:
        if not 0 <= extent.start <= extent.stop <= self.size:
            raise ValueError(f"it ends at byte {self.size}, and needs {extent.stop}")

    def crc(self, size: int) -> int:
        """The CRC-32 of the first `size` bytes."""
        value, buffer = 0, memoryview(bytearray(min(size, 2**20)))
        for start in range(0, size, 2**20):
            self.read_into(buffer[: size - start], start)
            value = zlib.crc32(buffer[: size - start], value)
        return value

    def tensor(
        self, name: str, dtype: torch.dtype, shape: Shape, data: Sequence[Extent]
    ) -> StoredTensor:
        """The tensor whose row-major bytes lie in `data`."""
        held = sum(extent.size for extent in data)
        counts = all(type(n) is int and n >= 0 for n in shape) and prod(filter(None, shape)) < 2**60
        if not counts or prod(shape) * dtype.itemsize != held:
            raise ValueError(f"{name} has {held} bytes, which is not {dtype} of shape {shape}")
        for extent in data:
            self.require(extent)

        def fetch(box: Box) -> torch.Tensor:
            rows = torch.empty((*shape_of(box[:1]), *shape[1:]), dtype=dtype, device="cpu")
            out, skip = bytes_of(rows), box[0].start * held // shape[0] if box else 0
            for extent in data:
                if count := max(0, min(len(out), extent.size - skip)):
                    self.read_into(out[:count], extent.start + skip)
                out, skip = out[count:], max(0, skip - extent.size)
            return rows[(slice(None), *box[1:])] if box else rows

        return StoredTensor(dtype, shape, fetch, origin=f"{name} in {self.path}, {self._stamp[:2]}")

    def unknown_type(self, name: str, kind: object) -> CheckpointError:
        return CheckpointError(
            f"{self.path}, read at {user_line()}, holds {name} as {kind!r:.40}, a type that "
            "mstorch cannot read."
        )

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Report any error from parsing the bytes as a corrupt file."""
        try:
            yield
        except CheckpointError:
            raise
        except FROM_BAD_DATA as error:
            raise CheckpointError(
                f"{self.path}, read at {user_line()}, is truncated or corrupt: {reason_in(error)}."
            ) from error


def reason_in(error: Exception) -> str:
    """As text: a frame that kept its own error would be in a cycle, and keep its files open."""
    return str(error) if isinstance(error, ValueError) else f"a field is amiss ({error!r})"


def _stamp(descriptor: int) -> tuple[int, ...]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns, status.st_ino


class Sink:
    """Writes to a file, and keeps the size and checksum of what it wrote."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size, self.crc = file, 0, 0

    def write(self, data: Any) -> None:
        self.size += self.file.write(data)
        self.crc = zlib.crc32(data, self.crc)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some file systems cannot.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Draft:
    """A new file that takes the place of `target` once all of it is on the disk.

    It is locked while it is open. A kill frees the lock, which tells that it is only litter.
    """

    def __init__(self, target: Path, tag: str) -> None:
        self.target, self.path = target, draft_path(target, tag)
        target.parent.mkdir(parents=True, exist_ok=True)
        while True:
            self.file = open(self.path, "xb")  # noqa: SIM115
            with suppress(OSError):  # Some file systems have no locks.
                fcntl.flock(self.file, fcntl.LOCK_EX)
            if self.path.exists():  # Before it was locked, another save may have removed it.
                return
            self.close()

    def sync(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())

    def commit(self) -> None:
        """Call `sync` first."""
        try:
            os.replace(self.path, self.target)
        except FileNotFoundError as error:
            raise CheckpointError(
                f"{self.path} was removed before it was complete, perhaps by another job that "
                "saves there. Give each job a folder of its own."
            ) from error
        sync_folder(self.target.parent)

    def close(self) -> None:
        with suppress(OSError), self.file:  # On a full disk, closing fails as writing has.
            fcntl.flock(self.file, fcntl.LOCK_UN)  # A forked worker would keep the lock.


def draft_path(target: Path, tag: str) -> Path:
    return target.with_name(f"{target.name}.{tag}.tmp")


@contextmanager
def probing(draft: Path) -> Iterator[bool | None]:
    """Whether a live save holds the draft, or None where there are no locks to tell."""
    with open(draft, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            is_held: bool | None = False
        except OSError as error:
            is_held = True if isinstance(error, BlockingIOError) else None
        yield is_held


def _host_tag() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"[:4]


def _sweep(target: Path) -> None:
    """Remove the drafts that killed saves have left beside `target`.

    Another host's locks may not show here. So its drafts of other files stay until they are old.
    """
    for draft in target.parent.glob("*.tmp"):
        if found := _FILE_DRAFT.fullmatch(draft.name):
            with suppress(OSError), probing(draft) as is_held:
                is_near = found[1] == target.name or found[2].startswith(_host_tag())
                is_old = time.time() - draft.stat().st_mtime > _IDLE_SECONDS
                if (is_held is False and is_near) or (is_old and not is_held):
                    draft.unlink()


@contextmanager
def drafting(path: Path) -> Iterator[Draft]:
    """The draft of a single file. It is removed unless it has been committed."""
    with suppress(OSError):
        _sweep(path)
    draft = Draft(path, _host_tag() + uuid.uuid4().hex[:8])
    try:
        yield draft
    finally:
        draft.path.unlink(missing_ok=True)
        draft.close()
