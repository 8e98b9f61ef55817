"""Data sets from Python objects."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, tee
from typing import Any

import numpy as np
import torch

from .._runtime.base import user_line
from ..common.dtype import dtype_to_nptype
from ._chain import Chain, Work, step
from ._checks import listed, require
from ._pipeline import Dataset, SourceDataset
from ._random import Key
from ._rows import Row, as_array, as_row, detached
from ._workers import refuse_dealing_source
from .samplers import DistributedSampler, RandomSampler, Sampler, SubsetSampler


def sampler_for(
    caller: Any,
    num_samples: int | None,
    shuffle: bool | None,
    sampler: Any,
    num_shards: int | None,
    shard_id: int | None,
) -> Sampler:
    """The sampler that a source's arguments describe. Unless told not to, it shuffles."""
    if sampler is not None:
        alone = all(value is None for value in (num_samples, shuffle, num_shards, shard_id))
        require(caller, alone, "either a sampler, or num_samples, shuffle and shards")
        if isinstance(sampler, Sampler):
            return sampler
        return SubsetSampler(list(sampler) if isinstance(sampler, Iterator) else sampler)
    require(caller, (num_shards is None) == (shard_id is None), "both num_shards and shard_id")
    shuffle = shuffle is None or bool(shuffle)
    if num_shards is None or shard_id is None:
        return RandomSampler(False, num_samples, shuffle)
    return DistributedSampler(num_shards, shard_id, shuffle, num_samples)


class Indexed(SourceDataset):
    """A source that can fetch any row, in the order that its sampler gives."""

    def __init__(
        self,
        columns: Sequence[str],
        fetch: Callable[[int], Row],
        length: int,
        sampler: Sampler,
        workers: int | None = 1,
        functions: tuple[object, ...] = (),
    ) -> None:
        super().__init__(columns, self._chained)
        self._fetch, self._length = fetch, length
        self._fetching = step(self, self._fetcher, workers, functions)
        self._chain = Chain(self._sampled, (self._fetching,))
        self.use_sampler(sampler)

    def _sampled(self, key: Key) -> Iterator[object]:
        return iter(self.sampler._indices(self._length, key).tolist())

    def _fetcher(self, key: Key) -> Work:
        return self._fetch

    def get_dataset_size(self) -> int:
        if self._size < 0:
            self._size = len(self.sampler._indices(self._length, self._key()))
        return self._size

    def use_sampler(self, new_sampler: Sampler | Iterable[Any]) -> None:
        """Replace the sampler."""
        self.sampler = sampler_for(self, None, None, new_sampler, None, None)
        self._size, self._shard = -1, self.sampler._shard

    def add_sampler(self, new_sampler: Sampler) -> None:
        """Sample from the rows that the present sampler picks."""
        new_sampler.add_child(self.sampler)
        self.use_sampler(new_sampler)

    def _part(self, positions: np.ndarray, key: Key) -> Dataset:
        """The part is a source too, so it can be sharded, and is shuffled if this one is."""
        chosen = self.sampler._indices(self._length, key)[positions].tolist()
        order = RandomSampler(shuffle=getattr(self.sampler, "shuffle", False))
        part = Indexed(self._columns, lambda i: self._fetch(chosen[i]), len(chosen), order)
        fetching = self._fetching._replace(begin=part._fetcher)
        part._fetching, part._chain = fetching, Chain(part._sampled, (fetching,))
        part._classes, part._shard = self._classes, self._shard
        return part


