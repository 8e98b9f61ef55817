"""`FileWriter`."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._runtime.base import user_line
from ..dataset._checks import DataError, count, listed, require
from ..dataset._records.mind_columns import Column, Encoded, encode
from ..dataset._records.mind_file import HEADER_SIZES, PAGE_SIZES, VERSION, index_of, read_header
from ..dataset._records.mind_set import File, files_of
from ._pages import Pages

_MOST_FILES = 1000


class FileWriter:
    """Writes a set of `shard_num` MindRecord files. If there are several, a number ends each name.

    Call `add_schema`, then `write_raw_data` as often as needed, then `commit`.
    """

    def __init__(self, file_name: File, shard_num: int = 1, overwrite: bool = False) -> None:
        few = count(self, "shard_num", shard_num) <= _MOST_FILES
        require(self, few, f"a shard_num of at most {_MOST_FILES}, not {shard_num}")
        digits = len(str(shard_num - 1))
        endings = [f"{number:0{digits}}" for number in range(shard_num)] if shard_num > 1 else [""]
        self._paths = [Path(f"{Path(file_name)}{ending}").absolute() for ending in endings]
        self._overwrite = overwrite
        self._header_size, self._page_size = 2**24, 2**25
        self._schema: dict[str, Any] = {}  # as the header has it
        self._columns: list[Column] = []
        self._indexed: list[str] = []
        self._files: list[Pages] = []
        self._turn = 0  # the file that is next to get more rows than the others
        self._is_committed = False

    @classmethod
    def open_for_append(cls, file_name: File) -> FileWriter:
        """A writer that adds rows to the set that this file belongs to."""
        files = files_of(cls.__name__, file_name)
        writer = cls(file_name)
        writer._files = [Pages(file.path, read_header(file.path)) for file in files]
        header = writer._files[0].header
        writer._columns, writer._schema = files[0].columns, header["schema"][0]
        writer._page_size = header["page_size"]
        for pages in writer._files:
            pages.drop_uncommitted()
        return writer

    def _require_unstarted(self, method: str) -> None:
        require(self, not self._files, f"{method} to come before any rows are in the files")

    def add_schema(self, content: Mapping[str, Mapping[str, Any]], desc: str | None = None) -> None:
        """Name the columns, each with a "type" and, if it is an array, a "shape"."""
        require(self, not self._schema, "only one schema")
        require(self, content and isinstance(content, Mapping), "a dict of columns as its schema")
        try:
            self._columns = [Column.parse(name, content[name]) for name in sorted(content)]
        except ValueError as error:
            raise DataError(f"FileWriter at {user_line()} refuses the schema: {error}.") from error
        self._schema = {
            "blob_fields": [column.name for column in self._columns if column.in_blob],
            "desc": desc or "",
            "schema": {name: copy.deepcopy(dict(content[name])) for name in sorted(content)},
        }

    def _scalars(self) -> list[str]:
        return [column.name for column in self._columns if not column.in_blob]

    def add_index(self, index_fields: Sequence[str]) -> None:
        """Copy only these columns into the index, and not every number and string."""
        self._require_unstarted("add_index")
        names, scalars = listed(index_fields), self._scalars()
        known = names and set(names) <= set(scalars)
        require(self, known, f"some of the schema's scalars {scalars} to index, not {names}")
        self._indexed = list(dict.fromkeys([*self._indexed, *names]))

    def _size(self, name: str, size: int, sizes: range) -> int:
        self._require_unstarted(f"set_{name}")
        legal = count(self, name, size) in sizes and size % 4 == 0
        require(self, legal, f"a multiple of 4 from {sizes[0]} to {sizes[-1]}, not {size}")
        return int(size)

    def set_header_size(self, header_size: int) -> None:
        """The bytes kept for the schema and the list of pages: 16 MiB unless set."""
        self._header_size = self._size("header_size", header_size, HEADER_SIZES)

    def set_page_size(self, page_size: int) -> None:
        """The bytes of a page, which no row may exceed: 32 MiB unless set."""
        self._page_size = self._size("page_size", page_size, PAGE_SIZES)

    def _start(self, separate: bool) -> None:
        require(self, self._schema, "add_schema first")
        for path in self._paths:
            require(self, path.parent.is_dir(), f"the folder {path.parent} to exist")
            free = self._overwrite or not (path.exists() or index_of(path).exists())
            require(self, free, f"overwrite=True to replace {path} or its index")
        indexed = [{"index_field": n, "schema_id": 0} for n in self._indexed or self._scalars()]
        for number, path in enumerate(self._paths):
            header = {
                "version": VERSION,
                "header_size": self._header_size,
                "page_size": self._page_size,
                "schema": [self._schema],
                "index_fields": indexed or None,
                "shard_addresses": [one.name for one in ([path] if separate else self._paths)],
                "shard_id": 0 if separate else number,
                "statistics": None,
                "page": None,
            }
            self._files.append(Pages(path, header))
            self._files[-1].create()

    def _encoded(self, number: int, row: Mapping[str, Any]) -> Encoded:
        try:
            if not isinstance(row, Mapping):
                raise ValueError(f"it is a {type(row).__name__}, and not a dict")
            encoded = encode(self._columns, self._schema["blob_fields"], row)
            if (size := max(len(encoded.raw), len(encoded.blob))) > self._page_size:
                raise ValueError(f"its {size} bytes exceed a page, so call set_page_size")
        except ValueError as error:
            raise DataError(
                f"FileWriter at {user_line()} refuses row {number}: {error}."
            ) from error
        return encoded

    def write_raw_data(
        self, raw_data: Sequence[Mapping[str, Any]], parallel_writer: bool = False
    ) -> None:
        """Divide these rows among the files. If one does not fit the schema, none is written.

        With `parallel_writer`, each file is a set of its own, and they take the calls in turn.
        """
        require(self, not self._is_committed, "open_for_append to add rows after commit")
        require(self, self._schema, "add_schema first")
        rows = [self._encoded(number, row) for number, row in enumerate(raw_data)]
        if not self._files:
            self._start(parallel_writer)
        files = len(self._files)
        separate = len(self._files[0].header["shard_addresses"]) < files
        same = files == 1 or separate == bool(parallel_writer)
        require(self, same, f"parallel_writer={separate}, as for the earlier rows")
        share, longer = (0, 1) if separate else divmod(len(rows), files)
        start = 0
        for number, pages in enumerate(self._files):
            extra = (number - self._turn) % files < longer
            stop = start + share + extra * (len(rows) if separate else 1)
            if stop > start:
                pages.add(rows[start:stop])
            start = stop
        self._turn = (self._turn + longer) % files

    def commit(self) -> None:
        """Write the headers. Until then, no reader sees the rows."""
        if not self._files:
            self._start(separate=False)
        for pages in self._files:
            pages.commit()
        self._is_committed = True
