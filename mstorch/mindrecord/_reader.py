"""`FileReader`."""

from __future__ import annotations

import copy
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from .._runtime.base import user_line
from ..dataset._checks import require
from ..dataset._records.mind_columns import Value
from ..dataset._records.mind_set import File, MindSet, RowReader
from ..dataset._records.order import FileOrder, Shuffle


class FileReader:
    """Reads rows in order, from the files of a list or the whole set that one name belongs to."""

    def __init__(
        self,
        file_name: File | Sequence[File],
        num_consumer: int = 4,
        columns: Sequence[str] | None = None,
        operator: None = None,
    ) -> None:
        require(self, operator is None, "operator=None")
        self._set = MindSet("FileReader", file_name, columns)
        chunks = FileOrder([self._set.rows], Shuffle.FALSE, None, None).chunks(())
        self._rows = self._read(f"The FileReader of {user_line()}, read", chunks)

    def _read(self, caller: str, chunks: Iterator[np.ndarray]) -> Generator[dict[str, Any]]:
        yield from map(RowReader(caller, self._set, self._row), self._set.places(caller, chunks))

    def _row(self, values: list[Value]) -> dict[str, Any]:
        own = (value.copy() if isinstance(value, np.ndarray) else value for value in values)
        return dict(zip(self._set.names, own))

    def get_next(self) -> Iterator[dict[str, Any]]:
        """The rows that have not been read yet, as dicts like those that were written."""
        return self._rows

    def schema(self) -> dict[str, Any]:
        """The schema that the files were written with."""
        return copy.deepcopy(self._set.files[0].schema)

    def len(self) -> int:
        """The number of rows in the files."""
        return self._set.rows

    def close(self) -> None:
        """Close the files, which ends the rows."""
        self._rows.close()
