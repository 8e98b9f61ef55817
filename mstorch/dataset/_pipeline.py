"""`Dataset`: the steps that make one data set from another."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from .._runtime.base import user_line
from ._chain import Chain, Step, Work, step
from ._checks import count as checked
from ._checks import listed, require
from ._random import Key, generator
from ._rows import Row, applied, as_row, detached, groups, shuffled, stacked
from ._spread import read
from ._stream import Stream
from .config import get_seed
from .transforms import PadEnd

if TYPE_CHECKING:
    from typing_extensions import Self

_SPEED_OPTIONS = {"python_multiprocessing", "max_rowsize", "cache", "offload"}


def _speed_only(caller: str, options: dict[str, Any]) -> None:
    if unknown := sorted(set(options) - _SPEED_OPTIONS):
        raise TypeError(f"{caller} at {user_line()} has no argument {unknown[0]!r}.")


def _programs(operations: Sequence[object]) -> tuple[object, ...]:
    """Those that are not mstorch's own transforms, which are functions of the row and its key."""
    found: list[object] = []
    for operation in operations:
        if str(type(operation).__module__).startswith(f"{__package__}."):
            found += _programs(getattr(operation, "transforms", ()))
        else:
            found.append(operation)
    return tuple(found)


class _Padding:
    def __init__(self, wanted: list[tuple[Sequence[int | None] | None, Any]]) -> None:
        self.wanted = wanted

    def __call__(self, *columns: Any) -> tuple[list[np.ndarray], ...]:
        padded = []
        for values, (shape, fill) in zip(columns, self.wanted):
            largest = [max(sizes) for sizes in zip(*map(np.shape, values))]
            sizes = [most if n is None else n for n, most in zip(shape or largest, largest)]
            padded.append([*map(PadEnd(sizes, fill), values)] if sizes else values)
        return tuple(padded)


class BatchInfo:
    """The position of a batch, for `per_batch_map` and for a `batch_size` function."""

    def __init__(self, batch: int, epoch: int) -> None:
        self._batch, self._epoch = batch, epoch

    def get_batch_num(self) -> int:
        """The number of the batch in its epoch, from 0."""
        return self._batch

    def get_epoch_num(self) -> int:
        """The number of the epoch, from 0."""
        return self._epoch


