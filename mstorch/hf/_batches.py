"""Which rows of the data each rank of a parallelized model is given."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from .._runtime.base import ParallelError, frames, package_of, user_line
from .._runtime.state import current
from ..parallel._forward import forward_of
from ..parallel._local_batches import LocalBatches
from ..parallel._planned import Planned
from ..parallel._styles import group_size


def call_site() -> str:
    """Like `user_line`, but outside transformers' trainer too."""
    outside = (
        f for f in frames() if package_of(f) not in ("mstorch", "accelerate", "transformers")
    )
    return user_line(next(outside, None))


@dataclass(frozen=True)
class Batches:
    """A loader's batch size is for one replica. A model with global inputs gets them joined."""

    index: int = 0  # of this rank's batch,
    count: int = 1  # among so many different ones
    joined: int = 1  # how many replicas' batches make up each
    sharing: int = 1  # how many neighbouring ranks get the same one

    @property
    def replicas(self) -> int:
        return self.count * self.joined


def batches_of(model: nn.Module) -> Batches | None:
    """None for a model that has not been parallelized."""
    rank, forward = current(), forward_of(model)
    if forward is None:
        return None
    stage = rank.world // getattr(forward, "pp_size", 1)
    size = group_size(forward.replica_size if isinstance(forward, Planned) else None, stage)
    if isinstance(forward, LocalBatches):
        return Batches(rank.index // size, rank.world // size, 1, size)
    options = rank.config.options
    if options.get("dataset_strategy", "full_batch") != "full_batch" and rank.world > 1:
        raise ParallelError(
            f"The context at {call_site()} has a dataset_strategy, but mstorch.hf divides the data "
            "itself. Leave it out. For a batch per replica, give parallelize local_batches=True."
        )
    return Batches(0, 1, stage // size, rank.world)


class _Joined:
    """A batch sampler whose batches are several of another's."""

    def __init__(self, batch_sampler: Any, count: int) -> None:
        self.batch_sampler, self.count = batch_sampler, count
        self.batch_size = (getattr(batch_sampler, "batch_size", None) or 0) * count or None

    def __len__(self) -> int:
        return -(-len(self.batch_sampler) // self.count)

    def __iter__(self) -> Iterator[list[Any]]:
        batches = iter(self.batch_sampler)
        while group := list(islice(batches, self.count)):
            yield [index for batch in group for index in batch]

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.batch_sampler, "set_epoch"):
            self.batch_sampler.set_epoch(epoch)


class Counted(IterableDataset[Any]):
    """A stream that knows how many items it has given, and so which of the last are padding."""

    def __init__(self, stream: Iterable[Any]) -> None:
        self.stream, self.count = stream, 0

    def __len__(self) -> int:
        return len(self.stream)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        self.count = 0
        for item in self.stream:
            self.count += 1
            yield item

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(epoch)


def adapted(loader: DataLoader[Any], batches: Batches, is_split: bool) -> DataLoader[Any]:
    """A copy for accelerate to divide. If it `is_split`, its batch size is for all replicas."""
    loader, joined = copy.copy(loader), 1 if is_split else batches.joined
    own, sampler = vars(loader), loader.batch_sampler  # A loader refuses to have these set.
    if batches.sharing > 1 and loader.num_workers and not getattr(loader, "in_order", True):
        raise ParallelError(
            f"The loader at {call_site()} has in_order=False, but ranks that share a batch must "
            "get their batches in one order."
        )
    if isinstance(seed := loader.worker_init_fn, partial) and "rank" in seed.keywords:
        loader.worker_init_fn = partial(seed, rank=batches.index)  # Random collators must agree.
    if isinstance(loader.dataset, IterableDataset) and batches.count > 1:
        own["dataset"] = Counted(loader.dataset)
    if joined == 1:
        return loader
    if type(sampler) is BatchSampler:
        size = own["batch_size"] = sampler.batch_size * joined
        own["batch_sampler"] = BatchSampler(sampler.sampler, size, sampler.drop_last)
    elif sampler is not None:
        own["batch_sampler"] = _Joined(sampler, joined)
    else:
        raise ParallelError(
            f"The loader at {call_site()} has batch_size=None, so the {joined} replicas' batches "
            "cannot be joined. Set split_batches=True if each is for all replicas, or give "
            "parallelize local_batches=True."
        )
    return loader
