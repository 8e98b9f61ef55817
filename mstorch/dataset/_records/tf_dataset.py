"""`TFRecordDataset`."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from ..._runtime.base import user_line
from .._chain import Chain, Work, step
from .._checks import listed, require
from .._pipeline import SourceDataset
from .._random import Key, generator
from .._rows import Row, shuffled
from .._sources import sampler_for
from .damage import DAMAGE, unreadable
from .mind_set import File
from .order import FileOrder, Shuffle, shuffle_level
from .schema import Feature, Schema
from .tf_example import features, values_of
from .tf_file import COMPRESSIONS, TFFile

Span = tuple[TFFile, int, int | None]  # a file, its first row, and how many if not all

_BUFFER = 10_000  # rows through which compressed files are shuffled


def _matches(caller: str, patterns: File | Sequence[File]) -> list[Path]:
    paths = []
    for pattern in map(os.fspath, listed(patterns)):
        names = [pattern] if os.path.isfile(pattern) else glob.glob(pattern, recursive=True)
        found = list(filter(os.path.isfile, names))
        require(caller, found, f"a file that matches {pattern!r}")
        paths += found
    require(caller, paths, "at least one file")
    return [Path(path).absolute() for path in sorted(paths)]


class TFRecordDataset(SourceDataset):
    """Reads the Example messages of TFRecord files, which are named or matched by patterns.

    Shards take the files in turn, or with `shard_equal_rows` equally long runs of their rows.
    """

    def __init__(
        self,
        dataset_files: File | Sequence[File],
        schema: Schema | File | None = None,
        columns_list: Sequence[str] | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | Shuffle | None = Shuffle.GLOBAL,
        num_shards: int | None = None,
        shard_id: int | None = None,
        shard_equal_rows: bool = False,
        cache: None = None,
        compression_type: str | None = None,
    ) -> None:
        name, compression = type(self).__name__, compression_type or ""
        require(self, cache is None, "cache=None, since mstorch has no cache server")
        known = compression in COMPRESSIONS
        require(self, known, f"one of {COMPRESSIONS} as compression_type, not {compression!r}")
        self._level = shuffle_level(name, shuffle)
        known = self._level not in (Shuffle.PARTIAL, Shuffle.INFILE)
        require(self, known, f"to shuffle all rows, the files or nothing, not {self._level.name}")
        schema = schema if isinstance(schema, Schema) else Schema(schema)
        order = sampler_for(self, num_samples, None, None, num_shards, shard_id)
        self._shard, self._limit = order._shard, order.num_samples or schema._rows or None
        self._equal = self.is_sharded() and bool(shard_equal_rows or (compression and self._limit))
        caller = f"The {name} of {user_line()}, read"
        self._files = [TFFile(caller, path, compression) for path in _matches(name, dataset_files)]
        enough = self._equal or len(self._files) >= self._shard[1]
        shards = f"{self._shard[1]} shards, not {len(self._files)}"
        require(self, enough, f"shard_equal_rows=True, or a file for each of its {shards}")
        offered = schema._features or self._first_features()
        names = listed(columns_list) or list(offered)
        for column in names:
            require(self, column in offered, f"one of {list(offered)}, not {column!r}")
        self._features = [offered[column] for column in names]
        super().__init__(names, self._chained, self._shard_size)
        self._chain = Chain(self._records, (step(self, self._decoder, num_parallel_workers),))

    def _first_features(self) -> dict[str, Feature]:
        for file in self._files:
            for record in file.records():
                try:
                    return {name: Feature(name) for name in sorted(features(record))}
                except DAMAGE as error:
                    raise unreadable(file.caller, file.path, error) from error
        require(self, False, f"a schema or a record, and {self._files[0].path} is empty")
        return {}

    def _own_files(self) -> list[TFFile]:
        return self._files if self._equal else self._files[self._shard[0] :: self._shard[1]]

    def _share(self) -> int:
        total = sum(file.rows for file in self._own_files())
        return -(-total // self._shard[1]) if self._equal else total

    def _shard_size(self) -> int:
        return min(self._share(), self._limit) if self._limit else self._share()

    def _spans(self, key: Key) -> list[Span]:
        """The shard's rows. With equal rows, the last shards go on with the first file."""
        files = self._own_files()
        if self._level != Shuffle.FALSE:
            files = [files[at] for at in generator(key).permutation(len(files))]
        if not self._equal:
            return [(file, 0, None) for file in files]
        spans: list[Span] = []
        wanted = self._share()
        start = wanted * self._shard[0]
        while wanted:
            for file in files:
                if (taken := min(wanted, file.rows - start)) > 0:
                    spans.append((file, start, taken))
                    wanted -= taken
                start = max(0, start - file.rows)
        return spans

    def _records(self, key: Key) -> Iterator[tuple[int, bytes]]:
        spans, key = self._spans(key), (*key, self._shard[0])
        records: Iterator[Row] = (
            (file, record)
            for file, start, rows in spans
            for record in islice(file.records(start), rows)
        )
        if self._level == Shuffle.GLOBAL and self._files[0].compression:
            records = shuffled(records, _BUFFER, generator(key))
        elif self._level == Shuffle.GLOBAL:
            records = _in_random_order(spans, key)
        numbers = {id(file): number for number, file in enumerate(self._files)}
        return ((numbers[id(file)], record) for file, record in islice(records, self._limit))

    def _decoder(self, key: Key) -> Work:
        return self._row

    def _row(self, item: tuple[int, bytes]) -> Row:
        file, record = self._files[item[0]], item[1]
        try:
            found = features(record)
            if missing := [one.name for one in self._features if one.name not in found]:
                raise ValueError(f"a record has no column {missing[0]!r}")
            return tuple(one.as_array(values_of(found[one.name])) for one in self._features)
        except DAMAGE as error:
            raise unreadable(file.caller, file.path, error) from error


def _in_random_order(spans: Sequence[Span], key: Key) -> Iterator[tuple[TFFile, bytes]]:
    sizes = [file.rows if rows is None else rows for file, _, rows in spans]
    bounds = np.cumsum([0, *sizes])
    for chunk in FileOrder(sizes, Shuffle.GLOBAL, None, None).chunks(key):
        numbers = bounds.searchsorted(chunk, "right") - 1
        for number, row in zip(numbers.tolist(), (chunk - bounds[numbers]).tolist()):
            file, start, _ = spans[number]
            yield file, next(file.records(start + row))
