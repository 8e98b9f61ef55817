"""Exchanging objects between the ranks' background threads, which must not use a transport."""

import os
import pickle
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import cast
from weakref import WeakValueDictionary, finalize

import torch
import torch.distributed as dist

from ..base import ParallelError
from ..base.torch_private import unregistered_gloo
from .transport import Group, T, Transport
from .watchdog import DEFAULT_LIMIT


class _Meeting:
    """The threads of simulated ranks, which run freely and not in the scheduler's turns."""

    def __init__(self, size: int) -> None:
        self.barrier, self.values = threading.Barrier(size), list[object]([None] * size)

    def gather(self, index: int, value: T) -> list[T]:
        self.values[index] = value
        self.barrier.wait(DEFAULT_LIMIT)
        values = cast(list[T], list(self.values))
        self.barrier.wait(DEFAULT_LIMIT)
        return values


_meetings = WeakValueDictionary[str, _Meeting]()


def _over_gloo(held: list[dist.ProcessGroup], value: T) -> list[T]:
    """A kept error keeps these frames, so the group is only in a list that `_drop` empties."""

    def gather(data: bytes) -> list[bytearray]:
        buffers = [bytearray(data) for _ in range(held[0].size() + 1)]
        own, *views = (torch.frombuffer(buffer, dtype=torch.uint8) for buffer in buffers)
        held[0].allgather([views], [own]).wait()
        return buffers[1:]

    data = pickle.dumps(value)
    try:
        longest = max(int.from_bytes(size, "big") for size in gather(len(data).to_bytes(8, "big")))
        return [pickle.loads(letter) for letter in gather(data.ljust(longest, b"\0"))]
    except RuntimeError as error:
        raise ParallelError(f"Another rank has ended, or does not answer: {error}") from error


def _drop(held: list[dist.ProcessGroup], owner: int) -> None:
    """At the exit at the latest: see `ProcessGroups.close`."""
    if os.getpid() == owner:  # A forked worker does not have gloo's threads.
        held.clear()


def background_gather(
    transport: Transport, group: Group, name: str, simulated: bool
) -> Callable[[T], list[T]]:
    """An `all_gather_object` for one other thread of each member. It outlasts the process group.

    The members open it together, on their own threads, under a name that was never used before.
    """
    index = group.index(transport.rank)
    if len(group) == 1:
        return lambda value: [value]
    if simulated:
        return partial(_meetings.setdefault(name, _Meeting(len(group))).gather, index)
    limit = timedelta(seconds=transport.watchdog.limit if transport.watchdog else DEFAULT_LIMIT)
    held = [unregistered_gloo(name, index, len(group), limit)]
    gather = partial(_over_gloo, held)
    finalize(gather, _drop, held, os.getpid())
    return gather
