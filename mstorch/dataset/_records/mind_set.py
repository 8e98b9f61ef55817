"""Reading rows by their numbers from several MindRecord files."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from .._checks import listed, require
from .damage import DAMAGE, unreadable
from .mind_columns import Decoder, Value
from .mind_file import MindFile, read_item

File = str | os.PathLike[str]
Place = list[int]  # a file's number, and the start and size of a raw item and of a blob
T = TypeVar("T")

_OPEN_FILES = 64


def files_of(caller: str, names: File | Sequence[File]) -> list[MindFile]:
    """The files of a list, or all the files of the set that one name belongs to."""
    files = [MindFile(caller, Path(name).absolute()) for name in listed(names)]
    require(caller, files, "at least one file")
    first = files[0]
    if not isinstance(names, (list, tuple)) and len(first.set_names) > 1:
        known = first.path.name in first.set_names
        require(caller, known, f"{first.path} to have its first name, one of {first.set_names}")
        files = [MindFile(caller, first.path.with_name(name)) for name in first.set_names]
    for file in files:
        same = (file.columns, file.blob_order) == (first.columns, first.blob_order)
        require(caller, same, f"one schema in all files, but {file.path} and {first.path} differ")
    return files


class MindSet:
    """Some columns of some files, whose rows are numbered on from one file to the next."""

    def __init__(
        self, caller: str, names: File | Sequence[File], columns: str | Sequence[str] | None
    ) -> None:
        self.files = files_of(caller, names)
        first = self.files[0]
        self.names: list[str] = listed(columns) or list(first.schema)
        for name in self.names:
            require(caller, name in first.schema, f"one of {list(first.schema)}, not {name!r}")
        self.decoder = Decoder(first.columns, first.blob_order, self.names)
        self.bounds = np.cumsum([0, *(file.rows for file in self.files)])
        self.rows = int(self.bounds[-1])

    def places(self, caller: str, chunks: Iterable[np.ndarray]) -> Iterator[Place]:
        """Where the rows with these numbers are. A number beyond the last row is in no file."""
        for chunk in chunks:
            yield from self._locate(caller, chunk).tolist()

    def _locate(self, caller: str, rows: np.ndarray) -> np.ndarray:
        """For each row, the number of its file and then its place there."""
        places = np.zeros((len(rows), 5), np.int64)
        places[:, 0] = numbers = self.bounds.searchsorted(rows, "right") - 1
        for number in np.unique(numbers[rows < self.rows]).tolist():
            here = numbers == number
            places[here, 1:] = self.files[number].locate(caller, rows[here] - self.bounds[number])
        return places


class RowReader(Generic[T]):
    """It keeps files open while it lives. Forked processes can share them: it never seeks."""

    def __init__(
        self,
        caller: str,
        files: MindSet,
        convert: Callable[[list[Value]], T],
        padding: Sequence[Value] = (),
    ) -> None:
        self.caller, self.convert, self.padding = caller, convert, padding
        self.files, self.decoder = files.files, files.decoder
        self.opened: dict[int, int] = {}
        weakref.finalize(self, _close, self.opened)

    def __call__(self, place: Place) -> T:
        number, decoder = place[0], self.decoder
        if number == len(self.files):
            return self.convert(list(self.padding))
        try:
            source = self._open(number)
            raw = read_item(source, place[1], place[2]) if decoder.needs_raw else b""
            blob = read_item(source, place[3], place[4]) if decoder.needs_blob else b""
            return self.convert(decoder(raw, blob))
        except DAMAGE as error:
            raise unreadable(self.caller, self.files[number].path, error) from error

    def _open(self, number: int) -> int:
        opened = self.opened
        if number not in opened:
            if len(opened) == _OPEN_FILES:
                os.close(opened.pop(next(iter(opened))))
            opened[number] = os.open(self.files[number].path, os.O_RDONLY)
        return opened[number]


def _close(opened: dict[int, int]) -> None:
    for descriptor in opened.values():
        os.close(descriptor)
