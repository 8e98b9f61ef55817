"""`MindDataset`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..._runtime.base import user_line
from .. import config
from .._chain import Work
from .._checks import DataError, count, require
from .._pipeline import Dataset
from .._random import Key
from .._rows import Row, as_output
from .._sources import Indexed, sampler_for
from ..samplers import Sampler
from .mind_columns import Column, Value
from .mind_set import File, MindSet, Place, RowReader
from .order import FileOrder, Shuffle, chunked, shuffle_level

Locate = Callable[[Iterable[np.ndarray]], Iterator[Place]]


class _Chunked(Indexed):
    """A source that locates rows by the chunk, since finding each alone would be slow."""

    def __init__(
        self,
        columns: Sequence[str],
        locate: Locate,
        reader: Callable[[], Work],
        length: int,
        sampler: Sampler,
        workers: int | None,
    ) -> None:
        self._locate, self._reader = locate, reader
        super().__init__(columns, self._one, length, sampler, workers)

    def _one(self, index: int) -> Row:
        (row,) = map(self._reader(), self._locate([np.array([index])]))
        return row

    def _fetcher(self, key: Key) -> Work:
        return self._reader()

    def _sampled(self, key: Key) -> Iterator[Place]:
        if isinstance(self.sampler, FileOrder):
            return self._locate(self.sampler.chunks(key))
        return self._locate(chunked(self.sampler._indices(self._length, key)))

    def get_dataset_size(self) -> int:
        if isinstance(self.sampler, FileOrder):
            return self.sampler.length
        return super().get_dataset_size()

    def _part(self, positions: np.ndarray, key: Key) -> Dataset:
        chosen = self.sampler._indices(self._length, key)[positions]
        level = Shuffle.GLOBAL if getattr(self.sampler, "shuffle", False) else Shuffle.FALSE
        part = _Chunked(
            self._columns,
            lambda chunks: self._locate(chosen[chunk] for chunk in chunks),
            self._reader,
            len(chosen),
            FileOrder([len(chosen)], level, None, None),
            self._fetching.workers,
        )
        part._shard = self._shard
        return part


class MindDataset(_Chunked):
    """Reads MindRecord files: those of a list, or the whole set that one name belongs to.

    `num_padded` copies of `padded_sample` follow the files' rows, to make the shards equally long.
    """

    def __init__(
        self,
        dataset_files: File | Sequence[File],
        columns_list: Sequence[str] | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | Shuffle | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        sampler: Sampler | Iterable[Any] | None = None,
        padded_sample: Mapping[str, Any] | None = None,
        num_padded: int | None = None,
        num_samples: int | None = None,
        cache: None = None,
    ) -> None:
        name = type(self).__name__
        require(self, cache is None, "cache=None, since mstorch has no cache server")
        paired = (padded_sample is None) == (num_padded is None)
        require(self, paired, "both padded_sample and num_padded")
        padded = 0 if num_padded is None else count(self, "num_padded", num_padded, 0)
        self._caller = f"The {name} of {user_line()}, read"
        self._set = MindSet(name, dataset_files, columns_list)
        columns = self._set.decoder.columns
        self._padding = [] if padded_sample is None else self._padded(columns, padded_sample)
        length, level = self._set.rows + padded, shuffle_level(name, shuffle)
        shuffles = None if shuffle is None else level != Shuffle.FALSE
        order = sampler_for(self, num_samples, shuffles, sampler, num_shards, shard_id)
        if sampler is None:
            runs = [file.rows for file in self._set.files] + [padded] * bool(padded)
            order = FileOrder(runs, level, order._shard if num_shards else None, num_samples)
        even = not padded or length % order._shard[1] == 0
        rows = f"{self._set.rows} rows and {padded} padded ones"
        require(self, even, f"a multiple of its {order._shard[1]} shards, not {rows}")
        if num_parallel_workers is None and not config._has_set_workers():
            num_parallel_workers = 1  # Reading a row takes less work than passing it on.
        locate = partial(self._set.places, self._caller)
        super().__init__(self._set.names, locate, self._open, length, order, num_parallel_workers)

    def _padded(self, columns: Sequence[Column], sample: Mapping[str, Any]) -> list[Value]:
        missing = [column.name for column in columns if column.name not in sample]
        require(self, not missing, f"the columns {missing} in padded_sample too")
        try:
            return [copy.copy(column.checked(sample[column.name])) for column in columns]
        except ValueError as error:
            place = f"{type(self).__name__} at {user_line()}"
            raise DataError(f"{place} cannot use padded_sample: {error}.") from error

    def _open(self) -> Work:
        return RowReader(self._caller, self._set, self._row, self._padding)

    def _row(self, values: list[Value]) -> Row:
        return tuple(map(Column.as_array, self._set.decoder.columns, values))

    def __getitem__(self, index: int) -> list[np.ndarray]:
        """The row with this number in the files, whatever the shuffling and the shard."""
        if count(self, "index", index, 0) >= self._length:
            raise IndexError(f"Row {index}, asked for at {user_line()}, is beyond {self._length}.")
        return as_output(list(self._one(index)), numpy=True)
