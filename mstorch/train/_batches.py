"""Reading batches from any kind of data set, in step with the other ranks."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from .._runtime.base import ParallelError, map_tensors, no_dispatch, tensors_in, user_line
from .._runtime.step import is_data
from .._runtime.tensor.consistency import digest
from ..checkpoint._state import generator_states, set_generator_states
from ..common.tensor import Tensor
from ..dataset import Dataset, config
from ._team import Point, Team
from .callback import RunContext

Batch = tuple[Any, ...]

_SAMPLED = 4096  # elements of a replicated input that the ranks compare


def as_batch(item: Any) -> Batch:
    values = item.values() if isinstance(item, Mapping) else item
    values = values if isinstance(item, (tuple, list, Mapping)) else [item]
    arrays = np.ndarray, np.generic
    return tuple(
        Tensor(v) if isinstance(v, arrays) and v.dtype.kind in "biufc" else v for v in values
    )


class PassPlace(NamedTuple):
    """A place within one pass over the data."""

    seed: int
    epoch: int
    generators: dict[str, Any]  # as the pass began: a DataLoader draws its order from them
    batches: int  # that have been read


class Reader:
    """An mstorch data set, a torch DataLoader, or any iterable of batches."""

    def __init__(self, data: Any, team: Team) -> None:
        if not hasattr(data, "create_tuple_iterator") and not hasattr(data, "__iter__"):
            raise TypeError(f"Model at {user_line()} cannot read batches from {data!r:.80}.")
        self.data, self.team = data, team
        self.alike = (
            team.rank.config.global_view and team.rank.config.dataset_strategy != "data_parallel"
        )
        sampler = getattr(getattr(data, "batch_sampler", None), "sampler", None)
        sampler = getattr(data, "sampler", None) if sampler is None else sampler
        self.sampler: Any = sampler if hasattr(sampler, "set_epoch") else None
        inner = data if isinstance(data, Dataset) else getattr(data, "dataset", None)
        self.counted = inner if isinstance(inner, Dataset) else None  # perhaps in a DataLoader
        self.epoch = self.counted._key()[1] if self.counted else getattr(sampler, "epoch", 0)
        self.seed = config.get_seed()
        self.place: PassPlace | None = None  # after the batch that was read last
        self._rest: Iterator[Any] | None = None  # of a pass that has been resumed

    def agree(self, epoch: int | None = None) -> None:
        """Where the ranks must shuffle alike, take rank 0's seed and epoch."""
        ours = isinstance(self.data, Dataset)
        own = self.seed, self.epoch if epoch is None else epoch
        first = self.team.gather(Point.START, own)[0]
        shared = self.alike or self.sampler is not None or (ours and self.data.is_sharded())
        self.seed, self.epoch = first if shared else own

    def size(self) -> int | None:
        if hasattr(self.data, "get_dataset_size"):
            return self.data.get_dataset_size()
        with suppress(TypeError):  # as from a DataLoader over a stream
            return len(self.data) if isinstance(self.data, Sized) else None
        return None

    def _start(self, epoch: int) -> None:
        if self.counted:
            self.counted._resumed.go_to(self.counted, epoch)
        elif self.sampler is not None:
            self.sampler.set_epoch(epoch)

    def _items(self) -> Iterator[Any]:
        if isinstance(self.data, Dataset):
            return self.data._batches((self.seed, self.epoch))
        if hasattr(self.data, "reset"):
            self.data.reset()
        makes = getattr(self.data, "create_tuple_iterator", None)
        return iter(makes() if makes else self.data)

    def first(self) -> Batch:
        for item in self._items():
            return as_batch(item)
        raise ValueError(f"The data set given to Model at {user_line()} has no batch.")

    def resume(self, place: PassPlace) -> None:
        """Read a pass up to `place` again, and leave the global generators as they are."""
        rank, (self.seed, self.epoch, *_) = self.team.rank, place
        now = generator_states(rank)
        set_generator_states(rank, place.generators)
        self._start(self.epoch)
        self.place, self._rest = place, self._items()
        for _ in islice(self._rest, place.batches):
            pass
        set_generator_states(rank, now)

    def one_pass(self) -> Iterator[Batch]:
        items, self._rest, start = self._rest, None, self.place
        try:
            if items is None or start is None:
                self._start(self.epoch)
                start = PassPlace(self.seed, self.epoch, generator_states(self.team.rank), 0)
                items = self._items()
            for number, item in enumerate(items, start.batches + 1):
                self.place = start._replace(batches=number)
                yield as_batch(item)
        finally:
            self.epoch += 1
            self._start(self.epoch)

    def for_ever(self, skip: int) -> Iterator[Batch]:
        if self._rest is not None:
            yield from self.one_pass()
        while True:
            batch = None
            for batch in islice(self.one_pass(), skip, None):
                yield batch
            if batch is None:
                return
            skip = 0

    def in_step(
        self, batches: Iterator[Batch], context: RunContext, training: bool
    ) -> Iterator[Batch | None]:
        """Goes on while any rank has a batch and none has asked to stop.

        A rank that has run out gets empty shards, or None when it evaluates in a local-view mode.
        """
        team, rank = self.team, self.team.rank
        whole = (
            self.alike and rank.config.dataset_strategy == "full_batch" and len(team.members) > 1
        )
        if self.alike:
            _draw_alike(team)
        while True:
            batch = None if context.get_stop_requested() else next(batches, None)
            mark = None if batch is None else _fingerprint(batch) if whole else ()
            stops, marks = zip(*team.gather(Point.BATCH, (context.get_stop_requested(), mark)))
            if any(stops):
                context.request_stop()
            if any(stops) or all(mark is None for mark in marks):
                return
            if None in marks:
                batch = self._stand_in(batch, team.members[marks.index(None)], training)
            elif len(set(marks)) > 1:
                raise ParallelError(
                    f"At {user_line()}, the ranks have read different batches, and with "
                    "full_batch each must read the same. Give the data set no shards, and seed "
                    "what it draws."
                )
            yield batch

    def _stand_in(self, batch: Batch | None, short: int, training: bool) -> Batch | None:
        if self.alike or (training and not self.team.rank.config.global_view):
            raise ParallelError(
                f"At {user_line()}, rank {short} has run out of batches before the others. Give "
                "all ranks equally many, as num_shards and DistributedSampler do."
            )
        if not self.team.rank.config.global_view:
            return batch
        with no_dispatch():
            own = batch and map_tensors(_no_rows, batch)
        empty = next(found for found in self.team.gather(Point.BATCH, own) if found)
        return batch or empty


def _no_rows(tensor: Any) -> torch.Tensor:
    if not tensor.ndim:
        return torch.tensor(tensor.item(), dtype=tensor.dtype)
    return torch.empty((0, *tensor.shape[1:]), dtype=tensor.dtype)


def _draw_alike(team: Team) -> None:
    """Give all ranks rank 0's global generators, from which loaders and functions draw."""
    if len(team.members) > 1:
        own = np.random.get_state(), random.getstate(), torch.get_rng_state().numpy()
        for_numpy, for_python, for_torch = team.gather(Point.START, own)[0]
        np.random.set_state(for_numpy)
        random.setstate(for_python)
        torch.set_rng_state(torch.tensor(for_torch))


def _fingerprint(batch: Batch) -> tuple[Any, ...]:
    """The engine compares such a sample too, but cannot tell that it is the data that differ."""
    with no_dispatch():
        hosted = [t for t in tensors_in(batch) if is_data(t) and t.is_cpu and not t.is_sparse]
        samples = [t.reshape(-1)[:: t.numel() // _SAMPLED + 1] for t in hosted]
        return tuple(digest(sample) for sample in samples if sample.numel())