class GeneratorDataset(Indexed):
    """Rows from a sequence, a torch Dataset, an iterable or a generator function.

    A source without `__getitem__` is read in order. Its shards take its rows in turn.
    """

    def __init__(
        self,
        source: Any,
        column_names: str | Sequence[str] | None = None,
        column_types: Any = None,
        schema: Any = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        sampler: Sampler | Iterable[Any] | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        python_multiprocessing: bool = True,
        max_rowsize: Any = None,
        batch_sampler: Any = None,
        collate_fn: Callable[..., Any] | None = None,
    ) -> None:
        require(self, schema is None and column_names, "column_names, and takes no schema")
        require(self, batch_sampler or not collate_fn, "a batch_sampler for its collate_fn")
        self._caller = f"The GeneratorDataset of {user_line()}, read"
        self._types = [dtype_to_nptype(kind) for kind in listed(column_types)]
        self.source, columns = source, listed(column_names)
        order = sampler_for(self, num_samples, shuffle, sampler, num_shards, shard_id)
        streams = isinstance(source, torch.utils.data.IterableDataset)
        self._by_index = hasattr(source, "__getitem__") and hasattr(source, "__len__")
        self._by_index &= not streams
        if batch_sampler is not None:
            alone = all(v is None for v in (num_samples, shuffle, sampler, num_shards))
            require(self, alone, "either a batch_sampler, or other options that sample")
            require(self, self._by_index, "a source with __getitem__ for its batch_sampler")
            collate = collate_fn or torch.utils.data.default_collate

            def collated(ids: Iterable[int]) -> Row:
                return self._row(collate([source[i] for i in ids]))

            Dataset.__init__(self, columns, self._chained)
            fetching = step(self, lambda _: collated, num_parallel_workers, (source, collate))
            self._chain = Chain(lambda _: _started(map(list, batch_sampler)), (fetching,))
            self.source, self._by_index, self._limit = batch_sampler, False, None
            return
        if self._by_index:
            own = (source,) * (type(source) not in (np.ndarray, list, tuple, range))
            how = num_parallel_workers, own
            super().__init__(columns, lambda i: self._row(source[i]), len(source), order, *how)
            return
        if not (callable(source) or hasattr(source, "__iter__")):
            raise TypeError(f"GeneratorDataset at {user_line()} cannot read rows from {source!r}.")
        require(self, sampler is None, "a source with __getitem__ and __len__ for its sampler")
        Dataset.__init__(self, columns, self._in_order)
        self._shard, self._limit = order._shard, order.num_samples
        if inspect.isgenerator(source) or isinstance(source, (zip, map, filter)):
            self.source = _Replay(source)

    def _row(self, value: Any) -> Row:
        row = tuple(map(detached, as_row(self._caller, value, self._columns)))
        if self._types and (found := [item.dtype.type for item in row]) != self._types:
            require(self._caller, False, f"rows of the column_types {self._types}, not {found}")
        return row

    def _in_order(self, key: Key) -> Iterator[Row]:
        if not isinstance(self.source, Dataset):
            refuse_dealing_source(self._caller, self.source)
        values = self.source if hasattr(self.source, "__iter__") else self.source()
        return islice(_dealt(map(self._row, values), *self._shard), self._limit)

    def get_dataset_size(self) -> int:
        if self._by_index:
            return super().get_dataset_size()
        if not hasattr(self.source, "__len__"):
            return Dataset.get_dataset_size(self)
        size = -(-len(self.source) // self._shard[1])
        return min(size, self._limit or size)

    def use_sampler(self, new_sampler: Sampler | Iterable[Any]) -> None:
        require(self, self._by_index, "a source with __getitem__ and __len__ for a sampler")
        super().use_sampler(new_sampler)

    def _part(self, positions: np.ndarray, key: Key) -> Dataset:
        return (Indexed if self._by_index else Dataset)._part(self, positions, key)


def _started(batches: Iterator[list[int]]) -> Iterator[list[int]]:
    """A sampler draws its order with its first batch, which need not keep workers from the rest."""
    return chain([*islice(batches, 1)], batches)


class _Replay:
    """An iterator that can be read only once, kept for counting and for later epochs."""

    def __init__(self, values: Iterator[Any]) -> None:
        (self.start,) = tee(map(copy.deepcopy, values), 1)

    def __iter__(self) -> Iterator[Any]:
        return copy.copy(self.start)


def _dealt(rows: Iterator[Row], shard: int, shards: int) -> Iterator[Row]:
    """A shard's rows, padded with the first rows as DistributedSampler does."""
    first, total = [], 0
    for total, row in enumerate(rows, 1):
        if total <= shards:
            first.append(row)
        if (total - 1) % shards == shard:
            yield row
    if 0 < total % shards <= shard:
        yield first[(shard - total % shards) % len(first)]


class NumpySlicesDataset(Indexed):
    """Rows from the first axis of an array or list, or of each item of a tuple or dict."""

    def __init__(
        self,
        data: Any,
        column_names: str | Sequence[str] | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int = 1,
        shuffle: bool | None = None,
        sampler: Sampler | Iterable[Any] | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
    ) -> None:
        if isinstance(data, dict):
            column_names, data = column_names or list(data), tuple(data.values())
        arrays = [as_array(item) for item in (data if isinstance(data, tuple) else (data,))]
        names = listed(column_names) or [f"column_{i}" for i in range(len(arrays))]
        require(self, len(names) == len(arrays), f"{len(arrays)} column names, not {names}")
        lengths = [len(array) if array.ndim else 0 for array in arrays]
        same = len(set(lengths)) == 1 and lengths[0]
        require(self, same, f"columns with the same positive number of rows, not {lengths}")
        order = sampler_for(self, num_samples, shuffle, sampler, num_shards, shard_id)
        super().__init__(
            names,
            lambda i: tuple(a[i, ...] for a in arrays),
            lengths[0],
            order,
            num_parallel_workers,
        )


class PaddedDataset(Indexed):
    """The rows of a list of dicts, in order. Programs add them to make their shards equal."""

    def __init__(self, padded_samples: Sequence[dict[str, Any]]) -> None:
        are_dicts = padded_samples and all(isinstance(row, dict) for row in padded_samples)
        require(self, are_dicts, "a list of dicts")
        names = list(padded_samples[0])
        same = all(row.keys() == set(names) for row in padded_samples)
        require(self, same, f"the columns {names} in each sample")
        rows = [tuple(as_array(row[name]) for name in names) for row in padded_samples]
        super().__init__(names, rows.__getitem__, len(rows), RandomSampler(shuffle=False))
