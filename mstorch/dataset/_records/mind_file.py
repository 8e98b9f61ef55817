"""One MindRecord file: a JSON header, pages of items, and beside it an SQLite index of the rows."""

from __future__ import annotations

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from .damage import DAMAGE, unreadable
from .mind_columns import LENGTH, Column

VERSION = "3.0"
RAW, BLOB = "RAW_DATA", "BLOB_DATA"
HEADER_SIZES, PAGE_SIZES = range(2**14, 2**27 + 1), range(2**15, 2**28 + 1)

_PLACES = (
    "SELECT ROW_ID, PAGE_ID_RAW, PAGE_OFFSET_RAW, PAGE_OFFSET_RAW_END, "
    "PAGE_ID_BLOB, PAGE_OFFSET_BLOB, PAGE_OFFSET_BLOB_END FROM INDEXES "
    "WHERE ROW_ID IN ({}) ORDER BY ROW_ID"
)
_SMALL = 2**20  # bytes that may be read before their length is confirmed


def index_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.db")


def read_header(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(LENGTH), "little")
        if not 0 < length < HEADER_SIZES[-1]:
            raise ValueError("it is not a MindRecord file, or its writer has not committed it")
        if os.pread(file.fileno(), 1, LENGTH + length - 1) != b"}":
            raise ValueError(f"its header does not have the {length} bytes that it states")
        header = json.loads(file.read(length))
    if header["version"] != VERSION:
        raise ValueError(f"its format has version {header['version']}, and not {VERSION}")
    if header["header_size"] not in HEADER_SIZES or header["page_size"] not in PAGE_SIZES:
        raise ValueError("its header states an impossible size")
    return header


def read_item(descriptor: int, start: int, size: int) -> bytes:
    """An item with its length, which must be the one that the index has given."""
    item = os.pread(descriptor, size if size <= _SMALL else LENGTH, start)
    if int.from_bytes(item[:LENGTH], "little") != size - LENGTH:
        raise ValueError(f"the length at byte {start} is not the {size - LENGTH} of its index")
    if size > _SMALL:
        item = os.pread(descriptor, size, start)
    if len(item) != size:
        raise ValueError(f"it is cut short before byte {start + size}")
    return item


class MindFile:
    """What a file's header says. It keeps nothing open, so it survives a fork."""

    def __init__(self, caller: str, path: Path) -> None:
        self.path = path if index_of(path).exists() else path.resolve()
        try:
            self._describe(read_header(self.path))
            if not index_of(self.path).is_file():
                raise ValueError(f"its index {index_of(self.path).name} is missing")
        except DAMAGE as error:
            raise unreadable(caller, path, error) from error

    def _describe(self, header: dict[str, Any]) -> None:
        (schema,) = header["schema"]
        self.schema = dict(sorted(dict(schema["schema"]).items()))
        self.columns = [Column.parse(*entry) for entry in self.schema.items()]
        self.blob_order = list(schema["blob_fields"])
        if sorted(self.blob_order) != [column.name for column in self.columns if column.in_blob]:
            raise ValueError("its header's blob_fields are not those of its schema")
        self.set_names = [Path(name).name for name in header["shard_addresses"]]
        pages = sorted(header["page"] or (), key=lambda page: page["page_id"])
        blobs = [page for page in pages if page["page_type"] == BLOB]
        self.rows = int(sum(page["end_row_id"] - page["start_row_id"] for page in blobs))
        self._used = np.array([page["page_size"] for page in pages], np.int64)
        self._starts = header["header_size"] + header["page_size"] * np.arange(len(pages))
        needed, size = (self._starts + self._used).max(initial=0), self.path.stat().st_size
        if size < needed:
            raise ValueError(f"it is cut short, to {size} bytes of {needed}")
        if not 0 <= self.rows * LENGTH <= sum(page["page_size"] for page in blobs) <= size:
            raise ValueError(f"its header claims {self.rows} rows, which its pages cannot hold")

    def locate(self, caller: str, rows: np.ndarray) -> np.ndarray:
        """For each row, the start and size of its raw item, then those of its blob item."""
        wanted, back = np.unique(rows, return_inverse=True)
        index = index_of(self.path)
        try:
            with closing(sqlite3.connect(f"{index.as_uri()}?mode=ro", uri=True)) as database:
                query = _PLACES.format(",".join(map(str, wanted.tolist())))
                found = np.array(database.execute(query).fetchall(), np.int64).reshape(-1, 7)
            if not np.array_equal(found[:, 0], wanted):
                raise ValueError(f"it does not list the {self.rows} rows of {self.path.name}")
            pages, starts, stops = found[:, 1::3], found[:, 2::3], found[:, 3::3]
            inside = (pages >= 0) & (starts >= 0) & (stops <= self._used[pages])
            if not (inside & (starts < stops) & (stops - starts >= LENGTH)).all():
                raise ValueError(f"it puts a row outside the pages of {self.path.name}")
        except DAMAGE as error:
            raise unreadable(caller, index, error) from error
        return np.stack([self._starts[pages] + starts, stops - starts], 2).reshape(-1, 4)[back]
