"""Reading batches from any kind of data set."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from .._runtime.base import map_tensors, no_dispatch, upload, user_line
from .._runtime.state import current
from .._runtime.step import is_data
from .._runtime.tensor import lineage, tag
from .._runtime.tensor.consistency import digest
from ..checkpoint._state import generator_states, set_generator_states
from ..common.tensor import Tensor
from ..dataset import Dataset, config
from ..dataset._prefetch import prefetched
from ..dataset._rows import as_output
from ._team import Point, Team

Batch = tuple[Any, ...]

_SAMPLED = 4096  # elements of a replicated input that the ranks compare


def as_batch(item: Any) -> Batch:
    values = item.values() if isinstance(item, Mapping) else item
    values = values if isinstance(item, (tuple, list, Mapping)) else [item]
    arrays = np.ndarray, np.generic
    batch = [Tensor(v) if isinstance(v, arrays) and v.dtype.kind in "biufc" else v for v in values]
    with no_dispatch():
        return tuple(map_tensors(_uploaded, batch) if current().device.type == "cuda" else batch)


def _uploaded(tensor: torch.Tensor) -> torch.Tensor:
    """It leaves to the network's call whatever needs more than a copy."""
    is_ours = type(tensor) is Tensor and is_data(tensor) and not tensor._pending
    if not (tensor.is_cpu and (is_ours or type(tensor) is torch.Tensor)) or tensor.requires_grad:
        return tensor
    copy = upload(tensor, current().device)
    return tag(copy, None) if is_ours else copy


class ReadBatch(NamedTuple):
    batch: Batch
    fingerprint: int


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
        is_full = team.rank.config.dataset_strategy == "full_batch"
        self.is_compared = self.alike and is_full and len(team.members) > 1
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

    def take_start(self) -> int:
        """The batches that `set_init_step` says to leave out, which holds for one run."""
        start = self.data.get_init_step() if isinstance(self.data, Dataset) else 0
        if start:
            self.data.set_init_step(0)
        return start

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
            return self.data._rows((self.seed, self.epoch))
        if hasattr(self.data, "reset"):
            self.data.reset()
        makes = getattr(self.data, "create_tuple_iterator", None)
        return iter(makes() if makes else self.data)

    def first(self) -> Batch:
        for item in self._items():
            return self._read(item).batch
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

    def one_pass(self) -> Iterator[ReadBatch]:
        items, self._rest, start = self._rest, None, self.place
        try:
            if items is None or start is None:
                self._start(self.epoch)
                start = PassPlace(self.seed, self.epoch, generator_states(self.team.rank), 0)
                items = self._items()
            for number, read in enumerate(prefetched(items, self._read), start.batches + 1):
                self.place = start._replace(batches=number)
                yield read
        finally:
            self.epoch += 1
            self._start(self.epoch)

    def for_ever(self, skip: int) -> Iterator[ReadBatch]:
        if self._rest is not None:
            yield from self.one_pass()
        while True:
            read = None
            for read in islice(self.one_pass(), skip, None):
                yield read
            if read is None:
                return
            skip = 0

    def _read(self, item: Any) -> ReadBatch:
        mark = _fingerprint(item) if self.is_compared else 0
        is_row = isinstance(self.data, Dataset)
        return ReadBatch(tuple(as_output([*item], False)) if is_row else as_batch(item), mark)


def _fingerprint(item: object) -> int:
    """Of a sample of what is on the host. The engine's check cannot tell that the data differ."""
    if isinstance(item, (tuple, list, Mapping)):
        values = item.values() if isinstance(item, Mapping) else item
        return lineage.joined([_fingerprint(value) for value in values])
    if isinstance(item, (np.ndarray, np.generic)) and item.dtype.kind in "biufc":
        return zlib.crc32(item.flat[:: item.size // _SAMPLED + 1].tobytes())
    with no_dispatch():
        if isinstance(item, torch.Tensor) and is_data(item) and item.is_cpu and not item.is_sparse:
            sample = item.reshape(-1)[:: item.numel() // _SAMPLED + 1]
            return digest(sample).crc if sample.numel() else 0
    return 0
