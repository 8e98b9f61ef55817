"""Reading a data set: its epochs, iterators and measurements."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import IterableDataset

from ._checks import count as checked
from ._checks import listed, require
from ._prefetch import prefetched
from ._random import Key
from ._resume import EpochCount
from ._rows import Row, as_output
from ._spread import peeking
from ._workers import EpochCounter, is_idle_worker
from .config import get_seed

T = TypeVar("T")


class Stream(IterableDataset):
    """Named columns, and a function that gives the rows for a seed and an epoch."""

    _shard = (0, 1)  # shard_id and num_shards
    _batch_size = _repeats = 1
    _init_step = 0
    _classes: dict[str, int] | None = None

    def __init__(
        self,
        columns: Sequence[str],
        rows: Callable[[Key], Iterator[Row]],
        size: Callable[[], int] | None = None,
    ) -> None:
        distinct = columns and len(set(columns)) == len(columns)
        require("A data set", distinct, f"column names that differ, not {list(columns)}")
        self._columns, self._rows = list(columns), rows
        self._count, self._size = size, -1
        self._epochs = EpochCounter()
        self._resumed = EpochCount(self, f"data set of {self._columns}")

    @property
    def _epoch(self) -> int:
        return self._epochs.get()

    @_epoch.setter
    def _epoch(self, value: int) -> None:
        self._epochs.set(value)

    def _key(self) -> Key:
        self._resumed.apply(self)
        return get_seed(), self._epoch

    def _positions(self, caller: str, names: Any) -> list[int]:
        for name in listed(names):
            require(caller, name in self._columns, f"one of {self._columns}, not {name!r}")
        return [self._columns.index(name) for name in listed(names)]

    def _next_epoch(self, convert: Callable[[Row], T], uploads: bool) -> Iterator[T]:
        """The rows of an epoch. Reading only the first keeps the epoch, so one rank may peek."""
        count, skip = self._resumed, 0
        if self._init_step:
            epoch, skip = divmod(self._init_step, self.get_dataset_size() or 1)
            count.go_to(self, epoch)
        key = self._key()
        items = islice(self._rows(key), skip, None)
        rows = prefetched(items, convert) if uploads else map(convert, items)
        for number, row in enumerate(rows, skip + 1):
            count.epoch, count.rows = key[1], number
            yield row
            self._epoch, self._init_step = max(self._epoch, key[1] + 1), 0
        count.rows = 0

    def __iter__(self) -> Iterator[Any]:
        """A row may depend on all before it, so of a loader's workers only the first one reads."""
        return iter(()) if is_idle_worker(self) else self.create_tuple_iterator(num_epochs=1)

    def create_tuple_iterator(
        self,
        columns: str | Sequence[str] | None = None,
        num_epochs: int = -1,
        output_numpy: bool = False,
        do_copy: bool = False,
    ) -> Iterator[list[Any]]:
        """Gives each row as a list. After it stops, it can be read again for the next epoch."""
        chosen = self._positions("create_tuple_iterator", columns or self._columns)
        return _Epochs(self, num_epochs, lambda row: [row[i] for i in chosen], output_numpy)

    def create_dict_iterator(
        self, num_epochs: int = -1, output_numpy: bool = False, do_copy: bool = False
    ) -> Iterator[dict[str, Any]]:
        """Like `create_tuple_iterator`, but each row is a dict by column name."""
        return _Epochs(self, num_epochs, lambda row: dict(zip(self._columns, row)), output_numpy)

    def get_dataset_size(self) -> int:
        """The rows, or batches, in an epoch. Where nothing else tells, they are counted once."""
        if self._count:
            return self._count()
        if self._size < 0:
            self._size = sum(1 for _ in self._rows(self._key()))
        return self._size

    def __len__(self) -> int:
        return self.get_dataset_size()

    def __bool__(self) -> bool:
        return True

    def _first_row(self) -> Row:
        with peeking():
            return next(iter(self._rows(self._key())), ())

    def output_shapes(self, estimate: bool = False) -> list[list[int]]:
        """The shape of each column in the first row. `estimate` has no effect."""
        return [list(np.shape(value)) for value in self._first_row()]

    def output_types(self) -> list[np.dtype[Any]]:
        """The NumPy type of each column in the first row."""
        return [np.asarray(value).dtype for value in self._first_row()]

    def get_col_names(self) -> list[str]:
        """The names of the columns, in order."""
        return list(self._columns)

    def get_batch_size(self) -> int:
        """The size given to the last `batch`: 1 if there is none, and -1 for a function."""
        return self._batch_size

    def get_repeat_count(self) -> int:
        """The count given to the last `repeat`: 1 if there is none, and -1 for no end."""
        return self._repeats

    def get_class_indexing(self) -> dict[str, int]:
        """The label of each class name. It is empty unless the source is a folder of images."""
        return dict(self._classes or {})

    def num_classes(self) -> int | None:
        """The number of classes if the source is a folder of images, or else None."""
        return len(self._classes) if self._classes else None

    def is_sharded(self) -> bool:
        """Whether the source reads one of several shards."""
        return self._shard[1] > 1

    def set_init_step(self, init_step: int) -> None:
        """Make the next reader go on as if so many rows had been read, over as many epochs."""
        self._init_step = checked("set_init_step", "init_step", init_step, 0)

    def get_init_step(self) -> int:
        """The step at which the next reader starts."""
        return self._init_step

    def reset(self) -> None:
        """Accepted and without effect: each iterator starts at the beginning."""


class _Epochs:
    def __init__(self, data: Stream, epochs: int, pick: Callable[[Row], Any], numpy: bool) -> None:
        require("An iterator", epochs == -1 or epochs > 0, "a positive num_epochs, or -1")
        self.data, self.epochs, self.pick, self.numpy = data, epochs, pick, numpy
        self.rows: Iterator[Any] | None = None
        self.done = 0

    def __iter__(self) -> _Epochs:
        return self

    def __next__(self) -> Any:
        if self.done == self.epochs:
            raise StopIteration
        # The rows must not refer to this iterator, or dropping it would not end their workers.
        pick, numpy = self.pick, self.numpy
        self.rows = self.rows or self.data._next_epoch(
            lambda row: as_output(pick(row), numpy), not numpy
        )
        row = next(self.rows, None)
        if row is None:
            self.rows, self.done = None, self.done + 1
            raise StopIteration
        return row
