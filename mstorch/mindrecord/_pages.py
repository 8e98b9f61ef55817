"""Adding rows to the pages and the index of one MindRecord file."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from ..dataset._checks import require
from ..dataset._records.mind_columns import LENGTH, Encoded
from ..dataset._records.mind_file import BLOB, RAW, index_of

_PLACE = (
    *("ROW_ID", "PAGE_ID_RAW", "PAGE_OFFSET_RAW", "PAGE_OFFSET_RAW_END"),
    *("ROW_GROUP_ID", "PAGE_ID_BLOB", "PAGE_OFFSET_BLOB", "PAGE_OFFSET_BLOB_END"),
)
_SQL_TYPES = {"int32": "INTEGER", "int64": "INTEGER", "string": "TEXT"}


class Pages:
    """A file and its header. A blob page's rows are a group, whose raw items share a page too."""

    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self.path, self.header = path, header
        self._indexed = [entry["index_field"] for entry in header["index_fields"] or ()]
        self._pages = header["page"] = header["page"] or []
        self._last = {page["page_type"]: page for page in self._pages}

    def create(self) -> None:
        types = self.header["schema"][0]["schema"]
        columns = [f"{name} INT NOT NULL" for name in _PLACE]
        for number, name in enumerate(self._indexed):
            kind = _SQL_TYPES.get(types[name]["type"], "REAL")
            columns += [f"INC_{number} INT", f'"{name}_0" {kind}']
        key = ", ".join(["ROW_ID", *(f"INC_{number}" for number in range(len(self._indexed)))])
        with self.path.open("wb") as file:
            file.truncate(self.header["header_size"])
        index_of(self.path).unlink(missing_ok=True)
        with closing(self._connect()) as index, index:
            index.execute(f"CREATE TABLE INDEXES({', '.join(columns)}, PRIMARY KEY({key}))")
            index.execute("CREATE TABLE SHARD_NAME(NAME TEXT NOT NULL)")
            index.execute("INSERT INTO SHARD_NAME VALUES(?)", [self.path.name])

    def _connect(self) -> sqlite3.Connection:
        index = sqlite3.connect(index_of(self.path))
        index.execute("PRAGMA synchronous = OFF")  # Some programs write one row a call.
        return index

    @property
    def _rows(self) -> int:
        return self._last[BLOB]["end_row_id"] if self._pages else 0

    def _add_page(self, kind: str) -> None:
        first = self._rows if kind == BLOB else 0
        self._last[kind] = {
            "page_id": len(self._pages),
            "page_type": kind,
            "page_type_id": self._last[kind]["page_type_id"] + 1 if kind in self._last else 0,
            "page_size": 0,
            "shard_id": self.header["shard_id"],
            "start_row_id": first,
            "end_row_id": first,
            "row_group_ids": [{"id": 0, "offset": 0}] if kind == BLOB else [],
        }
        self._pages.append(self._last[kind])

    def _has_room(self, kind: str, item: bytes) -> bool:
        room = self.header["page_size"] - len(item)
        return kind in self._last and self._last[kind]["page_size"] <= room

    def _make_room(self, row: Encoded) -> None:
        if self._has_room(BLOB, row.blob) and self._has_room(RAW, row.raw):
            return
        self._add_page(BLOB)
        if not self._has_room(RAW, row.raw):
            self._add_page(RAW)
        group = {"id": self._last[BLOB]["page_type_id"], "offset": self._last[RAW]["page_size"]}
        self._last[RAW]["row_group_ids"].append(group)

    def _place(self, kind: str, item: bytes) -> tuple[int, int, int]:
        """The page that takes the item, and where it starts and stops there."""
        page = self._last[kind]
        page["page_size"] += len(item)
        return page["page_id"], page["page_size"] - len(item), page["page_size"]

    def add(self, rows: Sequence[Encoded]) -> None:
        header, entries = self.header, []
        with self.path.open("r+b") as file:
            for row in rows:
                self._make_room(row)
                raw, blob = self._place(RAW, row.raw), self._place(BLOB, row.blob)
                for item, (page, start, _) in ((row.raw, raw), (row.blob, blob)):
                    file.seek(header["header_size"] + page * header["page_size"] + start)
                    file.write(item)
                fields = [value for name in self._indexed for value in (0, row.scalars[name])]
                entries.append((self._rows, *raw, self._last[BLOB]["page_type_id"], *blob, *fields))
                self._last[BLOB]["end_row_id"] += 1
                header["compression_size"] = header.get("compression_size", 0) + row.saved
        marks = ", ".join("?" * len(entries[0]))
        with closing(self._connect()) as index, index:
            index.executemany(f"INSERT INTO INDEXES VALUES({marks})", entries)

    def drop_uncommitted(self) -> None:
        """Forget the rows of an earlier writer that appended and never committed."""
        with closing(self._connect()) as index, index:
            index.execute("DELETE FROM INDEXES WHERE ROW_ID >= ?", [self._rows])

    def commit(self) -> None:
        saved = max(0, self.header.get("compression_size", 0))
        header = {**self.header, "page": self._pages or None, "compression_size": saved}
        text = json.dumps(header, separators=(",", ":")).encode()
        fits = LENGTH + len(text) <= header["header_size"]
        require("FileWriter", fits, f"a header size of {LENGTH + len(text)} for {self.path}")
        with self.path.open("r+b") as file:
            file.write(len(text).to_bytes(LENGTH, "little") + text)