class Dataset(Stream):
    """Rows with named columns. Each method returns a new data set, and reads nothing yet."""

    def _then(
        self,
        rows: Callable[[Key], Iterator[Row]],
        size: Callable[[], int] | None,
        columns: Sequence[str] | None = None,
        kind: type[Dataset] | None = None,
        **changed: Any,
    ) -> Self:
        # The result is no source. It is typed as Self so that type checkers accept
        # `data = data.batch(32)` for a variable that first held a source.
        result: Any = (kind or Dataset)(self._columns if columns is None else columns, rows, size)
        for name in ("_shard", "_batch_size", "_repeats", "_classes"):
            setattr(result, name, changed.get(name, getattr(self, name)))
        result._depth, result.children = self._depth + 1, [self]
        result._resumed.label += f" after {result._depth} steps"
        return result

    _depth = 0  # steps since the source; part of the random key, so that steps draw differently
    children: Sequence[Dataset] = ()  # the data set that this one reads
    _chain: Chain | None = None  # how the rows are made, if each is made by itself

    def _chained(self, key: Key) -> Iterator[Row]:
        assert self._chain
        return read(self._chain, key, self._shard)

    def _step(
        self,
        caller: str,
        begin: Callable[[Key], Work],
        workers: int | None,
        functions: Sequence[object] = (),
    ) -> Step:
        return step(caller, begin, workers, _programs(functions), self._depth + 1)

    def _extended(self, new: Step) -> Chain:
        """Steps share their workers where they can, so that a row travels only once."""
        if self._chain and self._chain.admits(new):
            return Chain(self._chain.items, (*self._chain.steps, new))
        return Chain(lambda key: self._rows(key), (new,))

    def _by(self, chain: Chain, *description: Any, **changed: Any) -> Self:
        result = self._then(lambda key: read(chain, key, self._shard), *description, **changed)
        result._chain = chain
        return result

    def _replacing(self, caller: str, inputs: Any, outputs: Any) -> tuple[Any, ...]:
        """For a function from columns to columns: its inputs' positions, its outputs' names,
        and how to put its results into a row. They take the inputs' places if they are as many."""
        taken = self._positions(caller, inputs or self._columns[:1])
        made = listed(outputs) or [self._columns[i] for i in taken]

        def merged(row: Sequence[Any], results: Sequence[Any]) -> Row:
            if len(made) != len(taken):
                return (*results, *(value for i, value in enumerate(row) if i not in taken))
            new = dict(zip(taken, results))
            return tuple(new.get(i, value) for i, value in enumerate(row))

        return taken, made, merged

    def map(
        self,
        operations: Callable[..., Any] | Sequence[Any],
        input_columns: str | Sequence[str] | None = None,
        output_columns: str | Sequence[str] | None = None,
        num_parallel_workers: int | None = None,
        column_order: str | Sequence[str] | None = None,
        **kwargs: Any,
    ) -> Self:
        """Pass some columns, by default the first, through a function or a list of them."""
        _speed_only("map", kwargs)
        steps = listed(operations)
        if not steps or not all(map(callable, steps)):
            raise TypeError(f"map at {user_line()} takes functions, not {operations!r}.")
        taken, made, merged = self._replacing("map", input_columns, output_columns)
        caller = f"The map of {user_line()}, read"

        def mapped(row: Row) -> Row:
            # A function may write to what it is given.
            results = applied(steps, [detached(row[i]) for i in taken])
            return merged(row, as_row(caller, results, made))

        chain = self._extended(self._step("map", lambda _: mapped, num_parallel_workers, steps))
        result = self._by(chain, self.get_dataset_size, merged(self._columns, made), MapDataset)
        return result.project(column_order) if column_order else result

    def batch(
        self,
        batch_size: int | Callable[[BatchInfo], int],
        drop_remainder: bool = False,
        num_parallel_workers: int | None = None,
        per_batch_map: Callable[..., Any] | None = None,
        input_columns: str | Sequence[str] | None = None,
        output_columns: str | Sequence[str] | None = None,
        **kwargs: Any,
    ) -> Self:
        """Stack consecutive rows. Before that, `per_batch_map` may change some columns: it takes
        a list for each, and an object with `get_batch_num()` and `get_epoch_num()`."""
        if (pad_info := kwargs.pop("pad_info", None)) is not None:  # as in MindSpore 1.x
            require("batch", not per_batch_map, "pad_info or per_batch_map, not both")
            return self.padded_batch(batch_size, drop_remainder, None, pad_info)
        _speed_only("batch", kwargs)
        fixed = 0 if callable(batch_size) else checked("batch", "batch_size", batch_size)
        keeps_names = set(listed(output_columns)) <= set(self._columns)
        require("batch", per_batch_map or keeps_names, "per_batch_map for new output_columns")
        output_columns = output_columns if per_batch_map else None
        taken, made, merged = self._replacing(
            "batch", input_columns or self._columns, output_columns
        )
        names = merged(self._columns, made)

        def numbered(key: Key) -> Iterator[tuple[int, list[Row]]]:
            def size(number: int) -> int:
                return batch_size(BatchInfo(number, key[1])) if callable(batch_size) else fixed

            return enumerate(groups(self._rows(key), size, drop_remainder))

        def joined(key: Key, item: tuple[int, list[Row]]) -> Row:
            columns: Any = list(zip(*item[1]))
            if per_batch_map:
                lists = [list(map(detached, columns[i])) for i in taken]
                results = per_batch_map(*lists, BatchInfo(item[0], key[1]))
                results = results if isinstance(results, tuple) else (results,)
                require("per_batch_map", len(results) == len(made), f"to return {made}")
                columns = merged(columns, results)
            return tuple(map(stacked, columns, names))

        def batches() -> int:
            return (self.get_dataset_size() + (0 if drop_remainder else fixed - 1)) // fixed

        # Stacking alone takes less time than sending the rows to a worker.
        workers, functions = num_parallel_workers if per_batch_map else 1, listed(per_batch_map)
        joining = self._step("batch", lambda key: partial(joined, key), workers, functions)
        chain = Chain(numbered, (joining,))
        return self._by(
            chain, batches if fixed else None, names, BatchDataset, _batch_size=fixed or -1
        )

    def padded_batch(
        self,
        batch_size: int | Callable[[BatchInfo], int],
        drop_remainder: bool = False,
        num_parallel_workers: int | None = None,
        pad_info: Mapping[str, tuple[Sequence[int | None] | None, Any] | None] | None = None,
    ) -> Self:
        """`batch`, after padding the columns of `pad_info`, or all if it is empty.

        It gives a column a shape and a value. None stands for the batch's largest size, or for 0.
        """
        if pad_info is None:
            return self.batch(batch_size, drop_remainder)
        names = list(pad_info or self._columns)
        padding = _Padding([pad_info.get(name) or (None, None) for name in names])
        return self.batch(batch_size, drop_remainder, 1, padding, names)

    def shuffle(self, buffer_size: int) -> Self:
        """Shuffle through a buffer: each row is drawn from among the next `buffer_size`."""
        room = checked("shuffle", "buffer_size", buffer_size, 2)
        return self._then(
            lambda key: shuffled(self._rows(key), room, generator((*key, self._depth))),
            self.get_dataset_size,
        )

    def repeat(self, count: int | None = None) -> Self:
        """Read the rows `count` times, or for ever, shuffled anew each time."""
        times = -1 if count in (None, -1) else checked("repeat", "count", count)

        def rows(key: Key) -> Iterator[Row]:
            for turn in itertools.count() if times < 0 else range(times):
                row = None
                for row in self._rows((*key, self._depth, turn)):
                    yield row
                if row is None:
                    return

        return self._then(
            rows, lambda: self.get_dataset_size() * abs(times), None, RepeatDataset, _repeats=times
        )

    def take(self, count: int = -1) -> Self:
        """Keep the first `count` rows, or all with -1."""
        if count == -1:
            return self
        checked("take", "count", count)
        return self._then(
            lambda key: itertools.islice(self._rows(key), count),
            None
            if self._repeats < 0 or not self._count
            else lambda: min(count, self.get_dataset_size()),
        )

    def skip(self, count: int) -> Self:
        """Leave out the first `count` rows."""
        checked("skip", "count", count, 0)
        return self._then(
            lambda key: itertools.islice(self._rows(key), count, None),
            lambda: max(0, self.get_dataset_size() - count),
        )

    def filter(
        self,
        predicate: Callable[..., Any],
        input_columns: str | Sequence[str] | None = None,
        num_parallel_workers: int | None = None,
    ) -> Self:
        """Keep the rows where `predicate` is true of `input_columns`, by default of all."""
        taken = self._positions("filter", input_columns or self._columns)

        def kept(row: Row) -> Row:
            return row if predicate(*(row[i] for i in taken)) else ()

        test = self._step("filter", lambda _: kept, num_parallel_workers, [predicate])
        chain = self._extended(test)
        return self._then(lambda key: filter(None, read(chain, key, self._shard)), None)

    def flat_map(self, func: Callable[..., Dataset]) -> Self:
        """Join the data sets that `func` makes from each row's values."""

        def rows(key: Key) -> Iterator[Row]:
            for position, row in enumerate(self._rows(key)):
                yield from func(*row)._rows((*key, self._depth, position))

        return self._then(rows, None, func(*self._first_row())._columns)

    def project(self, columns: str | Sequence[str]) -> Self:
        """Keep these columns, in this order."""
        kept = self._positions("project", columns)
        pick = self._step("project", lambda _: lambda row: tuple(row[i] for i in kept), 1)
        return self._by(self._extended(pick), self.get_dataset_size, listed(columns))

    def rename(
        self, input_columns: str | Sequence[str], output_columns: str | Sequence[str]
    ) -> Self:
        """Give the columns `input_columns` the names `output_columns`."""
        old, new = self._positions("rename", input_columns), listed(output_columns)
        require("rename", len(old) == len(new), "as many new names as old ones")
        names = dict(enumerate(self._columns)) | dict(zip(old, new))
        return self._then(lambda key: self._rows(key), self.get_dataset_size, [*names.values()])

    def zip(self, datasets: Dataset | Sequence[Dataset]) -> Self:
        """Put data sets side by side, as far as the shortest goes."""
        parts = [self, *listed(datasets)]
        return self._then(
            lambda key: (sum(rows, ()) for rows in zip(*(part._rows(key) for part in parts))),
            lambda: min(part.get_dataset_size() for part in parts),
            [name for part in parts for name in part._columns],
        )

    def concat(self, datasets: Dataset | Sequence[Dataset]) -> Self:
        """Append the rows of data sets that have the same columns. `+` does this too."""
        parts = [self, *listed(datasets)]
        names = [part._columns for part in parts]
        require("concat", all(n == names[0] for n in names), f"equal column names, not {names}")
        return self._then(
            lambda key: (row for i, part in enumerate(parts) for row in part._rows((*key, i))),
            lambda: sum(part.get_dataset_size() for part in parts),
        )

    __add__ = concat  # type: ignore[assignment]

    def split(self, sizes: Sequence[float], randomize: bool = True) -> tuple[Self, ...]:
        """Parts that share no row in any epoch. `sizes` are counts, or fractions that sum to 1."""
        total = self.get_dataset_size()
        counts = [round(size * total) if isinstance(size, float) else size for size in sizes]
        if all(isinstance(size, float) for size in sizes):
            require("split", abs(sum(sizes) - 1) < 1e-5, f"shares that add up to 1, not {sizes}")
            missing = total - sum(counts)
            counts[next((i for i, n in enumerate(counts) if n + missing > 0), 0)] += missing
        fits = sum(counts) == total and min(counts) > 0
        require("split", fits, f"positive sizes that add up to {total} rows, not {counts}")
        key = (get_seed(),)
        order = generator(key).permutation(total) if randomize else np.arange(total)
        return tuple(self._part(part, key) for part in np.split(order, np.cumsum(counts)[:-1]))

    def _part(self, positions: np.ndarray, key: Key) -> Any:
        """Some rows of the first epoch. A later epoch's shuffle would mix the parts."""
        kept = set(positions.tolist())
        return self._then(
            lambda _: (row for i, row in enumerate(self._rows((*key, 0))) if i in kept),
            lambda: len(kept),
        )

    def apply(self, apply_func: Callable[[Self], Any]) -> Self:
        """Return `apply_func(self)`, so that a function of a data set fits into a chain."""
        return apply_func(self)


class SourceDataset(Dataset):
    """A data set that reads no other."""


class MapDataset(Dataset):
    """What `map` returns."""


class BatchDataset(Dataset):
    """What `batch` returns."""


class RepeatDataset(Dataset):
    """What `repeat` returns."""
